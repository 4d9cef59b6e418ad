"""The runtime of accel's own backends."""

import atexit
from typing import Any

from accel.backends.base.backend import Backend, Runtime
from accel.backends.base.device import Device
from accel.backends.base.runtime import DistributedRuntime
from accel.backends.base.strategy import Strategy
from accel.comm.topology import Topology
from accel.config import Config

# DistributedRuntime's public members: the part that has each, and its name there.
_MEMBERS = {
    "device": ("_device", "torch_device"),
    "transport": ("_device", "dist_backend"),
    "fused_updates": ("_device", "fused_updates"),
    "matmul_rounding": ("_device", "matmul_rounding"),
    "resolve_precision": ("_device", "resolve_precision"),
    "to_device": ("_device", "to_device"),
    "sync": ("_device", "sync"),
    "seed_device": ("_device", "seed"),
    "rng_state": ("_device", "rng_state"),
    "set_rng_state": ("_device", "set_rng_state"),
    "peak_memory": ("_device", "peak_memory"),
    "place": ("_strategy", "place"),
    "all_sum": ("_transport", "all_reduce"),
    "broadcast": ("_transport", "broadcast"),
}


@DistributedRuntime.register
class ComposedRuntime(Runtime):
    """Connects a device to the other processes, and starts a strategy on it.

    accel itself uses only its parts. `_MEMBERS` is for subclasses of the built-in accelerators, which may read or set
    the members of docs/new-backend.md on what `super().open_runtime` returns.
    """

    def __init__(self, config: Config, ranks: Topology, device: Device, strategy: type[Strategy]) -> None:
        self.config, self.ranks, self._device = config, ranks, device
        self._transport = device.connect(ranks, config.timeout)
        try:
            self._strategy = strategy(config, ranks, device, self._transport)
        except BaseException:
            self._transport.close()
            raise
        if ranks.source is not None:
            # This runs before the transport's own. It also keeps the strategy's process groups from being garbage.
            atexit.register(self._close_parts)

    def as_backend(self) -> Backend:
        return Backend.of(self._strategy)

    def describe(self) -> list[str]:
        return [*self._device.describe(), *self._strategy.describe()]

    def close(self) -> None:
        self._close_parts()

    def _close_parts(self) -> None:
        atexit.unregister(self._close_parts)
        self._strategy.close()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        if name not in _MEMBERS:
            raise AttributeError(f"A runtime has no member {name!r}.")
        part, member = _MEMBERS[name]
        return getattr(getattr(self, part), member)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _MEMBERS:
            part, member = _MEMBERS[name]
            setattr(getattr(self, part), member, value)
        else:
            super().__setattr__(name, value)
