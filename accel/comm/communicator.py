"""The collectives that the rest of accel calls."""

import hashlib
import io
import os
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from accel import torch_private
from accel.comm.by_rank import NO_TERMS, ByRank, Terms
from accel.comm.survival import Survival
from accel.comm.topology import Topology
from accel.comm.transport import Transport
from accel.errors import OUT_OF_MEMORY, AccelError, RetryWantedError, by_rank, differ, first_few, missed_call_advice
from accel.tensors import as_bytes, copy_to_cpu, from_bytes, leaves, map_tensors

T = TypeVar("T")


class Communicator:
    """Collectives over Python objects and tensors, on any transport.

    Nearly all start with a `poll`, whose message names the call. So processes that make different calls
    get an error, where gloo or NCCL would hang or mix their buffers. Code that has just made such a call may
    go on to `transport` directly.
    """

    def __init__(
        self,
        transport: Transport,
        topology: Topology,
        device: torch.device,
        timeout: float,
        shard_types: tuple[type, ...],
        survival: Survival | None = None,
    ) -> None:
        self.survival = survival or Survival(transport, topology.world_size, None)  # which is inside `transport`
        self.transport, self.topology = transport, topology
        self.rank, self.world_size = topology.rank, topology.world_size
        self.key = id(self)  # for compiled code, which can hold only numbers
        self.is_closed, self.is_whole_job = False, True
        self.open_evaluations = 0
        self._loaded_at = WeakTensorKeyDictionary()  # by shard, its count of writes
        self.may_retry = False  # inside retry_on_oom(), where any process may ask for that in place of any poll
        self.failed_step: str | None = None  # how this process's optimizer has failed, until all are known to have
        self.device, self._timeout, self._shard_types = device, timeout, shard_types

    def is_shard(self, value: object) -> bool:
        """Whether `value` has a full tensor's shape, and only this process's part of its numbers."""
        return isinstance(value, self._shard_types)

    def check_usable(self, call: str) -> None:
        """Raises where `call` could not involve all processes, also when there is only one."""
        if self.is_closed:
            raise AccelError(f"{call} was called after close(). Make a new accelerator, or close this one later.")
        if self.open_evaluations:
            raise AccelError(
                f"{call} was called inside a loop over a train=False loader, where processes have different numbers "
                "of batches. Collect each batch's results and call loader.gather(results) after the loop. "
                "If that loop is an iterator that was left unfinished, delete it."
            )

    @contextmanager
    def among(self, transport: Transport, topology: Topology) -> Iterator[None]:
        """Inside the block, the job is only some of its processes, with other ranks."""
        whole = self.transport, self.topology, self.rank, self.world_size
        self.transport, self.topology, self.rank, self.world_size = (
            transport,
            topology,
            topology.rank,
            topology.world_size,
        )
        self.is_whole_job = False
        try:
            yield
        finally:
            self.transport, self.topology, self.rank, self.world_size = whole
            self.is_whole_job = True

    def is_cut_off(self) -> bool:
        """Whether collectives are answered in the place of the other processes, since one has died."""
        return self.survival.has_lost and self.is_whole_job

    @contextmanager
    def evaluating(self, call: str) -> Iterator[None]:
        """Refuses collectives during a loop in which the processes may have different numbers of batches.

        A process that leaves the loop goes on helping with the others' forwards, since what comes next may be a
        torch.distributed call, from which it could not.
        """
        process = os.getpid()

        def serve() -> None:
            # A loader's forked worker may collect an iterator that was left unfinished.
            if self.open_evaluations == 1 and not self.is_closed and os.getpid() == process:
                self.transport.serve_until_idle(f"the end of {call}")

        self.open_evaluations += 1
        try:
            yield
        except GeneratorExit:  # a `break`, which no error can reach: the next call reports a lost process
            with suppress(AccelError):
                serve()
            raise
        else:
            serve()
        finally:
            self.open_evaluations -= 1

    def poll(
        self,
        call: str,
        value: T,
        terms: Terms = NO_TERMS,
        *,
        for_main: bytes | None = None,
        timeout: float | None = None,
    ) -> ByRank[T]:
        """Waits for every process to make the same call, and returns their values, which are plain data.

        It scales where most send the same value: what differs belongs in `terms`, or in `for_main`, which all give or
        none. Meanwhile a backend's transport may take part in collectives that other processes are waiting in.
        """
        self.check_usable(call)
        if self.world_size == 1:
            return ByRank.of_one(value, terms, () if for_main is None else [for_main])
        seconds = self._timeout if timeout is None else timeout
        sent = self.transport.poll(call, pickle.dumps((call, self.failed_step, value)), seconds, terms, for_main)
        calls, failed_steps, values = zip(*map(pickle.loads, sent.values), strict=True)
        if any(failed_steps):
            self._check_all_failed(call, ByRank([*failed_steps], sent.runs, sent.terms))
        if differ(calls):
            if OUT_OF_MEMORY in calls:
                raise RetryWantedError(
                    f"{call} came as another process had run out of memory. Put all of the loop's body inside "
                    "`with acc.retry_on_oom():`, on every process."
                )
            calls = tuple(ByRank([*calls], sent.runs, sent.terms))
            raise AccelError(
                f"The processes made different calls ({by_rank(calls)}). All must make the same ones."
                + missed_call_advice(*calls)
            )
        return ByRank([*values], sent.runs, sent.terms, sent.for_main)

    def all_gather_object(self, call: str, value: T) -> list[T]:
        """Returns every process's value, in rank order. Its cost grows with their count, where a `poll`'s need not."""
        if self.world_size == 1:
            return self.poll(call, value).values
        return [*map(pickle.loads, self.poll(call, _pickled(call, value)))]

    def broadcast_object(self, call: str, value: T, source: int = 0) -> T:
        """Returns the value of rank `source`, with any tensors on the device that they left from."""
        is_source = self.rank == source
        sent = self.poll(call, _pickled(call, value) if is_source and self.world_size > 1 else b"")[source]
        return value if is_source or self.is_cut_off() else pickle.loads(sent)

    def all_gather_distinct(self, call: str, value: T) -> list[T]:
        """Returns each different value once, for plain data that should be the same on all.

        Only a digest travels. If those differ, the first process with each then sends its value.
        """
        digests = self.poll(call, digest := digest_of(value))
        if not differ(digests.values):
            return [value]
        sent = self.poll(call, (value,) if digests.first_rank(digest) == self.rank else ())
        return [theirs for offer in sent.values for theirs in offer]

    def gather_nested(self, call: str, value: T) -> list[T]:
        """Returns every process's value on rank 0, with its tensors on the host, and an empty list on the others."""
        self._refuse_shards(call, value)
        if self.world_size == 1:
            return [copy_to_cpu(value)]
        return [*map(pickle.loads, self.poll(call, None, for_main=_pickled(call, copy_to_cpu(value))).for_main)]

    def scatter(self, call: str, parts: Sequence[T], source: int = 0) -> T:
        """Returns this process's one of the `parts`, which only rank `source` need have."""
        if self.world_size == 1:
            return parts[0]
        pickled = self.run_or_raise_on_all(call, lambda: [_pickled(call, part) for part in parts])
        own: T = pickle.loads(self.transport.scatter(call, pickled, source))
        return own

    def hand_over(
        self, call: str, make: Callable[[], Mapping[str, Tensor]], sender: int, receiver: int
    ) -> dict[str, Tensor]:
        """Returns, on `receiver`, host copies of the dense tensors that `sender` makes. Every process must call it."""
        own = self.run_or_raise_on_all(call, lambda: dict(make()) if self.rank == sender else {})
        if sender == receiver:
            return own
        forms = self.broadcast_object(
            call, {name: (tensor.shape, tensor.dtype) for name, tensor in own.items()}, sender
        )
        for tensor in filter(Tensor.numel, own.values()):
            self.transport.send(call, as_bytes(tensor.detach().cpu().resolve_neg()), receiver)
        if self.rank != receiver:
            return {}
        arrived = {name: torch.empty(shape, dtype=dtype, device="cpu") for name, (shape, dtype) in forms.items()}
        for tensor in filter(Tensor.numel, arrived.values()):
            self.transport.receive(call, as_bytes(tensor), sender)
        return arrived

    def all_gather_nested(self, call: str, value: T) -> list[T]:
        """Gathers values that hold tensors. Those arrive detached, and on the device if they left from it."""
        self._refuse_shards(call, value)
        return [self._unpack(packed) for packed in self.all_gather_object(call, self._pack(value))]

    def barrier(self, call: str, timeout: float | None = None) -> None:
        """Waits for every process to make the same call."""
        self.poll(call, None, timeout=timeout)

    def sum_over_data_ranks(self, call: str, tensors: Sequence[Tensor]) -> None:
        """Sums dense tensors in place, counting each batch once. No message comes first to name a mismatch."""
        if self.topology.data_size > 1:
            if self.topology.tensor_rank and tensors:  # the first of its peers has the same terms
                torch_private.foreach.zero_([tensor.data for tensor in tensors])
            self.transport.all_reduce(call, tensors)

    @contextmanager
    def working(self, call: str) -> Iterator[None]:
        """Keeps the others waiting for as long as a block makes progress, or until it calls a collective."""
        (transport := self.transport).start_heartbeat(call)
        try:
            yield
        finally:
            transport.stop_heartbeat()

    def run_or_raise_on_all(self, call: str, action: Callable[[], T]) -> T:
        """Runs `action` on every process, however long it takes. If it fails on any, all raise, so that none waits."""
        self.check_usable(call)
        try:
            with self.working(call):
                result = action()
        except Exception as error:
            self.poll(call, str(error) if isinstance(error, AccelError) else f"{type(error).__name__}: {error}")
            raise
        for ranks, failure in self.poll(call, None).spans():
            if failure is not None:
                raise AccelError(f"{call} failed on rank {ranks.start}: {failure}")
        return result

    def broadcast(self, call: str, value: T, source: int = 0) -> T:
        """Returns the value of rank `source`. A module, or a tensor of the same shape, is overwritten in place."""
        if not 0 <= source < self.world_size:
            raise AccelError(f"{call} got src={source}, but ranks run from 0 to {self.world_size - 1}.")
        call = f"{call} from rank {source}" if source else call
        if isinstance(value, nn.Module):
            self.broadcast_tensors(call, dict([*value.named_parameters(), *value.named_buffers()]), source)
            self.check_shards(call, dict(value.named_parameters()))
            return value
        self._refuse_shards(call, value)
        is_source = self.rank == source
        shape = (value.shape, value.dtype) if isinstance(value, Tensor) and value.layout == torch.strided else None
        forms = self.poll(call, (shape, getattr(value, "is_cpu", None) if shape else None))
        if self.world_size == 1:
            return value
        if shape is not None and not differ(forms.values):  # a device's tensors and the host's take different ways
            assert isinstance(value, Tensor)
            self.transport.broadcast(call, [value], source)
            return value
        packed = self.broadcast_object(call, self._pack(value) if is_source else None, source)
        if is_source or self.is_cut_off():
            return value
        sent: T = self._unpack(packed)
        if isinstance(value, Tensor) and isinstance(sent, Tensor) and shape == forms[source][0]:
            value.detach().copy_(sent)
            return value
        return sent

    def broadcast_tensors(self, call: str, tensors: Mapping[str, Tensor], source: int = 0) -> None:
        """Gives every process the values that `source` has for these named tensors. Shards are left as they are."""
        are_placed_alike = self.check_layout(call, tensors)
        if self.world_size == 1:
            return
        dense = [tensor for tensor in tensors.values() if tensor.layout == torch.strided and not self.is_shard(tensor)]
        if are_placed_alike:
            return self.transport.broadcast(call, dense, source)
        for tensor in dense:  # some processes have it on the host, and others on the device
            self.transport.broadcast(call, [on_host := tensor.data.cpu()], source)
            tensor.data.copy_(on_host)

    def check_layout(self, call: str, tensors: Mapping[str, Tensor]) -> bool:
        """Raises unless all processes have these names, shapes and types. Returns whether the same are on the host."""
        layout = [f"{name} {tuple(tensor.shape)} {tensor.dtype}" for name, tensor in tensors.items()]
        own = zlib.crc32(repr(layout).encode()), zlib.crc32(bytes(tensor.is_cpu for tensor in tensors.values()))
        checksums, places = zip(*self.poll(call, own).values, strict=True)
        if differ(checksums):
            layouts = self.all_gather_object(call, [*layout, "nothing more"])
            first = next(column for column in zip(*layouts, strict=False) if differ(column))
            raise AccelError(
                f"{call} found different models ({by_rank(first)}). Build the same one on every process, "
                "and register a cache whose shape varies with persistent=False."
            )
        return not differ(places)

    def check_shards(self, call: str, tensors: Mapping[str, Tensor]) -> None:
        """Raises unless all processes have written to each shard equally often, as it has no copy to compare with."""
        shards = {name: tensor for name, tensor in tensors.items() if self.is_shard(tensor)}
        writes = {name: self.count_writes(shard) for name, shard in shards.items()}
        counts = self.all_gather_distinct(call, writes) if writes else []
        if changed := [name for name in writes if differ([versions.get(name) for versions in counts])]:
            raise AccelError(
                f"{call} found that only some processes have changed {first_few(changed)}, and each holds only a "
                "shard. Make the same change on every process, or use acc.load_weights()."
            )

    def count_writes(self, shard: Tensor) -> int:
        """Those since the latest load, which are as many on all processes unless only some have changed it."""
        loaded_at: int = self._loaded_at.get(shard, 0)
        return torch_private.version(shard) - loaded_at

    def note_load(self, tensors: Iterable[Tensor]) -> None:
        """Has `check_shards` count writes from here on, as all processes have just been given the same values."""
        self._loaded_at.update({tensor: torch_private.version(tensor) for tensor in tensors if self.is_shard(tensor)})

    def _check_all_failed(self, call: str, failures: ByRank[str | None]) -> None:
        """A step that has failed alike on all leaves them alike. Any other is an error until a load."""
        if not differ(failures.values):
            self.failed_step = None
            return
        ranks, failure = next((ranks, failure) for ranks, failure in failures.spans() if failure)
        raise AccelError(
            f"{call} cannot run, as the optimizer's step has failed on rank {ranks.start} and not alike on all, so "
            f"their weights differ. Let that error end the job, or call acc.load() on every process. It was {failure}"
        )

    def _refuse_shards(self, call: str, value: object) -> None:
        if self._shard_types and any(map(self.is_shard, leaves(value))):
            raise AccelError(f"{call} got a shard, or a result computed from one. Take weights from acc.state_dict().")

    def _pack(self, value: object) -> tuple[Any, list[bool]]:
        return copy_to_cpu(value), [leaf.is_cpu for leaf in leaves(value) if isinstance(leaf, Tensor)]

    def _unpack(self, packed: Any) -> Any:
        value, was_on_cpu = packed[0], iter(packed[1])
        return map_tensors(lambda tensor: tensor if next(was_on_cpu) else tensor.to(self.device), value)


def digest_of(value: object) -> bytes:
    """A few bytes that stand for plain data, in a message that only has to show whether all have the same."""
    return hashlib.blake2b(repr(value).encode(errors="backslashreplace"), digest_size=16).digest()


class _Pickler(pickle.Pickler):
    """Writes an ordinary CPU tensor as its bytes. torch's own way takes about ten times as long to read back."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is not Tensor or not obj.is_cpu or obj.layout != torch.strided or obj.is_nested:
            return NotImplemented
        if obj.is_quantized or obj.requires_grad or obj.is_conj() or obj.is_neg() or vars(obj):
            return NotImplemented
        if not (obj.numel() and obj.is_contiguous()):
            return NotImplemented
        return from_bytes, (as_bytes(obj).numpy().tobytes(), obj.dtype, tuple(obj.shape))


def _pickled(call: str, value: object) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise AccelError(f"{call} can only send values that pickle: {error}") from error
    return file.getvalue()
