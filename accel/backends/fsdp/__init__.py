"""The `fsdp` backend. It has run over gloo on a CPU, and never on a GPU."""

import dataclasses

from accel.backends.base.runtime import DistributedRuntime
from accel.backends.ddp import DDPRuntime
from accel.backends.gpu import GPUAccelerator, choose_device
from accel.comm.topology import Topology
from accel.config import Config
from accel.errors import ConfigError


class FSDPAccelerator(GPUAccelerator):
    """Trains with torch's `fully_shard`, so that each process holds a part of the weights and the optimizer's state."""

    backend = "fsdp"
    _processes_to_check = 4  # for a mesh of 2 x 2

    def open_runtime(self, config: Config, ranks: Topology) -> DistributedRuntime:
        device = choose_device(config, ranks)
        ranks = dataclasses.replace(
            on_mesh(ranks, config), is_offloaded=config.offload == "all" and device.type != "cpu"
        )
        if ranks.is_offloaded and (config.bitwise or config.tensor_parallel > 1):
            key = "bitwise" if config.bitwise else "tensor_parallel"
            raise ConfigError(f"offload: all cannot work with {key}. Use offload: optimizer, or turn that off.")
        if not ranks.is_sharded:
            return DDPRuntime(config, ranks, device)
        from accel.backends.fsdp.runtime import FSDPRuntime  # torch's part of it takes a second to import

        return FSDPRuntime(config, ranks, device)


def on_mesh(topology: Topology, config: Config) -> Topology:
    """The topology with the config's axes. Raises unless those fit the job."""
    count, peers = topology.world_size, config.tensor_parallel
    if count % peers:
        raise ConfigError(
            f"tensor_parallel {peers} does not divide the job's {count} process(es). "
            f"Start a multiple of {peers}, or set it to {_divisors(count)}."
        )
    shard_size = config.shard_size or count // peers
    if count // peers % shard_size:
        cause = f", which at tensor_parallel {peers} see {count // peers} batch(es)" if peers > 1 else ""
        raise ConfigError(
            f"shard_size {shard_size} does not divide the job's {count} process(es){cause}. "
            f"Start a multiple of {shard_size * peers}, or set it to {_divisors(count // peers)}."
        )
    if config.bitwise and (peers > 1 or shard_size not in (1, count)):
        key = "tensor_parallel" if peers > 1 else "shard_size"
        raise ConfigError(f"bitwise cannot work with {key}, whose sums round by the layout. Turn one of them off.")
    return dataclasses.replace(topology, shard_size=shard_size, tensor_size=peers)


def _divisors(number: int) -> str:
    return " or ".join(str(divisor) for divisor in range(1, number + 1) if number % divisor == 0)
