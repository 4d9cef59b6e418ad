"""What a checkpoint holds of a run."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint import codec, frozen, per_process, registered, weights
from accel.checkpoint.finder import Found
from accel.checkpoint.format import STATE_TENSORS, Content, is_storable, model_file
from accel.checkpoint.frozen import Fingerprint
from accel.comm.communicator import Communicator
from accel.data import BatchState
from accel.errors import RESUME_ADVICE, AccelError, warn
from accel.randomness import Randomness
from accel.run_settings import RunSettings, changes_to_the_run
from accel.tools.record import Recorder
from accel.tracking import Trackers
from accel.train import UpdateGroups

# A run's state, as the `state_dict`s of its parts, turned into a checkpoint's content and back.


@dataclasses.dataclass
class RunState:
    """The parts of a run that have a state."""

    runtime: DistributedRuntime
    comm: Communicator
    batch_state: BatchState
    update_groups: UpdateGroups
    randomness: Randomness
    registry: registered.Registry
    settings: RunSettings
    recorder: Recorder | None
    trackers: Trackers

    def flush_record(self, call: str) -> None:
        """Brings any record up to the latest update. Every process must call it."""
        if self.recorder is not None and self.comm.is_whole_job and not self.comm.survival.has_lost:
            self.recorder.flush(call)

    def find_what_is_lost(self) -> str | None:
        """After a death, why this process's state cannot stand for all, as the end of a sentence."""
        if self._has_own_stream():
            return "the loader splits the data by itself, and the state of the dead process's stream is gone"
        return self.registry.find_what_is_lost()

    def find_what_others_hold(self) -> str | None:
        """What of the run's state is not in this process, if anything."""
        if self.runtime.accel_sharding.types:
            return "their shards of the weights or of the optimizer's state"
        if self._has_own_stream():
            return "the states of their own streams"
        own = (name for name, registration in self.registry.objects.items() if registration.per_process)
        return next((f"their own '{name}', unless it is registered with per_process=False" for name in own), None)

    def _has_own_stream(self) -> bool:
        loaders = self.of_this_process()["loaders"]
        return any(loader["shape"]["shards"] and loader["position"]["stream"] is not None for loader in loaders)

    def take_over_from_rank_0(self) -> None:
        """Learns what only rank 0 would have put into a checkpoint."""
        lifeline = self.comm.survival.lifeline
        self.trackers.add_run_ids((lifeline and lifeline.note) or {})
        if self.recorder is not None:
            self.recorder.find_end({group.number: group.index for group in self.update_groups.groups})

    def of_this_process(self) -> dict[str, Any]:
        """The part of the state that differs between processes."""
        window_starts = self.update_groups.open_window_starts()
        loaders = self.batch_state.state_dict(window_starts, trains=bool(self.update_groups.groups))
        mark = self.batch_state.rewound_to
        draws = self.randomness.state_dict() if mark is None else mark.draws
        if self.comm.survival.has_lost:  # an evaluation that the death broke runs again
            draws = {key: draws[key] for key in draws if key != "evaluations"}
        if self.comm.survival.has_lost or not self.comm.is_whole_job:  # this process stands for all
            for loader in (loader for loader in loaders if loader["shape"]["shards"]):
                loader.pop("proof", None)  # which is of its own next item
        return {"random": draws, "loaders": loaders}

    def capture(
        self,
        processes: list[dict[str, Any]],
        objects: registered.Collected,
        extra: dict[str, Any],
        left_out: frozen.LeftOut,
    ) -> Content:
        """Makes a checkpoint's content. Its tensors are the run's own, not copies."""
        groups = self.update_groups.groups
        for group in groups:
            group.refresh()
        files: dict[str, dict[str, Any]] = {}
        leftovers, fingerprints, masters = [], [], self.update_groups.master_weights()
        for number, model in enumerate(self.update_groups.models):
            exact = {name: masters[param] for name, param in weights.parameters(model).items() if param in masters}
            own = weights.own_entries(model)
            fingerprints.append(frozen.encode(own, left_out))
            entries = {key: exact.get(key, value) for key, value in own.items() if key not in fingerprints[-1]}
            files[model_file(number)] = {key: value for key, value in entries.items() if is_storable(value)}
            leftovers.append({key: value for key, value in entries.items() if not is_storable(value)})
        state = {
            "seed": self.randomness.agree_on_seed("save()"),
            "models": leftovers,
            "groups": self.update_groups.state_dict(),
            "processes": processes,
            "extra": extra,
            "config": self.settings.describe(),
        }
        if self.recorder is not None:
            state["record"] = self.recorder.state_dict()
        if (tracked := self.trackers.state_dict())["latest_rows"] or tracked["runs"]:
            state["trackers"] = tracked
        if left_out:
            state["left_out"] = fingerprints
        files[STATE_TENSORS] = dict(objects.tensors)
        tree = {key: codec.encode(value, key, files[STATE_TENSORS]) for key, value in state.items()}
        return Content(groups[0].index if groups else 0, tree | objects.state, files)

    def replicated(self, content: Content) -> set[Tensor]:
        """The tensors of a `capture` that accel keeps alike on all processes: those of the models that it trains."""
        trained = {model for group in self.update_groups.groups if group.optimizers for model in group.models}
        files = [model_file(number) for number, model in enumerate(self.update_groups.models) if model in trained]
        of_groups = {tensor for name, tensor in content.tensors[STATE_TENSORS].items() if name.startswith("groups/")}
        return of_groups.union(*(content.tensors[file].values() for file in files))

    def restore(self, found: Found, frozen_parameters: frozen.FrozenParameters) -> dict[str, Any]:
        """Checks everything first, so that a checkpoint which does not fit changes nothing. Returns its `extra`.

        The large tensors come only after that, each straight to its place.
        """
        comm, call, outline, receiver, source = self.comm, "load()", found.outline, found.receiver, found.entry.path
        models, groups, saved_tensors = self.update_groups.models, self.update_groups.groups, outline.tensors
        state, common = outline.state, saved_tensors[STATE_TENSORS]
        own = per_process.deal(comm, call, found.per_process, receiver)
        tensors = common | own.tensors
        incoming = comm.run_or_raise_on_all(call, lambda: self.registry.fit(state, own.registered, tensors, source))
        owners = comm.run_or_raise_on_all(call, lambda: self._owners(state, tensors))
        own_shards = comm.run_or_raise_on_all(call, lambda: self.registry.shard_owners(incoming, tensors))
        # All must expect the same tensors in the same order, even if the checkpoint fits only some of them.
        owned = [name for name, tensor in common.items() if tensor in owners or tensor in own_shards]
        later = {name for names in comm.all_gather_distinct(call, owned) for name in names}
        early = {name: tensor for name, tensor in common.items() if name not in later}
        tensors |= receiver.receive(early, unwanted=registered.not_for_this_process(incoming, early))

        def decoded(node: Any) -> Any:
            return codec.decode(node, find_tensor)

        def find_tensor(name: str) -> Tensor:  # those that come later are put in their places by their owners
            return tensors[name] if name in later else codec.placed(tensors, self.runtime.device)(name)

        mine, same_layout = decoded(own.process), own.has_same_layout
        rests = decoded(state["models"])
        absent = frozen.decode(outline)
        comm.run_or_raise_on_all(call, lambda: self._check(outline, rests, absent, decoded(state["groups"]), source))
        entries = zip(map(weights.own_entries, models), absent, strict=True)
        left_out = {ours[key]: tensor for ours, of_model in entries for key, tensor in of_model.items() if key in ours}
        if left_out:
            frozen_parameters.check(call, left_out, source)
        loaders = comm.run_or_raise_on_all(call, lambda: self.batch_state.fit_state_dict(mine["loaders"]))
        if "config" in state:  # the first release saved none
            self.batch_state.expect_batch_size(decoded(state["config"])["batch_size"])
            size = self.batch_state.find_saved_size(decoded(state["config"]), mine["loaders"])
            comm.run_or_raise_on_all(call, lambda: self.update_groups.keep_update_size(size, decoded(state["groups"])))
            comm.run_or_raise_on_all(call, lambda: self._warn_of_changes(decoded(state["config"]), source))
        self.flush_record(call)

        def prepare() -> None:
            for group in groups:
                group.prepare_to_load()

        comm.run_or_raise_on_all(call, prepare)
        frozen_parameters.note_load(left_out)
        masters = self.update_groups.master_weights()
        by_parameter = {param: master for param, master in masters.items() if param in left_out}
        for number, (model, rest) in enumerate(zip(models, rests, strict=True)):
            saved = weights.receive(comm, receiver, model, saved_tensors[model_file(number)], masters) | rest
            comm.run_or_raise_on_all(call, functools.partial(weights.assign, model, saved))
            named = weights.parameters(model)
            by_parameter |= {named[name]: saved[name] for name in saved if named.get(name) in masters}
            del saved  # it may hold weights that waited on the host
        large = {name: tensor for name, tensor in common.items() if name in later}
        state_of = {tensor: masters.get(owner, owner) for tensor, owner in owners.items()}
        tensors |= receiver.receive(large, like=own_shards, state_of=state_of)

        def load_the_rest() -> None:
            self.update_groups.load_state_dict(decoded(state["groups"]), by_parameter, same_layout=same_layout)
            self.registry.restore(incoming, tensors, source)
            self.batch_state.load_state_dict(loaders)
            if self.recorder is not None:
                self.recorder.load_state_dict(decoded(state.get("record")))
            self.trackers.load_state_dict(decoded(state.get("trackers")) or {})
            self.runtime.sync()
            # Last, since a sync may draw.
            self.randomness.load_state_dict(mine["random"], decoded(state["seed"]), same_layout=same_layout)

        comm.run_or_raise_on_all(call, load_the_rest)
        extra: dict[str, Any] = decoded(state["extra"])
        return extra

    def _owners(self, state: Any, tensors: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
        """For the optimizers' saved tensors, their parameters. `_check` has yet to say whether they fit."""
        found: dict[Tensor, Tensor] = {}
        groups = codec.outline(state["groups"], tensors)
        for group, saved in zip(self.update_groups.groups, self.update_groups.in_use(groups), strict=False):
            found |= group.owners_of_state(saved)
        return found

    def _check(
        self,
        outline: Content,
        rests: list[Any],
        absent: list[dict[str, Fingerprint]],
        groups: list[Any],
        source: object,
    ) -> None:
        """Raises unless the saved groups and models fit. Beside its file, a model has its `rests` and `absent` ones."""
        _check_count("model", len(rests), len(self.update_groups.models), source)
        saved_groups = self.update_groups.in_use(groups)
        _check_count("group", len(saved_groups), len(self.update_groups.groups), source)
        for number, (model, rest) in enumerate(zip(self.update_groups.models, rests, strict=True)):
            shapes = {key: torch.empty(fingerprint.shape, device="meta") for key, fingerprint in absent[number].items()}
            saved_weights = outline.tensors[model_file(number)] | rest | shapes
            weights.compare(model, saved_weights, strict=True, source=source, advice=RESUME_ADVICE)
        for group, saved in zip(self.update_groups.groups, saved_groups, strict=True):
            group.refresh()
            group.check_state_dict(saved, source)

    def _warn_of_changes(self, saved: dict[str, Any], source: object) -> None:
        for change in changes_to_the_run(saved, self.settings.describe()):
            warn(f"The run changes as it resumes from {source}: {change}. Set that back to go on with the same run.")


def _check_count(kind: str, saved: int, ours: int, source: object) -> None:
    if saved != ours:
        raise AccelError(
            f"{source} holds {saved} {kind}(s), and {ours} are set up. Call set_up() before load(). {RESUME_ADVICE}"
        )


# Other weights in a checkpoint's weights files, such as an average, with the trained ones kept for a resume.

_KEY = "trained_weights"


def put_in_substitutes(content: Content, models: Sequence[nn.Module], substitutes: Mapping[Tensor, Tensor]) -> None:
    """`substitutes` has a tensor for some of the models' parameters and buffers."""
    known = {tensor for model in models for tensor in (*model.parameters(), *model.buffers())}
    pairs = substitutes.items() if isinstance(substitutes, Mapping) else [(None, None)]
    if not all(own in known and isinstance(new, Tensor) and new.shape == own.shape for own, new in pairs):
        raise AccelError(
            "save() needs weights= to map parameters or buffers of a model that is set up to tensors of their shape, "
            "as dict(zip(model.parameters(), average.parameters())) does."
        )
    trained = []
    for number, model in enumerate(models):
        file = content.tensors[model_file(number)]
        entries = {key: own for key, own in weights.own_entries(model).items() if key in file and own in substitutes}
        trained.append({key: file[key] for key in entries})
        file |= {key: substitutes[own] for key, own in entries.items()}
    content.state[_KEY] = codec.encode(trained, _KEY, content.tensors[STATE_TENSORS])


def take_out_substitutes(outline: Content) -> None:
    """Turns a checkpoint's outline into that of the run that saved it."""
    node, tensors = outline.state.pop(_KEY, []), outline.tensors[STATE_TENSORS]
    for number, trained in enumerate(codec.outline(node, tensors)):
        outline.tensors[model_file(number)] |= trained
    for name in codec.tensor_names(node):
        del tensors[name]
