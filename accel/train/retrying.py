"""`retry_on_oom`: runs a window again, in less memory, after any process has run out of it."""

import gc
import re
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from enum import Enum
from types import TracebackType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel import host_memory, torch_private
from accel.backends.base.gradients import nodes_behind
from accel.comm.by_rank import Terms
from accel.data.batch_state import Mark
from accel.errors import OUT_OF_MEMORY, AccelError, OutOfMemoryError, RetryWantedError, first_few
from accel.model.batchnorm import has_synced_norms
from accel.model.offloading import Offloader
from accel.model.recompute import can_checkpoint, checkpointing
from accel.tensors import leaves
from accel.train.group import Shared
from accel.train.routing import Routing

# Only a GPU's allocator raises an error of its own type. These are the host's, and those of libraries on the device.
_NO_KERNEL = "could not create a primitive"  # oneDNN's
_NO_MEMORY = re.compile(rf"DefaultCPUAllocator|bad_alloc|{_NO_KERNEL}$|_ALLOC_FAILED|error: out of memory")
_FIX = (
    "If that grows with the batch, lower the loader's batch size, and keep the update's with global_batch_size. For "
    "the weights and their state, use backend: fsdp or a 16-bit precision."
)
_FIX_FOR_ONEDNN = (
    "Once oneDNN has lacked the memory to compile a kernel for the CPU, it compiles none again in that thread. Start "
    "again with more memory, or with `torch.backends.mkldnn.enabled = False` at the top of the script."
)
_SOON = 10  # windows at full speed, within which another failure is taken to be the rule
_GROWTH, _LONGEST = 4, 1024  # of the stretch of windows that then save memory from their start


class Saving(Enum):
    """The ways to do with less memory, in the order in which they are tried. Each value ends a sentence."""

    CHECKPOINTING = "with activation checkpointing"
    BOTH = "with activation checkpointing, and its saved tensors in {}"
    OFFLOADING = "with its saved tensors in {}"  # a block that is run again keeps all of its own


class _Retry(NamedTuple):
    """A window that is being run again."""

    closed_windows: int  # as it began
    update: int
    ranks: str  # that ran out of memory


