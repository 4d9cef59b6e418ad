"""`shard_optimizer`, or ZeRO-1: the weights stay whole, and each process keeps and steps a part of their state."""

import functools
import pickle
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.engine import Engine, EngineContext, optimizer_parameters, with_wrapped
from accel.backends.base.optimizer_step import StepCall, is_elementwise
from accel.backends.base.partition import Partition, all_rows, take_rows
from accel.backends.base.sharding import Sharding, WholeOptimizerState, refuse_lost_writes
from accel.backends.base.stand_ins import standing_in
from accel.backends.base.subclasses import flattened, unflattened
from accel.backends.exact.engine import BitwiseEngine
from accel.comm import parts
from accel.comm.by_rank import ByRank
from accel.comm.fetching import Fetching
from accel.comm.stream import Destination
from accel.comm.transport import Transport
from accel.errors import OPTIMIZER_STEP, AccelError, differ, is_failing, warn
from accel.patching import MethodPatch, patches
from accel.tensors import Scalar, leaves, map_tensors


class StateShard(Tensor):
    """Stands for a whole tensor of state on its way to or from a checkpoint. It has that one's shape, and no memory.

    Attributes:
        shares: By rank, the rows of each process that has any.
        own_rows: This process's numbers, if it has any.
    """

    __torch_function__: Any = torch_private.NO_TORCH_FUNCTION
    shares: Mapping[int, range]
    own_rows: Tensor | None

    @classmethod
    def of(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, shares: Mapping[int, range], own_rows: Any
    ) -> Self:
        shard = torch.empty((), dtype=dtype, device=device).expand(shape).as_subclass(cls)
        shard.shares, shard.own_rows = shares, own_rows
        return shard

    def detach(self) -> Self:
        return self

    def destination(self, position: int) -> Destination:
        assert self.own_rows is not None
        return Destination(self.own_rows, self.shares.get(position, range(0)).start)

    def assemble(self, transport: Transport, own_rank: int, call: str) -> Tensor:
        """Returns the whole tensor. Every process must call it."""
        whole = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for rank, rows in self.shares.items():
            if rank == own_rank and self.own_rows is not None and whole.numel():
                take_rows(whole, rows).copy_(self.own_rows)
            transport.broadcast(call, [take_rows(whole, rows)], rank)
        return whole


