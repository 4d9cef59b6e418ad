"""Weight decay as AdamW does it, for any optimizer."""

from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from accel.errors import ConfigError
from accel.tensors import by_dtype
from accel.torch_private import foreach

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


def decouple_weight_decay(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Makes each step multiply the weights by 1 - lr * weight_decay, in place of the optimizer's own use of that key.

    That is what AdamW does, for any optimizer. Only parameters that have a gradient decay.

    Args:
        optimizer: One with a `weight_decay` in some parameter group. Those keep it, so its saved state stays plain.

    Returns:
        The same optimizer. A copy or pickle of it is not decoupled.

    Raises:
        ConfigError: No parameter group has a `weight_decay`.
    """
    if not any("weight_decay" in param_group for param_group in optimizer.param_groups):
        raise ConfigError("No parameter group has a weight_decay. Build the optimizer from param_groups(model, 0.1).")
    hidden: list[tuple[dict[str, Any], float]] = []

    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if hidden:  # a subclass's step is calling its parent's
            return None
        hidden.extend(
            (param_group, param_group["weight_decay"])
            for param_group in optimizer.param_groups
            if param_group.get("weight_decay")
        )
        for param_group, _ in hidden:
            param_group["weight_decay"] = 0.0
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
            param_group, weight_decay = hidden.pop()
            param_group["weight_decay"] = weight_decay

    for hook in (before_step, restore):
        vars(hook)["ignores_gradients"] = True  # so that the fused step stays on
    optimizer.register_step_pre_hook(before_step)
    optimizer.register_step_post_hook(restore)
    optimizer.register_state_dict_pre_hook(restore)
    return optimizer


@torch.no_grad()
def _decay(optimizer: Optimizer, pending: list[tuple[dict[str, Any], float]]) -> None:
    """Decays the parameter groups in `pending`, and empties it, since a closure may run several times in one step."""
    skipped = getattr(optimizer, "found_inf", None)  # how a GradScaler tells a fused optimizer to skip
    while pending:
        param_group, weight_decay = pending.pop()
        factor = 1 - param_group["lr"] * weight_decay * (1 if skipped is None else skipped == 0)
        for alike in by_dtype(
            param for param in param_group["params"] if param.grad is not None and param.requires_grad
        ):
            foreach.mul_(alike, factor)
