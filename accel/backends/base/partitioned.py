"""The strategy for `bitwise` and `shard_optimizer`, where every process has the whole model."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.backends.base.all_reduce import AllReduceStrategy
from accel.backends.base.engine import Engine
from accel.backends.base.strategy import Strategy
from accel.backends.exact.engine import BitwiseEngine
from accel.backends.zero.engine import BitwiseShardedEngine, ShardedStepEngine
from accel.backends.zero.state import StateShard
from accel.comm.communicator import Communicator
from accel.comm.stream import Destination
from accel.config import Config
from accel.errors import ConfigError


def partitioned_or(usual: type[Strategy], config: Config) -> type[Strategy]:
    """The strategy of a backend whose processes each have the whole model."""
    return PartitionedStrategy if config.bitwise or config.shard_optimizer else usual


class PartitionedStrategy(AllReduceStrategy):
    """Each process sums one part of the gradients, after backward, and with `shard_optimizer` steps only that part."""

    can_partition = True

    def __init__(self, config: Config, *arguments: Any) -> None:
        super().__init__(config, *arguments)
        if config.gradient_compression:
            raise ConfigError(
                "gradient_compression is part of DDP's all-reduce, which shard_optimizer replaces. Keep one."
            )
        self._shards_state = config.shard_optimizer and self.topology.world_size > 1
        self.shard_types = (StateShard,) if self._shards_state else ()
        self._engines: weakref.WeakSet[ShardedStepEngine] = weakref.WeakSet()

    def create_engine(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        arguments = self.config, self.device, comm, models, optimizers
        if not (self._shards_state and optimizers):
            return (BitwiseEngine if self.config.bitwise else Engine)(*arguments)
        self._engines.add(engine := (BitwiseShardedEngine if self.config.bitwise else ShardedStepEngine)(*arguments))
        return engine

    def full_tensor(self, call: str, tensor: Tensor) -> Tensor:
        return tensor.assemble(self.transport, self.topology.rank, call) if isinstance(tensor, StateShard) else tensor

    def empty_shard_like(self, parameter: Tensor, dtype: torch.dtype) -> Tensor | None:
        partitions = [engine.partition for engine in self._engines if parameter in engine.partition]
        if len(partitions) != 1:  # with several, whose state this is shows only as an optimizer loads it
            return None
        shape = len(partitions[0].rows(parameter, self.topology.rank)), *parameter.shape[1:]
        own_rows = torch.empty(shape, dtype=dtype, device=parameter.device)
        return StateShard.of(parameter.shape, dtype, parameter.device, partitions[0].shares(parameter), own_rows)

    def destination(self, tensor: Tensor) -> Destination:
        if not isinstance(tensor, StateShard):
            return super().destination(tensor)
        assert tensor.own_rows is not None
        return Destination(tensor.own_rows, tensor.shares.get(self.topology.rank, range(0)).start)

    def is_first_copy(self, shard: Tensor) -> bool:
        return isinstance(shard, StateShard) and self.topology.rank in shard.shares

    def optimizer_state(self, call: str, optimizer: Optimizer) -> dict[str, Any]:
        for engine in (engine for engine in self._engines if optimizer in engine.states):
            engine.refresh_parameters()
            return engine.states[optimizer].state_dict(call)
        return super().optimizer_state(call, optimizer)
