"""XLA with a process per chip: joining the other replicas, and their collectives."""

import os
from collections.abc import Sequence

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla._internal import pjrt  # what torch_xla's own launcher and its `xla://` rendezvous call

from accel.comm.gloo import GlooTransport
from accel.comm.rendezvous import open_session
from accel.comm.topology import Topology
from accel.comm.transport import TransportWrapper
from accel.errors import BackendUnavailableError


def join(topology: Topology) -> Topology:
    """Claims this process's chip, and checks that XLA counts the processes as the launcher does."""
    if "PJRT_LOCAL_PROCESS_RANK" not in os.environ:  # or else this is done, by torch_xla.launch or an accelerator
        if topology.world_size == 1:
            return topology
        # Before anything asks for the world size, since its first answer is kept.
        pjrt.initialize_multiprocess(topology.local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", topology.world_size)))
    if topology.world_size == 1 and xr.world_size() > 1:
        topology = Topology(xr.global_ordinal(), xr.world_size(), xr.local_ordinal(), "torch_xla.launch")
    if xr.world_size() != topology.world_size:
        raise BackendUnavailableError(
            f"The launcher started {topology.world_size} processes, but XLA on {xr.device_type()} counts "
            f"{xr.world_size()} replica(s), so its all-reduces would not join them. Start one process per TPU chip, "
            "or just one, which uses all of the host's devices."
        )
    if topology.world_size > 1 and xr.addressable_runtime_device_count() > 1:
        raise BackendUnavailableError(
            "These replicas are threads of one process, whose random generators they would have to share. "
            "Start the script once, without torch_xla.launch: it then uses all of the host's devices."
        )
    return topology


class XLATransport(TransportWrapper):
    """Sends XLA's tensors through XLA. The rest goes over gloo, since XLA's own collectives have no timeout."""

    def __init__(self, topology: Topology, timeout: float) -> None:
        super().__init__(GlooTransport(open_session(topology, timeout), topology, timeout))
        self._rank = topology.rank

    def all_reduce(self, call: str, tensors: Sequence[Tensor]) -> None:
        self.inner.all_reduce(call, [tensor for tensor in tensors if tensor.is_cpu])
        all_reduce([tensor for tensor in tensors if not tensor.is_cpu])

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        self.inner.broadcast(call, [tensor for tensor in tensors if tensor.is_cpu], source)
        if on_device := [tensor for tensor in tensors if not tensor.is_cpu]:
            broadcast(on_device, is_source=self._rank == source)
            torch_xla.sync()  # now: a replica that later ran alone would wait in this sum for good


def all_reduce(tensors: Sequence[Tensor]) -> None:
    """Sums the tensors in place. xm.reduce_gradients would lose its result if they changed before the next sync."""
    if tensors:
        xm.all_reduce(xm.REDUCE_SUM, list(tensors))


@torch.no_grad()
def broadcast(tensors: Sequence[Tensor], *, is_source: bool) -> None:
    """Broadcasts as a sum to which the others add zeros. xm.collective_broadcast would spread their NaNs."""
    # The flag is data, so that every replica compiles the same graph.
    keep = torch.tensor([is_source]).to(torch_xla.device())[0]
    shares = [torch.where(keep, tensor, torch.zeros_like(tensor)) for tensor in tensors]
    shares = [share.int() if share.dtype == torch.bool else share for share in shares]
    all_reduce(shares)
    for tensor, share in zip(tensors, shares, strict=True):
        tensor.copy_(share)
