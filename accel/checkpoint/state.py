"""Everything that a run is, taken out of its objects and put back."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from accel.checkpoint import codec, weights
from accel.checkpoint.format import STATE_TENSORS, Content, model_file
from accel.checkpoint.tensor_file import is_storable
from accel.comm.communicator import Communicator
from accel.data import BatchState
from accel.errors import AccelError, warn
from accel.randomness import Randomness
from accel.torch_private import plain_name
from accel.update import UpdateGroups
from accel.update.group_state import (
    ADVICE,
    check_group,
    group_state,
    loose_parameters,
    restore_group,
    state_targets,
)


@dataclasses.dataclass
class Run:
    comm: Communicator
    batch_state: BatchState
    groups: UpdateGroups
    randomness: Randomness
    registered: dict[str, Any] = dataclasses.field(default_factory=dict)

    def own_state(self) -> dict[str, Any]:
        """The part that differs between processes."""
        starts = [group.window.start for group in self.groups.groups if group.window.is_open]
        if starts:
            warn(
                "save() was called inside a window. Its gradients are not saved, so a resume repeats its batches. "
                "Save when optimizer_step() returns true, or flush() first."
            )
            positions = min(starts, key=lambda start: [(each.epoch, each.batches) for each in start.values()])
        else:  # a batch that has been fetched but not trained on is still to come
            positions = self.batch_state.cursors.positions(
                after=self.batch_state.is_trained_on or not self.groups.groups
            )
        return {"random": self.randomness.state(), "loaders": self.batch_state.cursors.state(positions)}

    def capture(self, processes: list[dict[str, Any]], extra: Any) -> Content:
        """The tensors in the result are the run's own, not copies."""
        files: dict[str, dict[str, Any]] = {}
        leftovers, masters = [], self._masters()
        for number, model in enumerate(self.groups.models):
            named = model.named_parameters(remove_duplicate=False)
            exact = {plain_name(name): masters[each] for name, each in named if each in masters}
            entries = {key: exact.get(key, value) for key, value in weights.own_entries(model).items()}
            files[model_file(number)] = {key: value for key, value in entries.items() if is_storable(value)}
            leftovers.append({key: value for key, value in entries.items() if not is_storable(value)})
        state = {
            "seed": self.randomness.seed("save()"),
            "models": leftovers,
            "groups": [group_state(group) for group in self.groups.groups],
            "processes": processes,
            "registered": {name: each.state_dict() for name, each in self.registered.items()},
            "extra": extra,
        }
        files[STATE_TENSORS] = {}
        tree = {key: codec.encode(value, key, files[STATE_TENSORS]) for key, value in state.items()}
        return Content(self.groups.groups[0].index if self.groups.groups else 0, tree, files)

    def targets(self, outline: Content) -> dict[Tensor, Tensor]:
        """For a checkpoint's tensors, those of the run that they should be laid out like. `restore` checks the fit."""
        tensors = outline.tensors[STATE_TENSORS]
        found: dict[Tensor, Tensor] = {}
        for number, model in enumerate(self.groups.models):
            found |= weights.targets(model, outline.tensors.get(model_file(number), {}))
        groups, registered = (codec.outline(outline.state[key], tensors) for key in ("groups", "registered"))
        for group, saved in zip(self.groups.groups, groups, strict=False):
            found |= state_targets(group, saved)
        for name in self.registered.keys() & registered.keys():
            found |= dict(_pairs(registered[name], self.registered[name].state_dict()))
        return found

    def restore(self, content: Content, source: object) -> dict[str, Any]:
        """Checks everything first, so that a checkpoint which does not fit changes nothing. Returns its `extra`."""
        tensors = content.tensors[STATE_TENSORS]
        mapped = {key: codec.decode(content.state[key], tensors.__getitem__) for key in ("models", "groups")}
        _check_count("model", len(mapped["models"]), len(self.groups.models), source)
        _check_count("group", len(mapped["groups"]), len(self.groups.groups), source)
        all_weights = [content.tensors[model_file(number)] | rest for number, rest in enumerate(mapped["models"])]
        for model, saved in zip(self.groups.models, all_weights, strict=True):
            weights.compare(model, saved, strict=True, source=source, advice=ADVICE)
        for group, saved in zip(self.groups.groups, mapped["groups"], strict=True):
            check_group(group, saved, source)

        def copied(key: str) -> Any:
            return codec.decode(content.state[key], lambda name: tensors[name].clone())

        processes = copied("processes")
        same_layout = len(processes) == self.comm.world_size
        mine = processes[self.comm.rank if same_layout else 0]
        moves = self.comm.run_or_raise_on_all("load()", lambda: self.batch_state.cursors.plan_restore(mine["loaders"]))

        for group in self.groups.groups:
            group.discard_window()
            group.engine.before_loading()
            for optimizer in group.optimizers:
                optimizer.state.clear()  # first, so that the old and the new state are never held together
        self._assign_weights(all_weights, [saved["loose_parameters"] for saved in mapped["groups"]])
        for group, saved in zip(self.groups.groups, copied("groups"), strict=True):
            restore_group(group, saved, same_layout)
        self._restore_registered(copied("registered"))
        self.batch_state.cursors.restore(*moves)
        self.comm.runtime.sync()
        self.randomness.restore(copied("seed"), mine["random"], same_layout)  # last: a sync may draw
        extra: dict[str, Any] = copied("extra")
        return extra

    def _masters(self) -> dict[Tensor, Tensor]:
        return {each: master for group in self.groups.groups for each, master in group.engine.masters().items()}

    @torch.no_grad()
    def _assign_weights(self, all_weights: list[dict[str, Any]], all_loose: list[list[Tensor]]) -> None:
        masters = self._masters()
        exact: dict[Tensor, Tensor] = {}
        for model, saved in zip(self.groups.models, all_weights, strict=True):
            weights.assign(model, saved)
            exact |= {each: saved[plain_name(name)] for name, each in model.named_parameters() if each in masters}
        for group, loose in zip(self.groups.groups, all_loose, strict=True):
            for parameter, value in zip(loose_parameters(group), loose, strict=True):
                exact[parameter] = value
                parameter.copy_(value)
        for parameter in exact.keys() & masters.keys():
            masters[parameter].copy_(exact[parameter])

    def _restore_registered(self, saved: dict[str, Any]) -> None:
        for name in sorted(saved.keys() ^ self.registered.keys()):
            fault = "is in the checkpoint but not registered" if name in saved else "is not in the checkpoint"
            warn(f"'{name}' {fault}, so it is not restored. Call register() before load().")
        for name in [name for name in self.registered if name in saved]:
            self.registered[name].load_state_dict(saved[name])


def _pairs(saved: Any, own: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """The tensors that are at the same place in both."""
    if isinstance(saved, Tensor) and isinstance(own, Tensor):
        yield saved, own
    elif isinstance(saved, Mapping) and isinstance(own, Mapping):
        yield from (pair for key in saved.keys() & own.keys() for pair in _pairs(saved[key], own[key]))
    elif isinstance(saved, list | tuple) and isinstance(own, list | tuple):
        yield from (pair for parts in zip(saved, own, strict=False) for pair in _pairs(*parts))


def _check_count(kind: str, saved: int, ours: int, source: object) -> None:
    if saved != ours:
        raise AccelError(
            f"{source} holds {saved} {kind}(s), and {ours} are set up. Call set_up() before load(). {ADVICE}"
        )
