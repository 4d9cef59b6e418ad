"""LAMB, from You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes"."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from accel.errors import AccelError, ConfigError


class LAMB(Optimizer):
    """Adam's direction plus weight decay, scaled for each tensor to `lr` times that tensor's own norm."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        bias_correction: bool = True,
    ) -> None:
        if min(lr, eps, weight_decay, *betas) < 0 or max(betas) >= 1:
            raise ConfigError("LAMB needs lr, eps and weight_decay of 0 or more, and betas from 0 to below 1.")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"bias_correction": bias_correction})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad, group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if gradient.is_sparse:
            raise AccelError("LAMB needs dense gradients. Build the embedding with sparse=False.")
        state, (first, second) = self.state[parameter], group["betas"]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
        state["step"] += 1
        mean = state["exp_avg"].lerp_(gradient, 1 - first)
        square = state["exp_avg_sq"].mul_(second).addcmul_(gradient, gradient, value=1 - second)
        if group["bias_correction"]:
            mean, square = mean / (1 - first ** state["step"]), square / (1 - second ** state["step"])
        direction = (mean / (square.sqrt() + group["eps"])).add_(parameter, alpha=group["weight_decay"])
        own_norm, direction_norm = torch.linalg.vector_norm(parameter), torch.linalg.vector_norm(direction)
        trust = torch.where((own_norm > 0) & (direction_norm > 0), own_norm / direction_norm, 1)
        parameter.sub_(direction.mul_(trust * group["lr"]))
