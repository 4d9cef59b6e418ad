"""The models' saved buffers: keeps them alike between processes, and remembers what a window found in them."""

import functools
import operator
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.backends.base.device import LocalRuntime
from accel.comm.by_rank import ByRank, Terms
from accel.comm.communicator import Communicator
from accel.model.replicas import UPDATES_BETWEEN_CHECKS, named_buffers
from accel.tensors import as_bytes, by_dtype, size_in_bytes
from accel.torch_private import foreach

# Copies many small tensors, or takes their mean over the processes, with a few launches for all of them.


class Copy(NamedTuple):
    """A buffer's earlier values, inside a flat tensor that one launch has filled with many."""

    flat: Tensor
    start: int
    shape: torch.Size

    def view(self) -> Tensor:
        return self.flat[self.start : self.start + self.shape.numel()].view(self.shape)


@torch.no_grad()
def pack(tensors: Sequence[Tensor]) -> dict[Tensor, Copy]:
    copies = {}
    for alike in by_dtype(dict.fromkeys(tensors)):
        flat, start = torch.cat([tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in alike]), 0
        for tensor in alike:
            copies[tensor], start = Copy(flat, start, tensor.shape), start + tensor.numel()
    return copies


@torch.no_grad()
def pool(comm: Communicator, call: str, shares: Mapping[Tensor, float], *, in_fp64: bool) -> dict[Tensor, Copy]:
    """Sets each 1-D tensor to the sum over the processes of its values times its share. Returns copies of the result.

    `in_fp64`, which goes through the host, leaves values that are the same on all as they are, to the last bit.
    """
    copies = pack(list(shares))
    for alike in by_dtype(shares):
        flat, sizes = copies[alike[0]].flat, [tensor.numel() for tensor in alike]
        terms = flat.cpu().double() if in_fp64 else flat.to(torch.promote_types(flat.dtype, torch.float32))
        is_even = len({shares[tensor] for tensor in alike}) == 1
        for part, tensor in zip([terms] if is_even else terms.split(sizes), alike, strict=False):
            if shares[tensor]:
                part.mul_(shares[tensor])
            else:  # a batch that is left out may have made them NaN
                part.zero_()
        comm.sum_over_data_ranks(call, [terms])
        if comm.is_cut_off():
            return pack(list(shares))
        if terms is not flat:
            flat.copy_(terms.to(flat.dtype))
        # Through .data, so that a graph which saved a buffer can still run backward.
        foreach.copy_([tensor.data for tensor in alike], flat.split(sizes))
    return copies


# Notices writes to a buffer: by its version, and for those through `.data`, which leave that alone, by its numbers.

STATISTICS, COUNTER = ("running_mean", "running_var"), "num_batches_tracked"
_SMALL = 2**20  # bytes. Most larger buffers are constants, such as an attention mask


class Watched:
    """One buffer, whose writes are noticed."""

    def __init__(self, path: str, module: nn.Module, names: Sequence[str]) -> None:
        self.path, self.module, self.names = path, module, names
        self.hides_writes = False  # it has been seen to change with no new version, and so may at any time
        self.digest: object = None  # of its numbers, if that was taken since its version last changed
        self.settle()

    def tensors(self) -> list[Tensor]:
        return [tensor for name in self.names if (tensor := torch_private.get_buffer(self.module, name)) is not None]

    def is_small(self) -> bool:
        return sum(map(size_in_bytes, self.tensors())) <= _SMALL

    def is_cheap_to_read(self) -> bool:
        return all(tensor.is_cpu for tensor in self.tensors()) and self.is_small()

    def has_new_version(self) -> bool:
        """Whether it has been replaced, or written in the usual way, since `settle`."""
        return self._stamp != self.read_stamp()

    def settle(self) -> None:
        self._stamp, self.digest = self.read_stamp(), None

    def read_stamp(self) -> object:
        return [(id(tensor), torch_private.version(tensor)) for tensor in self.tensors()]


