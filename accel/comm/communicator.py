"""What the processes do together. Each such call starts with a meeting, so that a mismatch is an error."""

import pickle
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.devices.base import Runtime
from accel.errors import AccelError, first_few
from accel.signals import StopRequest
from accel.tensors import copy_to_cpu, join, leaves, map_tensors

T = TypeVar("T")


def by_rank(values: Iterable[object]) -> str:
    """'rank 0, 2: a; rank 1: b', for errors."""
    ranks: dict[str, list[str]] = {}
    for rank, value in enumerate(values):
        ranks.setdefault(str(value), []).append(str(rank))
    return "; ".join(f"rank {first_few(who)}: {what}" for what, who in ranks.items())


def differ(values: Sequence[object]) -> bool:
    return any(value != values[0] for value in values[1:])


class Communicator:
    """The processes of one job."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.rank = runtime.ranks.rank
        self.world_size = runtime.ranks.world_size
        self.key = id(self)  # for compiled code, which can hold only numbers
        self.evaluations = 0  # open loops over a loader with train=False
        self.closed = False
        self.stop = StopRequest(runtime.config.handle_signals)
        self.before_collectives: list[Callable[[], None]] = []

    def check(self, call: str) -> None:
        """Raises where `call` could not involve all processes, also when there is only one."""
        if self.closed:
            raise AccelError(f"{call} was called after close(). Make a new accelerator, or close this one later.")
        if self.evaluations:
            raise AccelError(
                f"{call} was called inside a loop over a train=False loader, where processes have different numbers "
                "of batches. Collect each batch's results and call loader.gather(results) after the loop. "
                "If that loop is an iterator that was left unfinished, delete it."
            )

    def all_gather_object(self, call: str, value: T, timeout: float | None = None) -> list[T]:
        """Waits for every process to make the same call, and returns their values in rank order."""
        self.check(call)
        if self.world_size == 1:
            return [value]
        for finish in self.before_collectives:
            finish()
        try:
            message = pickle.dumps((call, value))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise AccelError(f"{call} can only send values that pickle: {error}") from error
        messages = self.runtime.exchange(call, message, self.runtime.config.timeout if timeout is None else timeout)
        calls, values = zip(*map(pickle.loads, messages), strict=True)
        if differ(calls):
            raise AccelError(f"The processes made different calls ({by_rank(calls)}). All must make the same ones.")
        return list(values)

    def run_or_raise_on_all(self, call: str, action: Callable[[], T]) -> T:
        """Runs `action` on every process. If it fails on any, all raise, so that none is left waiting."""
        try:
            result = action()
        except Exception as error:
            self.all_gather_object(
                call, str(error) if isinstance(error, AccelError) else f"{type(error).__name__}: {error}"
            )
            raise
        for rank, failure in enumerate(self.all_gather_object(call, None)):
            if failure is not None:
                raise AccelError(f"{call} failed on rank {rank}: {failure}")
        return result

    def broadcast(self, value: T, source: int, call: str = "broadcast()") -> T:
        if not 0 <= source < self.world_size:
            raise AccelError(f"{call} got src={source}, but ranks run from 0 to {self.world_size - 1}.")
        call = f"{call} from rank {source}" if source else call
        if isinstance(value, nn.Module):
            self.broadcast_tensors(call, dict([*value.named_parameters(), *value.named_buffers()]), source)
            self.check_shards(call, dict(value.named_parameters()))
            return value
        self._refuse_shards(call, value)
        mine = self.rank == source
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided
        shapes = self.all_gather_object(
            call, (value.shape, value.dtype) if isinstance(value, Tensor) and is_dense else None
        )
        if self.world_size == 1:
            return value
        if shapes[source] is not None and not differ(shapes):
            assert isinstance(value, Tensor)
            self.runtime.broadcast(call, [value], source)
            return value
        sent: T = self._arrive(self.all_gather_object(call, self._depart(value) if mine else None)[source])
        if mine:
            return value
        if isinstance(value, Tensor) and isinstance(sent, Tensor) and shapes[self.rank] == shapes[source]:
            value.detach().copy_(sent)
            return value
        return sent

    def broadcast_tensors(self, call: str, tensors: Mapping[str, Tensor], source: int = 0) -> None:
        """Gives every process the values that `source` has for these named tensors."""
        layout = [f"{name} {tuple(tensor.shape)} {tensor.dtype}" for name, tensor in tensors.items()]
        if differ(self.all_gather_object(call, zlib.crc32(repr(layout).encode()))):
            layouts = self.all_gather_object(call, [*layout, "nothing more"])
            first = next(column for column in zip(*layouts, strict=False) if differ(column))
            raise AccelError(
                f"{call} found different models ({by_rank(first)}). Build the same one on every process, "
                "and register a cache whose shape varies with persistent=False."
            )
        if self.world_size > 1:
            dense = [tensor for tensor in tensors.values() if tensor.layout == torch.strided]
            self.runtime.broadcast(call, [each for each in dense if not self.runtime.is_shard(each)], source)

    def check_shards(self, call: str, tensors: Mapping[str, Tensor]) -> None:
        """Shards have no copy to be compared with or mended from, but all must have been written equally often."""
        writes = {name: torch_private.version(each) for name, each in tensors.items() if self.runtime.is_shard(each)}
        counts = self.all_gather_object(call, writes) if writes else []
        if changed := [name for name in writes if differ([each.get(name) for each in counts])]:
            raise AccelError(
                f"{call} found that only some processes have changed {first_few(changed)}, and each holds only a "
                "shard. Make the same change on every process, or use acc.load_weights()."
            )

    def all_gather_nested(self, call: str, value: T) -> list[T]:
        """Gathers values that hold tensors. Those arrive detached, and on the device if they left from it."""
        self._refuse_shards(call, value)
        return [self._arrive(parcel) for parcel in self.all_gather_object(call, self._depart(value))]

    def gather(self, value: Any) -> Any:
        return join(self.all_gather_nested("gather()", value))

    def reduce(self, value: Any, op: str, weight: float | Tensor | None) -> Any:
        if op not in ("sum", "mean", "min", "max"):
            raise AccelError(f"reduce() has no op {op!r}. Choose from sum, mean, min, max.")
        if weight is not None and (op in ("min", "max") or not float(weight) >= 0):
            raise AccelError(f"reduce() got weight={weight} for {op}. A weight is 0 or more, and for sum or mean.")
        sent = self.all_gather_nested(f"reduce({op})", (value, None if weight is None else float(weight)))
        return _combine([value for value, _ in sent], op, [1 if weight is None else weight for _, weight in sent])

    def _refuse_shards(self, call: str, value: Any) -> None:
        if self.runtime.is_sharded and any(map(self.runtime.is_shard, leaves(value))):
            raise AccelError(f"{call} got a shard, or a result computed from one. Take weights from acc.state_dict().")

    def _depart(self, value: Any) -> tuple[Any, list[bool]]:
        return copy_to_cpu(value), [leaf.is_cpu for leaf in leaves(value) if isinstance(leaf, Tensor)]

    def _arrive(self, parcel: Any) -> Any:
        value, from_cpu = parcel[0], iter(parcel[1])
        return map_tensors(lambda tensor: tensor if next(from_cpu) else tensor.to(self.runtime.device), value)


def _combine(values: list[Any], op: str, weights: list[float]) -> Any:
    if any(isinstance(value, Mapping) for value in values):
        keys = [sorted(map(str, value)) if isinstance(value, Mapping) else "no mapping" for value in values]
        if differ(keys):
            raise AccelError(f"reduce() got different keys ({by_rank(keys)}). Give every process the same ones.")
        return {key: _combine([value[key] for value in values], op, weights) for key in values[0]}
    if not all(hasattr(value, "__float__") for value in values):
        raise AccelError(f"reduce() takes numbers, tensors and dicts of them, not {values[0]!r:.60}. Try gather().")
    tensors = [value for value in values if isinstance(value, Tensor)]
    if differ([tensor.shape for tensor in tensors]):
        shapes = by_rank(tuple(getattr(value, "shape", ())) for value in values)
        raise AccelError(f"reduce() got tensors of different shapes ({shapes}). Pad them, or use gather().")
    if op in ("min", "max"):
        if not tensors:  # NaN wins, as it does among tensors
            return next((value for value in values if value != value), (min if op == "min" else max)(values))
        stacked = torch.stack(torch.broadcast_tensors(*(torch.as_tensor(v, device=tensors[0].device) for v in values)))
        return stacked.amin(0) if op == "min" else stacked.amax(0)
    # A weight of zero leaves a process out, even if its value is the NaN of an empty mean.
    total = sum(value * weight for value, weight in zip(values, weights, strict=True) if weight)
    if op == "sum":
        return total
    return total / sum(weights) if sum(weights) else values[0] * float("nan")
