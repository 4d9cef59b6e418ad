"""A forward on copies of the weights, for torch.func and forward-mode AD, which `fully_shard`'s hooks cannot run in."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accel import torch_private
from accel.backends.fsdp.plan import Place
from accel.backends.fsdp.unit import AnyUnit
from accel.backends.fsdp.whole import gather
from accel.comm.communicator import Communicator
from accel.errors import AccelError


def needs_copies(units: Sequence[AnyUnit]) -> bool:
    return torch_private.is_in_transform() or torch_private.is_in_dual_level() or any(map(_stand_ins, units))


@contextmanager
def on_copies(comm: Communicator, units: Sequence[AnyUnit]) -> Iterator[None]:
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


@contextmanager
def replaced(weights: Mapping[Place, Tensor]) -> Iterator[None]:
    """Gives modules these tensors for parameters inside the block."""
    before = {place: getattr(*place) for place in weights}
    try:
        for place, weight in weights.items():
            torch_private.put_parameter(*place, weight)
        yield
    finally:
        for place, weight in before.items():
            torch_private.put_parameter(*place, weight)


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
    unit.is_open, unit.inner_outputs = False, []
