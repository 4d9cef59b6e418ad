"""XLA's device primitives. Ops are recorded, and run at each sync; a graph of a new form is compiled first."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.spmd as spmd
import torch_xla.runtime as xr
from torch import Tensor, nn

from accel import torch_private
from accel.backends.base import swapping
from accel.backends.base.device import Device
from accel.backends.xla.replicas import XLATransport, has_runtime_started
from accel.comm.topology import Topology
from accel.comm.transport import SingleProcessTransport, Transport
from accel.config import Config
from accel.errors import BackendUnavailableError, ConfigError, warn
from accel.tensors import Scalar, leaves, map_tensors, pack_scalars, unpack_scalars

_WATCHED_SYNCS = 24


class XLADevice(Device):
    """One XLA device, or for a lone process all of its host's devices, under SPMD."""

    fused_updates = False
    has_exact_batch_norm = False  # its running variance is the biased one
    prefetches = True
    compiles_every_step = True
    half_precision = "bf16"

    def __init__(self, config: Config, topology: Topology) -> None:
        if config.record and not config.xla_barrier:
            raise ConfigError("record reads each update as it ends, which xla_barrier: false rules out. Drop one.")
        _turn_off_xnnpack()
        self._mesh = _spmd_mesh() if topology.world_size == 1 else None
        self.torch_device = torch_xla.device()
        torch_private.offer_generator("xla", xm.get_rng_state, xm.set_rng_state)
        self.matmul_rounding = 1e-2 if xr.device_type() == "TPU" else 0.0  # they run in bf16 by default
        self._syncs_by_itself = config.xla_barrier
        self._compile_counts: deque[int] | None = deque(maxlen=_WATCHED_SYNCS + 1)

    def connect(self, topology: Topology, timeout: float) -> Transport:
        return XLATransport(topology, timeout) if topology.world_size > 1 else SingleProcessTransport()

    def describe(self) -> list[str]:
        layout = "one per process" if self._mesh is None else f"SPMD over {self._mesh.size()}"
        return [f"XLA devices of type {xr.device_type()} ({layout})"]

    def peak_memory(self) -> int | None:
        try:
            return int(xm.get_memory_info(self.torch_device)["peak_bytes_used"])
        except (RuntimeError, KeyError):  # CPU devices do not say, nor does SPMD's virtual one
            return None

    def resolve_precision(self, precision: str) -> str:
        if precision.startswith("fp16"):
            raise ConfigError(f"precision: {precision} does not run on xla, as TPUs have no fp16. Use bf16 or mixed.")
        return super().resolve_precision(precision)

    def place(self, model: nn.Module) -> None:
        swapping.move_model(model, self.torch_device)

    def place_parameter(self, parameter: Tensor) -> None:
        swapping.move_parameter(parameter, self.torch_device)

    def to_device(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.requires_grad:
            return tensor.to(self.torch_device)
        sharding = None
        if self._mesh is not None and tensor.ndim and tensor.numel():
            sharding = spmd.ShardingSpec(self._mesh, ("batch", *[None] * (tensor.ndim - 1)))
        moved: Tensor = xm.send_cpu_data_to_device(tensor.as_subclass(Tensor), self.torch_device, sharding)[0]
        return moved

    def checkpoint(self, forward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        runs = itertools.count()

        def run(*args: Any) -> Any:
            if next(runs):  # without a barrier, XLA would merge the two runs into one
                args = map_tensors(Tensor.clone, args)
                xm.optimization_barrier_([each for each in leaves(args) if getattr(each, "is_xla", False)])
            return forward(*args)

        return super().checkpoint(run, args)

    def scalar(self, value: Scalar) -> Scalar:
        """`value` as data on the device. A number, or a 0-d tensor of 0 or 1, would be a constant of the graph."""
        if isinstance(value, Tensor) and not value.is_cpu:
            return value
        return torch.tensor([float(value)]).to(self.torch_device)[0]

    def full_like(self, loss: Tensor, value: float) -> Tensor | None:
        return self.as_tensor(value).to(loss)

    def read(self, values: Sequence[Scalar]) -> list[float]:
        packed = pack_scalars(values)
        if packed is not None:
            torch_xla.sync()  # or the graph would run for this read, and again for the sync
        return unpack_scalars(values, packed)

    def sync(self) -> None:
        if self._syncs_by_itself:
            torch_xla.sync()
        self._watch_compiles()

    def seed(self, seed: int) -> None:
        torch_xla.manual_seed(seed % 2**63)

    def rng_state(self) -> int:
        state: int = xm.get_rng_state()
        return state

    def set_rng_state(self, state: Any) -> None:
        xm.set_rng_state(state)

    def _watch_compiles(self) -> None:
        counts = self._compile_counts
        if counts is None:
            return
        counts.append(metrics.counter_value("UncachedCompile") or 0)
        compiled = len(set(counts)) - 1
        if len(counts) == counts.maxlen and compiled > _WATCHED_SYNCS // 2:
            self._compile_counts = None
            warn(
                f"XLA compiled in {compiled} of the last {_WATCHED_SYNCS} steps, and each compile is slow. The likely "
                "cause is tensor shapes that change: pad batches to a few fixed lengths."
            )


def _turn_off_xnnpack() -> None:
    """XLA's CPU devices would go on multiplying by a large weight's old values, after an update has changed it."""
    flags = os.environ.get("XLA_FLAGS", "")
    if os.environ.get("PJRT_DEVICE", "").upper() == "CPU" and "xla_cpu_use_xnnpack" not in flags:
        if has_runtime_started():
            raise BackendUnavailableError(
                "XLA has started on its CPU devices with XNNPACK, which can give wrong gradients. Make the accelerator "
                "before any other use of XLA, or add --xla_cpu_use_xnnpack=false to XLA_FLAGS."
            )
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_xnnpack=false".strip()


def _spmd_mesh() -> Any:
    """The mesh over which a lone process splits each batch, or None if it has one device."""
    count = xr.addressable_runtime_device_count()
    if xr.global_runtime_device_count() != count:
        raise BackendUnavailableError(
            "This process sees only a part of a TPU slice that spans hosts. "
            "Start a process per chip on every host, with `accel run --nnodes`."
        )
    if count == 1:
        return None
    if not xr.is_spmd():
        xr.use_spmd()
    return spmd.Mesh(numpy.arange(count), (count,), ("batch",))
