"""Empty parameters, and noticing when they are filled."""

import functools
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from accel import torch_private
from accel.comm.communicator import Communicator
from accel.errors import AccelError, first_few
from accel.model.replicas import named_parameters
from accel.model.tape import History, Recorder

# Makes writes through `parameter.data` count, which torch's count of in-place writes leaves out.


class CountingDataWrites(TorchFunctionMode):
    """Has writes through `parameter.data` raise its version. Only for building a model, as graphs check versions."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.data and isinstance(parameter := args[0], nn.Parameter):
            if len(args) == 1:
                return parameter.detach()  # which shares the count
            if not _is_conversion(parameter, args[1]):
                torch.autograd.graph.increment_version(parameter)
            args = parameter, args[1].to("meta") if parameter.is_meta else args[1]
        return func(*args, **kwargs or {})


def _is_conversion(parameter: Tensor, data: Tensor) -> bool:
    """Whether `data` is what a module's `to` makes of an empty parameter."""
    return data is parameter or (data.is_meta and (data.dtype, data.stride()) != (parameter.dtype, parameter.stride()))


# Parameters that have a shape and no numbers yet.
# Until `set_up`, an empty parameter is on the meta device. From then on it has its memory, or its shard, which holds
# NaN. So a script may fill it in any way that PyTorch has. Meanwhile its module and all above that have hooks, which
# refuse to use it, and which go once it is filled.

_GUARD = "_accel_empty"
_HISTORY = "_accel_history"  # on a parameter, until its module's guard takes it
_building_lock = threading.RLock()  # blocks on two threads could undo each other's patch
_building_threads: list[int] = []
_once_empty: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class LostWrites(NamedTuple):
    """What was written to a parameter on the meta device, to no effect."""

    writes: int
    history: History | None  # None if some of that was outside the `init_empty` block


@dataclass
class _Guard:
    """What a module has while a parameter beneath it is empty. A deep copy of the module gets one of its own."""

    hooks: list[RemovableHandle]
    unfilled: dict[str, int] = field(default_factory=dict)  # its own that hold NaN, with their counts of writes then
    lost: dict[str, LostWrites] = field(default_factory=dict)  # of its own, as they left the meta device
    made: set[Tensor] = field(default_factory=set)  # the parameters that it was built with, and had first
    histories: dict[Tensor, History | None] = field(default_factory=dict)  # of its own, until then


