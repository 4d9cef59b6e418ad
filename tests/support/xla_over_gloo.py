"""The xla backend on several processes of a CPU host, where XLA cannot join them itself.

Everything runs on real torch_xla, except that the sum between processes goes through the host. The real sum is
tested in test_xla.py.
"""

from unittest import mock

import torch
import torch_xla

from accel import DistributedRuntime, XLAAccelerator
from accel.backends.xla import replicas as xla_replicas
from accel.backends.xla.runtime import XLARuntime


class _Runtime(XLARuntime):
    def all_sum(self, call, tensors):
        copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
        DistributedRuntime.all_sum(self, call, copies)
        with torch.no_grad():
            for tensor, total in zip(tensors, copies, strict=True):
                tensor.copy_(total)

    def broadcast(self, call, tensors, source):
        with mock.patch.object(xla_replicas, "all_reduce", lambda shares: self.all_sum(call, shares)):
            super().broadcast(call, tensors, source)
        torch_xla.sync()


class XLAOverGloo(XLAAccelerator):
    def open_runtime(self, config, ranks):
        return _Runtime(config, ranks)
