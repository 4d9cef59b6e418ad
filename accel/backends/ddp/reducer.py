"""Drives torch's DistributedDataParallel through exactly one reduction each time that the gradients become final.

DDP wraps a container of the parameters, not the model, and is armed just before backward, not by the forward. So it
cannot matter how the loss was made: through another method, from several forwards, or after a forward on one rank.
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from accel.backends.base.gradients import ParameterContainer, discarded, force_requires_grad, plain_backward, scale
from accel.backends.base.masking import MaskedPass
from accel.comm.communicator import Communicator
from accel.comm.gloo import small_sum_bytes
from accel.comm.process_group import GradientProcessGroup
from accel.errors import AccelError


class BucketHook:
    """The state of DDP's communication hook, which masks a bucket and starts its all-reduce.

    DDP keeps it from C++, where the garbage collector does not look, so it must not refer back to DDP.
    """

    def __init__(
        self, process_group: GradientProcessGroup, compression: str | None, comm: Communicator, call: str
    ) -> None:
        self._process_group, self._compression, self._comm, self._call = process_group, compression, comm, call
        # What a reduced bucket is multiplied by to give the sum. torch's compression takes the mean, to stay in range.
        self.terms = comm.topology.data_size if compression else 1
        self.masked_pass: MaskedPass | None = None
        self.is_rehearsal = False  # the buckets hold only zeros, and need not travel
        self._in_flight: list[Any] = []
        self.small: list[Tensor] = []  # buckets on the CPU, which accel's transport sums sooner than gloo's ring

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """Starts a bucket's all-reduce. Its numbers must not be touched before `wait`."""
        buffer = bucket.buffer()
        if not self.is_rehearsal:
            if self.masked_pass is not None:
                self.masked_pass.merge_into_bucket(buffer, bucket.parameters())
            if self._compression:
                return self._reduce_compressed(bucket)
            if buffer.is_cpu and buffer.nbytes <= small_sum_bytes(self._comm.world_size):
                self.small.append(buffer)
            else:
                handle: Any = self._process_group.handle or dist.group.WORLD
                self._in_flight.append(handle.allreduce([buffer]))
        # The collective's own future would need a Python callback, on the transport's thread, to unpack it.
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(buffer)
        return done

    def wait(self) -> None:
        """Makes all later work come after the all-reduces. On a GPU the host does not wait."""
        small, self.small = self.small, []
        while self._in_flight:
            self._in_flight.pop(0).wait()
        if small:
            self._comm.sum_over_data_ranks(self._call, small)

    def _reduce_compressed(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook, fp16_compress_hook

        hook = bf16_compress_hook if self._compression == "bf16" else fp16_compress_hook
        return hook(self._process_group.handle, bucket)


class Reduction(Enum):
    """Where DDP's reduction stands in the current window."""

    NOT_STARTED = auto()
    RUNNING = auto()
    DONE = auto()
    OUTDATED = auto()  # another backward pass came after it


class Reducer:
    """torch's DDP over the parameters in `wrapped`, which are keyed by id. `call` names its messages."""

    def __init__(
        self, process_group: GradientProcessGroup, compression: str | None, comm: Communicator, call: str
    ) -> None:
        self.reduction = Reduction.NOT_STARTED
        self.wrapped: dict[int, Tensor] = {}
        self._process_group, self._hook = process_group, BucketHook(process_group, compression, comm, call)
        self._comm, self._call = comm, call
        self._ddp: DistributedDataParallel | None = None
        self._has_buckets = False
        self._filled: set[int] = set()  # with zeros, ahead of the running pass

    @property
    def terms(self) -> int:
        """What the gradients of a reduction that is DONE are multiplied by to give their sum."""
        return self._hook.terms

    @property
    def shares_process_group(self) -> bool:
        """Whether other collectives, such as BatchNorm's, run on DDP's process group."""
        return self._process_group.handle is None

    def has_started(self) -> bool:
        """Whether this window has had its reduction, or is in it."""
        return self.reduction is not Reduction.NOT_STARTED

    def wrap(self, parameters: dict[int, Tensor], common_order: Sequence[Tensor]) -> None:
        """Builds DDP anew, for these parameters, in the order in which this process expects their gradients.

        DDP's processes know a parameter by its place in `common_order`, which may list more.
        """
        self.close()
        self.wrapped, self._has_buckets = parameters, False
        # DDP must hear from each of its parameters, also from those that have been frozen since.
        with force_requires_grad(list(parameters.values())), torch.enable_grad():
            self._ddp = DistributedDataParallel(
                ParameterContainer([param for param in common_order if id(param) in parameters]),
                process_group=self._process_group.handle,
                init_sync=False,
                gradient_as_bucket_view=True,
            )
        self._ddp.register_comm_hook(self._hook, BucketHook.reduce)

    def begin(self, scope: ExitStack) -> None:
        """Arms DDP, so that the next backward pass reduces its gradients as they come. `end` must follow."""
        assert self._ddp is not None
        if self._comm.may_retry or next(iter(self.wrapped.values())).is_cpu:
            # gloo blocks the host, which then could not hear of a process that has gone astray. NCCL does not.
            # And one that has run out of memory would not join.
            self._comm.barrier(self._call)
        self.reduction = Reduction.RUNNING
        scope.enter_context(self._comm.transport.watch(self._call))
        scope.enter_context(torch.inference_mode(False))
        scope.enter_context(torch.enable_grad())
        if not self._has_buckets:
            self._lay_out_buckets(self._ddp)
        # All that DDP's forward has left to do, but for a log of timings for which it would wait for the device.
        self._ddp.reducer.prepare_for_forward()
        self._ddp.reducer.prepare_for_backward([])
        self._filled = set()

    def mask(self, masked_pass: MaskedPass) -> None:
        """Has each bucket of the coming pass masked, and joined with the earlier gradients, before it travels."""
        self._hook.masked_pass = masked_pass

    def fill(self, missed: set[int]) -> None:
        """Gives zeros to the parameters that the coming pass will miss, so that no bucket waits for them."""
        self._filled = missed
        _backward_zeros([parameter for key, parameter in self.wrapped.items() if key in missed])

    def end(self, reached: Collection[int]) -> None:
        """Completes the reduction with zeros for the parameters whose ids the backward pass has not `reached`."""
        masked_pass = self._hook.masked_pass
        try:
            _backward_zeros(
                [param for key, param in self.wrapped.items() if key not in reached and key not in self._filled]
            )
        finally:
            self._hook.masked_pass = None
        self._hook.wait()
        self.reduction = Reduction.DONE
        if masked_pass is not None and masked_pass.earlier:  # autograd came to these with no gradient to add them to
            self.outdate()
            for parameter, earlier in masked_pass.earlier.items():
                parameter.grad = earlier if parameter.grad is None else parameter.grad.add_(earlier)

    def outdate(self) -> None:
        """Leaves each process an equal share of what was reduced, so that it may add more and all-reduce again."""
        if self.reduction is Reduction.DONE:
            reduced = [param.grad for param in self.wrapped.values() if param.grad is not None]
            scale(reduced, self.terms / self._comm.topology.data_size)
        self.reduction = Reduction.OUTDATED

    def abort(self, reached: Collection[int]) -> None:
        """After a backward pass raised, sends what the others wait for, and takes DDP apart, as it may be stuck."""
        try:
            # If the reduction itself has failed, the first error is the one to show.
            with suppress(RuntimeError, AccelError):
                self.end(reached)
        finally:
            self.close()
            self._hook.small, self.reduction = [], Reduction.OUTDATED

    def run_alone(self) -> None:
        """Makes the window's reduction with no backward pass, on the gradients so far."""
        with ExitStack() as scope:
            self.begin(scope)
            self.end(())

    def close(self) -> None:
        """Takes DDP apart: as garbage it would keep its process group, and hang a forked worker that collected it."""
        if self._ddp is not None:
            vars(self._ddp).clear()
        self._ddp, self.wrapped = None, {}

    def _lay_out_buckets(self, ddp: DistributedDataParallel) -> None:
        """Shows DDP the order of the gradients in an empty pass, after which it lays its buckets out by rank 0's.

        Left to do that after the first real pass, it would round that one's sums differently, and a resume with it.
        """
        parameters = list(self.wrapped.values())
        self._hook.is_rehearsal = True
        try:
            with discarded(parameters):
                ddp()
                for parameter in parameters:
                    _backward_zeros([parameter])
                for parameter in parameters:
                    parameter.grad = None  # or this view would keep the first bucket beside the new ones
                ddp()
        finally:
            self._hook.is_rehearsal = False
        self._has_buckets = True


def _backward_zeros(parameters: list[Tensor]) -> None:
    if parameters:
        with force_requires_grad(parameters):
            plain_backward(parameters, [param.new_zeros(()).expand_as(param) for param in parameters])
