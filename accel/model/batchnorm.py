"""BatchNorm over all processes, on any device. The layers keep their class, parameters and bookkeeping."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel import torch_private
from accel.backends.base.device import LocalRuntime
from accel.comm.communicator import Communicator
from accel.config import Config
from accel.data.batch_state import BatchState, JointPart
from accel.patching import MethodPatch, patches

_CALL = "sync_batchnorm"
# By their keys, since an operator takes only numbers and tensors.
_COMMUNICATORS: "weakref.WeakValueDictionary[int, Communicator]" = weakref.WeakValueDictionary()


def patch_batch_norms(
    model: nn.Module, runtime: LocalRuntime, comm: Communicator, batch_state: BatchState, *, sync_all: bool
) -> None:
    """Patches the layers that are to be synced, and on a device whose own BatchNorm is not exact, all."""
    for layer in model.modules():
        if isinstance(layer, torch_private.BatchNorm):
            is_synced = sync_all or isinstance(layer, nn.SyncBatchNorm)
            if is_synced or not runtime.accel_has_exact_batch_norm:
                patches.install(_BatchNormPatch(layer, runtime, comm, batch_state, is_synced))


def has_synced_norms(models: Sequence[nn.Module], config: Config) -> bool:
    kind = torch_private.BatchNorm if config.sync_batchnorm else nn.SyncBatchNorm
    return any(isinstance(layer, kind) for model in models for layer in model.modules())


class _BatchNormPatch(MethodPatch):
    method = "forward"

    def __init__(
        self, layer: nn.Module, runtime: LocalRuntime, comm: Communicator, batch_state: BatchState, is_synced: bool
    ) -> None:
        super().__init__(layer)
        self._runtime, self._comm, self._batch_state = runtime, comm, batch_state
        self._has_others = is_synced and comm.topology.data_size > 1
        if self._has_others:
            _define_all_reduce()
            _COMMUNICATORS[comm.key] = comm
        self._run = self.original
        if type(layer).forward is nn.SyncBatchNorm.forward:  # it refuses the CPU, and waits for others under no_grad
            self._run = torch_private.BatchNorm.forward.__get__(layer)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        comm, batch = self._comm, self._batch_state.batch
        lacks_rows = self._has_others and self._batch_state.joint_part is not JointPart.LOSS
        syncs = lacks_rows and not comm.is_closed and torch_private.backward_may_follow()
        if not self.owner.training or (self._runtime.accel_has_exact_batch_norm and not syncs):
            return self._run(*args, **kwargs)
        if syncs:
            comm.check_usable(_CALL)
        is_filler = syncs and batch is not None and batch.is_filler
        with _OwnBatchNorm(self._runtime, comm if syncs else None, is_filler=is_filler):
            return self._run(*args, **kwargs)


class _OwnBatchNorm(TorchFunctionMode):
    """Replaces only `F.batch_norm`, so that a subclass's own forward stays in force."""

    def __init__(self, runtime: LocalRuntime, comm: Communicator | None, *, is_filler: bool) -> None:
        super().__init__()
        self._runtime, self._comm = runtime, comm
        self._is_filler = is_filler  # its gradients are dropped, so it must stay out of the others' statistics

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
        if self._comm is not None:
            counted = input[:0] if self._is_filler else input
            output = self._run_kernel(self._comm, counted, weight, bias, running_mean, running_var, eps, momentum)
            if output is not None:  # a filler's backward must still pass through the kernel's collective
                return input * 0 + output.sum() if self._is_filler else output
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

    def _run_kernel(self, comm: Communicator, *arguments: Any) -> Tensor | None:
        if torch.compiler.is_compiling():
            return self._runtime.accel_synced_batch_norm(*arguments)
        with comm.survival.outliving(), comm.transport.watch(_CALL):
            return self._runtime.accel_synced_batch_norm(*arguments)
        return None

    def _statistics(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The count, mean and variance, pooled from each process's own, which loses less than summing squares."""
        axes = [0, *range(2, values.ndim)]
        size = values.numel() // values.shape[1]
        variance, mean = torch.var_mean(values, axes, correction=0) if size else (values.sum(axes),) * 2
        table = torch.stack([torch.full_like(mean, 0 if self._is_filler else size), mean, variance])[None]
        if self._comm is not None:
            rank, count = self._comm.topology.data_rank, self._comm.topology.data_size
            table = torch.ops.accel.all_reduce(F.pad(table, (0, 0, 0, 0, rank, count - rank - 1)), self._comm.key)
        sizes, means, variances = table.unbind(1)
        shares = sizes / sizes.sum(0)
        pooled_mean = (shares * means).sum(0)
        return sizes.sum(0), pooled_mean, (shares * (variances + (means - pooled_mean) ** 2)).sum(0)


@functools.cache
def _define_all_reduce() -> None:
    """Defines the sum over processes as an operator, which `torch.compile` keeps inside its graph."""

    @torch.library.custom_op("accel::all_reduce", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
    def all_reduce(tensor: Tensor, comm: int) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        _COMMUNICATORS[comm].sum_over_data_ranks(_CALL, [total])
        return total

    all_reduce.register_fake(lambda tensor, comm: tensor.new_empty(tensor.shape))
    all_reduce.register_autograd(
        lambda ctx, gradient: (all_reduce(gradient, ctx.comm), None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "comm", inputs[1]),
    )
