"""The models' saved buffers: keeps them alike between processes, and remembers what a window found in them."""

import functools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.comm.communicator import Communicator
from accel.replicas import named_buffers
from accel.tensors import by_dtype
from accel.torch_private import foreach

_STATISTICS, _COUNTER = ("running_mean", "running_var"), "num_batches_tracked"
_SMALL = 2**20  # bytes. A larger buffer gets a copy only once it has been written, since most are constants


class _Copy(NamedTuple):
    """A buffer's earlier values, inside a flat tensor that one launch has filled with many."""

    flat: Tensor
    start: int
    shape: torch.Size

    def view(self) -> Tensor:
        return self.flat[self.start : self.start + self.shape.numel()].view(self.shape)


class Watched:
    """One buffer, whose writes are noticed."""

    def __init__(self, path: str, module: nn.Module, names: Sequence[str]) -> None:
        self.path, self.module, self.names = path, module, names
        self.can_hide_writes = False  # through `.data`, on memory that cannot be watched
        self._stamp: object = None
        self._memory: Tensor | None = None
        self.settle()

    def tensors(self) -> list[Tensor]:
        return [tensor for name in self.names if (tensor := torch_private.get_buffer(self.module, name)) is not None]

    def is_written(self) -> bool:
        """Whether it has been written to or replaced since `settle`."""
        is_touched = self._memory is not None and not torch_private.is_memory_untouched(self._memory)
        return is_touched or self.has_new_version()

    def has_new_version(self) -> bool:
        return self._stamp != self._read_stamp()

    def settle(self) -> None:
        self._stamp, self._memory = self._read_stamp(), None
        for tensor in self.tensors():
            if type(tensor) is Tensor and tensor.layout == torch.strided and tensor.numel():
                self.can_hide_writes = not torch_private.watch_memory(tensor)
                self._memory = None if self.can_hide_writes else tensor

    def _read_stamp(self) -> object:
        return [(id(tensor), torch_private.version(tensor)) for tensor in self.tensors()]


class _Statistics(Watched):
    """A norm's running mean and variance. BatchNorm's kernel leaves no trace in them, but its counter does."""

    def settle(self) -> None:
        self._stamp = self._read_stamp()

    def versions(self) -> tuple[int, int]:
        """Counts the writes to the mean other than that kernel's, and the forwards."""
        mean, counter = (torch_private.get_buffer(self.module, name) for name in (_STATISTICS[0], _COUNTER))
        return 0 if mean is None else torch_private.version(mean), 0 if counter is None else torch_private.version(
            counter
        )

    def _read_stamp(self) -> object:
        return id(torch_private.get_buffer(self.module, _STATISTICS[0])), self.versions()


def _find_watched(models: Sequence[nn.Module]) -> list[Watched]:
    """The buffers that the models' `state_dict` has, in the same order on every process. That leaves out caches."""
    saved = {id(buffer) for buffer in named_buffers(models, saved_only=True).values()}
    found: list[Watched] = []
    for path, module in (item for model in models for item in model.named_modules()):
        is_norm = isinstance(module, torch_private.RunningNorm)
        for name, buffer in module.named_buffers(recurse=False):
            if is_norm and name == _STATISTICS[0]:
                found.append(_Statistics(path, module, _STATISTICS))
            elif id(buffer) in saved and not (is_norm and name in (*_STATISTICS, _COUNTER)):
                found.append(Watched(f"{path}.{name}".lstrip("."), module, [name]))
    return found


def is_statistics(watched: Watched) -> bool:
    return isinstance(watched, _Statistics)


