"""XLA's runtime. Ops are recorded, and run at each sync; a graph of a new form is compiled first."""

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
from torch import Tensor

from accel import torch_private
from accel.backends.base.engine import Engine, EngineContext
from accel.backends.base.runtime import DistributedRuntime
from accel.backends.xla import replicas
from accel.backends.xla.engine import XLAEngine
from accel.comm.topology import Topology
from accel.comm.transport import SingleProcessTransport, Transport
from accel.config import Config
from accel.errors import BackendUnavailableError, ConfigError, warn
from accel.tensors import Scalar, leaves, map_tensors, pack_scalars, unpack_scalars

_WATCHED_SYNCS = 24


class XLARuntime(DistributedRuntime):
    """One XLA device, or for a lone process all of its host's devices, under SPMD."""

    fused_updates = False
    accel_has_exact_batch_norm = False  # its running variance is the biased one
    accel_prefetches = True
    accel_compiles_every_step = True
    accel_half_precision = "bf16"
    _accel_swaps_parameters = True

    def __init__(self, config: Config, ranks: Topology) -> None:
        if config.record and not config.xla_barrier:
            raise ConfigError("record reads each update as it ends, which xla_barrier: false rules out. Drop one.")
        _turn_off_xnnpack()
        self._mesh = _spmd_mesh() if ranks.world_size == 1 else None
        self.device = torch_xla.device()
        torch_private.offer_generator("xla", xm.get_rng_state, xm.set_rng_state)
        self.matmul_rounding = 1e-2 if xr.device_type() == "TPU" else 0.0  # they run in bf16 by default
        self._compile_counts: deque[int] | None = deque(maxlen=_WATCHED_SYNCS + 1)
        super().__init__(config, ranks)

    def _accel_connect(self) -> Transport:
        return (
            replicas.connect(self.ranks, self.config.timeout) if self.ranks.world_size > 1 else SingleProcessTransport()
        )

    def _accel_own_engine(self, context: EngineContext) -> Engine:
        return XLAEngine(context)

    def all_sum(self, call: str, tensors: Sequence[Tensor]) -> None:
        super().all_sum(call, [tensor for tensor in tensors if tensor.is_cpu])
        if self.ranks.world_size > 1:
            replicas.all_reduce([tensor for tensor in tensors if not tensor.is_cpu])

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        super().broadcast(call, [tensor for tensor in tensors if tensor.is_cpu], source)
        on_device = [tensor for tensor in tensors if not tensor.is_cpu]
        if on_device and self.ranks.world_size > 1:
            replicas.broadcast(on_device, is_source=self.ranks.rank == source)
            torch_xla.sync()  # now: a replica that later ran alone would wait in this sum for good

    def describe(self) -> list[str]:
        layout = "one per process" if self._mesh is None else f"SPMD over {self._mesh.size()}"
        return [f"XLA devices of type {xr.device_type()} ({layout})"]

    def peak_memory(self) -> int | None:
        try:
            return int(xm.get_memory_info(self.device)["peak_bytes_used"])
        except (RuntimeError, KeyError):  # CPU devices do not say, nor does SPMD's virtual one
            return None

    def resolve_precision(self, precision: str) -> str:
        if precision.startswith("fp16"):
            raise ConfigError(f"precision: {precision} does not run on xla, as TPUs have no fp16. Use bf16 or mixed.")
        return super().resolve_precision(precision)

    def to_device(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.requires_grad:
            return tensor.to(self.device)
        sharding = None
        if self._mesh is not None and tensor.ndim and tensor.numel():
            sharding = spmd.ShardingSpec(self._mesh, ("batch", *[None] * (tensor.ndim - 1)))
        moved: Tensor = xm.send_cpu_data_to_device(tensor.as_subclass(Tensor), self.device, sharding)[0]
        return moved

    def accel_checkpoint(self, forward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        runs = itertools.count()

        def run(*args: Any) -> Any:
            if next(runs):  # without a barrier, XLA would merge the two runs into one
                args = map_tensors(Tensor.clone, args)
                xm.optimization_barrier_([leaf for leaf in leaves(args) if getattr(leaf, "is_xla", False)])
            return forward(*args)

        return super().accel_checkpoint(run, args)

    def accel_scalar(self, value: Scalar) -> Scalar:
        """`value` as data on the device. A number, or a 0-d tensor of 0 or 1, would be a constant of the graph."""
        if isinstance(value, Tensor) and not value.is_cpu:
            return value
        return torch.tensor([float(value)]).to(self.device)[0]

    def accel_full_like(self, loss: Tensor, value: float) -> Tensor | None:
        return self.accel_as_tensor(value).to(loss)

    def accel_read(self, values: Sequence[Scalar]) -> list[float]:
        packed = pack_scalars(values)
        if packed is not None:
            torch_xla.sync()  # or the graph would run for this read, and again for the sync
        return unpack_scalars(values, packed)

    def sync(self) -> None:
        if self.config.xla_barrier:
            torch_xla.sync()
        self._watch_compiles()

    def seed_device(self, seed: int) -> None:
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
        if replicas.has_runtime_started():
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
