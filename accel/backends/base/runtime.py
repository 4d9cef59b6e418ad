"""`DistributedRuntime`, the base of every backend: accel's own, and those of other packages."""

import atexit
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from accel.backends.base.device import LocalRuntime
from accel.backends.base.engine import AllReduceEngine, Engine, EngineContext
from accel.backends.base.sharding import Sharding
from accel.backends.exact.engine import BitwiseEngine
from accel.backends.zero import StateSharding
from accel.comm.communicator import Communicator
from accel.comm.fetching import Fetching
from accel.comm.process_group import ProcessGroupTransport
from accel.comm.survival import Survival
from accel.comm.topology import Topology
from accel.comm.transport import Transport, TransportWrapper
from accel.config import Config
from accel.errors import ConfigError, NotOfferedError, warn
from accel.model.forward import check_compile
from accel.model.precision import Precision, choose_precision

MOST_FOR_ALL_TO_ALL = 128  # processes


class DistributedRuntime(LocalRuntime):
    """The primitives for any device that stands on `torch.distributed`. As they stand here, they are the CPU's.

    Subclass it, override what the device does differently, and return an instance from `Accelerator.open_runtime`.
    accel's own backends do the same. Gradients are summed once per update, through `all_sum`. Names that start with
    `accel_` or `_accel_` are accel's own. docs/new-backend.md has an example.

    Args:
        config: The accelerator's settings, kept as `config`.
        ranks: This process's `rank`, `local_rank` and `world_size`, kept as `ranks`.

    Attributes:
        device: This process's device.
        transport: The `torch.distributed` backend for that device's tensors. Set it before calling `__init__`, which
            joins the other processes.
        fused_updates: Whether to try torch's fused optimizers.
        matmul_rounding: How far `accel check` lets fp32 matmuls stray.
    """

    transport = "gloo"

    def __init__(self, config: Config, ranks: Topology) -> None:
        self.config, self.ranks = config, ranks
        self._accel_connections = self._accel_connect()
        lifeline = self._accel_connections.lifeline
        self._accel_survival = Survival(_RuntimeTransport(self, self._accel_connections), ranks.world_size, lifeline)
        self._accel_transport: Transport = self._accel_survival  # a backend that must join every collective wraps it
        self.accel_sharding = Sharding()
        if ranks.source is not None:
            # This runs before the connections' own. It also keeps a backend's process groups from being garbage.
            atexit.register(self.close)

    def all_sum(self, call: str, tensors: Sequence[Tensor]) -> None:
        """Sums dense tensors over all processes, in place. It is called only when there are several.

        Args:
            call: The script's call, to name in errors.
            tensors: Alike in number and shape on every process. Pass any CPU tensors on to `super()`.

        Raises:
            AccelError: A process did not take part within the config's `timeout`.
        """
        self._accel_connections.all_reduce(call, tensors)

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        """Overwrites dense tensors with those of one process. It is called only when there are several.

        Args:
            call: The script's call, to name in errors.
            tensors: Alike in number and shape on every process. Pass any CPU tensors on to `super()`.
            source: The rank whose values all get.

        Raises:
            AccelError: A process did not take part within the config's `timeout`.
        """
        self._accel_connections.broadcast(call, tensors, source)

    def describe(self) -> list[str]:
        """Returns the phrases for the start line: by default the device, and what carries its tensors."""
        carrier = [f"over {self._accel_carrier()}"] if self.ranks.world_size > 1 else []
        return [f"device {self.device}", *carrier]

    def close(self) -> None:
        """Ends what the constructor started, at the latest when the process exits. An override must call it."""
        atexit.unregister(self.close)
        self.accel_sharding.close()
        self._accel_connections.close()

    # accel's own

    accel_compiles_blocks = False  # whether `accel_distribute` sees to the `compile` key itself
    _accel_can_partition = False  # whether it offers the keys `bitwise` and `shard_optimizer`

    def accel_start(self) -> None:
        """Checks the keys, and makes `accel_comm`. It follows `open_runtime`, which may still change the device."""
        self._accel_check_keys()
        config, ranks, transport = self.config, self.ranks, self._accel_transport
        self.accel_offloads = config.offload is not None and self.device.type != "cpu"
        if self._accel_is_partitioned and config.shard_optimizer and ranks.world_size > 1:
            transport = Fetching(transport, config.timeout)
            self.accel_sharding = StateSharding(transport, ranks.rank)
        shard_types = self.accel_sharding.types
        self.accel_comm = Communicator(transport, ranks, self.device, config.timeout, shard_types, self._accel_survival)

    def accel_has_spare_replica(self) -> bool:
        """Whether the others have the whole run, and can get to their next save, when any one process has died."""
        has_whole_state = not isinstance(self.accel_sharding, StateSharding)
        return has_whole_state and self.ranks.replica_count > 1 and self.ranks.tensor_size == 1

    def accel_create_engine(self, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        """Makes what takes one update group's gradients through each update."""
        context = EngineContext(self.config, self, self.accel_comm, models, optimizers)
        if isinstance(self.accel_sharding, StateSharding) and optimizers:
            return self.accel_sharding.create_engine(context)
        if self._accel_is_partitioned and self.config.bitwise:
            return BitwiseEngine(context)
        return self._accel_own_engine(context)

    def accel_create_precision(self) -> Precision:
        """Makes what casts the models and runs their forwards."""
        return Precision(choose_precision(self.config, self), self.device)

    @contextmanager
    def accel_weights_of_rank_0(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Gives every process rank 0's values for these tensors, by the end of a block that distributes them."""
        self.accel_comm.broadcast_tensors("set_up()", tensors)
        yield

    def accel_distribute(
        self, precision: Precision, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]
    ) -> None:
        """Leaves each process with its part of the weights, in the models and optimizers. Here that is all of them."""

    @property
    def _accel_is_partitioned(self) -> bool:
        """Whether the weights are whole, and each process sums one part of the gradients, after backward."""
        is_asked_for = self.config.bitwise or self.config.shard_optimizer
        return is_asked_for and self._accel_can_partition and not self.ranks.is_sharded

    def _accel_connect(self) -> Transport:
        """Joins the other processes."""
        return ProcessGroupTransport(self.ranks, self.transport, self.config.timeout)

    def _accel_carrier(self) -> str:
        """What the gradients travel over."""
        return self._accel_connections.describe(self.device)

    def _accel_own_engine(self, context: EngineContext) -> Engine:
        """The backend's way for gradients to travel, unless it is partitioned."""
        return AllReduceEngine(context)

    def _accel_check_keys(self) -> None:
        config, ranks = self.config, self.ranks
        check_compile(config.compile)
        if config.bitwise and not self._accel_can_partition:
            raise NotOfferedError("This backend has no bitwise. Use backend: cpu, ddp or fsdp, or turn bitwise off.")
        if config.tensor_parallel != ranks.tensor_size or (config.shard_size or 1) > ranks.shard_size:
            warn("Only backend: fsdp has shard_size and tensor_parallel, so here each process holds the whole model.")
        if config.offload == "all" and not ranks.is_offloaded and self.device.type != "cpu":
            warn("Only backend: fsdp has offload: all, so here the weights and gradients stay on the device.")
        if config.shard_optimizer and not self._accel_can_partition:
            warn(
                "This backend has no shard_optimizer, so each process keeps the whole state. Use backend: ddp or fsdp."
            )
        if (config.bitwise or self._accel_is_partitioned) and ranks.world_size > MOST_FOR_ALL_TO_ALL:
            warn(
                f"With bitwise or shard_optimizer each process talks to every other, which slows each update on over "
                f"{MOST_FOR_ALL_TO_ALL} processes. For speed, turn it off; to save memory, use fsdp with shard_size."
            )
        if config.gradient_compression and self._accel_is_partitioned:
            raise ConfigError(
                "gradient_compression is part of DDP's all-reduce, which shard_optimizer replaces. Keep one."
            )


class _RuntimeTransport(TransportWrapper):
    """Sends accel's sums and broadcasts through the runtime's methods, which a backend may have replaced."""

    def __init__(self, runtime: DistributedRuntime, connections: Transport) -> None:
        super().__init__(connections)
        self._runtime: DistributedRuntime = weakref.proxy(runtime)  # in a cycle, its sockets would outlive it

    def all_reduce(self, call: str, tensors: Sequence[Tensor]) -> None:
        self._runtime.all_sum(call, tensors)

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        self._runtime.broadcast(call, tensors, source)

    def attach(self, tensors: Sequence[Tensor]) -> object:
        """None if the backend has its own `all_sum`, which gradients inside a message would pass by."""
        is_usual = getattr(self._runtime.all_sum, "__func__", None) is _USUAL_SUM
        return self.inner.attach(tensors) if is_usual else None


_USUAL_SUM = DistributedRuntime.all_sum
