"""Gives an empty model its first values."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint import weights
from accel.comm.communicator import Communicator
from accel.errors import AccelError, first_few, warn
from accel.model import adapters, empty, hugging_face
from accel.model.adapters import Derivation
from accel.model.empty import CountingDataWrites
from accel.model.tape import History, Step
from accel.randomness import derive, seed_host, seeded
from accel.train import UpdateGroups
from accel.weights.whole_copies import WholeCopies

# Finds the code that gives a model's parameters their first values, in the order in which building it would run.

ADAPTER = "adapter"  # the stage in which peft's own initialisers run
FN = "fn"  # the stage in which the script's function runs
_RESETS = ("reset_parameters", torch_private.RESET_PARAMETERS, "init_weights")


class Initialiser(NamedTuple):
    """One call, which may write to any parameter beneath its module."""

    stage: str  # with `path`, it names the call, and so its random numbers
    path: str
    module: nn.Module
    run: Callable[[], object]

    @property
    def code(self) -> object:
        return getattr(inspect.unwrap(getattr(self.run, "func", self.run)), "__code__", None)

    @property
    def has_options(self) -> bool:
        """Whether a constructor may call it with other arguments than accel does, as timm's do."""
        return bool(inspect.signature(self.run).parameters)


def find_initialisers(model: nn.Module, fn: Callable[[nn.Module], object] | None) -> list[Initialiser]:
    """Each module's own reset, then the model's `_init_weights`, then peft's for its adapters, and last `fn`."""
    visits = list(_children_first(model, "", None, set()))
    borrowers = _borrowers(model)
    passed_over = adapters.adapter_modules(model) | {module for module, has_more in borrowers.items() if not has_more}
    # Borrowers go first, so that a tied weight ends with the numbers of the layer that made it.
    own = sorted(
        (visit for visit in visits if visit[1] not in passed_over), key=lambda visit: visit[1] not in borrowers
    )
    lora = adapters.lora_initialisers(model)
    return [
        *(Initialiser("reset", path, module, reset) for path, module, _ in own if (reset := _reset_of(module))),
        *(Initialiser("model", path, module, functools.partial(init, module)) for path, module, init in own if init),
        *(Initialiser(ADAPTER, path, module, lora[module]) for path, module, _ in visits if module in lora),
        *(Initialiser(FN, path, module, functools.partial(fn, module)) for path, module, _ in visits if fn),
    ]


def _children_first(
    module: nn.Module, path: str, init: Callable[..., object] | None, seen: set[nn.Module]
) -> Iterator[tuple[str, nn.Module, Callable[..., object] | None]]:
    """Each module, with its path and the `_init_weights(module)` of the nearest model around it that has one."""
    seen.add(module)
    if own := _method(module, hugging_face.INIT_WEIGHTS, module):
        init = None if _reset_of(module) else own  # a reset beside it applies it as it sees fit
    for name, child in module.named_children():
        if child not in seen:
            yield from _children_first(child, f"{path}.{name}", init, seen)
    yield torch_private.plain_name(path), module, init


def _reset_of(module: nn.Module) -> Callable[[], object] | None:
    if hugging_face.is_transformers_model(module):  # its `init_weights` does nothing a second time
        return None
    if hugging_face.is_instance(module, "transformers.pytorch_utils", "Conv1D"):
        return functools.partial(hugging_face.reset_conv1d, module)
    return next(filter(None, (_method(module, name) for name in (*_RESETS, hugging_face.INIT_WEIGHTS))), None)


def _method(module: nn.Module, name: str, *arguments: object) -> Callable[..., object] | None:
    """The module's method, if it takes these arguments. One that a wrapper only forwards to does not count."""
    if not callable(getattr(type(module), name, None)):
        return None
    method: Callable[..., object] = getattr(module, name)
    try:
        inspect.signature(method).bind(*arguments)
    except TypeError:
        return None
    return method


def _borrowers(model: nn.Module) -> dict[nn.Module, bool]:
    """The layers with a parameter that another has made, as a tied head has, and whether they have others too."""
    makers = empty.makers(model)
    layers = (module for module in model.modules() if not list(module.children()))
    are_own = {layer: [makers[param] is layer for param in layer.parameters()] for layer in layers}
    return {layer: any(flags) for layer, flags in are_own.items() if not all(flags)}


# Gives parameters what their constructor wrote to them, wherever the model's initialisers do not repeat that.


class ConstructorValues:
    """For some of a model's empty parameters. Every process must make it, before the stand-ins are in place."""

    def __init__(
        self,
        comm: Communicator,
        call: str,
        model: nn.Module,
        params: Collection[Tensor],
        initialisers: Sequence[Initialiser],
    ) -> None:
        self._lost = {param: lost for param, lost in empty.lost_writes(model).items() if param in params}
        self._makers = empty.makers(model)
        self._initialisers: dict[Tensor, list[Initialiser]] = {param: [] for param in self._lost}
        for initialiser in initialisers:
            for param in self._lost.keys() & initialiser.module.parameters():
                self._initialisers[param].append(initialiser)
        self._tapes = [*dict.fromkeys(lost.history.tape for lost in self._lost.values() if lost.history)]
        given = (tensor for tape in self._tapes for tensor in tape.given)  # each process may have drawn its own
        comm.broadcast_tensors(
            call, {f"a constructor's tensor {number}": tensor for number, tensor in enumerate(given)}
        )

    def write(self, copies: WholeCopies, seed: int) -> list[Tensor]:
        """Follows the initialisers. Returns the parameters that those have filled wrongly, and it cannot mend."""
        writes, wrong = copies.count_writes(), []
        for param, lost in self._lost.items():
            history = lost.history
            steps = history.steps() if history else []
            if writes[param] >= max(1, lost.writes) and not (history and self._goes_beyond(param, history, steps)):
                continue
            if history and steps and all(step.func for step in steps):
                copies.overwrite(param, history.replay(derive(seed, "constructor", self._tapes.index(history.tape))))
            elif writes[param]:
                wrong.append(param)
        return wrong

    def _goes_beyond(self, param: Tensor, history: History, steps: Sequence[Step]) -> bool:
        """Whether the constructor has done anything to a parameter but make the calls that accel makes too."""
        initialisers = self._initialisers[param]
        if any(call.code in history.tape.callers and call.has_options for call in initialisers):
            return True
        codes, made = {call.code for call in initialisers}, [step for step in steps if not step.is_copy]
        if len(made) == 1 and made[0].results:
            # It only came with numbers. For torch's layers those are meant; in others, initialisers replace them.
            maker = self._makers[param]
            is_container = isinstance(maker, nn.ParameterList | nn.ParameterDict)
            return type(maker).__module__.startswith("torch.nn.") and not is_container
        return any(codes.isdisjoint(step.callers) for step in made)


