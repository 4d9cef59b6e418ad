"""One group's counters, optimizers and schedulers, taken out and put back."""

import itertools
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from accel.errors import AccelError, first_few, warn
from accel.replicas import named_parameters
from accel.torch_private import plain_name
from accel.update.step import UpdateGroup

# These say how an optimizer runs on one device, so a checkpoint's must not replace the script's.
_DEVICE_CHOICES = ("fused", "foreach", "capturable")
ADVICE = "Resume with the same script, or start from the weights alone with load_weights()."


def group_state(group: UpdateGroup) -> dict[str, Any]:
    masters = group.engine.masters()
    return {
        "index": group.index,
        "skipped_in_a_row": group.skipping.in_a_row,
        "unit_weight": group.unit_weight,
        "loss_scale": group.loss_scale.state(),
        "frozen": [name for name, each in _named(group).items() if not each.requires_grad],
        "engine": group.engine.state(),
        "loose_parameters": [masters.get(each, each) for each in loose_parameters(group)],
        "optimizers": [
            {"class": type(each).__name__, "names": names, "state": group.engine.runtime.optimizer_state(each)}
            for each, names in zip(group.optimizers, _parameter_names(group), strict=True)
        ],
        "schedulers": [
            {"class": type(each).__name__, "state": each.state_dict(), "pace": each.step.pace()}
            for each in group.interceptor.outermost_schedulers()
        ],
    }


def state_targets(group: UpdateGroup, saved: dict[str, Any]) -> dict[Tensor, Tensor]:
    """For each tensor of the saved optimizers' state, its parameter."""
    parameters = _named(group)
    found: dict[Tensor, Tensor] = {}
    for optimizer in saved["optimizers"]:
        numbers = (number for each in optimizer["state"]["param_groups"] for number in each["params"])
        for number, name in zip(numbers, itertools.chain(*optimizer["names"]), strict=True):
            entries = optimizer["state"]["state"].get(number, {}).values() if name in parameters else ()
            found |= {value: parameters[name] for value in entries if isinstance(value, Tensor)}
    return found


def check_group(group: UpdateGroup, saved: dict[str, Any], source: object) -> None:
    for kind, ours in (("optimizers", group.optimizers), ("schedulers", group.interceptor.outermost_schedulers())):
        then, now = [each["class"] for each in saved[kind]], [type(each).__name__ for each in ours]
        if then != now:
            raise AccelError(
                f"{source} has the {kind} {then}, and this run has {now}. Make all before load(). {ADVICE}"
            )
    for names, theirs in zip(_parameter_names(group), saved["optimizers"], strict=True):
        for number, pair in enumerate(itertools.zip_longest(theirs["names"], names, fillvalue=())):
            if odd := sorted(set(pair[0]) ^ set(pair[1])):
                raise AccelError(
                    f"Parameter group {number} differs from that in {source} by {first_few(odd)}. {ADVICE}"
                )
    shapes = [[tuple(each.shape) for each in listed] for listed in (saved["loose_parameters"], loose_parameters(group))]
    if shapes[0] != shapes[1]:
        raise AccelError(f"{source} has parameters of shapes {shapes[0]} outside its models, not {shapes[1]}. {ADVICE}")


def restore_group(group: UpdateGroup, saved: dict[str, Any], same_layout: bool) -> None:
    group.index, group.skipping.in_a_row, group.unit_weight = (
        saved[key] for key in ("index", "skipped_in_a_row", "unit_weight")
    )
    frozen = set(saved["frozen"])
    changed = {name: each for name, each in _named(group).items() if each.requires_grad == (name in frozen)}
    for name, parameter in changed.items():
        parameter.requires_grad_(name not in frozen)
    if changed:
        warn(
            f"load() has frozen or unfrozen {first_few(list(changed))}, as in the checkpoint. "
            "To train other parameters from here on, change them after load()."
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


def _named(group: UpdateGroup) -> dict[str, Tensor]:
    return {plain_name(name): each for name, each in named_parameters(group.models, ()).items()}


def _parameter_names(group: UpdateGroup) -> list[list[list[str]]]:
    """By optimizer and parameter group."""
    group.engine.refresh()
    names = {each: name for name, each in _named(group).items()}
    names |= {each: f"loose parameter {number}" for number, each in enumerate(loose_parameters(group))}
    names |= {master: names[each] for each, master in group.engine.masters().items()}
    return [[[names[p] for p in each["params"]] for each in optimizer.param_groups] for optimizer in group.optimizers]


def loose_parameters(group: UpdateGroup) -> list[Tensor]:
    """Those that an optimizer trains outside any model: a learnt temperature, say."""
    group.engine.refresh()
    in_models = {parameter for model in group.models for parameter in model.parameters()}
    return [parameter for parameter in group.engine.parameters if parameter not in in_models]
