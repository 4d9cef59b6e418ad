"""XLA with a process per chip: joining the other replicas, and their collectives. It has not run on a TPU."""

import multiprocessing
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import Tensor
from torch_xla._internal import pjrt, tpu  # what torch_xla's own launcher and its `xla://` rendezvous call

from accel.comm.gloo import GlooTransport
from accel.comm.rendezvous import open_session
from accel.comm.topology import Topology, find_local_world_size
from accel.errors import BackendUnavailableError

_XLA_LAUNCH = "torch_xla.launch"
_SLICE_PORT = "12356"  # a slice runs one job at a time. torch_xla's own store takes the port below


def join(topology: Topology) -> Topology:
    """Claims this process's chip, and checks that XLA counts the processes as the launcher does."""
    if "PJRT_LOCAL_PROCESS_RANK" not in os.environ:  # or else this is done, by torch_xla.launch or an accelerator
        local_world_size = find_local_world_size(topology)
        _check_slice_is_filled(topology.world_size, local_world_size)
        if topology.world_size == 1:
            return topology
        if local_world_size is None:
            is_tpu = xr.device_type() == "TPU"
            local_world_size = min(topology.world_size, tpu.num_local_processes()) if is_tpu else topology.world_size
        # Ranks from keywords may come with no local rank, and the rank then stands in for it.
        # This comes before anything asks for the world size, since its first answer is kept.
        pjrt.initialize_multiprocess(topology.local_rank % local_world_size, local_world_size)
    elif _is_from_xla_launch(topology):
        topology = Topology(xr.global_ordinal(), xr.world_size(), xr.local_ordinal(), _XLA_LAUNCH)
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


def _is_from_xla_launch(topology: Topology) -> bool:
    """Whether torch_xla.launch made this process, in a script that was started by hand, or once per host by srun."""
    if topology.source in ("SLURM", "OpenMPI", "PALS", "MPICH") and multiprocessing.parent_process() is not None:
        return bool(xr.world_size() > topology.world_size)
    return topology.world_size == 1 and xr.world_size() > 1


def _check_slice_is_filled(world_size: int, local_world_size: int | None) -> None:
    """Raises if the job leaves out some of a TPU slice's chips, for which the TPU runtime would wait as it starts."""
    if xr.device_type() != "TPU" or "TPU_PROCESS_BOUNDS" in os.environ:  # with that, the user has laid the job out
        return
    try:
        hosts, chips = tpu.num_tpu_workers(), tpu.num_local_processes()
    except (OSError, IndexError):  # a lone process can run where nothing describes the slice
        return
    if os.environ.get("TPU_HOST_BOUNDS") == "1,1,1":  # the older way to use one host of a slice
        hosts = 1
    is_spmd = world_size == hosts == 1
    if chips and not is_spmd and (world_size < hosts * chips or local_world_size not in (None, chips)):
        here = "" if local_world_size is None else f", {local_world_size} of them on this host"
        raise BackendUnavailableError(
            f"This TPU slice has {hosts} host(s) of {chips} chip(s), but the job has {world_size} process(es){here}. "
            f"Start a process per chip on every host, with `accel run --nnodes {hosts}`, "
            f"`srun --nodes={hosts} --ntasks-per-node={chips}` or torch_xla.launch."
        )


def _find_master(topology: Topology) -> tuple[str, str] | None:
    """Rank 0's host and port on a slice of several hosts, where no launcher gives them. All processes must call it."""
    # Under torch_xla.launch, MASTER_ADDR cannot be right but by luck: the TPU runtime chooses which host has rank 0.
    is_unknown = topology.source == _XLA_LAUNCH or (topology.source == "keywords" and not os.environ.get("MASTER_ADDR"))
    spans_hosts = xr.device_type() == "TPU" and topology.world_size > xr.local_process_count()
    if not (is_unknown and spans_hosts) or dist.is_initialized():
        return None
    # Not xr.get_master_ip(), which takes the task's number for its host's where variables describe the slice.
    task = torch.tensor([tpu.task_id()], dtype=torch.int32).to(torch_xla.device())
    broadcast([task], is_source=topology.rank == 0)
    torch_xla.sync()
    address = os.environ["TPU_PROCESS_ADDRESSES"].split(",")[int(task.cpu())]
    return address.rpartition(":")[0], os.environ.get("MASTER_PORT") or _SLICE_PORT


def connect(topology: Topology, timeout: float) -> GlooTransport:
    """The way for messages and CPU tensors, since XLA's own collectives have no timeout."""
    return GlooTransport(open_session(topology, timeout, _find_master(topology)), topology, timeout)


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


def has_runtime_started() -> bool:
    """Whether XLA has read its flags, which it does once."""
    return bool(torch_xla._XLAC._xla_runtime_is_initialized())
