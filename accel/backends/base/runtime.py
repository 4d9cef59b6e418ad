"""`DistributedRuntime`, through which another package supplies a device and its collectives in one class."""

import atexit
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel.backends.base.all_reduce import AllReduceStrategy
from accel.backends.base.backend import Backend, Runtime
from accel.backends.base.device import Device
from accel.comm.process_group import ProcessGroupTransport
from accel.comm.topology import Topology
from accel.comm.transport import Transport, TransportWrapper
from accel.config import Config


class DistributedRuntime(Runtime):
    """The primitives for any device that stands on `torch.distributed`. As they stand here, they are the CPU's.

    Subclass it, override what the device does differently, and return an instance from `Accelerator.open_runtime`.
    Gradients are summed once per update, through `all_sum`. docs/new-backend.md has an example.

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

    device = torch.device("cpu")
    transport = "gloo"
    fused_updates = True
    matmul_rounding = 0.0

    def __init__(self, config: Config, ranks: Topology) -> None:
        self.config, self.ranks = config, ranks
        self._accel_transport = ProcessGroupTransport(ranks, self.transport, config.timeout)
        if ranks.source is not None:
            atexit.register(self.close)

    def resolve_precision(self, precision: str) -> str:
        """Says what a value of the `precision` key means on this device.

        Args:
            precision: The key's value, which may be `mixed`.

        Returns:
            The precision to use, which is never `mixed`. By default that means `bf16`.

        Raises:
            ConfigError: An override may raise it to refuse a precision.
        """
        return Device().resolve_precision(precision)

    def place(self, model: nn.Module) -> None:
        """Moves a model to the device.

        Args:
            model: Its parameters must stay the objects that they are, since an optimizer may already hold them.
        """
        model.to(self.device)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Moves one tensor of a batch.

        Args:
            tensor: On any device.

        Returns:
            The tensor on this runtime's device.
        """
        return tensor.to(self.device)

    def sync(self) -> None:
        """Runs the ops that the device has only recorded so far. It is called as each micro-batch ends."""

    def seed_device(self, seed: int) -> None:
        """Seeds the device's random generator, if it has one apart from the CPU's.

        Args:
            seed: From 0 to 2**64 - 1. A new one comes with each batch.
        """

    def rng_state(self) -> Tensor | int | None:
        """Returns the state of the device's random generator for a checkpoint, or None if it has no generator."""
        return None

    def set_rng_state(self, state: Any) -> None:
        """Restores the device's random generator.

        Args:
            state: What `rng_state` returned, on a device of this type.
        """

    def all_sum(self, call: str, tensors: Sequence[Tensor]) -> None:
        """Sums dense tensors over all processes, in place. It is called only when there are several.

        Args:
            call: The script's call, to name in errors.
            tensors: Alike in number and shape on every process. Pass any CPU tensors on to `super()`.

        Raises:
            AccelError: A process did not take part within the config's `timeout`.
        """
        self._accel_transport.all_reduce(call, tensors)

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        """Overwrites dense tensors with those of one process. It is called only when there are several.

        Args:
            call: The script's call, to name in errors.
            tensors: Alike in number and shape on every process. Pass any CPU tensors on to `super()`.
            source: The rank whose values all get.

        Raises:
            AccelError: A process did not take part within the config's `timeout`.
        """
        self._accel_transport.broadcast(call, tensors, source)

    def peak_memory(self) -> int | None:
        """Returns the most bytes that this process has had in use on the device, or None if that is not known."""
        return Device().peak_memory() if self.device.type == "cpu" else None

    def describe(self) -> list[str]:
        """Returns the phrases for the start line: by default the device, and what carries its tensors."""
        transport = [f"over {self._accel_transport.describe(self.device)}"] if self.ranks.world_size > 1 else []
        return [f"device {self.device}", *transport]

    def close(self) -> None:
        """Ends what the constructor started, at the latest when the process exits. An override must call it."""
        atexit.unregister(self.close)
        self._accel_transport.close()

    def as_backend(self) -> Backend:
        """Returns the parts that the core runs on. It is accel's own: do not override it."""
        transport = _RuntimeTransport(self, self._accel_transport)
        return Backend.of(AllReduceStrategy(self.config, self.ranks, _RuntimeDevice(self), transport))


class _RuntimeDevice(Device):
    """A runtime's members, as a device."""

    def __init__(self, runtime: DistributedRuntime) -> None:
        self._runtime = runtime

    # A runtime may change these at any time.
    torch_device = property(lambda self: self._runtime.device)
    fused_updates = property(lambda self: self._runtime.fused_updates)
    matmul_rounding = property(lambda self: self._runtime.matmul_rounding)

    def peak_memory(self) -> int | None:
        return self._runtime.peak_memory()

    def resolve_precision(self, precision: str) -> str:
        return self._runtime.resolve_precision(precision)

    def place(self, model: nn.Module) -> None:
        self._runtime.place(model)

    def to_device(self, tensor: Tensor) -> Tensor:
        return self._runtime.to_device(tensor)

    def sync(self) -> None:
        self._runtime.sync()

    def seed(self, seed: int) -> None:
        self._runtime.seed_device(seed)

    def rng_state(self) -> Tensor | int | None:
        return self._runtime.rng_state()

    def set_rng_state(self, state: Any) -> None:
        self._runtime.set_rng_state(state)


class _RuntimeTransport(TransportWrapper):
    """A runtime's collectives, as a transport. Messages stay on `inner`."""

    def __init__(self, runtime: DistributedRuntime, inner: Transport) -> None:
        super().__init__(inner)
        self._runtime = runtime

    def all_reduce(self, call: str, tensors: Sequence[Tensor]) -> None:
        self._runtime.all_sum(call, tensors)

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        self._runtime.broadcast(call, tensors, source)
