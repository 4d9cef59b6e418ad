"""BatchNorm over all processes, on any device. The layers keep their class, parameters and bookkeeping."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel import torch_private
from accel.peers import Peers
from accel.step.stand_in import StandIn

_CALL = "sync_batchnorm"


def sync_batch_norms(model: nn.Module, peers: Peers, *, every: bool) -> None:
    """Takes over `every` BatchNorm layer, or else only those that the script made SyncBatchNorm itself."""
    for layer in model.modules():
        if isinstance(layer, torch_private.BatchNorm if every else nn.SyncBatchNorm):
            vars(layer)["forward"] = _SyncedForward(layer, peers)


class _SyncedForward(StandIn):
    def __init__(self, layer: nn.Module, peers: Peers) -> None:
        super().__init__(layer.forward)
        self._layer, self._peers = layer, peers
        self._run = self.original
        if type(layer).forward is nn.SyncBatchNorm.forward:  # it refuses the CPU, and waits for others under no_grad
            self._run = torch_private.BatchNorm.forward.__get__(layer)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        peers = self._peers
        if peers.count == 1 or peers.closed or not (self._layer.training and torch_private.backward_may_follow()):
            return self._run(*args, **kwargs)
        peers.check(_CALL)
        with _Synced(peers):
            return self._run(*args, **kwargs)


class _Synced(TorchFunctionMode):
    """Redirects `F.batch_norm`, so that a subclass's own forward stays in force."""

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers = peers

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **kwargs or {})

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        output = self._peers.runtime.synced_batch_norm(input, weight, bias, running_mean, running_var, eps, momentum)
        if output is not None:
            return output
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, variance = self._statistics(values)
        if running_mean is not None and running_var is not None:
            # Through .data, as torch's kernel does: a recomputed checkpoint must not see these as edited.
            running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.data.lerp_((variance * count / (count - 1)).detach().to(running_var.dtype), momentum)
        per_channel = (-1, *[1] * (input.ndim - 2))
        gain = torch.rsqrt(variance + eps) * (1 if weight is None else weight)
        output = (values - mean.view(per_channel)) * gain.view(per_channel)
        return (output if bias is None else output + bias.view(per_channel)).to(input.dtype)

    def _statistics(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Pooled from each process's own mean and variance, which loses less than summing squares."""
        axes = [0, *range(2, values.ndim)]
        size = values.numel() // values.shape[1]
        variance, mean = torch.var_mean(values, axes, correction=0) if size else (values.sum(axes),) * 2
        mine = torch.stack([torch.full_like(mean, size), mean, variance])
        rank, count = self._peers.rank, self._peers.count
        table = _all_sum(F.pad(mine[None], (0, 0, 0, 0, rank, count - rank - 1)), self._peers)
        sizes, means, variances = table.unbind(1)
        shares = sizes / sizes.sum(0)
        pooled_mean = (shares * means).sum(0)
        return sizes.sum(0), pooled_mean, (shares * (variances + (means - pooled_mean) ** 2)).sum(0)


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, peers: Peers) -> Tensor:
        ctx.peers = peers
        total = tensor.clone()
        peers.runtime.all_sum(_CALL, [total])
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _all_sum(gradient, ctx.peers), None


_all_sum: Callable[[Tensor, Peers], Tensor] = _AllSum.apply
