"""LAMB, from You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes"."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from accel.errors import AccelError, ConfigError
from accel.tensors import in_portions
from accel.torch_private import foreach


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
                stepped: dict[object, list[Tensor]] = {}
                for parameter in (param for param in param_group["params"] if param.grad is not None):
                    stepped.setdefault((parameter.device, _sharding(parameter)), []).append(parameter)
                for alike in stepped.values():
                    for parameters in in_portions(alike, 2):
                        self._update(parameters, param_group)
        return loss

    def _update(self, parameters: list[Any], param_group: dict[str, Any]) -> None:
        """Steps parameters of one dtype, device and sharding. Only the last product takes a launch for each."""
        if any(parameter.grad.is_sparse for parameter in parameters):
            raise AccelError("LAMB needs dense gradients. Build the embedding with sparse=False.")
        states, (first, second) = [self.state[param] for param in parameters], param_group["betas"]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
            state["step"] += 1
        weights, gradients = [*map(_local, parameters)], [_local(param.grad) for param in parameters]
        means, squares = ([_local(state[key]) for state in states] for key in ("exp_avg", "exp_avg_sq"))
        foreach.lerp_(means, gradients, 1 - first)
        foreach.mul_(squares, second)
        foreach.addcmul_(squares, gradients, gradients, value=1 - second)

        def corrections(beta: float) -> list[float]:
            return [1 - beta ** float(state["step"]) if param_group["bias_correction"] else 1.0 for state in states]

        directions = foreach.div(squares, corrections(second))  # the one temporary
        foreach.sqrt_(directions)
        foreach.add_(directions, param_group["eps"])
        foreach.mul_(directions, corrections(first))
        foreach.reciprocal_(directions)
        foreach.mul_(directions, means)
        foreach.add_(directions, weights, alpha=param_group["weight_decay"])
        own_norms, direction_norms = _norms([*weights, *directions], _sharding(parameters[0])).chunk(2)
        trusts = torch.where((own_norms > 0) & (direction_norms > 0), own_norms / direction_norms, 1)
        for direction, rate in zip(directions, trusts * param_group["lr"], strict=True):
            direction.mul_(rate)
        foreach.sub_(weights, directions)
        if _sharding(parameters[0]):  # a write to its part does not count as one to a shard
            torch.autograd.graph.increment_version(parameters)


def _sharding(tensor: Any) -> tuple[Any, Any] | None:
    """A DTensor's mesh and placements, or None for any other tensor."""
    return (tensor.device_mesh, tensor.placements) if hasattr(tensor, "device_mesh") else None


def _local(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if hasattr(tensor, "device_mesh") else tensor
    return part


def _norms(parts: list[Tensor], sharding: tuple[Any, Any] | None) -> Tensor:
    """The norms of the full tensors that these are this process's parts of, from one collective for them all."""
    norms = torch.stack(foreach.norm(parts, 2, dtype=torch.promote_types(parts[0].dtype, torch.float32)))
    if sharding is None:
        return norms
    mesh, placements = sharding
    squares = norms.square()
    for axis in (axis for axis, placement in enumerate(placements) if not placement.is_replicate()):
        torch.distributed.all_reduce(squares, group=mesh.get_group(axis))
    return squares.sqrt()
