"""Everything that a run is, taken out of its objects and put back."""

import dataclasses
import itertools
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.checkpoint import codec, weights
from accel.checkpoint.format import STATE_TENSORS, Content, model_file
from accel.checkpoint.tensor_file import is_storable
from accel.data import Feed
from accel.errors import AccelError
from accel.peers import Peers
from accel.randomness import Randomness
from accel.step import Groups
from accel.step.group import Group
from accel.step.replicas import named_parameters

# These say how an optimizer runs on one device, so a checkpoint's must not replace the script's.
_DEVICE_CHOICES = ("fused", "foreach", "capturable")
_ADVICE = "Resume with the same script, or start from the weights alone with load_weights()."


@dataclasses.dataclass
class Run:
    peers: Peers
    feed: Feed
    groups: Groups
    randomness: Randomness
    registered: dict[str, Any] = dataclasses.field(default_factory=dict)

    def own_state(self) -> dict[str, Any]:
        """The part that differs between processes."""
        starts = [group.window.start for group in self.groups.groups if group.window.is_open]
        if starts:
            warnings.warn(
                "save() was called inside a window. Its gradients are not saved, so a resume repeats its batches. "
                "Save when optimizer_step() returns true, or flush() first.",
                stacklevel=5,
            )
            positions = min(starts, key=lambda start: [(each.epoch, each.batches) for each in start.values()])
        else:  # a batch that has been fetched but not trained on is still to come
            positions = self.feed.cursors.positions(after=self.feed.is_trained_on or not self.groups.groups)
        return {"random": self.randomness.state(), "loaders": self.feed.cursors.state(positions)}

    def capture(self, processes: list[dict[str, Any]], extra: Any) -> Content:
        """The tensors in the result are the run's own, not copies."""
        files: dict[str, dict[str, Any]] = {}
        leftovers, masters = [], self._masters()
        for number, model in enumerate(self.groups.models):
            exact = {name: masters.get(each) for name, each in model.named_parameters(remove_duplicate=False)}
            entries = {
                weights.plain_key(key): value if exact.get(key) is None else exact[key]
                for key, value in model.state_dict().items()
            }
            files[model_file(number)] = {key: value for key, value in entries.items() if is_storable(value)}
            leftovers.append({key: value for key, value in entries.items() if not is_storable(value)})
        state = {
            "seed": self.randomness.seed("save()"),
            "models": leftovers,
            "groups": [_group_state(group) for group in self.groups.groups],
            "processes": processes,
            "registered": {name: each.state_dict() for name, each in self.registered.items()},
            "extra": extra,
        }
        files[STATE_TENSORS] = {}
        tree = {key: codec.encode(value, key, files[STATE_TENSORS]) for key, value in state.items()}
        return Content(self.groups.groups[0].index if self.groups.groups else 0, tree, files)

    def restore(self, content: Content, source: object) -> dict[str, Any]:
        """Checks everything first, so that a checkpoint which does not fit changes nothing. Returns its `extra`."""
        tensors = content.tensors[STATE_TENSORS]
        mapped = {key: codec.decode(content.state[key], tensors.__getitem__) for key in ("models", "groups")}
        _check_count("model", len(mapped["models"]), len(self.groups.models), source)
        _check_count("group", len(mapped["groups"]), len(self.groups.groups), source)
        all_weights = [content.tensors[model_file(number)] | rest for number, rest in enumerate(mapped["models"])]
        for model, saved in zip(self.groups.models, all_weights, strict=True):
            weights.compare(model, saved, strict=True, source=source, advice=_ADVICE)
        for group, saved in zip(self.groups.groups, mapped["groups"], strict=True):
            _check_group(group, saved, source)

        def copied(key: str) -> Any:
            return codec.decode(content.state[key], lambda name: tensors[name].clone())

        processes = copied("processes")
        same_layout = len(processes) == self.peers.count
        mine = processes[self.peers.rank if same_layout else 0]
        moves = self.peers.together("load()", lambda: self.feed.cursors.plan_restore(mine["loaders"]))

        for group in self.groups.groups:
            group.discard_window()
            group.engine.before_loading()
            for optimizer in group.optimizers:
                optimizer.state.clear()  # first, so that the old and the new state are never held together
        self._assign_weights(all_weights, [saved["loose_parameters"] for saved in mapped["groups"]])
        for group, saved in zip(self.groups.groups, copied("groups"), strict=True):
            _restore_group(group, saved, same_layout)
        self._restore_registered(copied("registered"))
        self.feed.cursors.restore(*moves)
        self.peers.runtime.sync()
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
            exact |= {
                each: saved[weights.plain_key(name)] for name, each in model.named_parameters() if each in masters
            }
        for group, loose in zip(self.groups.groups, all_loose, strict=True):
            for parameter, value in zip(_loose_parameters(group), loose, strict=True):
                exact[parameter] = value
                parameter.copy_(value)
        for parameter in exact.keys() & masters.keys():
            masters[parameter].copy_(exact[parameter])

    def _restore_registered(self, saved: dict[str, Any]) -> None:
        for name in sorted(saved.keys() ^ self.registered.keys()):
            fault = "is in the checkpoint but not registered" if name in saved else "is not in the checkpoint"
            warnings.warn(f"'{name}' {fault}, so it is not restored. Call register() before load().", stacklevel=5)
        for name in [name for name in self.registered if name in saved]:
            self.registered[name].load_state_dict(saved[name])


