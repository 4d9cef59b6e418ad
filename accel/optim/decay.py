"""Weight decay as AdamW does it, for any optimizer."""

from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from accel.errors import ConfigError

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def decouple_weight_decay(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Makes each step multiply the weights by 1 - lr * weight_decay, in place of the optimizer's own use of that key.

    Only parameters that have a gradient decay. The groups keep their `weight_decay`, so saved state stays plain.
    """
    if not any("weight_decay" in group for group in optimizer.param_groups):
        raise ConfigError("No parameter group has a weight_decay. Build the optimizer from param_groups(model, 0.1).")
    hidden: list[tuple[dict[str, Any], float]] = []

    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if hidden:  # a subclass's step is calling its parent's
            return None
        hidden.extend((group, group["weight_decay"]) for group in optimizer.param_groups if group.get("weight_decay"))
        for group, _ in hidden:
            group["weight_decay"] = 0.0
        pending, closure = list(hidden), next(iter(args[1:]), kwargs.get("closure"))
        if closure is None:
            return _decay(optimizer, pending)

        def closure_then_decay() -> Any:
            loss = closure()
            _decay(optimizer, pending)
            return loss

        return args[:1], kwargs | {"closure": closure_then_decay}

    def restore(*_: Any) -> None:
        while hidden:
            group, weight_decay = hidden.pop()
            group["weight_decay"] = weight_decay

    optimizer.register_step_pre_hook(before_step)
    optimizer.register_step_post_hook(restore)
    optimizer.register_state_dict_pre_hook(restore)
    return optimizer


@torch.no_grad()
def _decay(optimizer: Optimizer, pending: list[tuple[dict[str, Any], float]]) -> None:
    """Empties `pending`, since a closure may run several times in one step."""
    skipped = getattr(optimizer, "found_inf", None)  # how a GradScaler tells a fused optimizer to skip
    while pending:
        group, weight_decay = pending.pop()
        for parameter in group["params"]:
            if parameter.grad is not None and parameter.requires_grad:
                parameter.mul_(1 - group["lr"] * weight_decay * (1 if skipped is None else skipped == 0))