# Fills empty parameters by running the model's initialisers, with the same numbers on every backend and split.

_CALL = "init_weights()"


def init_weights(
    runtime: DistributedRuntime, update_groups: UpdateGroups, model: nn.Module, fn: Callable[[nn.Module], object] | None
) -> None:
    """`Accelerator.init_weights`."""
    comm = runtime.accel_comm

    def check_arguments() -> None:
        check_model(_CALL, model)
        if not (fn is None or callable(fn)):
            raise AccelError(f"{_CALL} got a {type(fn).__name__} as fn. Give a function that takes a module.")

    comm.run_or_raise_on_all(_CALL, check_arguments)
    if not (targets := empty.agree(comm, _CALL, [model])):
        if fn is not None and not all(comm.poll(_CALL, empty.was_once_empty(model)).values):
            raise AccelError(
                f"{_CALL} calls fn only for empty parameters, and this model was not built empty. Build it inside "
                "`with acc.init_empty():`, or call model.apply(fn) before set_up()."
            )
        return
    modules = set(model.modules())
    whole = next((root for root in update_groups.models if model in root.modules()), model)  # it has `_init_weights`
    initialisers = [
        initialiser
        for initialiser in find_initialisers(whole, fn)
        if initialiser.stage != FN or initialiser.module in modules
    ]
    _run(runtime, _CALL, whole, set(targets.values()), initialisers)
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


def init_absent(runtime: DistributedRuntime, call: str, model: nn.Module, keys: Collection[str]) -> None:
    """Fills those of a model's `keys` that are empty, as no file has had them. Every process must call it."""
    parameters = weights.parameters(model)
    targets = {parameters[key] for key in parameters.keys() & keys}
    if targets := targets.intersection(empty.agree(runtime.accel_comm, call, [model]).values()):
        are_adapters = targets <= adapters.adapter_parameters(model)
        due = [
            initialiser
            for initialiser in find_initialisers(model, None)
            if initialiser.stage == ADAPTER or not are_adapters
        ]
        _run(runtime, call, model, targets, due)
        empty.agree(runtime.accel_comm, call, [model])


def derive_adapters(runtime: DistributedRuntime, call: str, model: nn.Module, due: Sequence[Derivation]) -> None:
    """Computes what adapters take from the weights that have just been loaded. Every process must call it."""
    empties = set(empty.agree(runtime.accel_comm, call, [model]).values())
    if due := [derivation for derivation in due if empties.isdisjoint(derivation.layer.get_base_layer().parameters())]:
        targets = {param for derivation in due for param in derivation.layer.parameters()}
        initialisers = [Initialiser(ADAPTER, f"{path}.{name}", layer, run) for path, name, layer, run in due]
        _run(runtime, call, model, targets, initialisers, filled=targets - empties)
        empty.agree(runtime.accel_comm, call, [model])


def check_model(call: str, model: object) -> None:
    empty.check_not_building(call)
    if not isinstance(model, nn.Module):
        raise AccelError(f"{call} takes a torch.nn.Module as its first argument, and got a {type(model).__name__}.")


def make_fillable(runtime: DistributedRuntime, call: str, model: nn.Module, parameters: Collection[Tensor]) -> None:
    """Gives memory to those of the `parameters` that have none, since the model has not been set up."""
    if runtime.accel_comm.topology.is_sharded and any(param.is_meta for param in parameters):
        warn(f"{call} comes before set_up(), so every process will hold the whole model. Call set_up() first.")
    empty.make_fillable(model, parameters)


def _run(
    runtime: DistributedRuntime,
    call: str,
    model: nn.Module,
    targets: set[Tensor],
    initialisers: Sequence[Initialiser],
    filled: Collection[Tensor] = frozenset(),
) -> None:
    """Runs the initialisers, and keeps what they write to `targets`. Those are empty, but for the set of `filled`."""
    comm, unwritten = runtime.accel_comm, targets.difference(filled)
    comm.run_or_raise_on_all(call, lambda: make_fillable(runtime, call, model, unwritten))
    # What adapters derive draws nothing, so loading their base leaves the script's generator alone.
    seed = 0 if filled else comm.broadcast_object(call, int(torch.randint(2**62, (), device="cpu")))
    is_all_new = unwritten.issuperset(model.parameters())
    due = [
        initialiser
        for initialiser in initialisers
        if is_all_new or not targets.isdisjoint(initialiser.module.parameters())
    ]
    own, by_script = ([one for one in due if (one.stage == FN) == is_fn] for is_fn in (False, True))
    constructors = ConstructorValues(comm, call, model, unwritten - adapters.adapter_parameters(model), own)
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    copies = WholeCopies(runtime, call, model, targets, unwritten)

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
