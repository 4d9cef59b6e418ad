"""Fills empty parameters by running the model's initialisers, with the same numbers on every backend and split."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from accel.backend import Backend
from accel.checkpoint import weights
from accel.errors import AccelError, first_few, warn
from accel.model import adapters, empty
from accel.model.data_writes import CountingDataWrites
from accel.model.initialisers import ADAPTER, FN, Initialiser, find_initialisers
from accel.randomness import derive, seed_host, seeded
from accel.update import UpdateGroups
from accel.weights.whole_copies import WholeCopies

_CALL = "init_weights()"


def init_weights(
    backend: Backend, update_groups: UpdateGroups, model: nn.Module, fn: Callable[[nn.Module], object] | None
) -> None:
    """`Accelerator.init_weights`."""
    comm = backend.comm

    def check_arguments() -> None:
        check_model(_CALL, model)
        if not (fn is None or callable(fn)):
            raise AccelError(f"{_CALL} got a {type(fn).__name__} as fn. Give a function that takes a module.")

    comm.run_or_raise_on_all(_CALL, check_arguments)
    if not (targets := empty.agree(comm, _CALL, [model])):
        if fn is not None:
            warn(f"{_CALL} has not called fn, as no parameter is empty. To overwrite weights, use model.apply(fn).")
        return
    modules = set(model.modules())
    whole = next((each for each in update_groups.models if model in each.modules()), model)  # it has `_init_weights`
    initialisers = [each for each in find_initialisers(whole, fn) if each.stage != FN or each.module in modules]
    writes = _run(backend, _CALL, whole, set(targets.values()), initialisers)
    lost = empty.lost_writes(model)
    left = empty.agree(comm, _CALL, [model])
    empty.guard(update_groups.models)
    if left:
        raise AccelError(
            f"{_CALL} has left {len(left)} of the parameters empty, in whole or in part: {first_few([*left])}. "
            + (
                "Of peft's adapters it knows plain LoRA: add any other kind once the base model is filled."
                if adapters.adapter_parameters(model).issuperset(left.values())
                else "What a constructor writes is lost under init_empty(). Give their modules a reset_parameters() "
                "method, or pass fn=, which gets each module. Build a layer with weight norm outside that block."
            )
        )
    if fn is None and (names := [name for name, each in targets.items() if lost.get(each, 0) > writes[each]]):
        warn(
            f"{_CALL} cannot repeat all that was written to {first_few(names)} while the model was empty, as by its "
            "constructor. Move those lines into a reset_parameters() method, or pass them as fn=. Build a layer that "
            "is given its weights outside the init_empty() block."
        )


def init_absent(backend: Backend, call: str, model: nn.Module, keys: Collection[str]) -> None:
    """Fills those of a model's `keys` that are empty, as no file has had them. Every process must call it."""
    parameters = weights.parameters(model)
    targets = {parameters[key] for key in parameters.keys() & keys}
    if targets := targets.intersection(empty.agree(backend.comm, call, [model]).values()):
        are_adapters = targets <= adapters.adapter_parameters(model)
        due = [each for each in find_initialisers(model, None) if each.stage == ADAPTER or not are_adapters]
        _run(backend, call, model, targets, due)
        empty.agree(backend.comm, call, [model])


def check_model(call: str, model: object) -> None:
    empty.check_not_building(call)
    if not isinstance(model, nn.Module):
        raise AccelError(f"{call} takes a torch.nn.Module as its first argument, and got a {type(model).__name__}.")


def make_fillable(backend: Backend, call: str, model: nn.Module, parameters: Collection[Tensor]) -> None:
    """Gives memory to those of the `parameters` that have none, since the model has not been set up."""
    if backend.comm.topology.is_sharded and any(each.is_meta for each in parameters):
        warn(f"{call} comes before set_up(), so every process will hold the whole model. Call set_up() first.")
    empty.make_fillable(model, parameters)


def _run(
    backend: Backend, call: str, model: nn.Module, targets: set[Tensor], initialisers: Sequence[Initialiser]
) -> Mapping[Tensor, int]:
    """Runs the initialisers, and keeps what they write to `targets`. Returns how often they wrote to each."""
    comm = backend.comm
    comm.run_or_raise_on_all(call, lambda: make_fillable(backend, call, model, targets))
    seed = comm.all_gather_object(call, int(torch.randint(2**62, (), device="cpu")))[0]
    is_all_new = targets.issuperset(model.parameters())
    due = [each for each in initialisers if is_all_new or not targets.isdisjoint(each.module.parameters())]
    copies = WholeCopies(backend, call, model, targets, writes_buffers=is_all_new)
    try:
        with seeded(seed), torch.no_grad(), copies.in_place(), CountingDataWrites():
            for initialiser in due:
                seed_host(derive(seed, initialiser.stage, initialiser.path))
                initialiser.run()
    except BaseException:  # or what the first initialisers wrote would pass for the model's weights
        empty.make_empty_again(model, targets)
        raise
    return copies.count_writes()
