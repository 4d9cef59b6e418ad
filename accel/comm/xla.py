"""A process per chip: joining the other replicas, and their collectives."""

import os
from collections.abc import Sequence

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla._internal import pjrt  # what torch_xla's own launcher and its `xla://` rendezvous call

from accel.comm.topology import Topology
from accel.errors import BackendUnavailableError


def join(ranks: Topology) -> Topology:
    """Claims this process's chip, and checks that XLA counts the processes as the launcher does."""
    if "PJRT_LOCAL_PROCESS_RANK" not in os.environ:  # or else this is done, by torch_xla.launch or an accelerator
        if ranks.world_size == 1:
            return ranks
        # Before anything asks for the world size, since its first answer is kept.
        pjrt.initialize_multiprocess(ranks.local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", ranks.world_size)))
    if ranks.world_size == 1 and xr.world_size() > 1:
        ranks = Topology(xr.global_ordinal(), xr.world_size(), xr.local_ordinal(), "torch_xla.launch")
    if xr.world_size() != ranks.world_size:
        raise BackendUnavailableError(
            f"The launcher started {ranks.world_size} processes, but XLA on {xr.device_type()} counts "
            f"{xr.world_size()} replica(s), so its all-reduces would not join them. Start one process per TPU chip, "
            "or just one, which uses all of the host's devices."
        )
    if ranks.world_size > 1 and xr.addressable_runtime_device_count() > 1:
        raise BackendUnavailableError(
            "These replicas are threads of one process, whose random generators they would have to share. "
            "Start the script once, without torch_xla.launch: it then uses all of the host's devices."
        )
    return ranks


def all_sum(tensors: Sequence[Tensor]) -> None:
    """On the tensors themselves: xm.reduce_gradients loses its result if they are changed before the next sync."""
    if tensors:
        xm.all_reduce(xm.REDUCE_SUM, list(tensors))


@torch.no_grad()
def broadcast(tensors: Sequence[Tensor], *, is_source: bool) -> None:
    """A sum in which the others give zeros. xm.collective_broadcast multiplies by zero, which keeps their NaNs."""
    # The flag is data, so that every replica compiles the same graph.
    keep = torch.tensor([is_source]).to(torch_xla.device())[0]
    shares = [torch.where(keep, tensor, torch.zeros_like(tensor)) for tensor in tensors]
    shares = [share.int() if share.dtype == torch.bool else share for share in shares]
    all_sum(shares)
    for tensor, share in zip(tensors, shares, strict=True):
        tensor.copy_(share)
