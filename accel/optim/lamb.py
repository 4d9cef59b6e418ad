"""LAMB, from You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes"."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from accel.errors import AccelError, ConfigError


class LAMB(Optimizer):
    """An optimizer for large batches: Adam's direction plus weight decay, scaled to each tensor's own norm.

    It does not clip: use the config's `clip_grad_norm`.

    Args:
        params: Parameters or parameter groups, as for any optimizer.
        lr: Each step moves a tensor by this share of its norm.
        betas: The decay rates of the gradient's mean and of its square.
        eps: Is added to the root of that square.
        weight_decay: This times the weights is added to the direction.
        bias_correction: Whether to correct both means for having started at zero, as Adam does.

    Raises:
        ConfigError: A number is negative, or a beta is 1 or more.
    """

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

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Updates every parameter that has a gradient.

        Args:
            closure: Computes the loss and its gradients first, if it is given.

        Returns:
            What `closure` returned, or None.

        Raises:
            AccelError: A gradient is sparse.
        """
        loss = None if closure is None else closure()
        with torch.no_grad():
            for param_group in self.param_groups:
                for parameter in param_group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, parameter.grad, param_group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, param_group: dict[str, Any]) -> None:
        if gradient.is_sparse:
            raise AccelError("LAMB needs dense gradients. Build the embedding with sparse=False.")
        state, (first, second) = self.state[parameter], param_group["betas"]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
        state["step"] += 1
        mean = state["exp_avg"].lerp_(gradient, 1 - first)
        square = state["exp_avg_sq"].mul_(second).addcmul_(gradient, gradient, value=1 - second)
        if param_group["bias_correction"]:
            mean, square = mean / (1 - first ** state["step"]), square / (1 - second ** state["step"])
        direction = (mean / (square.sqrt() + param_group["eps"])).add_(parameter, alpha=param_group["weight_decay"])
        own_norm, direction_norm = torch.linalg.vector_norm(parameter), torch.linalg.vector_norm(direction)
        trust = torch.where((own_norm > 0) & (direction_norm > 0), own_norm / direction_norm, 1)
        parameter.sub_(direction.mul_(trust * param_group["lr"]))