def _group_state(group: Group) -> dict[str, Any]:
    masters = group.engine.masters()
    return {
        "index": group.index,
        "skipped_in_a_row": group.skipped_in_a_row,
        "unit_weight": group.unit_weight,
        "loss_scale": group.loss_scale.state(),
        "engine": group.engine.state(),
        "loose_parameters": [masters.get(each, each) for each in _loose_parameters(group)],
        "optimizers": [
            {"class": type(each).__name__, "names": names, "state": each.state_dict()}
            for each, names in zip(group.optimizers, _parameter_names(group), strict=True)
        ],
        "schedulers": [
            {"class": type(each).__name__, "state": each.state_dict(), "pace": each.step.pace()}
            for each in group.interceptor.outermost_schedulers()
        ],
    }


def _check_group(group: Group, saved: dict[str, Any], source: object) -> None:
    for kind, ours in (("optimizers", group.optimizers), ("schedulers", group.interceptor.outermost_schedulers())):
        then, now = [each["class"] for each in saved[kind]], [type(each).__name__ for each in ours]
        if then != now:
            raise AccelError(
                f"{source} has the {kind} {then}, and this run has {now}. Make all before load(). {_ADVICE}"
            )
    for names, theirs in zip(_parameter_names(group), saved["optimizers"], strict=True):
        for number, pair in enumerate(itertools.zip_longest(theirs["names"], names, fillvalue=())):
            if odd := sorted(set(pair[0]) ^ set(pair[1])):
                raise AccelError(
                    f"Parameter group {number} differs from that in {source} by {', '.join(odd[:4])}. {_ADVICE}"
                )
    shapes = [
        [tuple(each.shape) for each in listed] for listed in (saved["loose_parameters"], _loose_parameters(group))
    ]
    if shapes[0] != shapes[1]:
        raise AccelError(
            f"{source} has parameters of shapes {shapes[0]} outside its models, not {shapes[1]}. {_ADVICE}"
        )


def _restore_group(group: Group, saved: dict[str, Any], same_layout: bool) -> None:
    group.index, group.skipped_in_a_row, group.unit_weight = (
        saved[key] for key in ("index", "skipped_in_a_row", "unit_weight")
    )
    group.loss_scale.restore(**saved["loss_scale"])
    for optimizer, names, theirs in zip(group.optimizers, _parameter_names(group), saved["optimizers"], strict=True):
        _load_optimizer(optimizer, names, theirs)
    group.engine.restore(saved["engine"] if same_layout else {})
    for scheduler, theirs in zip(group.interceptor.outermost_schedulers(), saved["schedulers"], strict=True):
        scheduler.load_state_dict(theirs["state"])
        scheduler.step.resume(**theirs["pace"])


def _load_optimizer(optimizer: Optimizer, names: list[list[str]], saved: dict[str, Any]) -> None:
    for number, (theirs, ours) in enumerate(zip(saved["state"]["param_groups"], optimizer.param_groups, strict=True)):
        theirs.update({key: ours[key] for key in (*_DEVICE_CHOICES, "param_names") if key in ours})
        # torch pairs state with parameters by order, which a group built from a set does not keep.
        by_name = dict(zip(saved["names"][number], theirs["params"], strict=True))
        theirs["params"] = [by_name[name] for name in names[number]]
    optimizer.load_state_dict(saved["state"])


def _parameter_names(group: Group) -> list[list[list[str]]]:
    """By optimizer and parameter group."""
    group.engine.refresh()
    names = {each: weights.plain_key(name) for name, each in named_parameters(group.models, ()).items()}
    names |= {each: f"loose parameter {number}" for number, each in enumerate(_loose_parameters(group))}
    names |= {master: names[each] for each, master in group.engine.masters().items()}
    return [[[names[p] for p in each["params"]] for each in optimizer.param_groups] for optimizer in group.optimizers]


def _loose_parameters(group: Group) -> list[Tensor]:
    """Those that an optimizer trains outside any model: a learnt temperature, say."""
    group.engine.refresh()
    in_models = {parameter for model in group.models for parameter in model.parameters()}
    return [parameter for parameter in group.engine.parameters if parameter not in in_models]


def _check_count(kind: str, saved: int, ours: int, source: object) -> None:
    if saved != ours:
        raise AccelError(
            f"{source} holds {saved} {kind}(s), and {ours} are set up. Call set_up() before load(). {_ADVICE}"
        )
