"""XLA's device primitives. Ops are recorded, and run at each sync; a graph of a new form is compiled first."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.spmd as spmd
import torch_xla.runtime as xr
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import torch_private
from accel.comm import xla as replicas
from accel.comm.communicator import Communicator
from accel.comm.gloo import GlooTransport
from accel.comm.rendezvous import find_store, new_session
from accel.comm.topology import Topology
from accel.config import Config
from accel.devices.base import Runtime
from accel.errors import AccelError, BackendUnavailableError, ConfigError, warn
from accel.strategies.engine import BackwardPass, Engine
from accel.strategies.optimizer_step import OptimizerStep
from accel.tensors import Scalar, leaves, map_tensors, read_scalars

_WATCHED_SYNCS = 24


class XLARuntime(Runtime):
    fused_updates = False
    has_exact_batch_norm = False  # its running variance is the biased one
    prefetches = True
    usual_half = "bf16"

    def __init__(self, config: Config, ranks: Topology) -> None:
        super().__init__(config, self.join(ranks))
        self._mesh = _mesh() if self.ranks.world_size == 1 else None
        self.device = torch_xla.device()
        torch_private.offer_generator("xla", xm.get_rng_state, xm.set_rng_state)
        self.matmul_rounding = 1e-2 if xr.device_type() == "TPU" else 0.0  # they run in bf16 by default
        self._compile_counts: deque[int] | None = deque(maxlen=_WATCHED_SYNCS + 1)
        if self.ranks.world_size > 1:  # messages go over gloo: XLA's own collectives have no timeout
            session = new_session(find_store(self.ranks, config.timeout), self.ranks, config.timeout)
            self.link = GlooTransport(session, self.ranks, config.timeout)

    def join(self, ranks: Topology) -> Topology:
        return replicas.join(ranks)

    def close(self) -> None:
        if self.ranks.world_size > 1:
            self.link.close()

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

    def place(self, model: nn.Module) -> None:
        with _parameters_stay_themselves():
            model.to(self.device)

    def place_parameter(self, parameter: Tensor) -> None:
        if parameter.device != self.device:
            moved = parameter.detach().to(self.device).requires_grad_(parameter.requires_grad)
            is_parameter = isinstance(parameter, nn.Parameter)
            torch.utils.swap_tensors(parameter, nn.Parameter(moved, moved.requires_grad) if is_parameter else moved)

    def to_device(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.requires_grad:
            return tensor.to(self.device)
        sharding = None
        if self._mesh is not None and tensor.ndim and tensor.numel():
            sharding = spmd.ShardingSpec(self._mesh, ("batch", *[None] * (tensor.ndim - 1)))
        moved: Tensor = xm.send_cpu_data_to_device(tensor.as_subclass(Tensor), self.device, sharding)[0]
        return moved

    def compile(self, forward: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
        return forward  # every step is compiled here as it is

    def recompute(self, forward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        runs = itertools.count()

        def run(*args: Any) -> Any:
            if next(runs):  # without a barrier, XLA would merge the two runs into one
                args = map_tensors(Tensor.clone, args)
                xm.optimization_barrier_([each for each in leaves(args) if getattr(each, "is_xla", False)])
            return forward(*args)

        return super().recompute(run, args)

    def engine(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        return _XLAEngine(comm, models, optimizers)

    def scalar(self, value: Scalar) -> Scalar:
        """As data: a number, or a 0-d tensor of 0 or 1, would become a constant of the graph."""
        if isinstance(value, Tensor) and not value.is_cpu:
            return value
        return torch.tensor([float(value)]).to(self.device)[0]

    def read(self, values: Sequence[Scalar]) -> list[float]:
        return read_scalars(values, torch_xla.sync)  # or the graph would run for this read, and again for the sync

    def sync(self) -> None:
        if self.config.xla_barrier:
            torch_xla.sync()
        self._watch_compiles()

    def seed_device(self, seed: int) -> None:
        torch_xla.manual_seed(seed % 2**63)

    def rng_state(self) -> Any:
        return xm.get_rng_state()

    def set_rng_state(self, state: Any) -> None:
        xm.set_rng_state(state)

    def exchange(self, call: str, message: bytes, timeout: float) -> list[bytes]:
        return self.link.exchange(call, message, timeout)

    def all_sum(self, call: str, tensors: Sequence[Tensor]) -> None:
        self.link.all_sum(call, [tensor for tensor in tensors if tensor.is_cpu])
        replicas.all_sum([tensor for tensor in tensors if not tensor.is_cpu])

    def broadcast(self, call: str, tensors: Sequence[Tensor], source: int) -> None:
        self.link.broadcast(call, [tensor for tensor in tensors if tensor.is_cpu], source)
        if on_device := [tensor for tensor in tensors if not tensor.is_cpu]:
            replicas.broadcast(on_device, is_source=self.ranks.rank == source)
            torch_xla.sync()  # now: a replica that later ran alone would wait in this sum for good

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


class _XLAEngine(Engine):
    def backward(self, loss: Tensor, how: BackwardPass) -> None:
        try:
            super().backward(loss, how)
        except RuntimeError as error:
            if "device_ready_queues_" not in str(error):
                raise
            raise AccelError(
                "This process ran a backward pass before torch_xla was loaded, so autograd has no thread for XLA. "
                "Call get_accelerator() before the first one; in a notebook, restart the kernel."
            ) from None

    def optimizer_step(self, optimizer: Optimizer) -> OptimizerStep:
        own_step = optimizer.step

        def step_unfused() -> None:
            """A script that asks for fused=True, for its GPU, must run here too."""
            fused = [group for group in optimizer.param_groups if group.get("fused")]
            try:
                for group in fused:
                    group["fused"] = False
                own_step()
            finally:
                for group in fused:
                    group["fused"] = True

        return OptimizerStep(optimizer, step_unfused, self.runtime.device, may_fuse=False)


def _mesh() -> Any:
    """A lone process splits each batch over all of its devices."""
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


@contextmanager
def _parameters_stay_themselves() -> Iterator[None]:
    """Otherwise a move makes new parameters, which unties weights and orphans an earlier optimizer."""
    before = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        yield
    except RuntimeError as error:
        if "swap" not in str(error):
            raise
        raise AccelError(
            "set_up() cannot move the model to XLA while an earlier forward's output still refers to its weights. "
            "Delete that output, or run that forward under torch.no_grad()."
        ) from error
    finally:
        torch.__future__.set_swap_module_params_on_conversion(before)
