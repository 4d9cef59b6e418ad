"""The `ddp` backend: torch's DistributedDataParallel reduces the gradients while backward is still running.

DDP wraps a holder of the parameters, not the model, and is armed just before backward, not by the forward. So it
cannot matter how the loss was made: through another method, from several forwards, or after a forward on one rank.
"""

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from accel.comm.communicator import Communicator, differ
from accel.comm.topology import Topology
from accel.config import Config
from accel.devices.base import Runtime
from accel.devices.gpu import GPUAccelerator, GPURuntime
from accel.errors import AccelError
from accel.model.batchnorm import has_synced_norms
from accel.strategies.container import ParameterContainer, force_requires_grad
from accel.strategies.engine import CALL, DENSE, UNUSED, BackwardPass, Engine
from accel.strategies.optimizer_step import scale
from accel.update.backward import Shield


class _Metadata(NamedTuple):
    closing_calls: int  # backward passes in the window's last micro-batch
    late: bool  # one of them came after DDP's pass
    cannot_overlap: bool  # as when reentrant checkpoints give a parameter two gradients in one pass


class OverlapEngine(Engine):
    """Learns from each window which parameters to wrap, and which backward pass of the next will be its last.

    While there is such a plan, every process makes exactly one DDP pass per window, whatever its script does. What
    the plan did not foresee, and the whole first window, is summed afterwards in the plain way.
    """

    runtime: "DDPRuntime"
    _has_passed: bool
    _late: bool

    def __init__(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        super().__init__(comm, models, optimizers)
        self._wrapper: DistributedDataParallel | None = None
        self._has_buckets = False
        self._wrapped: dict[int, Tensor] = {}  # by id, as are the rest
        self._to_wrap: dict[int, Tensor] = {}
        self._planned_call = 0  # 0 for no plan
        # On one NCCL communicator, BatchNorm's collectives and DDP's could start in different orders.
        self._cannot_overlap = self.runtime.is_cuda and any(map(has_synced_norms, models))
        self._watchers: dict[int, tuple[Tensor, Any, int]] = {}
        self._fired: list[tuple[int, bool]] = []
        self._start_window()
        comm.before_collectives.append(self._catch_up)

    def backward(self, loss: Tensor, how: BackwardPass) -> None:
        self._watch_parameters()
        self._late = self._has_passed
        self._closing_calls += how.closing
        self._fired.clear()
        run = functools.partial(loss.backward, retain_graph=how.retain_graph)
        if how.closing and self._closing_calls == self._planned_call and not self._has_passed:
            fired = self._pass("backward_step()", run)
        else:
            run()
            fired = self._fired
        self._cannot_overlap = self._cannot_overlap or len(fired) != len(dict(fired))
        if not how.weightless:
            self._used.update(key for key, got_gradient in fired if got_gradient)

    def _catch_up(self) -> None:
        """Before any other collective: processes that have made their last pass are waiting in it for this one."""
        if self._planned_call and self._closing_calls and not self._has_passed:
            self._pass("backward_step()")
            self.rewrote_gradients()

    def has_gradients(self) -> bool:
        return bool(self._used)

    def usage(self) -> bytes:
        kinds = zip(self.parameters, super().usage(), strict=True)
        usage = bytes(kind if id(parameter) in self._used else UNUSED for parameter, kind in kinds)
        if self._planned_call and not self._has_passed:
            self._pass(CALL)
        return usage

    def metadata(self) -> _Metadata:
        return _Metadata(self._closing_calls, self._late, self._cannot_overlap)

    def reduce(self, usages: Sequence[bytes], metadata: Sequence[_Metadata]) -> float:
        merged = self.merge(usages)
        for parameter, kind in merged:
            if kind == UNUSED:
                parameter.grad = None
        averaged = self._has_passed and not any(each.late for each in metadata)
        # After a late pass each process holds the mean plus its own extra, and those add up to the whole sum.
        rest = [(parameter, kind) for parameter, kind in merged if not averaged or id(parameter) not in self._wrapped]
        self.sum(rest)
        if averaged:
            scale([parameter.grad for parameter, _ in rest if parameter.grad is not None], 1 / self.comm.world_size)
        self._closing_calls = 0  # nothing is owed under the new plan until the next window
        self._plan(merged, metadata)
        return self.comm.world_size if averaged else 1.0

    def clear(self) -> None:
        super().clear()
        self._start_window()
        if self._planned_call and self._to_wrap.keys() != self._wrapped.keys():
            self._wrap()  # only now, when the memory of the gradients is free

    def close(self) -> None:
        """DDP is taken apart: as garbage it would keep its gloo group, and hang a forked worker that collected it."""
        if self._wrapper is not None:
            vars(self._wrapper).clear()
        self._wrapper = None

    def state(self) -> dict[str, Any]:
        wrapped = [place for place, parameter in enumerate(self.parameters) if id(parameter) in self._to_wrap]
        return {"ddp": [wrapped, self._planned_call, self._cannot_overlap]}

    def restore(self, state: dict[str, Any]) -> None:
        wrapped, self._planned_call, cannot_overlap = state.get("ddp", ([], 0, False))
        self._cannot_overlap = self._cannot_overlap or cannot_overlap
        self._planned_call *= not self._cannot_overlap
        self._to_wrap = {id(self.parameters[place]): self.parameters[place] for place in wrapped}
        self.clear()

    def _start_window(self) -> None:
        self._used: set[int] = set()
        self._closing_calls = 0
        self._has_passed = self._late = False

    def _plan(self, merged: Sequence[tuple[Tensor, int]], metadata: Sequence[_Metadata]) -> None:
        self._to_wrap = {
            id(parameter): parameter
            for parameter, kind in merged
            if (kind == DENSE or id(parameter) in self._to_wrap) and isinstance(parameter, nn.Parameter)
        }
        calls = [each.closing_calls for each in metadata]
        if differ(calls) or any(each.cannot_overlap for each in metadata) or not self._to_wrap:
            self._planned_call = 0
        elif calls[0]:  # a flush says nothing about the next window
            self._planned_call = calls[0]

    def _wrap(self) -> None:
        self.close()
        self._wrapped, self._has_buckets = self._to_wrap, False
        # DDP must hear from each of its parameters, also from those that have been frozen since.
        with force_requires_grad(list(self._wrapped.values())), torch.enable_grad():
            self._wrapper = DistributedDataParallel(
                ParameterContainer(list(self._wrapped.values())),
                process_group=self.runtime.gradient_group,
                init_sync=False,
                gradient_as_bucket_view=True,
            )
        if compression := self.runtime.config.gradient_compression:
            self._wrapper.register_comm_hook((compression, self.runtime.gradient_group), _compress)

    def _arm(self, wrapper: DistributedDataParallel) -> None:
        if self._has_buckets:
            wrapper()
            return
        # DDP lays out its buckets anew after its first pass, which changes how sums round. An empty pass, last layer
        # first, lets all real ones round alike, and so keeps a resume bit-exact.
        in_models = [each for model in self.models for each in model.parameters() if id(each) in self._wrapped]
        parameters = list(dict.fromkeys([*in_models, *self._wrapped.values()]))
        with Shield(parameters):
            wrapper()
            for parameter in reversed(parameters):
                _give_zeros([parameter])
            wrapper()
        self._has_buckets = True

    def _pass(self, call: str, backward: Callable[[], object] = lambda: None) -> list[tuple[int, bool]]:
        """One whole DDP pass: the loss's gradients, then zeros for the parameters that it did not reach."""
        assert self._wrapper is not None
        self._has_passed = True
        with self.runtime.link.watch(call), torch.inference_mode(False), torch.enable_grad():
            self._arm(self._wrapper)
            self._fired.clear()
            backward()
            fired = self._fired.copy()
            heard = dict(fired)
            _give_zeros([parameter for key, parameter in self._wrapped.items() if key not in heard])
        return fired

    def _watch_parameters(self) -> None:
        """Hooks the same autograd nodes as DDP does, to know which of them it has heard from."""
        for parameter in self.parameters:
            _, known, address = self._watchers.get(id(parameter), (None, None, None))
            if address == parameter.data_ptr() or not parameter.requires_grad:
                continue
            node = get_gradient_edge(parameter).node
            if known is not None and node is not known:  # a move or cast makes a new one, which DDP is deaf to
                if self._planned_call:
                    raise AccelError(
                        "The model was moved or cast during training. Do that before set_up(); "
                        "for a copy on the CPU, use acc.state_dict(model)."
                    )
                self._cannot_overlap = True
            if node is not known:
                node.register_hook(functools.partial(_note, self._fired, id(parameter)))
            self._watchers[id(parameter)] = (parameter, node, parameter.data_ptr())


def _give_zeros(parameters: list[Tensor]) -> None:
    if parameters:
        with force_requires_grad(parameters):
            torch.autograd.backward(parameters, [each.new_zeros(()).expand_as(each) for each in parameters])


def _compress(state: tuple[str, Any], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Under a name of its own, since DDP would refuse its bf16 hook on gloo, which can sum that type."""
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook, fp16_compress_hook

    compression, group = state
    return (bf16_compress_hook if compression == "bf16" else fp16_compress_hook)(group, bucket)


def _note(fired: list[tuple[int, bool]], key: int, _: object, gradients: Sequence[Tensor | None]) -> None:
    fired.append((key, gradients[0] is not None))


class DDPRuntime(GPURuntime):
    def __init__(self, config: Config, ranks: Topology) -> None:
        super().__init__(config, ranks)
        # On the CPU, a group of its own has accel's timeout and is sure to be gloo. NCCL is safest with only one.
        self.gradient_group: Any = None
        if ranks.world_size > 1 and not self.is_cuda:
            self.gradient_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=config.timeout))
            self._parent_group = dist.group.WORLD

    def close(self) -> None:
        if self.gradient_group is not None and self._parent_group is dist.group.WORLD:
            dist.destroy_process_group(self.gradient_group)
        self.gradient_group = self._parent_group = None
        super().close()

    def gradient_transport(self) -> str:
        compression = self.config.gradient_compression
        return self.transport + f" as {compression}" * bool(compression)

    def engine(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        return (OverlapEngine if comm.world_size > 1 else Engine)(comm, models, optimizers)


class NativeDDPAccelerator(GPUAccelerator):
    backend = "ddp"

    def open_runtime(self, config: Config, ranks: Topology) -> Runtime:
        return DDPRuntime(config, ranks)