class Statistics(Watched):
    """A norm's running mean and variance. BatchNorm's kernel leaves no trace in them, but its counter does."""

    def versions(self) -> tuple[int, int]:
        """Counts the writes to the mean other than that kernel's, and the forwards."""
        mean, counter = (torch_private.get_buffer(self.module, name) for name in (STATISTICS[0], COUNTER))
        return 0 if mean is None else torch_private.version(mean), 0 if counter is None else torch_private.version(
            counter
        )

    def read_stamp(self) -> object:
        return id(torch_private.get_buffer(self.module, STATISTICS[0])), self.versions()


def find_watched(models: Sequence[nn.Module]) -> list[Watched]:
    """The buffers that the models' `state_dict` has, in the same order on every process. That leaves out caches."""
    saved = {id(buffer) for buffer in named_buffers(models, saved_only=True).values()}
    found: list[Watched] = []
    for path, module in (item for model in models for item in model.named_modules()):
        is_norm = isinstance(module, torch_private.RunningNorm)
        for name, buffer in module.named_buffers(recurse=False):
            if is_norm and name == STATISTICS[0]:
                found.append(Statistics(path, module, STATISTICS))
            elif id(buffer) in saved and not (is_norm and name in (*STATISTICS, COUNTER)):
                found.append(Watched(f"{path}.{name}".lstrip("."), module, [name]))
    return found


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized


@torch.no_grad()
def read_digests(buffers: Sequence[Watched], runtime: LocalRuntime) -> list[object]:
    """What stands for each buffer's numbers. For any on a device, that takes one wait in all."""
    tensors = [[tensor for tensor in watched.tensors() if is_plain(tensor)] for watched in buffers]
    on_device = [
        tensor.abs() if tensor.is_complex() else tensor for own in tensors for tensor in own if not tensor.is_cpu
    ]
    halves = [part.sum(dtype=torch.float32) for tensor in on_device for part in (tensor, tensor.reshape(-1)[::2])]
    sums = map(repr, runtime.accel_read(halves))  # as text, since NaN is not equal to itself
    return [[_checksum(tensor) if tensor.is_cpu else (next(sums), next(sums)) for tensor in own] for own in tensors]


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor.clone()).numpy().data)  # a tensor that NumPy has seen can never be resized


# Which buffers have been written, and what the processes and a save then make of them.

_UPDATES_ALWAYS_READ = 2  # the first


