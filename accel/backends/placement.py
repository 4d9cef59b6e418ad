"""Gives each process a device of its own, whichever of its host's devices the launcher lets it see."""

import os
import re
from typing import Any, NamedTuple

import torch

from accel.comm.rendezvous import decide_on_rank_0, meet
from accel.comm.topology import Topology
from accel.errors import BackendUnavailableError

_HIDES_DEVICES = re.compile(r"\w+_VISIBLE_(DEVICES|CHIPS)|ZE_AFFINITY_MASK|ONEAPI_DEVICE_SELECTOR")


class Claim(NamedTuple):
    """What one process asks for.

    Attributes:
        devices: A name for each device that it sees, which is the same in every process that sees that device.
        wanted: The index of the one that it would take.
        is_named: Whether its config names that one, so that no other will do.
    """

    devices: list[str]
    wanted: int
    is_named: bool


def own_index(device_type: str, named: int | None, topology: Topology, timeout: float) -> int:
    """The index of this process's device. Every process calls it, and all raise if two would have to share one."""
    count = torch.accelerator.device_count()
    if (named or 0) >= count:
        raise BackendUnavailableError(
            f"Rank {topology.rank} needs {device_type}:{named or 0}, but this host shows {count} such device(s). "
            f"Choose an index below {count}, or use device: cpu."
        )
    wanted = topology.local_rank % count if named is None else named
    if topology.world_size == 1:
        return wanted
    devices = _uuids(device_type, count) or _places(count, topology, timeout)

    def decide(claims: list[Any]) -> list[int] | list[str]:
        return assign(device_type, [Claim(*claim) for claim in claims])

    answer = decide_on_rank_0(topology, timeout, "claim a device", Claim(devices, wanted, named is not None), decide)
    if isinstance(answer, str):
        raise BackendUnavailableError(answer)
    return int(answer)


def assign(device_type: str, claims: list[Claim]) -> list[int] | list[str]:
    """Each rank's index, or for each the reason that there are too few. Those with the least choice go first."""
    owners: dict[str, int] = {}
    for rank in sorted(range(len(claims)), key=lambda rank: (not claims[rank].is_named, len(claims[rank].devices))):
        devices, wanted, is_named = claims[rank]
        free = [device for device in [devices[wanted], *([] if is_named else devices)] if device not in owners]
        if not free:
            fix = (
                f"Leave the index out of device: {device_type}:{wanted}, so that each takes its own"
                if is_named
                else f"Rank {rank} sees {len(devices)} such device(s), and none is left for it. Start at most one "
                "process for each, check the variable that hides devices (such as CUDA_VISIBLE_DEVICES)"
            )
            clash = f"Ranks {owners[devices[wanted]]} and {rank} would share one device, {device_type}:{wanted}"
            return [f"{clash}. {fix}, or use device: cpu."] * len(claims)
        owners[free[0]] = rank
    taken = {rank: device for device, rank in owners.items()}
    return [claim.devices.index(taken[rank]) for rank, claim in enumerate(claims)]


def _uuids(device_type: str, count: int) -> list[str] | None:
    """The surest names, since a container or a cgroup renumbers devices. None if the devices have none to go by."""
    ask = getattr(torch.get_device_module(device_type), "get_device_properties", None)
    uuids = [str(getattr(ask(index), "uuid", "")) for index in range(count)] if ask else []
    # A driver may leave it blank, or give all the parts of one card the same.
    return uuids if len(set(uuids)) == count and all(uuid.count("0") < len(uuid) * 0.6 for uuid in uuids) else None


def _places(count: int, topology: Topology, timeout: float) -> list[str]:
    """Names from the host, the variables that hide devices, and the index."""
    if count == 1 and topology.source == "SLURM":  # --gpus-per-task shows each task its own, and all as number 0
        return [f"task {topology.rank}"]
    shown = sorted(f"{name}={value}" for name, value in os.environ.items() if _HIDES_DEVICES.fullmatch(name))
    return [f"{meet(topology, timeout).host} {shown} {index}" for index in range(count)]
