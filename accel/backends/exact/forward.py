"""What `bitwise` asks of a model, and how it makes a forward build the same graph on every backend."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.comm.communicator import Communicator
from accel.data.batch_state import BatchState
from accel.errors import AccelError, first_few
from accel.model.blocks import has_forward, outermost_with_forward
from accel.model.buffers import Statistics
from accel.patching import MethodPatch, patches


def check_layers(models: Sequence[nn.Module]) -> None:
    """Raises for a layer whose result would depend on the split."""
    for layer in (layer for model in models for layer in model.modules()):
        if isinstance(layer, nn.SyncBatchNorm):
            raise AccelError(
                "bitwise cannot work with SyncBatchNorm, whose statistics depend on the process count. Use BatchNorm."
            )
        if torch_private.is_compiled(layer):
            raise AccelError(
                "bitwise cannot work with torch.compile, which picks kernels by timing. Remove one of them."
            )
        if getattr(layer, "max_norm", None) and isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            raise AccelError(
                "bitwise cannot work with an embedding's max_norm, which changes the rows that one process looks up. "
                "Renormalise all rows after each update instead."
            )


def patch_modules(model: nn.Module, comm: Communicator, batch_state: BatchState) -> None:
    for module in model.modules():
        if has_forward(module) and next(module.parameters(), None) is not None:
            patches.install(_InputViewsPatch(module))
    for module in outermost_with_forward(model):
        if any(not isinstance(watched, Statistics) for watched in batch_state.buffers.of(module)):
            patches.install(_BufferCheckPatch(module, comm, batch_state))


class _InputViewsPatch(MethodPatch):
    """Passes a view of each input, so that its gradients from inside the module are added up before any others.

    FSDP does that to the modules that it gathers for, and (a + b) + c need not be a + (b + c).
    """

    method = "forward"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.original(*args, **kwargs)
        distinct = {id(arg): arg for arg in (*args, *kwargs.values()) if _has_dense_graph(arg)}
        views = {key: arg.view_as(arg) for key, arg in distinct.items()}
        named = {name: views.get(id(arg), arg) for name, arg in kwargs.items()}
        return self.original(*(views.get(id(arg), arg) for arg in args), **named)


class _BufferCheckPatch(MethodPatch):
    """Raises if a forward on a batch writes to a saved buffer, which then has seen only that process's batches."""

    method = "forward"

    def __init__(self, module: nn.Module, comm: Communicator, batch_state: BatchState) -> None:
        super().__init__(module)
        self._comm, self._batch_state = comm, batch_state
        self._watched = [watched for watched in batch_state.buffers.of(module) if not isinstance(watched, Statistics)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._comm.is_closed or self._batch_state.batch is None:
            return self.original(*args, **kwargs)
        before = self._batch_state.buffers.look(self._watched)
        output = self.original(*args, **kwargs)
        looks = zip(self._watched, before, self._batch_state.buffers.look(self._watched), strict=True)
        if changed := [watched.path for watched, then, now in looks if then != now]:
            raise AccelError(
                f"bitwise cannot work with a forward that writes to {first_few(changed)}, as each process sees other "
                "batches. Update such a buffer after optimizer_step(), alike on all; give a cache persistent=False."
            )
        return output


def _has_dense_graph(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.layout == torch.strided and not value.is_nested