class Buffers:
    """The buffers of all models that are set up. A set of them is a number, with a bit for each.

    As a window closes, running statistics become the mean of the processes', by their samples. Any other buffer that
    was written is then *due*: it follows rank 0's before the next forward, as under torch's DDP.
    """

    def __init__(self, comm: Communicator, *, are_batch_norms_synced: bool, is_bitwise: bool) -> None:
        self._comm, self._are_batch_norms_synced, self._is_bitwise = comm, are_batch_norms_synced, is_bitwise
        self.close()

    def close(self) -> None:
        self.due = 0
        self._models: list[nn.Module] = []
        self._watched: list[Watched] = []
        self._unshared = self._uncopied = 0  # written since the processes last had them alike, and since `keep`
        self._copies: dict[int, tuple[list[_Copy], tuple[int, int] | None]] = {}  # and a norm's versions then
        self._pooled: dict[int, list[_Copy]] = {}  # copies that pooling has left, for the next `keep`

    def watch(self, models: Sequence[nn.Module]) -> None:
        self._models += models
        known = {(watched.module, watched.names[0]) for watched in self._watched}
        for watched in _find_watched(models):
            if (watched.module, watched.names[0]) not in known:
                is_small = sum(tensor.numel() * tensor.element_size() for tensor in watched.tensors()) <= _SMALL
                self._uncopied |= is_small << len(self._watched)
                self._watched.append(watched)

    def of(self, module: nn.Module) -> list[Watched]:
        """Those of a module and its children."""
        modules = set(module.modules())
        return [watched for watched in self._watched if watched.module in modules]

    def note_load(self, models: Sequence[nn.Module]) -> None:
        """Notes that all processes have been given the same values for these models."""
        modules = {module for model in models for module in model.modules()}
        for number, watched in enumerate(self._watched):
            if watched.module in modules:
                watched.settle()
                self._uncopied |= (number in self._copies) << number
                self._unshared, self.due = self._unshared & ~(1 << number), self.due & ~(1 << number)
                self._pooled.pop(number, None)

    # Between processes

    def offer(self) -> int:
        """For an update's report: the buffers that this process has written, but for norms that are not training."""
        self.notice_writes()
        offered = self._unshared
        for number, watched in enumerate(self._watched):
            if is_statistics(watched) and not watched.module.training:
                offered &= ~(1 << number)
            offered |= watched.can_hide_writes << number
        return offered

    def share(self, call: str, offers: Sequence[tuple[int, int]]) -> None:
        """Takes every process's `offer`, with its window's samples."""
        self.catch_up(call)  # if training has gone past the model's own forward
        written = _union(offered for offered, _ in offers)
        self._pool(call, self._comm.topology.per_data_rank(offers), is_rare=False)
        self.due = sum(1 << number for number, watched in self._among(written) if not is_statistics(watched))
        self._unshared &= ~written

    def catch_up(self, call: str) -> None:
        """Gives every process rank 0's values of the buffers that are due. Every process must call it, if any are."""
        if self.due:
            due, self.due = [*self._among(self.due)], 0
            self.notice_writes()
            named = {f"{watched.path} ({number})": tensor for number, watched in due for tensor in watched.tensors()}
            self._comm.broadcast_tensors(call, named)
            for number, watched in due:
                watched.settle()
                self._unshared &= ~(1 << number)

    def align(self, call: str) -> None:
        """Makes all saved buffers alike now. Every process must call it."""
        if self._comm.world_size == 1:
            return self._comm.check_usable(call)
        self.notice_writes()
        offers = self._comm.all_gather_object(call, (self._unshared, 1))
        self._pool(call, self._comm.topology.per_data_rank(offers), is_rare=True)
        self._comm.broadcast_tensors(call, named_buffers(self._models, saved_only=True))
        for watched in self._watched:
            watched.settle()
        self.due = self._unshared = 0

    @torch.no_grad()
    def _pool(self, call: str, offers: Sequence[tuple[int, int]], *, is_rare: bool) -> None:
        """Takes the mean of each norm's statistics over the processes that offer them. It `is_rare` outside updates."""
        samples: Counter[int] = Counter()
        for offered, count in offers:
            samples[offered] += count
        norms = {number: watched for number, watched in self._among(_union(samples)) if self._is_pooled(watched)}
        if len(offers) == 1 or not norms:
            return
        rank, shares = self._comm.topology.data_rank, {}
        for number, watched in norms.items():
            total = sum(count for offered, count in samples.items() if offered >> number & 1)
            share = (offers[rank][0] >> number & 1) * offers[rank][1] / total if total else float(rank == 0)
            shares.update(dict.fromkeys(watched.tensors(), share))
        copies = _pack(list(shares))
        for alike in by_dtype(shares):
            flat = copies[alike[0]].flat
            # In fp64, statistics that were only loaded, and so are the same on all, stay as they are to the last bit.
            terms = flat.cpu().double() if is_rare else flat.to(torch.promote_types(flat.dtype, torch.float32))
            is_even = len({shares[tensor] for tensor in alike}) == 1
            parts = [terms] if is_even else terms.split([tensor.numel() for tensor in alike])
            for part, tensor in zip(parts, alike, strict=False):
                part.mul_(shares[tensor]) if shares[tensor] else part.zero_()  # a batch that is left out may be NaN
            self._comm.sum_over_data_ranks(call, [terms])
            if terms is not flat:
                flat.copy_(terms.to(flat.dtype))
            # Through .data, so that a graph which saved a buffer can still run backward.
            foreach.copy_([tensor.data for tensor in alike], flat.split([tensor.numel() for tensor in alike]))
        for number, watched in norms.items():
            self._pooled[number] = [copies[tensor] for tensor in watched.tensors()]
            self._uncopied |= 1 << number

    def _is_pooled(self, watched: Watched) -> bool:
        """With `bitwise`, or in a synced layer, the statistics have taken in all processes' batches already."""
        synced = torch_private.BatchNorm if self._are_batch_norms_synced else nn.SyncBatchNorm
        return is_statistics(watched) and not (self._is_bitwise or isinstance(watched.module, synced))

    # For a save inside a window

    def keep(self) -> None:
        """Remembers the values as a window begins, with a launch for each dtype among those that have changed."""
        self.notice_writes()
        if not self._uncopied:
            return
        changed = dict(self._among(self._uncopied))
        unpacked = (watched for number, watched in changed.items() if number not in self._pooled)
        copies = _pack([tensor for watched in unpacked for tensor in watched.tensors() if _is_plain(tensor)])
        for number, watched in changed.items():
            own = self._pooled.get(number) or [copies[tensor] for tensor in watched.tensors() if tensor in copies]
            self._copies[number] = own, watched.versions() if isinstance(watched, _Statistics) else None
        self._uncopied, self._pooled = 0, {}

    def has_new_values(self, watched: Watched) -> bool:
        """As `is_written`, but a kernel that only asked for the buffer's memory is told apart, with a wait."""
        if not watched.is_written() or watched.has_new_version():
            return watched.is_written()
        copies = self._copies.get(self._watched.index(watched), [[]])[0]
        pairs = zip(copies, watched.tensors(), strict=False)
        return not all(torch.allclose(copy.view(), tensor, 0, 0, equal_nan=True) for copy, tensor in pairs)

    def find_lost(self) -> list[str]:
        """The paths of the buffers that have been written since `keep`, and have no copy."""
        self.notice_writes()
        return [watched.path for number, watched in self._among(self._uncopied) if not self._copies.get(number, [0])[0]]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside the block, the models have the values from `keep`, in other tensors than their own."""
        earlier: dict[tuple[nn.Module, str], Tensor] = {}
        for number, watched in self._among(self._uncopied):
            (copies, then), module = self._copies[number], watched.module
            if isinstance(watched, _Statistics) and then is not None:
                now = watched.versions()
                if now[0] != then[0] and isinstance(module, torch_private.BatchNorm):
                    continue  # the script has loaded or reset them
                if (counter := torch_private.get_buffer(module, _COUNTER)) is not None:
                    earlier[module, _COUNTER] = counter - (now[1] - then[1])
            earlier |= {(module, name): copy.view().clone() for name, copy in zip(watched.names, copies, strict=True)}
        own = {place: torch_private.get_buffer(*place) for place in earlier}
        try:
            for place, tensor in earlier.items():
                torch_private.put_buffer(*place, tensor)
            yield
        finally:
            for place, buffer in own.items():
                torch_private.put_buffer(*place, buffer)

    def notice_writes(self) -> None:
        for number, watched in enumerate(self._watched):
            if watched.is_written():
                watched.settle()
                self._unshared, self._uncopied = self._unshared | 1 << number, self._uncopied | 1 << number
                self._pooled.pop(number, None)

    def _among(self, bits: int) -> Iterator[tuple[int, Watched]]:
        return ((number, watched) for number, watched in enumerate(self._watched) if bits >> number & 1)


@torch.no_grad()
def _pack(tensors: Sequence[Tensor]) -> dict[Tensor, _Copy]:
    copies = {}
    for alike in by_dtype(dict.fromkeys(tensors)):
        flat, start = torch.cat([tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in alike]), 0
        for tensor in alike:
            copies[tensor], start = _Copy(flat, start, tensor.shape), start + tensor.numel()
    return copies


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
