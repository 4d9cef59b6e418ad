"""What happens to each of DDP's buckets once it is full."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from accel.backends.base.masking import MaskedPass
from accel.comm.gloo import FEW, small_sum_bytes
from accel.comm.process_group import GradientProcessGroup
from accel.tensors import add_in_order


class _Sum(NamedTuple):
    """A bucket's collective that has been started."""

    work: Any
    buffer: Tensor
    terms: Tensor | None  # a row from each process, if they are still to be added


class BucketHook:
    """The state of DDP's communication hook, which masks a bucket and starts its all-reduce.

    DDP keeps it from C++, where the garbage collector does not look, so it must not refer back to DDP.
    """

    def __init__(self, process_group: GradientProcessGroup, compression: str | None, data_size: int) -> None:
        self._process_group, self._compression = process_group, compression
        # What a reduced bucket is multiplied by to give the sum. torch's compression takes the mean, to stay in range.
        self.terms = data_size if compression else 1
        self.masked_pass: MaskedPass | None = None
        self.is_rehearsal = False  # the buckets hold only zeros, and need not travel
        self._in_flight: list[_Sum] = []

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """Starts a bucket's all-reduce. Its numbers must not be touched before `wait`."""
        buffer = bucket.buffer()
        if not self.is_rehearsal:
            if self.masked_pass is not None:
                self.masked_pass.merge_into_bucket(buffer, bucket.parameters())
            if self._compression:
                return self._reduce_compressed(bucket)
            self._in_flight.append(self._start_sum(buffer))
        # The collective's own future would need a Python callback, on the transport's thread, to unpack it.
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(buffer)
        return done

    def wait(self) -> None:
        """Makes all later work come after the all-reduces. On a GPU the host does not wait."""
        while self._in_flight:
            work, buffer, terms = self._in_flight.pop(0)
            work.wait()
            if terms is not None:
                add_in_order(terms.unbind(), out=buffer)

    def _start_sum(self, buffer: Tensor) -> _Sum:
        """gloo's ring takes 2(n - 1) hops, so a small bucket goes to every process instead, and each adds them up."""
        handle: Any = self._process_group.handle or dist.group.WORLD
        count = handle.size()
        if not buffer.is_cpu or count > FEW or buffer.nbytes > small_sum_bytes(count):
            return _Sum(handle.allreduce([buffer]), buffer, None)
        copies = buffer.expand(count, -1).contiguous()
        terms = torch.empty_like(copies)
        return _Sum(handle.alltoall_base(terms, copies, [], []), buffer, terms)

    def _reduce_compressed(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook, fp16_compress_hook

        hook = bf16_compress_hook if self._compression == "bf16" else fp16_compress_hook
        return hook(self._process_group.handle, bucket)
