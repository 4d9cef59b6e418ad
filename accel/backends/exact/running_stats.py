"""For `bitwise`: BatchNorm's running statistics take in every batch, in the loader's order."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.comm import parts
from accel.comm.communicator import Communicator
from accel.data.batch_state import BatchState
from accel.errors import OPTIMIZER_STEP, AccelError
from accel.model.recompute import is_recomputing
from accel.patching import MethodPatch, patches
from accel.torch_private import foreach

_STATISTICS, _COUNTER = ("running_mean", "running_var"), "num_batches_tracked"


class _Forward(NamedTuple):
    """One training forward of one layer."""

    batch: tuple[int, int]  # the epoch, and the batch's number in it
    layer: int
    momentum: float | None


class RunningStatistics:
    """Keeps each training forward's own statistics aside. As a window closes, every process takes in those of all."""

    def __init__(self, comm: Communicator, batch_state: BatchState) -> None:
        self._comm, self._batch_state = comm, batch_state
        self._layers: list[Any] = []
        self._forwards: list[_Forward] = []
        self._statistics: list[Tensor] = []  # for each of those, its mean and variance as two rows

    def patch(self, model: nn.Module) -> None:
        for layer in model.modules():
            if isinstance(layer, torch_private.RunningNorm) and layer not in self._layers:
                patches.install(_RunningNormPatch(layer, self, len(self._layers)))
                self._layers.append(layer)

    def holds_back(self) -> bool:
        """Whether a training forward must now leave the running statistics alone. Raises where it may not run."""
        batches, comm = self._batch_state, self._comm
        if comm.is_closed or is_recomputing():
            return False
        if comm.open_evaluations or (batches.batch is not None and batches.is_finished_with):
            raise AccelError(
                "With bitwise, a forward in training mode cannot come after its batch's optimizer_step(), or in an "
                "evaluation loop: BatchNorm's running statistics would depend on the split. Call model.eval() first."
            )
        return batches.batch is not None

    def note(self, layer: int, statistics: Tensor) -> None:
        """Keeps the mean and variance of a forward on the current batch."""
        batch, place = self._batch_state.batch, self._batch_state.place
        if batch is not None and place is not None and not batch.is_filler:
            self._forwards.append(_Forward((place[0], batch.number), layer, self._layers[layer].momentum))
            self._statistics.append(statistics)

    @torch.no_grad()
    def update(self) -> None:
        """Moves the running statistics by all the processes' forwards since the last call. All must call it."""
        if not self._layers:
            return
        own, own_statistics = self._forwards, self._statistics
        self.discard()
        by_rank = self._comm.all_gather_object(f"{OPTIMIZER_STEP} for BatchNorm", own)
        statistics = [
            own_statistics
            if rank == self._comm.rank
            else [_room_for(self._layers[forward.layer]) for forward in forwards]
            for rank, forwards in enumerate(by_rank)
        ]
        parts.all_gather(self._comm, OPTIMIZER_STEP, statistics)
        if self._comm.is_cut_off():
            return
        pairs = (pair for of_rank in zip(by_rank, statistics, strict=True) for pair in zip(*of_rank, strict=True))
        self._take_in(sorted(pairs, key=lambda pair: pair[0].batch))

    def discard(self) -> None:
        self._forwards, self._statistics = [], []

    def close(self) -> None:
        self.discard()
        self._layers = []

    def _take_in(self, forwards: Sequence[tuple[_Forward, Tensor]]) -> None:
        """Takes the first forward of every layer in one launch, then the second, and so on."""
        counts: Counter[int] = Counter()
        rounds: dict[tuple[int, float], list[tuple[Tensor, Tensor]]] = {}
        for (_, number, momentum), statistics in forwards:
            layer = self._layers[number]
            counts[number] += 1
            if momentum is None:  # a plain average, which InstanceNorm does not keep
                momentum = 1 / (int(getattr(layer, _COUNTER)) + counts[number]) if _counts(layer) else 0.0
            running = (getattr(layer, name).data for name in _STATISTICS)
            rounds.setdefault((counts[number], momentum), []).extend(zip(running, statistics, strict=True))
        for (_, momentum), pairs in sorted(rounds.items(), key=lambda entry: entry[0]):
            foreach.lerp_(*map(list, zip(*pairs, strict=True)), momentum)
        if counted := {number: count for number, count in counts.items() if _counts(self._layers[number])}:
            counters = [getattr(self._layers[number], _COUNTER) for number in counted]
            foreach.add_(counters, list(counted.values()))
            # A save that goes back to the window's start counts the forwards by the writes.
            more = zip(counters, counted.values(), strict=True)
            torch.autograd.graph.increment_version([counter for counter, count in more for _ in range(count - 1)])


class _RunningNormPatch(MethodPatch):
    """Runs a training forward on spare buffers at a momentum of 1, which leaves the batch's own statistics in them."""

    method = "forward"

    def __init__(self, layer: nn.Module, keeper: RunningStatistics, number: int) -> None:
        super().__init__(layer)
        self._keeper, self._number = keeper, number

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer = self.owner
        tracks = layer.training and layer.track_running_stats and layer.running_mean is not None
        if not (tracks and self._keeper.holds_back()):
            return self.original(*args, **kwargs)
        own, momentum = {name: getattr(layer, name) for name in (*_STATISTICS, _COUNTER)}, layer.momentum
        statistics = _room_for(layer).zero_()
        try:
            for name, spare in zip(own, (*statistics.data, None), strict=True):
                torch_private.put_buffer(layer, name, spare)
            vars(layer)["momentum"] = 1.0
            output = self.original(*args, **kwargs)
        finally:
            for name, buffer in own.items():
                torch_private.put_buffer(layer, name, buffer)
            vars(layer)["momentum"] = momentum
        self._keeper.note(self._number, statistics)
        return output


def _room_for(layer: Any) -> Tensor:
    room: Tensor = layer.running_mean.new_empty(2, *layer.running_mean.shape)
    return room


def _counts(layer: nn.Module) -> bool:
    return isinstance(layer, torch_private.BatchNorm) and getattr(layer, _COUNTER) is not None