class MemoryRetry:
    """The context manager around a loop's body. All processes have the same state."""

    def __init__(self, shared: Shared, routing: Routing, models: Sequence[nn.Module]) -> None:
        self._shared, self._routing, self._models = shared, routing, models
        self._runtime, self._comm, self._batches = shared.runtime, shared.runtime.accel_comm, shared.batch_state
        self._offloader, self._is_on_cpu = Offloader(self._runtime.device), self._runtime.device.type == "cpu"
        self._saving: Saving | None = None
        self._retry: _Retry | None = None
        self._windows_left = self._stretch = 0  # that are to save memory: from now on, and since the latest failure
        self._windows_at_full_speed = _SOON
        self._scope = ExitStack()
        self._closed_windows = self._first_node = 0  # as the block began

    def __enter__(self) -> None:
        batches = self._batches
        if batches.batch is None or batches.is_loop_left or self._comm.may_retry:
            raise AccelError(
                "retry_on_oom() goes once around the body of a loop over a training loader from set_up_loader(), "
                "which can give the batches again."
            )
        self._closed_windows, self._first_node = batches.closed_windows, torch_private.next_node_number()
        if self._is_on_cpu and (self._saving is not None or host_memory.is_limited()):
            self._scope.enter_context(host_memory.reserving())  # freeing a failed pass takes memory itself
            # The holes that such a pass leaves in the heap would take the retry's room.
            self._scope.enter_context(host_memory.returning_freed_blocks())
        if self._saving in (Saving.CHECKPOINTING, Saving.BOTH):
            self._scope.enter_context(checkpointing(self._models, self._runtime, self._runtime.config.fsdp_blocks))
        if self._saving in (Saving.BOTH, Saving.OFFLOADING):
            self._scope.enter_context(self._offloader.offloading())
        self._comm.may_retry = True

    def __exit__(self, _: object, error: BaseException | None, frames: TracebackType | None) -> bool:
        self._comm.may_retry = False
        self._scope.close()
        if self._batches.closed_windows != self._closed_windows:
            self._end_window()
        if error is None or not (isinstance(error, RetryWantedError) or _is_out_of_memory(error)):
            return False
        failure = None if isinstance(error, RetryWantedError) else self._describe(error, frames)
        if failure is not None and (obstacle := self._find_obstacle()):
            raise OutOfMemoryError(f"Memory ran out {obstacle} {failure}") from error
        self._free_graphs(error)
        self._agree_to_retry(failure, error)
        return True

    def _end_window(self) -> None:
        if self._retry is not None and self._comm.rank == 0:
            later = f", as will the next {self._stretch - 1}, since it keeps happening" if self._stretch > 1 else ""
            message = "accel: update %d ran out of memory on rank %s, and has run again %s%s"
            self._shared.logger.warning(message, self._retry.update, self._retry.ranks, self._in_words(), later)
        self._retry, self._windows_left = None, self._windows_left - 1
        self._windows_at_full_speed = 0 if self._saving else self._windows_at_full_speed + 1
        if self._windows_left <= 0:
            self._saving = None

    def _agree_to_retry(self, failure: str | None, error: BaseException) -> None:
        comm, batches = self._comm, self._batches
        if failure is not None:
            with suppress(RetryWantedError):  # this reaches the others in whatever call they make next
                comm.barrier(OUT_OF_MEMORY)
        has_stepped = batches.mark is None or batches.mark.closed_windows != batches.closed_windows
        lost = "" if has_stepped else first_few(batches.buffers.find_lost())
        least = Terms(least=None if failure is None else (comm.rank, failure))
        answers = comm.poll(f"retry_on_oom() after {OUT_OF_MEMORY}", (failure is not None, has_stepped, lost), least)
        if comm.survival.has_lost:
            return None
        ranks, failure = first_few([*map(str, answers.ranks_where(lambda answer: answer[0]))]), answers.total.least[1]
        update = max((group.index for group in self._shared.groups), default=0) + 1
        start = f"Update {update} ran out of memory on rank {ranks}"
        if any(has_stepped for _, has_stepped, _ in answers.values):
            raise OutOfMemoryError(f"{start}, and cannot run again, as one step on its batches is made. {failure}")
        if lost := max(lost for _, _, lost in answers.values):
            raise OutOfMemoryError(f"{start}, and cannot run again, as it has written to {lost}. {failure}")
        assert batches.mark is not None
        self._rewind(batches.mark)
        if (saving := self._next_saving()) is None:
            tried, self._saving, self._retry = self._in_words(), None, None
            raise OutOfMemoryError(f"{start}, even {tried}. {failure}") from error
        if self._saving is None:
            is_the_rule = self._windows_at_full_speed < _SOON
            self._stretch = self._windows_left = min(_GROWTH * self._stretch, _LONGEST) if is_the_rule else 1
        self._saving, self._retry = saving, _Retry(batches.closed_windows, update, ranks)
        return None

    def _rewind(self, mark: Mark) -> None:
        """Puts all that accel knows of back as the window began. The loaders follow at their next fetch."""
        for group in self._routing.open_updates():
            group.schedulers.rewind(mark)
            group.engine.abort_backward()
            group.abandon_window()
            group.engine.load_state_dict(group.engine.state_dict())  # as a resume would, it starts alike on all
        self._shared.running_statistics.discard()
        self._batches.rewind(mark)

    def _next_saving(self) -> Saving | None:
        ways = [*Saving] if can_checkpoint(self._models, self._runtime.config) else [Saving.OFFLOADING]
        later = ways[ways.index(self._saving) + 1 :] if self._saving in ways else ways
        return later[0] if later else None

    def _in_words(self) -> str:
        assert self._saving is not None
        return self._saving.value.format("a temporary file" if self._is_on_cpu else "host memory")

    def _find_obstacle(self) -> str | None:
        """Why this process cannot even ask the others for a retry, as the end of a sentence."""
        batches, config, topology = self._batches, self._runtime.config, self._comm.topology
        if batches.mark is None or batches.mark.closed_windows != batches.closed_windows:
            return "after an optimizer's step on this batch, so the update cannot run again."
        if any(group.has_failed_in_update() for group in self._routing.open_updates()):
            return "in the sum of the gradients or the optimizer's step, where activations take none."
        if self._runtime.accel_compiles_every_step:
            return "in a graph that the device runs as a whole, so the update cannot run again."
        keys = {
            "tensor_parallel": topology.tensor_size > 1,
            "find_unused_parameters: false on fsdp": topology.is_sharded and not config.find_unused_parameters,
            "synced BatchNorm": topology.data_size > 1 and has_synced_norms(self._models, config),
        }
        for key in filter(keys.get, keys):
            return f"with {key}, in whose collectives no process can be told to run the update again."
        return None

    def _free_graphs(self, error: BaseException) -> None:
        """The script's own variables, such as `loss`, keep the failed pass's activations until it sets them anew."""
        traceback.clear_frames(error.__traceback__)
        gc.collect()
        with torch_private.without_torch_function():
            found = (value for value in gc.get_objects() if issubclass(type(value), Tensor))
            roots = [tensor for tensor in found if tensor.grad_fn is not None]
            for node in nodes_behind(roots):
                torch_private.free_saved_tensors(node, since=self._first_node)
        torch_private.free_checkpointed_inputs(gc.get_objects())
        host_memory.trim()

    def _describe(self, error: BaseException, frames: TracebackType | None) -> str:
        """What took the memory, and the fix."""
        groups, batch = self._shared.groups, self._batches.batch
        weights = dict.fromkeys(param for model in self._models for param in model.parameters())
        states = [list(optimizer.state.values()) for group in groups for optimizer in group.optimizers]
        sizes = {
            "the weights take": _size_of([*weights]),
            "their gradients": _size_of([param for param in weights if param.requires_grad]),
            "the optimizer's state": _size_of(states),
            "the batch": _size_of(batch and batch.data),
        }
        if self._saving in (Saving.BOTH, Saving.OFFLOADING):
            sizes["the activations, which were moved out,"] = self._offloader.size
        shown = ", ".join(f"{name} {size / 2**20:,.1f} MiB" for name, size in sizes.items())
        *_, place = traceback.extract_tb(frames) or [None]
        where = f" in {place.name}() at {place.filename}:{place.lineno}" if place else ""
        cause = str(error).partition("\n")[0][:400].rstrip(".") or type(error).__name__
        fix = _FIX_FOR_ONEDNN if cause == _NO_KERNEL and self._retry is not None else _FIX
        return f"On rank {self._comm.rank} {shown}. What did not fit beside those was asked for{where}: {cause}. {fix}"


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, AccelError):
        return False
    is_from_library = isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None
    return is_from_library or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _size_of(value: object) -> int:
    with torch_private.without_torch_function():
        parts = (torch_private.local_part(leaf) for leaf in leaves(value) if isinstance(leaf, Tensor))
        return sum(part.numel() * part.element_size() for part in parts)
