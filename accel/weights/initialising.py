"""Fills empty parameters by running the model's initialisers, with the same numbers on every backend and split."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from accel.backends.base.backend import Backend
from accel.checkpoint import weights
from accel.errors import AccelError, first_few, warn
from accel.model import adapters, derived_adapters, empty
from accel.model.data_writes import CountingDataWrites
from accel.model.initialisers import ADAPTER, FN, Initialiser, find_initialisers
from accel.randomness import derive, seed_host, seeded
from accel.train import UpdateGroups
from accel.weights.constructor_values import ConstructorValues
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
        if fn is not None and not all(comm.all_gather_object(_CALL, empty.was_once_empty(model))):
            raise AccelError(
                f"{_CALL} calls fn only for empty parameters, and this model was not built empty. Build it inside "
                "`with acc.init_empty():`, or call model.apply(fn) before set_up()."
            )
        return
    modules = set(model.modules())
    whole = next((each for each in update_groups.models if model in each.modules()), model)  # it has `_init_weights`
    initialisers = [each for each in find_initialisers(whole, fn) if each.stage != FN or each.module in modules]
    _run(backend, _CALL, whole, set(targets.values()), initialisers)
    left = empty.agree(comm, _CALL, [model])
    empty.guard(update_groups.models)
    if left:
        raise AccelError(
            f"{_CALL} has left {len(left)} of the parameters empty, in whole or in part: {first_few([*left])}. "
            + (
                "Of peft's adapters it knows plain LoRA: add any other kind once the base model is filled."
                if adapters.adapter_parameters(model).issuperset(left.values())
                else "Give their modules a reset_parameters() method, or pass fn=, which gets each module. Build a "
                "layer with weight norm, or one that is given large weights, outside the init_empty() block."
            )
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


def derive_adapters(backend: Backend, call: str, model: nn.Module, due: Sequence[derived_adapters.Derivation]) -> None:
    """Computes what adapters take from the weights that have just been loaded. Every process must call it."""
    empties = set(empty.agree(backend.comm, call, [model]).values())
    if due := [derivation for derivation in due if empties.isdisjoint(derivation.layer.get_base_layer().parameters())]:
        targets = {param for derivation in due for param in derivation.layer.parameters()}
        initialisers = [Initialiser(ADAPTER, f"{path}.{name}", layer, run) for path, name, layer, run in due]
        _run(backend, call, model, targets, initialisers, filled=targets - empties)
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
    backend: Backend,
    call: str,
    model: nn.Module,
    targets: set[Tensor],
    initialisers: Sequence[Initialiser],
    filled: Collection[Tensor] = frozenset(),
) -> None:
    """Runs the initialisers, and keeps what they write to `targets`. Those are empty, but for the set of `filled`."""
    comm, unwritten = backend.comm, targets.difference(filled)
    comm.run_or_raise_on_all(call, lambda: make_fillable(backend, call, model, unwritten))
    # What adapters derive draws nothing, so loading their base leaves the script's generator alone.
    seed = 0 if filled else comm.all_gather_object(call, int(torch.randint(2**62, (), device="cpu")))[0]
    is_all_new = unwritten.issuperset(model.parameters())
    due = [each for each in initialisers if is_all_new or not targets.isdisjoint(each.module.parameters())]
    own, by_script = ([one for one in due if (one.stage == FN) == is_fn] for is_fn in (False, True))
    constructors = ConstructorValues(comm, call, model, unwritten - adapters.adapter_parameters(model), own)
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    copies = WholeCopies(backend, call, model, targets, unwritten)

    def run(stage: Sequence[Initialiser]) -> None:
        for initialiser in stage:
            seed_host(derive(seed, initialiser.stage, initialiser.path))
            initialiser.run()

    try:
        with seeded(seed), torch.no_grad(), copies.in_place(), CountingDataWrites():
            run(own)
            wrong, before = constructors.write(copies, seed), copies.count_writes()
            run(by_script)
            after = copies.count_writes()
            if lost := [names[param] for param in wrong if after[param] == before[param]]:
                raise AccelError(
                    f"{call} cannot repeat what was written to {first_few(lost)} while the model was empty. Move "
                    "those lines into the init_empty() block, or pass them as fn=. Build a layer that is given large "
                    "weights, or draws from a generator of its own, outside that block."
                )
    except BaseException:  # or what the first initialisers wrote would pass for the model's weights
        empty.make_empty_again(model, targets)
        raise
