"""A backend is a device, a strategy and a communicator."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

from accel.backends.base.device import Device
from accel.backends.base.strategy import Strategy
from accel.comm.communicator import Communicator
from accel.config import Config


@dataclass(frozen=True)
class Backend:
    """What the core runs on. It holds primitives only: the policy is the same on every backend."""

    config: Config
    device: Device  # where tensors live
    strategy: Strategy  # how gradients and weights travel
    comm: Communicator  # how the processes talk

    @classmethod
    def of(cls, strategy: Strategy) -> Self:
        """The backend of a strategy and its device. It communicates over the strategy's transport and topology."""
        config, device = strategy.config, strategy.device
        comm = Communicator(
            strategy.transport, strategy.topology, device.torch_device, config.timeout, strategy.shard_types
        )
        return cls(config, device, strategy, comm)


class Runtime(ABC):
    """What `Accelerator.open_runtime` returns: a claimed device and open connections, which it can end."""

    @abstractmethod
    def as_backend(self) -> Backend:
        """Returns the parts that the core runs on. It is called once, and is accel's own: do not override it."""

    @abstractmethod
    def describe(self) -> list[str]:
        """Phrases for the start line, which say what is really in use."""

    @abstractmethod
    def close(self) -> None:
        """Ends whatever the constructor started."""
