"""What `shard_size` and `tensor_parallel` make of a job's processes."""

import dataclasses

from accel.comm.topology import Topology
from accel.config import Config
from accel.errors import ConfigError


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
