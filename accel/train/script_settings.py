"""Lets a learning rate, a schedule or a frozen layer that the script has changed since a checkpoint take effect.

A saved value may differ from the script's because the run has moved it, as a schedule does. So a checkpoint also has
the values that its own script gave, and the script has changed a setting if it now gives none of those.
"""

import copy
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from accel import torch_private
from accel.errors import AccelError, first_few
from accel.introspection import length_of
from accel.tensors import map_tensors
from accel.train.optimizer_state import DEVICE_CHOICES
from accel.train.schedulers import SchedulerGate, copy_of_state

# By owner and name. An owner is a parameter group, a scheduler, or FROZEN.
Values = dict[str, dict[str, Any]]
FROZEN = "frozen"
_BASE_RATES = ("base_lrs", "base_values")  # as torch's and timm's schedulers keep them
_NO_OPTIONS = ("params", "param_names", "initial_lr", *DEVICE_CHOICES)


class ScriptSettings:
    """The settings of an update group's optimizers, schedulers and parameters, as the script gave them."""

    def __init__(
        self, optimizers: Sequence[Optimizer], gate: SchedulerGate, parameters: Callable[[], Mapping[str, Tensor]]
    ) -> None:
        self._optimizers, self._gate, self._parameters = optimizers, gate, parameters
        self._at_set_up: Values = {}
        self._at_start: Values | None = None  # at the first backward or load, since a script may go on after set_up
        self._unloaded = Unloaded({}, {})  # as of then
        self.note_set_up()

    def note_set_up(self) -> None:
        """Takes in any parameter group that is new."""
        self._at_set_up = self._read() | self._at_set_up

    def note_start(self) -> None:
        if self._at_start is None:
            self._at_start, self._unloaded = self._read(), Unloaded(self._param_groups(), self._schedulers())

    def state_dict(self) -> list[Values]:
        """The settings at `set_up`, at the start, and now."""
        return [self._at_set_up, self._at_set_up | (self._at_start or {}), self._read()]

    def before_load(self) -> "Unloaded":
        self.note_start()
        now = Unloaded(self._param_groups(), self._schedulers())  # for what has been added since
        now.options |= self._unloaded.options
        now.states |= {owner: map_tensors(Tensor.clone, state) for owner, state in self._unloaded.states.items()}
        return now

    def keep_changes(self, saved: list[Values] | None, unloaded: "Unloaded", *, keeps_schedules: bool) -> list[str]:
        """Once a checkpoint is loaded, puts the script's changes back. Returns a phrase for each.

        `saved` is its `state_dict`, if it has one. With `keeps_schedules`, the schedulers keep all that it has.
        """
        stages, param_groups, schedulers = saved or [self._read_older()] * 3, self._param_groups(), self._schedulers()
        given = self._at_set_up | (self._at_start or {})
        if keeps_schedules:
            for owner, scheduler in schedulers.items():
                _set_keywords(scheduler, stages[-1].get(owner, {}))
                self._at_set_up[owner] = (self._at_start or {})[owner] = given[owner] = _settings_of(scheduler)
        changes = {
            owner: self._find_changes(owner, given.get(owner, {}), stages, is_scheduler=owner in schedulers)
            for owner in (*param_groups, *schedulers)
        }
        for owner, param_group in param_groups.items():
            param_group.update({key: unloaded.options[owner][key] for key in changes[owner] if key != "lr"})
        for optimizer in self._optimizers:
            own = {owner: group for owner, group in param_groups.items() if _holds(optimizer, group)}
            its = {owner: found for owner, found in schedulers.items() if _schedules(found, own)}
            if any("lr" in changes[owner] for owner in own) or any(changes[owner] for owner in its):
                self._follow_script(optimizer, own, its, changes, unloaded)
        phrases = [
            f"{key} of {owner} was {then!r:.60} and is {now!r:.60}"
            for owner, changed in changes.items()
            for key, (then, now) in changed.items()
        ]
        return phrases + self._keep_frozen(given[FROZEN]["names"], saved or [])

    def _find_changes(
        self, owner: str, given: Mapping[str, Any], stages: Sequence[Values], *, is_scheduler: bool
    ) -> dict[str, tuple[Any, Any]]:
        """For each setting that the script has changed, the value that it gave then, and gives at that stage now."""
        changes, own_first = {}, self._at_set_up.get(owner, {})
        first, start, last = (stage.get(owner, {}) for stage in stages)
        for key, value in given.items():
            is_moved = is_scheduler and start.get(key, last.get(key)) != last.get(key)  # a counter, say
            if key not in last or value == last[key] or is_moved:
                continue
            if key in first and own_first.get(key, first[key]) != first[key]:
                if value == own_first[key] or value != start.get(key):
                    changes[key] = first[key], own_first[key]
            elif all(value != stage.get(key) for stage in (first, start)):
                changes[key] = start.get(key, last[key]), value
        return changes

    def _follow_script(
        self,
        optimizer: Optimizer,
        param_groups: Mapping[str, dict[str, Any]],
        schedulers: Mapping[str, Any],
        changes: Values,
        unloaded: "Unloaded",
    ) -> None:
        """Winds the script's own schedule forward to where the run is, or where that cannot be, scales the rates."""
        owner, scheduler = next(iter(schedulers.items())) if len(schedulers) == 1 else ("", None)
        if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau):
            steps = int(scheduler.last_epoch - unloaded.states[owner]["last_epoch"])
            if steps >= 0:
                for name, param_group in param_groups.items():
                    options = unloaded.options[name]
                    param_group.update(
                        {key: copy.deepcopy(options[key]) for key in ("lr", "initial_lr") if key in options}
                    )
                scheduler.load_state_dict(unloaded.states[owner])
                torch_private.mark_as_stepped(optimizer)
                return self._wind_forward(scheduler, steps)
        for owner, param_group in param_groups.items():
            if "lr" in changes[owner]:
                then, now = changes[owner]["lr"]
                param_group["lr"] = param_group["lr"] / then * now if then and param_group["lr"] != then else now
                param_group.update(
                    {"initial_lr": _base_rate(unloaded.options[owner])} if "initial_lr" in param_group else {}
                )
        for owner, scheduler in schedulers.items():
            own = unloaded.states[owner]
            kept = {key: own[key] for key in (*changes[owner], *_BASE_RATES) if key in own}
            scheduler.load_state_dict(scheduler.state_dict() | kept)

    def _wind_forward(self, scheduler: LRScheduler, steps: int) -> None:
        try:
            with self._gate.suspended():
                for _ in range(steps):
                    scheduler.step()
        except ValueError as error:
            raise AccelError(
                f"The script's {type(scheduler).__name__} has changed, and ends before the checkpoint's {steps} steps "
                f"({error}). Make it longer, or start from the weights alone with load_weights()."
            ) from error

    def _keep_frozen(self, given: Sequence[str], stages: Sequence[Values]) -> list[str]:
        frozen, earlier = set(given), [set(stage[FROZEN]["names"]) for stage in stages if FROZEN in stage]
        changed = {
            name: parameter
            for name, parameter in self._parameters().items()
            if earlier and all((name in names) != (name in frozen) for names in earlier)
        }
        for name, parameter in changed.items():
            parameter.requires_grad_(name not in frozen)
        return [f"the script has frozen or unfrozen {first_few(list(changed))}"] if changed else []

    def _read(self) -> Values:
        frozen = [name for name, parameter in self._parameters().items() if not parameter.requires_grad]
        return {
            **{owner: _options_of(param_group) for owner, param_group in self._param_groups().items()},
            **{owner: _settings_of(scheduler) for owner, scheduler in self._schedulers().items()},
            FROZEN: {"names": frozen},
        }

    def _read_older(self) -> Values:
        """What a loaded checkpoint that has no `state_dict` of this shows, and no run moves."""
        rates = {owner: group["initial_lr"] for owner, group in self._param_groups().items() if "initial_lr" in group}
        torchs = {owner: own for owner, own in self._schedulers().items() if type(own).__module__.startswith("torch.")}
        return {owner: _all_plain({"lr": rate}) for owner, rate in rates.items()} | {
            owner: _settings_of(scheduler) for owner, scheduler in torchs.items()
        }

    def _param_groups(self) -> dict[str, dict[str, Any]]:
        return {
            f"parameter group {number} of optimizer {place}": param_group
            for place, optimizer in enumerate(self._optimizers)
            for number, param_group in enumerate(optimizer.param_groups)
        }

    def _schedulers(self) -> dict[str, Any]:
        return {name_of(scheduler, number): scheduler for number, scheduler in enumerate(self._gate.with_own_state())}


