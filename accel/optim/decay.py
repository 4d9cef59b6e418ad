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

    @torch.no_grad()
    def decay(optimizer: Optimizer, *_: Any) -> None:
        restore()  # in case the last step raised
        for group in optimizer.param_groups:
            if group.get("weight_decay"):
                for parameter in group["params"]:
                    if parameter.grad is not None and parameter.requires_grad:
                        parameter.mul_(1 - group["lr"] * group["weight_decay"])
                hidden.append((group, group["weight_decay"]))
                group["weight_decay"] = 0.0

    def restore(*_: Any) -> None:
        while hidden:
            group, weight_decay = hidden.pop()
            group["weight_decay"] = weight_decay

    optimizer.register_step_pre_hook(decay)
    optimizer.register_step_post_hook(restore)
    optimizer.register_state_dict_pre_hook(restore)
    return optimizer