class ShardedState:
    """One optimizer's state. A parameter that is not in the partition has its whole state on every process.

    An element-wise optimizer has an entry for every parameter on every process, with that process's rows, which may be
    none. Any other has a parameter's entry, whole, on one process.
    """

    def __init__(self, optimizer: Optimizer, partition: Partition, position: int, device: torch.device) -> None:
        """`position` is this process's in the partition, which in the first replica is its rank."""
        self.optimizer, self._partition, self._position, self._device = optimizer, partition, position, device
        self.is_by_rows = is_elementwise(optimizer)
        self.undo = ExitStack()
        self.undo.callback(patches.undo, patches.install(_LoadOwnPart(optimizer, self)))

    def as_shards(self, call: str, saved: dict[str, Any], transport: Transport, timeout: float) -> dict[str, Any]:
        """This process's `state_dict` as the whole one, with a `StateShard` for each large tensor. All must call it."""
        parameters = self._dealt_by_number(saved, self.optimizer)
        own = {number: entry for number, entry in saved["state"].items() if number in parameters}
        if self.is_by_rows:
            whole = {number: self._rows_as_shards(parameters[number], entry) for number, entry in own.items()}
        else:
            by_rank = transport.poll(call, pickle.dumps(map_tensors(_outline, own)), timeout).map(pickle.loads)
            whole = {
                number: self._outline_as_shards(ranks.start, outline, own.get(number))
                for ranks, outlines in reversed([*by_rank.spans()])  # so that the first replica's stand
                for number, outline in outlines.items()
            }
        rest = {key: entry for key, entry in saved["state"].items() if key not in own}
        return saved | {"state": {number: whole[number] for number in sorted(whole)} | rest}

    def empty_like(self, parameter: Tensor, dtype: torch.dtype, device: torch.device) -> StateShard:
        """To load a tensor of the parameter's shape into."""
        shape = len(self._partition.rows(parameter, self._position)), *parameter.shape[1:]
        own_rows = torch.empty(shape, dtype=dtype, device=device)
        return StateShard.of(parameter.shape, dtype, self._device, self._partition.shares(parameter), own_rows)

    def close(self) -> None:
        """Makes the optimizer ordinary again if it has no state yet. With only a part of one, it must not go on."""
        if not self.optimizer.state:
            self.undo.close()
        else:
            with suppress(AttributeError):
                self.optimizer.register_step_pre_hook(_refuse_step)

    def _rows_as_shards(self, parameter: Tensor, entry: dict[str, Any]) -> Any:
        shares = self._partition.shares(parameter)
        return map_tensors(
            lambda rows: (
                StateShard.of(parameter.shape, rows.dtype, parameter.device, shares, rows) if rows.ndim else rows
            ),
            entry,
        )

    def _outline_as_shards(self, owner: int, outline: dict[str, Any], own: dict[str, Any] | None) -> Any:
        own_tensors = (leaf for leaf in leaves(own) if isinstance(leaf, Tensor))

        def as_shard(tensor: Tensor) -> Tensor:
            mine, shares = next(own_tensors, None), {owner: all_rows(tensor)}
            return StateShard.of(tensor.shape, tensor.dtype, self._device, shares, mine) if tensor.is_meta else tensor

        return map_tensors(as_shard, outline)

    def own_part(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Cuts a whole `state_dict` down to this process's part, before any of it goes to the device."""
        parameters, state = self._dealt_by_number(saved, self.optimizer), dict(saved["state"])
        for number, parameter in parameters.items():
            rows = self._partition.rows(parameter, self._position)
            if number in state and (rows or self.is_by_rows):
                state[number] = map_tensors(functools.partial(_own_rows, parameter, rows), state[number])
            else:
                state.pop(number, None)
        return saved | {"state": state}

    def _dealt_by_number(self, saved: dict[str, Any], optimizer: Optimizer) -> dict[int, Tensor]:
        numbers = (number for param_group in saved["param_groups"] for number in param_group["params"])
        pairs = zip(numbers, optimizer_parameters([optimizer]), strict=False)  # torch says so if they do not match
        return {number: parameter for number, parameter in pairs if parameter in self._partition}


def _outline(tensor: Tensor) -> Tensor:
    is_large = tensor.ndim and tensor.layout == torch.strided and not tensor.is_complex()
    return tensor.detach().to("meta" if is_large else "cpu")


def _own_rows(parameter: Tensor, rows: range, value: Tensor) -> Tensor | None:
    if isinstance(value, StateShard):
        return value.own_rows
    is_cut = value.shape == parameter.shape and rows != all_rows(parameter)
    return take_rows(value, rows).clone() if is_cut else value


def _refuse_step(*_: object) -> NoReturn:
    raise AccelError(
        "optimizer.step() after close() would have only this process's part of the state. Before close(), take "
        "optimizer.state_dict(), and load that into a new optimizer."
    )


class _LoadOwnPart(MethodPatch):
    """Not a hook, since bitsandbytes' optimizers run none."""

    method = "load_state_dict"
    bypasses_setattr = True

    def __init__(self, optimizer: Optimizer, state: ShardedState) -> None:
        super().__init__(optimizer)
        self._state = state

    def __call__(self, /, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        own = unflattened(self._state.own_part(flattened(state_dict))) if self.is_active else state_dict
        return self.original(own, *args, **kwargs)


class ShardedStepEngine(Engine):
    """Deals the parameters out, and steps this process's part."""

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        self.partition = Partition(self.comm.world_size)
        self.states = {
            optimizer: ShardedState(optimizer, self.partition, self.comm.rank, self.comm.device)
            for optimizer in self.optimizers
        }
        self._shapes: dict[Tensor, torch.Size] = {}  # of all that have been seen, dealt or not
        self._unsharded = [optimizer for optimizer in self.optimizers if not _may_shard(optimizer)]

    def refresh_parameters(self) -> None:
        """Deals each parameter group by itself, so that a resume, which has them all at once, deals them alike."""
        earlier = self.parameters
        super().refresh_parameters()
        if self.parameters is earlier:
            return
        layers = (layer for model in self.models for layer in model.modules() if getattr(layer, "sparse", False))
        undealt: set[Tensor] = {parameter for layer in layers for parameter in layer.parameters(recurse=False)}
        undealt.update(optimizer_parameters(self._unsharded))
        whole = set(
            optimizer_parameters([optimizer for optimizer, state in self.states.items() if not state.is_by_rows])
        )
        for param_group in (param_group for optimizer in self.optimizers for param_group in optimizer.param_groups):
            new = [param for param in param_group["params"] if param not in self._shapes]
            self._shapes |= {param: param.shape for param in new}
            for is_trained in (True, False):  # apart, as those that are frozen may never have a state
                own = [
                    param
                    for param in new
                    if param.requires_grad == is_trained and param not in undealt and _has_rows(param)
                ]
                self.partition.deal([param for param in own if param in whole], may_cut=False, pool=is_trained)
                self.partition.deal([param for param in own if param not in whole], may_cut=True, pool=is_trained)

    def finish_local(self) -> tuple[bytes, Any]:
        kinds, metadata = super().finish_local()
        return kinds, (self.partition.checksum, metadata)

    def reduce(self, kinds: bytes, metadata: ByRank[Any]) -> float:
        if differ([checksum for checksum, _ in metadata.values]):
            raise AccelError(
                "shard_optimizer needs the same parameter groups, and the same frozen parameters, on every process."
            )
        return super().reduce(kinds, metadata.map(lambda pair: pair[1]))

    def step(self, factor: Scalar, call: StepCall) -> Any:
        stepped = list(self._dealt_gradients())
        self._check(stepped)
        refuse_lost_writes(call.optimizers)
        if call.leaves_gradients:  # a fused step would scale only this process's rows
            self.scale(factor)
            factor = 1.0
        with ExitStack() as stack:
            own = {param: self._own_part(param) for param in self.parameters if param in self.partition}
            cut = {parameter: part for parameter, part in own.items() if part is not parameter}
            for optimizer, state in self.states.items():
                held = (param for param in optimizer_parameters([optimizer]) if param in cut)
                stack.enter_context(standing_in(optimizer, {p: cut[p] if state.is_by_rows else None for p in held}))
            result = super().step(factor, call)
        parts.all_gather(self.comm, OPTIMIZER_STEP, self.partition.parts({param: param.data for param in stepped}))
        torch.autograd.graph.increment_version(stepped)
        return result

    def close(self) -> None:
        for state in self.states.values():
            state.close()

    def _dealt_gradients(self) -> dict[Tensor, Tensor]:
        return {param: param.grad for param in self.parameters if param.grad is not None and param in self.partition}

    def _own_part(self, parameter: Tensor) -> Tensor:
        """The parameter itself if this process has all its rows, and else a view of those that it has."""
        rows = self.partition.rows(parameter, self.comm.rank)
        if rows == all_rows(parameter):
            return parameter
        part = take_rows(parameter.data, rows).requires_grad_(parameter.requires_grad)
        part.grad = None if parameter.grad is None else take_rows(parameter.grad, rows)
        return part

    def _check(self, stepped: Sequence[Tensor]) -> None:
        if any(param.shape != self._shapes[param] for param in self.parameters):
            raise AccelError("A parameter was resized, which shard_optimizer cannot follow. Resize it before set_up().")
        if any(param.grad is not None and param.grad.is_sparse for param in stepped):
            raise AccelError(
                "shard_optimizer cannot split a sparse gradient that no layer has declared. "
                "Use nn.Embedding(sparse=True), whose state stays whole, or make the gradient dense."
            )
        sharded = (optimizer for optimizer in self.optimizers if optimizer not in self._unsharded)
        if any(map(torch_private.has_step_hooks, with_wrapped(sharded))):
            raise AccelError(
                "With shard_optimizer, a step hook would see only this process's part of the parameters. Add the hook "
                "before set_up(), which then leaves the state whole, or move its work to after optimizer_step()."
            )


class BitwiseShardedEngine(ShardedStepEngine, BitwiseEngine):
    """Steps a part, on gradients that were summed in the order of their batches."""


def _has_rows(parameter: Tensor) -> bool:
    """Whether any stretch of its rows is one stretch of memory, as the fused kernels need."""
    if type(parameter) not in (nn.Parameter, Tensor) or parameter.layout != torch.strided or parameter.is_complex():
        return False
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return bool(parameter.ndim and parameter.numel()) and any(parameter.is_contiguous(memory_format=f) for f in formats)


def _may_shard(optimizer: Optimizer) -> bool:
    """Whether the optimizer is known to step each tensor by itself, with no hook looking on. Warns if not."""
    for part in with_wrapped([optimizer]):
        if not type(part).__module__.startswith(("torch.optim", "accel.optim")) or torch_private.has_step_hooks(part):
            warn(
                f"shard_optimizer leaves the state of {type(optimizer).__name__} whole on every process, as it or its "
                "step hook may look at all parameters at once. To save that memory, use an optimizer of torch's."
            )
            return False
    return True


class StateSharding(Sharding):
    """The optimizers' state, of which each process holds the part that its engines step."""

    types = (StateShard,)

    def __init__(self, fetching: Fetching, rank: int) -> None:
        self._fetching, self._rank = fetching, rank
        self._engines: weakref.WeakSet[ShardedStepEngine] = weakref.WeakSet()

    def create_engine(self, context: EngineContext) -> Engine:
        kind = BitwiseShardedEngine if context.config.bitwise else ShardedStepEngine
        engine = kind(context)
        self._engines.add(engine)
        for optimizer, state in engine.states.items():
            for patch in WholeOptimizerState(optimizer, self, self._fetching).patches:
                state.undo.callback(patches.undo, patch)
        return engine

    def close(self) -> None:
        if not is_failing():
            self._fetching.serve_until_all_close()
        self._fetching.forget_sources()

    def full_tensor(self, call: str, tensor: Tensor) -> Tensor:
        return tensor.assemble(self._fetching, self._rank, call) if isinstance(tensor, StateShard) else tensor

    def empty_state_like(self, parameter: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        engines = [engine for engine in self._engines if parameter in engine.partition]
        if len(engines) != 1:  # with several, whose state this is shows only as an optimizer loads it
            return None
        return next(iter(engines[0].states.values())).empty_like(parameter, dtype, device)

    def destination(self, tensor: Tensor) -> Destination:
        return tensor.destination(self._rank) if isinstance(tensor, StateShard) else super().destination(tensor)

    def is_first_copy(self, shard: Tensor) -> bool:
        return isinstance(shard, StateShard) and self._rank in shard.shares

    def optimizer_state(self, call: str, optimizer: Optimizer) -> dict[str, Any]:
        saved = super().optimizer_state(call, optimizer)
        for engine in (engine for engine in self._engines if optimizer in engine.states):
            engine.refresh_parameters()
            return engine.states[optimizer].as_shards(call, saved, self._fetching.inner, self._fetching.timeout)
        return saved