class Unloaded:
    """The script's parameter groups and schedulers, before training or a checkpoint has moved them."""

    def __init__(self, param_groups: Mapping[str, dict[str, Any]], schedulers: Mapping[str, Any]) -> None:
        self.options = {
            owner: {key: copy.deepcopy(value) for key, value in group.items() if _plain(value) is not NotImplemented}
            for owner, group in param_groups.items()
        }
        self.states = {owner: copy_of_state(scheduler) for owner, scheduler in schedulers.items()}


def check_schedules_scale(schedulers: Sequence[Any], saved: dict[str, Any], epoch: tuple[int, int], size: int) -> None:
    """Raises unless a saved group's schedules can stand in for those that the script has sized by another epoch.

    `epoch` has its updates as the script has read them, and as they are with the checkpoint's `size`.
    """
    fits = []
    for number, (scheduler, entry) in enumerate(zip(schedulers, saved["schedulers"], strict=True)):
        then = saved.get("script", [{}])[-1].get(name_of(scheduler, number), {})
        length = then.get("length") or length_of(SimpleNamespace(**entry["state"]))
        now = _settings_of(scheduler)
        if not all(now["functions"]) or (now["functions"] and not then):  # its numbers are out of reach
            fits.append(False)
        else:
            is_unchanged = all(
                now[key] == value for key, value in (then or _all_plain(entry["state"])).items() if key in now
            )
            fits.append(is_unchanged or now["length"] * epoch[1] == length * epoch[0] > 0)
    if not (fits and all(fits)):
        raise AccelError(
            f"The checkpoint's updates have {size} batch(es), so an epoch has {epoch[1]} of them. But the script has "
            f"read the loader's length before load(), when it had {epoch[0]}, and may have sized a schedule by that. "
            f"Set batches_per_update: {size} to go on with the same run."
        )


