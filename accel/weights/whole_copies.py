"""Shows code that initialises a model whole tensors on the host, of which only those in use take memory.

Such code may reach any parameter from any module, so each is replaced by a stand-in, which *opens* when an op first
touches it. That closes the others: each process keeps its part of their numbers, and frees the rest.
"""

import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.backends.base.runtime import DistributedRuntime
from accel.errors import AccelError, by_rank, differ
from accel.model.tape import OVERWRITES
from accel.tensors import leaves

_METADATA = {"shape", "dtype", "device", "ndim", "requires_grad", "is_meta", "size", "dim", "numel", "__len__"}
_OWNER = "_accel_copies"


class _OtherProcessError(AccelError):
    """Another process has failed or gone astray, and all know it."""


class _Closed(nn.Parameter):
    """The class of a stand-in while it has no memory."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]
        tensors = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if name not in _METADATA and (closed := [tensor for tensor in tensors if type(tensor) is cls]):
            vars(closed[0])[_OWNER].open(tensors, is_overwritten=name in OVERWRITES and len(tensors) == 1)
        return torch_private.NO_TORCH_FUNCTION(func, types, args, kwargs or {})


class WholeCopies:
    """Stand-ins for a model's parameters. What is written to those of `targets` is kept.

    Those of `unwritten` have no numbers yet. Opening a shard gathers it, so every process must touch the same
    parameters in the same order.
    """

    def __init__(
        self,
        runtime: DistributedRuntime,
        call: str,
        model: nn.Module,
        targets: Collection[Tensor],
        unwritten: Collection[Tensor],
    ) -> None:
        self._runtime, self._call, self._targets = runtime, call, targets
        self._writes_buffers = all(param in unwritten for param in model.parameters())
        self._names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
        self._parameter_at: dict[tuple[nn.Module, str], Tensor] = {
            (module, name): param
            for module in model.modules()
            for name, param in module.named_parameters(recurse=False, remove_duplicate=False)
        }
        self._buffer_at: dict[tuple[nn.Module, str], Any] = {
            (module, name): buffer
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        }
        self._stand_ins = {param: self._make_stand_in(param) for param in self._names}
        self._originals = {stand_in: param for param, stand_in in self._stand_ins.items()}
        self._open: list[Tensor] = []
        self._unwritten = set(unwritten)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Puts the stand-ins in the model for a `with` block. If that fails on any process, all raise."""
        try:
            on_host = {buffer: buffer.to("cpu", copy=True) for buffer in self._buffer_at.values()}
            for place, parameter in self._parameter_at.items():
                torch_private.put_parameter(*place, self._stand_ins[parameter])
            for place, buffer in self._buffer_at.items():
                torch_private.put_buffer(*place, on_host[buffer])
            yield
            self._keep_results()
        except _OtherProcessError:
            raise
        except Exception as error:
            with suppress(AccelError):  # this answers the `_confirm` that the other processes are in or will come to
                self._runtime.accel_comm.poll(self._call, (None, f"{type(error).__name__}: {error}"))
            raise
        finally:
            for place, parameter in self._parameter_at.items():
                torch_private.put_parameter(*place, parameter)
            for place, buffer in self._buffer_at.items():
                torch_private.put_buffer(*place, buffer)
            for stand_in in self._originals:
                vars(stand_in).clear()  # each refers to this object, which would wait for the garbage collector
        self._confirm(None)

    def count_writes(self) -> dict[Tensor, int]:
        """For each parameter, how often its stand-in has been written to in place."""
        with torch_private.without_torch_function():
            return {param: torch_private.version(stand_in) for param, stand_in in self._stand_ins.items()}

    def overwrite(self, param: Tensor, whole: Tensor) -> None:
        """Sets a parameter's numbers, as an initialiser would."""
        self._stand_ins[param].zero_().copy_(whole)  # the first op spares a gather

    def open(self, tensors: list[Tensor], *, is_overwritten: bool) -> None:
        """Gives memory and numbers to the stand-ins among an op's `tensors`, once the others have given theirs up."""
        in_use = dict.fromkeys(tensors)
        self._open = [stand_in for stand_in in self._open if stand_in in in_use or not self._close(stand_in)]
        for stand_in in [stand_in for stand_in in in_use if type(stand_in) is _Closed]:
            parameter, dtype = self._originals[stand_in], stand_in.dtype
            if is_overwritten or parameter in self._unwritten:
                whole = torch.full(
                    parameter.shape, torch.nan if dtype.is_floating_point else 0, dtype=dtype, device="cpu"
                )
            elif self._runtime.accel_comm.is_shard(parameter):
                self._confirm(self._names[parameter])
                # Copied, as the collective may still hold its result, which `_close` would take for a view.
                whole = self._runtime.accel_sharding.full_tensor(self._call, parameter)
                whole = whole.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
            else:
                whole = parameter.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
            stand_in.__class__ = nn.Parameter  # type: ignore[assignment]
            stand_in.data = whole
            self._open.append(stand_in)

    def _confirm(self, name: str | None) -> None:
        """Raises unless all processes are about to gather this parameter, or with None, have finished."""
        try:
            reports = self._runtime.accel_comm.poll(self._call, (name, None))
        except AccelError as error:
            raise _OtherProcessError(str(error)) from error
        for ranks, (_, failure) in reports.spans():
            if failure is not None:
                raise _OtherProcessError(f"{self._call} failed on rank {ranks.start}: {failure}")
        if differ(reports.values):
            read = by_rank(report[0] for report in reports)
            raise _OtherProcessError(
                f"In {self._call} the processes read different parameters ({read}). Let fn do the same on every "
                "process."
            )

    def _make_stand_in(self, parameter: Tensor) -> Tensor:
        # Drawn in 16 bits, the numbers would not be those of a model that is built and then cast.
        is_narrow = parameter.is_floating_point() and parameter.element_size() < 4
        stand_in = _Closed(_no_memory(parameter.shape, torch.float32 if is_narrow else parameter.dtype), False)
        with torch_private.without_torch_function():
            stand_in.requires_grad = parameter.requires_grad
        vars(stand_in)[_OWNER] = self
        return stand_in

    def _close(self, stand_in: Tensor) -> bool:
        """Keeps a stand-in's numbers, and frees them unless the script still has a view. Returns whether it did."""
        parameter = self._originals[stand_in]
        self._write(parameter, stand_in.data)
        memory = weakref.ref(stand_in.untyped_storage())
        layout = stand_in.storage_offset(), stand_in.shape, stand_in.stride()
        stand_in.data = _no_memory(stand_in.shape, stand_in.dtype)
        if (storage := memory()) is not None:
            stand_in.data = stand_in.new_empty(0).set_(storage, *layout)
            return False
        stand_in.__class__ = _Closed
        return True

    def _write(self, parameter: Tensor, whole: Tensor) -> None:
        if parameter not in self._targets:
            return
        if whole.shape != parameter.shape:
            raise AccelError(
                f"{self._call} cannot change the shape of {self._names[parameter]} from {tuple(parameter.shape)} to "
                f"{tuple(whole.shape)}. Do that while building the model."
            )
        self._unwritten.discard(parameter)
        if self._runtime.accel_comm.is_shard(parameter):
            self._runtime.accel_sharding.destination(parameter).fill_from(whole)
        else:
            parameter.copy_(whole.to(parameter.dtype))

    def _keep_results(self) -> None:
        for stand_in in self._open:
            self._write(self._originals[stand_in], stand_in.data)
        for (module, name), parameter in self._parameter_at.items():
            if (current := getattr(module, name, None)) is not self._stand_ins[parameter]:
                raise AccelError(
                    f"An initialiser has replaced {self._names[parameter]}, which an optimizer may hold. Write into it "
                    "with copy_(), and tie weights while building the model."
                )
            if current.requires_grad != parameter.requires_grad:
                parameter.requires_grad_(current.requires_grad)
        if self._writes_buffers:
            for place, buffer in self._buffer_at.items():
                written = getattr(*place)
                if written is not None and written.shape == buffer.shape:
                    buffer.copy_(written)
                else:
                    self._buffer_at[place] = written if written is None else written.to(buffer.device)


def _no_memory(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)
