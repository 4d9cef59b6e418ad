"""A forward that gathers its module's weights while it runs."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accel import torch_private
from accel.backends.fsdp import loans
from accel.backends.fsdp.collectives import FORWARD, CollectiveScheduler, in_lockstep
from accel.backends.fsdp.plan import Place, replaced
from accel.backends.fsdp.unit import AnyUnit, note_inner_starts, starts_of_backward
from accel.backends.fsdp.whole import gather
from accel.comm.communicator import Communicator
from accel.config import Config
from accel.errors import AccelError
from accel.model.forward import compiled
from accel.patching import MethodPatch


class GatherPatch(MethodPatch):
    """Gathers `units` around a module's forward, unless a caller has. With `compiles`, `compile` applies to it."""

    method = "forward"

    def __init__(
        self,
        module: nn.Module,
        units: list[AnyUnit],
        config: Config,
        device_type: str,
        comm: Communicator,
        collectives: CollectiveScheduler,
        *,
        compiles: bool,
    ) -> None:
        super().__init__(module)
        self._units, self._config, self._device_type = units, config, device_type
        self._comm, self._collectives = comm, collectives
        self._subject = type(module).__name__, [unit.number for unit in units]
        self._run: Callable[..., Any] = compiled(self.original, module, compiles and config.compile)
        is_plain = getattr(self.original, "__func__", None) is type(module).forward
        self._is_outermost = is_outermost = any(not unit.shards for unit in units)
        self._is_inside_compiled_block = bool(config.compile) and is_plain and not (compiles or is_outermost)
        self._lowered = [
            name
            for name, parameter in module.named_parameters(recurse=False)
            if any(unit.gathered_as != parameter.dtype and any(parameter is p for p in unit.shards) for unit in units)
        ]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = self._run_in_fp32 if self.must_widen() else self._run
        closed = [unit for unit in self._units if not unit.is_open]
        output = self._gather_and_run(closed, run, args, kwargs) if closed else run(*args, **kwargs)
        if not closed and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            starts = starts_of_backward(output)
            for unit in self._units:
                note_inner_starts(unit, starts)
        return output

    def attributes(self) -> dict[str, Any]:
        if not self._is_inside_compiled_block:
            return super().attributes()
        # torch.compile tells callable objects apart by identity, and so would compile each block anew.
        return {"_accel_gathering": self, "forward": types.MethodType(_inside_compiled_block, self.owner)}

    def must_widen(self) -> bool:
        """Whether the module's weight is gathered in autocast's type, and autocast is off."""
        return bool(self._lowered) and not torch.is_autocast_enabled(self._device_type)

    def _gather_and_run(self, units: list[AnyUnit], run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._comm.is_closed:
            raise AccelError("A sharded model cannot run after close(). Take its state_dict() before closing.")
        loans.collect(None if self._is_outermost else (shard for unit in units for shard in unit.shards))
        if _needs_copies(units):
            with _on_copies(self._comm, units):
                return run(*args, **kwargs)
        if not torch.is_autocast_enabled(self._device_type):
            run = functools.partial(_run_widened, units, run)
        for unit in reversed(units):
            run = functools.partial(unit.run, run)
        trains = self.owner.training and torch.is_grad_enabled()
        with (
            in_lockstep(self._config, self._comm, self._collectives, FORWARD, self._subject)
            if trains
            else self._collectives.inferring()
        ):
            return run(*args, **kwargs)

    def _run_in_fp32(self, /, *args: Any, **kwargs: Any) -> Any:
        weights = {(self.owner, name): getattr(self.owner, name) for name in self._lowered}
        # A caller that turned autocast off may have cast the input to the dtype that it saw the weight in.
        seen = {weight.dtype for weight in weights.values()}
        args = tuple(arg.float() if isinstance(arg, Tensor) and arg.dtype in seen else arg for arg in args)
        with replaced({place: weight.float() for place, weight in weights.items()}):
            return self._run(*args, **kwargs)


def _run_widened(units: list[AnyUnit], run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs with all the units' weights in fp32, since any layer may read another's weight or its dtype."""
    lowered = [unit for unit in units if unit.shards and unit.gathered_as != unit.shards[0].dtype]
    weights = {place: getattr(*place) for unit in lowered for places in unit.places for place in places}
    widened = {weight: weight.float() for weight in set(weights.values())}
    try:
        with replaced({place: widened[weight] for place, weight in weights.items()}):
            return run(*args, **kwargs)
    finally:
        for weight, copy in widened.items():  # the forward may have written to it
            weight.data.copy_(copy.data)


def _inside_compiled_block(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() and not module._accel_gathering.must_widen():
        return type(module).forward(module, *args, **kwargs)
    return module._accel_gathering(*args, **kwargs)


def _needs_copies(units: Sequence[AnyUnit]) -> bool:
    """Whether this forward is under torch.func or forward-mode AD, which `fully_shard`'s hooks cannot run in."""
    return torch_private.is_in_transform() or torch_private.is_in_dual_level() or any(map(_stand_ins, units))


@contextmanager
def _on_copies(comm: Communicator, units: Sequence[AnyUnit]) -> Iterator[None]:
    """Opens the units with plain copies in their modules, through which backward still reaches the shards."""
    with ExitStack() as stack:
        for unit in units:
            if not unit.shards:
                continue
            given = _stand_ins(unit)
            weights = {place: _in_full(comm, weight) for place, weight in given.items()}
            shards = {place: shard for shard, places in zip(unit.shards, unit.places, strict=True) for place in places}
            if len(given) < len(shards):
                with replaced({place: shards[place] for place in given}), torch_private.outside_transforms():
                    weights = unit.run(functools.partial(_copy_weights, unit)) | weights
            stack.enter_context(replaced(weights))
            unit.is_open = True
            stack.callback(_close, unit)
        yield


def _stand_ins(unit: AnyUnit) -> dict[Place, Tensor]:
    """What `functional_call` has put in the unit's places. Assignment could only have put a Parameter there."""
    held = ((place, getattr(*place, None)) for places in unit.places for place in places)
    return {
        place: weight for place, weight in held if isinstance(weight, Tensor) and not isinstance(weight, nn.Parameter)
    }


def _in_full(comm: Communicator, given: Tensor) -> Tensor:
    inner = torch.func.debug_unwrap(given)
    if not isinstance(inner, DTensor):
        return given
    if inner is not given or (given.requires_grad and torch.is_grad_enabled()):
        raise AccelError(
            "functional_call() cannot differentiate or map over sharded parameters. "
            "Give it full ones, from acc.state_dict(model), or use backend: ddp."
        )
    return gather(comm, "functional_call()", [given])[0]


def _copy_weights(unit: AnyUnit) -> dict[Place, Tensor]:
    copies = [weight.clone() for weight in unit.gathered()]
    return {place: copy for copy, places in zip(copies, unit.places, strict=True) for place in places}


def _close(unit: AnyUnit) -> None:
    unit.is_open, unit.inner_start = False, None
