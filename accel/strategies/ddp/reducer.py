"""Drives torch's DistributedDataParallel through exactly one reduction per window.

DDP wraps a container of the parameters, not the model, and is armed just before backward, not by the forward. So it
cannot matter how the loss was made: through another method, from several forwards, or after a forward on one rank.
"""

import weakref
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from accel.comm.communicator import Communicator
from accel.comm.process_group import GradientProcessGroup
from accel.strategies.container import ParameterContainer, force_requires_grad
from accel.strategies.gradients import discarded
from accel.strategies.guard import GradientGuard


class Reduction(Enum):
    """Where DDP's reduction stands in the current window."""

    NOT_DUE = auto()
    DUE = auto()  # the last micro-batch has begun, so other processes may be waiting in it
    RUNNING = auto()
    DONE = auto()
    OUTDATED = auto()  # another backward pass came after it


class Reducer:
    """torch's DDP over the parameters in `wrapped`, which are keyed by id. Its `comm` must set off no `catch_up`."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        process_group: GradientProcessGroup,
        compression: str | None,
        comm: Communicator,
        guard: GradientGuard,
        reducers: "list[weakref.ref[Reducer]]",
    ) -> None:
        """Adds itself to `reducers`, which are those of all the job's update groups."""
        reducers.append(weakref.ref(self))
        self._reducers, self._call = (
            reducers,
            "backward_step()" + (f" of group {len(reducers)}" if reducers[1:] else ""),
        )
        self.reduction = Reduction.NOT_DUE
        self.wrapped: dict[int, Tensor] = {}
        self._models, self._process_group, self._compression = models, process_group, compression
        self._comm, self._guard = comm, guard
        self._ddp: DistributedDataParallel | None = None
        self._has_buckets = False

    def has_started(self) -> bool:
        """Whether this window has had its reduction, or is in it."""
        return self.reduction not in (Reduction.NOT_DUE, Reduction.DUE)

    def fall_due(self) -> None:
        """Notes that the last micro-batch has begun. Other groups' reductions come first, so all keep one order."""
        if self.reduction is Reduction.NOT_DUE:
            catch_up(self._reducers)
            self.reduction = Reduction.DUE

    def wrap(self, parameters: dict[int, Tensor]) -> None:
        """Builds DDP anew, for these parameters."""
        self.close()
        self.wrapped, self._has_buckets = parameters, False
        # DDP must hear from each of its parameters, also from those that have been frozen since.
        with force_requires_grad(list(parameters.values())), torch.enable_grad():
            self._ddp = DistributedDataParallel(
                ParameterContainer(list(parameters.values())),
                process_group=self._process_group.handle,
                init_sync=False,
                gradient_as_bucket_view=True,
            )
        if self._compression:
            self._ddp.register_comm_hook((self._compression, self._process_group.handle), _compress)

    def begin(self, call: str, scope: ExitStack) -> None:
        """Arms DDP, so that the next backward pass averages its gradients as they come. `end` must follow."""
        assert self._ddp is not None
        self.reduction = Reduction.NOT_DUE  # as it stays, if the others turn out to be in another call
        if next(iter(self.wrapped.values())).is_cpu:
            # gloo blocks the host, which then could not hear of a process that has gone astray. NCCL does not.
            self._comm.barrier(self._call)
        self.reduction = Reduction.RUNNING
        scope.enter_context(self._comm.transport.watch(call))
        scope.enter_context(torch.inference_mode(False))
        scope.enter_context(torch.enable_grad())
        if self._has_buckets:
            self._ddp()
        else:
            self._arm_for_the_first_time(self._ddp)

    def end(self, reached: Collection[int]) -> None:
        """Completes the reduction with zeros for the parameters whose ids the backward pass has not `reached`."""
        _backward_zeros([parameter for key, parameter in self.wrapped.items() if key not in reached])
        self.reduction = Reduction.DONE

    def abort(self, reached: Collection[int]) -> None:
        """After a backward pass raised, sends what the others wait for, and takes DDP apart, as it may be stuck."""
        try:
            # If the reduction itself has failed, the first error is the one to show.
            with suppress(RuntimeError):
                self.end(reached)
        finally:
            self.close()
            self.reduction = Reduction.OUTDATED

    def run_alone(self, call: str) -> None:
        """Makes the window's reduction with no backward pass, on the gradients so far."""
        with ExitStack() as scope:
            self.begin(call, scope)
            self.end(())

    def catch_up(self) -> None:
        """Makes the reduction now, though another backward pass may follow."""
        self.run_alone("backward_step()")
        self._guard.accept_changes()

    def close(self) -> None:
        """Takes DDP apart: as garbage it would keep its process group, and hang a forked worker that collected it."""
        if self._ddp is not None:
            vars(self._ddp).clear()
        self._ddp, self.wrapped = None, {}

    def _arm_for_the_first_time(self, ddp: DistributedDataParallel) -> None:
        """Arms DDP after an empty pass, last layer first.

        DDP lays out its buckets anew after its first pass, which changes how sums round. This way all real passes round
        alike, which keeps a resume bit-exact.
        """
        in_models = [each for model in self._models for each in model.parameters() if id(each) in self.wrapped]
        parameters = list(dict.fromkeys([*in_models, *self.wrapped.values()]))
        with discarded(parameters):
            ddp()
            for parameter in reversed(parameters):
                _backward_zeros([parameter])
            ddp()
        self._has_buckets = True


def catch_up(reducers: "Sequence[weakref.ref[Reducer]]") -> None:
    """Makes any reduction that other processes may be waiting in."""
    for reference in reducers:
        if (reducer := reference()) is not None and reducer.reduction is Reduction.DUE:
            reducer.catch_up()


def _backward_zeros(parameters: list[Tensor]) -> None:
    if parameters:
        with force_requires_grad(parameters):
            torch.autograd.backward(parameters, [each.new_zeros(()).expand_as(each) for each in parameters])


def _compress(state: tuple[str, Any], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Calls DDP's compression hook. Under that hook's own name, DDP would refuse bf16 on gloo, which can sum it."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook, fp16_compress_hook

    compression, process_group = state
    return (bf16_compress_hook if compression == "bf16" else fp16_compress_hook)(process_group, bucket)
