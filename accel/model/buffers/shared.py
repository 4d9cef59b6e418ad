"""Which buffers have been written, and what the processes and a save then make of them."""

import functools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from accel import torch_private
from accel.backends.base.device import Device
from accel.comm.communicator import Communicator
from accel.model.buffers.packing import Copy, pack, pool
from accel.model.buffers.watched import COUNTER, Statistics, Watched, find_watched, is_plain, read_digests
from accel.model.replicas import UPDATES_BETWEEN_CHECKS, named_buffers

_UPDATES_ALWAYS_READ = 2  # the first


class Buffers:
    """The buffers of all models that are set up. A set of them is a number, with a bit for each.

    As a window closes, running statistics become the mean of the processes', by their samples. Any other buffer that
    was written is then *due*: it follows rank 0's before the next forward, as under torch's DDP.
    """

    def __init__(self, comm: Communicator, device: Device, *, are_batch_norms_synced: bool, is_bitwise: bool) -> None:
        self._comm, self._are_batch_norms_synced, self._is_bitwise = comm, are_batch_norms_synced, is_bitwise
        self._device = device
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
        self.notice_writes(
            reads_all=self._updates <= _UPDATES_ALWAYS_READ or not self._updates % UPDATES_BETWEEN_CHECKS
        )
        offered, modules = 0, self._modules_of(tuple(models)) if self._unshared else ()
        for number, watched in self._among(self._unshared):
            is_ready = watched.module.training if isinstance(watched, Statistics) else watched.module in modules
            offered |= is_ready << number
        return offered

    def share(self, call: str, offers: Sequence[tuple[int, int]]) -> None:
        """Takes every process's `offer`, with its window's samples."""
        self.catch_up(call)  # if training has gone past the model's own forward
        written = _union(offered for offered, _ in offers)
        self._pool(call, self._comm.topology.per_data_rank(offers), is_rare=False)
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
        offers = self._comm.all_gather_object(call, (self._unshared, 1))
        self._pool(call, self._comm.topology.per_data_rank(offers), is_rare=True)
        self._comm.broadcast_tensors(call, named_buffers(self._models, saved_only=True))
        for watched in self._watched:
            watched.settle()
        self.notice_writes(reads_all=True)
        self.due = self._unshared = 0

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
        digests = dict(zip(read, read_digests(read, self._device), strict=True))
        return [(watched.read_stamp(), digests.get(watched)) for watched in buffers]

    def find_lost(self) -> list[str]:
        """The paths of the buffers that have been written since `keep`, and have no copy from then."""
        self.notice_writes(reads_all=True)
        return [watched.path for number, watched in self._among(self._uncopied) if not self._copies.get(number, [0])[0]]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Inside the block, the models have the values from `keep`, in other memory than their own."""
        earlier: dict[tuple[nn.Module, str], Tensor] = {}
        for number, watched in self._among(self._uncopied):
            (copies, then), module = self._copies[number], watched.module
            if isinstance(watched, Statistics) and then is not None:
                now = watched.versions()
                if now[0] != then[0] and isinstance(module, torch_private.BatchNorm):
                    continue  # the script has loaded or reset them
                if (counter := torch_private.get_buffer(module, COUNTER)) is not None:
                    earlier[module, COUNTER] = counter - (now[1] - then[1])
            earlier |= {(module, name): copy.view().clone() for name, copy in zip(watched.names, copies, strict=True)}
        by_buffer = {
            own: tensor for place, tensor in earlier.items() if (own := torch_private.get_buffer(*place)) is not None
        }
        memory = {buffer: buffer.data for buffer in by_buffer}
        try:
            for buffer, tensor in by_buffer.items():
                buffer.data = tensor
            yield
        finally:
            for buffer, data in memory.items():
                buffer.data = data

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
        digests = read_digests(list(to_read.values()), self._device) if to_read else ()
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