class Buffers:
    """The buffers of all models that are set up. A set of them is a number, with a bit for each.

    As a window closes, running statistics become the mean of the processes', by their samples. Any other buffer that
    was written is then *due*: it follows rank 0's before the next forward, as under torch's DDP.
    """

    def __init__(
        self, comm: Communicator, runtime: LocalRuntime, *, are_batch_norms_synced: bool, is_bitwise: bool
    ) -> None:
        self._comm, self._are_batch_norms_synced, self._is_bitwise = comm, are_batch_norms_synced, is_bitwise
        self._runtime = runtime
        self.close()

    def close(self) -> None:
        self.due = self._updates = 0
        self._models: list[nn.Module] = []
        self._modules_of = functools.cache(_modules_of)
        self._watched: list[Watched] = []
        self._unshared = self._uncopied = 0  # written since the processes last had them alike, and since `keep`
        self._copies: dict[int, tuple[list[Copy], tuple[int, int] | None]] = {}  # and a norm's versions then
        self._pooled: dict[int, list[Copy]] = {}  # copies that pooling has left, for the next `keep`

    def watch(self, model: nn.Module) -> None:
        self._models.append(model)
        known = {(watched.module, watched.names[0]) for watched in self._watched}
        for watched in find_watched([model]):
            if (watched.module, watched.names[0]) not in known:
                self._uncopied |= watched.is_small() << len(self._watched)  # others only once they are written
                self._watched.append(watched)

    def of(self, module: nn.Module) -> list[Watched]:
        """Those of a module and its children."""
        modules = set(module.modules())
        return [watched for watched in self._watched if watched.module in modules]

    def note_load(self, models: Sequence[nn.Module]) -> None:
        """Notes that all processes have been given the same values for these models."""
        modules = _modules_of(models)
        for number, watched in enumerate(self._watched):
            if watched.module in modules:
                watched.settle()
                self._uncopied |= (number in self._copies) << number
                self._unshared, self.due = self._unshared & ~(1 << number), self.due & ~(1 << number)
                self._pooled.pop(number, None)
        self._updates = 0
        self.notice_writes(reads_all=True)

    # Between processes

    def offer(self, models: Sequence[nn.Module]) -> int:
        """For the report of these models' update: the buffers that this process has written.

        Another model's wait for its own update, as a graph may still need them. A norm that is not training waits too.
        """
        self._updates += 1
        if not self._watched:
            return 0
        self.notice_writes(
            reads_all=self._updates <= _UPDATES_ALWAYS_READ or not self._updates % UPDATES_BETWEEN_CHECKS
        )
        offered, modules = 0, self._modules_of(tuple(models)) if self._unshared else ()
        for number, watched in self._among(self._unshared):
            is_ready = watched.module.training if isinstance(watched, Statistics) else watched.module in modules
            offered |= is_ready << number
        return offered

    def share(self, call: str, offers: ByRank[int], own_samples: int) -> None:
        """Takes every process's `offer`, whose term is its window's samples."""
        if not self._watched:
            return
        self.catch_up(call)  # if training has gone past the model's own forward
        written = _union(offers.values)
        self._pool(call, offers, own_samples, is_rare=False)
        self.due = sum(1 << number for number, watched in self._among(written) if not isinstance(watched, Statistics))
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
            self.notice_writes()  # which takes the digests anew

    def align(self, call: str) -> None:
        """Makes all saved buffers alike now. Every process must call it."""
        if self._comm.world_size == 1:
            return self._comm.check_usable(call)
        self.notice_writes()
        offers = self._comm.poll(call, self._unshared, Terms((int(not self._comm.topology.tensor_rank),)))
        self._pool(call, offers, 1, is_rare=True)
        self._comm.broadcast_tensors(call, named_buffers(self._models, saved_only=True))
        for watched in self._watched:
            watched.settle()
        self.notice_writes(reads_all=True)
        self.due = self._unshared = 0

    def _pool(self, call: str, offers: ByRank[int], own_samples: int, *, is_rare: bool) -> None:
        """Takes the mean of each norm's statistics over the processes that offer them. It `is_rare` outside updates."""
        samples: Counter[int] = Counter()
        for offered, terms in zip(offers.values, offers.terms, strict=True):
            samples[offered] += terms.sums[0]
        norms = {number: watched for number, watched in self._among(_union(samples)) if self._is_pooled(watched)}
        if self._comm.topology.data_size == 1 or not norms:
            return
        own, rank, shares = offers[self._comm.rank], self._comm.topology.data_rank, {}
        for number, watched in norms.items():
            total = sum(count for offered, count in samples.items() if offered >> number & 1)
            share = (own >> number & 1) * own_samples / total if total else float(rank == 0)
            shares.update(dict.fromkeys(watched.tensors(), share))
        copies = pool(self._comm, call, shares, in_fp64=is_rare)  # those that were only loaded stay as they are
        for number, watched in norms.items():
            self._pooled[number] = [copies[tensor] for tensor in watched.tensors()]
            self._uncopied |= 1 << number

    def _is_pooled(self, watched: Watched) -> bool:
        """With `bitwise`, or in a synced layer, the statistics have taken in all processes' batches already."""
        synced = torch_private.BatchNorm if self._are_batch_norms_synced else nn.SyncBatchNorm
        return isinstance(watched, Statistics) and not (self._is_bitwise or isinstance(watched.module, synced))

    # For a save inside a window

    def keep(self) -> None:
        """Remembers the values as a window begins, with a launch for each dtype among those that have changed."""
        self.notice_writes()
        if not self._uncopied:
            return
        changed = dict(self._among(self._uncopied))
        unpacked = (watched for number, watched in changed.items() if number not in self._pooled)
        copies = pack([tensor for watched in unpacked for tensor in watched.tensors() if is_plain(tensor)])
        for number, watched in changed.items():
            own = self._pooled.get(number) or [copies[tensor] for tensor in watched.tensors() if tensor in copies]
            self._copies[number] = own, watched.versions() if isinstance(watched, Statistics) else None
        self._uncopied, self._pooled = 0, {}

    def look(self, buffers: Sequence[Watched]) -> list[object]:
        """For each of these, what changes when it is written. It waits only for one that is known to hide writes."""
        read = [watched for watched in buffers if watched.hides_writes or watched.is_cheap_to_read()]
        digests = dict(zip(read, read_digests(read, self._runtime), strict=True))
        return [(watched.read_stamp(), digests.get(watched)) for watched in buffers]

    def find_lost(self) -> list[str]:
        """The paths of the buffers that have been written since `keep`, and have no copy from then."""
        self.notice_writes(reads_all=True)
        return [watched.path for number, watched in self._among(self._uncopied) if not self._copies.get(number, [0])[0]]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside the block, the models have the values from `keep`, in other memory than their own."""
        by_buffer = self._find_earlier()
        memory = {buffer: buffer.data for buffer in by_buffer}
        try:
            for buffer, tensor in by_buffer.items():
                buffer.data = tensor.to(buffer.dtype)
            yield
        finally:
            for buffer, data in memory.items():
                buffer.data = data

    def rewind(self) -> None:
        """Gives the models the values from `keep` for good, after a `find_lost`."""
        for buffer, tensor in self._find_earlier().items():
            if buffer.shape == tensor.shape:
                buffer.data.copy_(tensor)
            else:
                buffer.data = tensor.to(buffer.dtype)

    def _find_earlier(self) -> dict[Tensor, Tensor]:
        """By buffer that has been written since `keep`, a copy of its values then."""
        earlier: dict[tuple[nn.Module, str], Tensor] = {}
        for number, watched in self._among(self._uncopied):
            (copies, then), module = self._copies[number], watched.module
            if isinstance(watched, Statistics) and then is not None:
                now = watched.versions()
                is_cast = {copy.flat.dtype for copy in copies} != {tensor.dtype for tensor in watched.tensors()}
                if now[0] != then[0] and not is_cast and isinstance(module, torch_private.BatchNorm):
                    continue  # the script has loaded or reset them
                if (counter := torch_private.get_buffer(module, COUNTER)) is not None:
                    earlier[module, COUNTER] = counter - (now[1] - then[1])
            earlier |= {(module, name): copy.view().clone() for name, copy in zip(watched.names, copies, strict=True)}
        return {
            own: tensor for place, tensor in earlier.items() if (own := torch_private.get_buffer(*place)) is not None
        }

    def notice_writes(self, *, reads_all: bool = False) -> None:
        """Reads small buffers on the host. With `reads_all`, also those that take a wait for the device, or long."""
        to_read = {}
        for number, watched in enumerate(self._watched):
            if is_written := watched.hides_writes or watched.has_new_version():
                watched.settle()
                self._note_write(number)
            may_hide = not (watched.hides_writes or isinstance(watched, Statistics))
            if may_hide and (watched.is_cheap_to_read() or (reads_all and not is_written)):
                to_read[number] = watched
        digests = read_digests(list(to_read.values()), self._runtime) if to_read else ()
        for (number, watched), digest in zip(to_read.items(), digests, strict=True):
            if watched.digest not in (None, digest):
                watched.hides_writes = True
                self._note_write(number)
                if not watched.is_cheap_to_read():  # it may have changed before its copy was taken for current
                    self._copies.pop(number, None)
            watched.digest = digest

    def _note_write(self, number: int) -> None:
        self._unshared, self._uncopied = self._unshared | 1 << number, self._uncopied | 1 << number
        self._pooled.pop(number, None)

    def _among(self, bits: int) -> Iterator[tuple[int, Watched]]:
        return ((number, watched) for number, watched in enumerate(self._watched) if bits >> number & 1)


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _modules_of(models: Iterable[nn.Module]) -> set[nn.Module]:
    return {module for model in models for module in model.modules()}