def name_of(scheduler: object, number: int) -> str:
    return f"{type(scheduler).__name__} {number}"


def _options_of(param_group: Mapping[str, Any]) -> dict[str, Any]:
    options = {key: value for key, value in param_group.items() if key not in _NO_OPTIONS}
    return _all_plain(options | ({"lr": _base_rate(param_group)} if "lr" in options else {}))


def _base_rate(param_group: Mapping[str, Any]) -> Any:
    return param_group.get("initial_lr", param_group["lr"])


def _settings_of(scheduler: Any) -> dict[str, Any]:
    """The attributes that have the names of its constructor's arguments, and those of its functions."""
    arguments = inspect.signature(type(scheduler).__init__).parameters.keys() - {"last_epoch"}
    own = {name: value for name, value in vars(scheduler).items() if name.lstrip("_") in arguments}
    functions = [_all_plain(_keywords_of(function)) for function in getattr(scheduler, "lr_lambdas", ())]
    return _all_plain(own) | {"functions": functions, "length": length_of(scheduler)}


def _keywords_of(function: object) -> dict[str, Any]:
    """What a `functools.partial` was given. A plain function keeps its numbers out of reach."""
    keywords: dict[str, Any] = getattr(function, "keywords", {})
    return keywords


def _set_keywords(scheduler: Any, settings: Mapping[str, Any]) -> None:
    for function, keywords in zip(getattr(scheduler, "lr_lambdas", ()), settings.get("functions", ()), strict=False):
        _keywords_of(function).update(keywords)


def _all_plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: plain for key, value in values.items() if (plain := _plain(value)) is not NotImplemented}


def _plain(value: Any) -> Any:
    """`value` as numbers, text and lists, or NotImplemented if it is anything else."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and not value.ndim and not value.requires_grad):
        return int(value) if isinstance(value, numbers.Integral) else float(value) if value == value else "nan"
    if isinstance(value, LRScheduler):  # a part of a SequentialLR
        return _settings_of(value)
    if isinstance(value, list | tuple | Mapping):
        items = [*map(_plain, value.items() if isinstance(value, Mapping) else value)]
        return NotImplemented if any(item is NotImplemented for item in items) else items
    return NotImplemented


def _holds(optimizer: Optimizer, param_group: object) -> bool:
    return any(param_group is own for own in optimizer.param_groups)


def _schedules(scheduler: object, param_groups: Mapping[str, object]) -> bool:
    optimizer = getattr(scheduler, "optimizer", None)
    return optimizer is None or any(_holds(optimizer, param_group) for param_group in param_groups.values())