@contextmanager
def building() -> Iterator[None]:
    """Puts each floating-point `nn.Parameter` that this thread makes inside the block on the meta device.

    A hook on registration could not tell a new parameter from one with real weights that is being tied to.
    """
    thread = threading.get_ident()
    owners: dict[nn.Module, None] = {}
    first_owners: dict[Tensor, nn.Module] = {}
    recorder, made = Recorder(), []

    def create_empty(cls: type[nn.Parameter], data: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cls is nn.Parameter and threading.get_ident() == thread and _can_be_empty(data):
            made.append(create(cls, recorder.emptied(data), *args, **kwargs))
            return made[-1]
        return create(cls, data, *args, **kwargs)

    def note_owner(owner: nn.Module, name: str, part: Tensor | nn.Module | None) -> None:
        if threading.get_ident() == thread:
            owners[owner] = None
            if isinstance(part, nn.Parameter):
                first_owners.setdefault(part, owner)

    with (
        _building_lock,
        nn.modules.module.register_module_parameter_registration_hook(note_owner),
        nn.modules.module.register_module_buffer_registration_hook(note_owner),
        nn.modules.module.register_module_module_registration_hook(note_owner),  # a deep copy registers nothing else
    ):
        create = nn.Parameter.__new__
        _building_threads.append(thread)
        nn.Parameter.__new__ = staticmethod(create_empty)  # type: ignore[assignment, method-assign]
        try:
            with recorder, CountingDataWrites():
                yield
        except Exception as error:  # from `.to(device)` or `from_pretrained`, say
            error.add_note(
                "Inside `with acc.init_empty():` parameters have no numbers. Only build the model there, from its "
                "config: set_up() moves it, and load_weights() fills it."
            )
            raise
        finally:
            nn.Parameter.__new__ = staticmethod(create)  # type: ignore[method-assign]
            _building_threads.pop()
    for param in made:
        vars(param)[_HISTORY] = recorder.history_of(param)
    guard(owners)
    for module in _modules([*owners]):
        recorder.fill_by_products([*module.buffers(recurse=False), *vars(module).values()])
        if _GUARD in vars(module):
            _take_histories(module)
            _guard_of(module).made |= {
                param for _, param in _own_parameters(module) if first_owners.get(param) is module
            }
        if _marked_in(module) or any(True for _ in module.buffers(recurse=False)):
            vars(module).setdefault(torch_private.CONVERT_MODULE, functools.partial(_convert, module))


def check_not_building(call: str) -> None:
    if threading.get_ident() in _building_threads:
        raise AccelError(f"{call} was called inside `with acc.init_empty():`. Only build the model there.")


def can_hold_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def give_memory(parameter: Tensor, device: torch.device | str) -> None:
    """Takes a parameter off the meta device, in place, and fills it with NaN."""
    torch_private.replace_data(parameter, torch.full_like(parameter, torch.nan, device=device))


def give_one_number(parameter: Tensor) -> None:
    """Takes a parameter off the meta device at no cost: all its elements are one NaN, until it is copied."""
    if parameter.is_contiguous():
        nan = torch.full((), torch.nan, dtype=parameter.dtype, device="cpu")
        torch_private.replace_data(parameter, nan.expand(parameter.shape))
    else:  # it would lose its memory format
        give_memory(parameter, "cpu")


def make_fillable(model: nn.Module, parameters: Collection[Tensor]) -> None:
    """Gives host memory to those of a model's `parameters` that have none, as it is not set up. They stay empty."""
    note_lost_writes(model)
    if on_meta := {param for param in parameters if param.is_meta and can_hold_nan(param)}:
        for parameter in on_meta:
            give_memory(parameter, "cpu")
        mark([model], on_meta)


@torch.no_grad()
def make_empty_again(model: nn.Module, parameters: Collection[Tensor]) -> None:
    """Takes the numbers from these of a model's parameters, given as a set. They keep their memory."""
    for parameter in filter(can_hold_nan, parameters):
        torch_private.local_part(parameter).fill_(torch.nan)
    mark([model], parameters)


def note_lost_writes(model: nn.Module) -> None:
    """Before a model's parameters leave the meta device, notes what has been written to them there."""
    for module in model.modules():
        _stop_converting(module)
        _note_lost(module)


def lost_writes(model: nn.Module) -> dict[Tensor, LostWrites]:
    """What `note_lost_writes` found. A tied parameter has no count, since it was initialised once for each owner."""
    found: dict[Tensor, LostWrites] = {}
    for module in (module for module in model.modules() if _GUARD in vars(module)):
        for name, param in _own_parameters(module):
            lost = _guard_of(module).lost.get(name, LostWrites(0, None))
            found[param] = LostWrites(0, found[param].history or lost.history) if param in found else lost
    return found


def was_once_empty(model: nn.Module) -> bool:
    return any(module in _once_empty for module in model.modules())


def makers(model: nn.Module) -> dict[Tensor, nn.Module]:
    """The module that made each parameter. For one that was tied outside `init_empty`, its first owner."""
    found: dict[Tensor, nn.Module] = {}
    for module in model.modules():
        for _, parameter in _own_parameters(module):
            if parameter not in found or (_GUARD in vars(module) and parameter in _guard_of(module).made):
                found[parameter] = module
    return found


def mark(models: Sequence[nn.Module], parameters: Collection[Tensor]) -> None:
    """Notes that these of the models' parameters, given as a set, are empty."""
    for module in _modules(models):
        for name, parameter in _own_parameters(module):
            if parameter in parameters and parameter.numel() and not parameter.is_meta:
                _guard_of(module).unfilled[name] = torch_private.version(parameter)
    guard(models)


def unmark(models: Sequence[nn.Module], parameters: Collection[Tensor]) -> None:
    """Notes that these of the models' parameters, given as a set, have been filled."""
    for module in _modules(models):
        for name, parameter in _own_parameters(module):
            if _GUARD in vars(module) and parameter in parameters:
                vars(module)[_GUARD].unfilled.pop(name, None)
    guard(models)


def guard(models: Iterable[nn.Module]) -> None:
    """Gives hooks to just those modules that have an empty parameter beneath them."""

    def visit(module: nn.Module) -> bool:
        if module not in needs_hooks:
            needs_hooks[module] = False  # a module may hold its parent
            needs_hooks[module] = any([*map(visit, module.children())]) or bool(_marked_in(module))
        return needs_hooks[module]

    needs_hooks: dict[nn.Module, bool] = {}
    for model in models:
        visit(model)
    for module, is_needed in needs_hooks.items():
        if is_needed:
            _guard_of(module)
        elif _GUARD in vars(module):
            _once_empty.add(module)
            _stop_converting(module)
            for hook in vars(module).pop(_GUARD).hooks:
                hook.remove()


def find(models: Sequence[nn.Module]) -> dict[str, Tensor]:
    """The models' empty parameters by name, as far as this process can tell alone."""
    found = {
        parameter
        for module in _modules(models)
        for parameter, writes in _marked_in(module).items()
        if _lacks_numbers(parameter) or (_has_no_part(parameter) and torch_private.version(parameter) == writes)
    }
    return {name: param for name, param in named_parameters(models).items() if param in found}


def agree(comm: Communicator, call: str, models: Sequence[nn.Module]) -> dict[str, Tensor]:
    """The parameters that are empty on any process, by name. The others lose their marks. All processes must call."""
    own = [name for name, param in find(models).items() if not _has_no_part(param)]
    names = {name for listed in comm.all_gather_distinct(call, own) for name in listed}
    parameters = named_parameters(models)
    unmark(models, {param for name, param in parameters.items() if name not in names})
    return {name: param for name, param in parameters.items() if name in names}


def refuse(what: str, names: Collection[str]) -> None:
    """Raises if there are any `names` of empty parameters, which `what` would use."""
    if names:
        raise AccelError(
            f"{what} needs the weights, and {len(names)} of the parameters are still empty: {first_few([*names])}. "
            "Fill them first, with acc.load_weights(model, path), acc.load(directory) or acc.init_weights(model)."
        )


def _can_be_empty(data: Any) -> bool:
    is_plain = type(data) in (Tensor, nn.Parameter) and data.layout == torch.strided
    return is_plain and can_hold_nan(data) and data.numel() > 0


def _lacks_numbers(parameter: Tensor) -> bool:
    return parameter.is_meta or bool(torch_private.local_part(parameter).isnan().any())


def _has_no_part(parameter: Tensor) -> bool:
    """Whether it is a shard of which this process has no rows."""
    return not torch_private.local_part(parameter).numel()


def _modules(models: Sequence[nn.Module]) -> Iterable[nn.Module]:
    return dict.fromkeys(module for model in models for module in model.modules())


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return module.named_parameters(recurse=False, remove_duplicate=False)


def _marked_in(module: nn.Module) -> dict[Tensor, int | None]:
    """The module's own parameters that are empty unless the script has written to them, with their counts of writes."""
    unfilled = vars(module)[_GUARD].unfilled if _GUARD in vars(module) else {}
    return {param: unfilled.get(name) for name, param in _own_parameters(module) if param.is_meta or name in unfilled}


def _guard_of(module: nn.Module) -> _Guard:
    if _GUARD not in vars(module):
        hooks = [
            module.register_forward_pre_hook(_before_forward),
            module.register_state_dict_pre_hook(_before_state_dict),
            module.register_load_state_dict_pre_hook(_before_loading),
        ]
        vars(module)[_GUARD] = _Guard(hooks)
    found: _Guard = vars(module)[_GUARD]
    return found


def _take_histories(module: nn.Module) -> None:
    """Moves them from the parameters to the guard, where a deep copy of the module has them too."""
    for _, param in _own_parameters(module):
        if _HISTORY in vars(param):
            _guard_of(module).histories[param] = vars(param).pop(_HISTORY)


def _note_lost(module: nn.Module) -> None:
    _take_histories(module)
    for name, param in _own_parameters(module):
        if param.is_meta:
            history, writes = _guard_of(module).histories.get(param), torch_private.version(param)
            _guard_of(module).lost[name] = LostWrites(
                writes, history if history and writes <= history.version else None
            )


def _convert(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Runs an empty module's `to` or `to_empty`. A move is an error, and newly allocated parameters stay empty."""
    on_meta = [name for name, param in _own_parameters(module) if param.is_meta]
    buffers = dict(module.named_buffers(recurse=False))
    _note_lost(module)
    try:
        result = getattr(type(module), torch_private.CONVERT_MODULE)(module, *args, **kwargs)
    except NotImplementedError as error:
        raise AccelError("An empty model cannot be moved. Remove its .to(device): set_up() does that.") from error
    for name, buffer in module.named_buffers(recurse=False):
        if name in buffers and buffer is not buffers[name] and not buffers[name].is_meta:
            buffer.detach().copy_(buffers[name])  # no file would restore what `to_empty` has dropped
    if on_meta:
        make_empty_again(
            module, {param for name, param in _own_parameters(module) if name in on_meta and not param.is_meta}
        )
    return result


def _stop_converting(module: nn.Module) -> None:
    if getattr(vars(module).get(torch_private.CONVERT_MODULE), "func", None) is _convert:
        del vars(module)[torch_private.CONVERT_MODULE]


def _before_forward(module: nn.Module, args: object) -> None:
    refuse(f"The forward of {type(module).__name__}", find([module]))
    unmark([module], set(module.parameters()))


def _before_state_dict(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    # On the meta device, libraries ask for it to learn the names and shapes, and nobody could take it for weights.
    if not keep_vars:
        refuse("state_dict()", [prefix + name for name, param in find([module]).items() if not param.is_meta])


def _before_loading(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    _note_lost(module)
    for name, parameter in _own_parameters(module):
        given = state.get(prefix + name)
        if isinstance(given, Tensor) and not given.is_meta and given.shape == parameter.shape:
            if parameter.is_meta and can_hold_nan(parameter) and not metadata.get("assign_to_params_buffers"):
                give_memory(parameter, "cpu")  # torch would copy nothing
            vars(module)[_GUARD].unfilled.pop(name, None)
