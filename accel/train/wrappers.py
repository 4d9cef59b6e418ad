"""Leads calls of torch's own to the accelerators that are open: backward, a GradScaler's, and any optimizer's step.

Each is left as it is for whatever is not set up, and is put back as the last accelerator closes.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from accel import torch_private
from accel.backends.base.engine import optimizer_parameters
from accel.backends.base.gradients import is_inner_backward, scale
from accel.backends.base.optimizer_step import StepCall
from accel.errors import AccelError
from accel.model.losses import UNSCALED
from accel.train import closures, dropping
from accel.train.optimizer import is_set_up
from accel.train.routing import Routing
from accel.train.update import BackwardCall, Update
from accel.train.window import Phase

_open: "list[weakref.ref[Routing]]" = []  # the latest first
_installed = ExitStack()
# By scaler, the optimizers whose gradients it has unscaled since its last update(). None marks a call that found none.
_unscaled: "weakref.WeakKeyDictionary[GradScaler, set[Optimizer | None]]" = weakref.WeakKeyDictionary()


def add(routing: Routing) -> None:
    if not _open:
        _wrap(torch.autograd, "backward", _backward)
        _wrap(torch.nn.utils.clip_grad, torch_private.GROUP_BY_DEVICE, _group_by_device)
        for name, wrapper in {"scale": _scale, "unscale_": _unscale, "step": _step, "update": _update}.items():
            _wrap(GradScaler, name, wrapper)
        _installed.enter_context(register_optimizer_step_pre_hook(_before_step))
        _installed.enter_context(register_optimizer_step_post_hook(_after_step))
        torch_private.never_compile(_backward, _before_step, _after_step)
    if routing not in _routings():
        _open.insert(0, weakref.ref(routing))


def remove(routing: Routing) -> None:
    _open[:] = [reference for reference in _open if reference() not in (None, routing)]
    if not _open:
        _installed.close()


def _routings() -> list[Routing]:
    return [routing for reference in _open if (routing := reference()) is not None]


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    def unwrap() -> None:
        if getattr(owner, name) is wrapped:  # or else another library's wrapper calls it, and it passes that on
            setattr(owner, name, original)

    torch_private.never_compile(wrapped)
    setattr(owner, name, wrapped)
    _installed.callback(unwrap)


def _backward(
    original: Callable[..., None],
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Any = None,
    inputs: Any = None,
) -> None:
    gradients = grad_variables if grad_tensors is None else grad_tensors
    inputs = inputs if inputs is None or isinstance(inputs, Tensor | tuple | list | dict) else _kept(inputs)
    if not is_inner_backward():
        call = BackwardCall(tensors, retain_graph=retain_graph, create_graph=create_graph, inputs=inputs)
        for routing in _routings():
            if routing.backward(tensors, gradients, call):
                return
    original(tensors, grad_tensors, retain_graph, create_graph, grad_variables, inputs)


def _group_by_device(original: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any) -> Any:
    """Lets `clip_grad_value_` find no gradients inside a window, on which it would fail."""
    return original(lists, *args, **kwargs) if lists[0] else {}


def _kept(inputs: Any) -> Any:
    return inputs if isinstance(inputs, torch.autograd.graph.GradientEdge) else tuple(inputs)


# An optimizer that is not set up, over parameters that are


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_set_up(optimizer):
        return None
    closure = closures.find(args[1:], kwargs)
    for routing in _routings():
        if routing.is_stepping():
            return None
        routing.check_foreign(optimizer)
        for update in routing.updates_of(optimizer, before_backward=closure is not None):
            _check_foreign(update, optimizer, has_closure=closure is not None)
            if closure is None:
                _end_micro_batch(update, optimizer)
            elif not update.is_plain():
                shared = closures.with_loss_of_all(update, closure)
                return (
                    (args, kwargs | {"closure": shared})
                    if "closure" in kwargs
                    else ((args[0], shared, *args[2:]), kwargs)
                )
    return None


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if closures.find(args[1:], kwargs) is not None and not is_set_up(optimizer):
        for routing in _routings():
            if not routing.is_stepping():
                for update in routing.updates_of(optimizer):
                    _end_micro_batch(update, optimizer)


vars(_before_step)["ignores_gradients"] = vars(_after_step)["ignores_gradients"] = True  # the fused step stays on


def _check_foreign(update: Update, optimizer: Optimizer, *, has_closure: bool) -> None:
    """Its step cannot be held back. On no gradients, only those of torch's are known to do nothing."""
    has_scheduler = any("initial_lr" in param_group for param_group in optimizer.param_groups)
    is_known = type(optimizer).__module__.startswith("torch.optim") and not (has_scheduler or has_closure)
    is_unclipped = has_closure and (update.config.clip_grad_norm or update.config.clip_grad_value)
    is_training = has_closure or update.window.phase is not Phase.EMPTY
    if is_unclipped or (is_training and update.batch_state.accumulation_steps > 1 and not is_known):
        raise AccelError(
            f"{type(optimizer).__name__} has not been set up, so accel cannot hold it or its scheduler back inside a "
            "window, or clip for its closure. Pass it to set_up(); of one that wraps another, pass the outer one."
        )


def _end_micro_batch(update: Update, optimizer: Optimizer) -> None:
    """Does all of a step but the optimizer's own part. If the update is skipped, that finds no gradients."""
    if update.window.phase not in (Phase.EMPTY, Phase.BETWEEN_MICRO_BATCHES):
        update.step_for_script(StepCall(()))
    if update.latest_step is not None and not update.latest_step:
        for param in set(optimizer_parameters([optimizer])).intersection(update.engine.parameters):
            param.grad = None


# The script's own GradScaler, which would fail inside a window, where it finds no gradients


def _updates_of(scaler: GradScaler, optimizer: Optimizer) -> list[Update]:
    return [update for routing in _routings() for update in routing.updates_of(optimizer) if scaler.is_enabled()]


def _scale(original: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
    if scaler.is_enabled() and (routings := _routings()):
        routings[0].scalers.note(scaler)
    scaled = original(scaler, outputs)
    if isinstance(scaled, Tensor) and scaled is not outputs and scaled.grad_fn is not None:
        scaled.grad_fn.metadata[UNSCALED] = outputs.detach()  # type: ignore[index]
    return scaled


def _unscale(original: Callable[..., None], scaler: GradScaler, optimizer: Optimizer) -> None:
    if not (updates := _updates_of(scaler, optimizer)):
        return original(scaler, optimizer)
    done = _unscaled.setdefault(scaler, set())
    for update in updates:
        update.catch_up_with_others()
    grads = [param.grad for param in optimizer_parameters([optimizer]) if param.grad is not None]
    if not grads or not any(map(_has_final_gradients, updates)):
        done.add(None)
    elif optimizer not in done:
        scaler.scale(torch.empty(0, device=grads[0].device))  # it starts lazily, and this process may have had no loss
        original(scaler, optimizer)
        torch.autograd.graph.increment_version(grads)  # its kernel does not count the write
        done.add(optimizer)


def _step(original: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    if not (updates := _updates_of(scaler, optimizer)):
        return original(scaler, optimizer, *args, **kwargs)
    scaler.unscale_(optimizer)
    if optimizer not in _unscaled[scaler]:
        return optimizer.step(*args, **kwargs)
    with torch_private.unscaled_from_outside(optimizer), _others_unscaled(scaler, updates):
        result = original(scaler, optimizer, *args, **kwargs)
    for update in updates:
        if update.window.phase is Phase.FINAL:  # the scaler has found an overflow, and has not stepped
            update.is_step_seen = True
            dropping.drop(update)
            update.window.is_left_out_by_scaler = True
            update.step(StepCall(()))
    return result


def _has_final_gradients(update: Update) -> bool:
    """They are also after a step on this batch, for the group's other optimizers."""
    is_stepped = update.latest_step is not None and not update.window_end.is_batch_new()
    return is_stepped or update.window.phase is Phase.FINAL


@contextmanager
def _others_unscaled(scaler: GradScaler, updates: list[Update]) -> Iterator[None]:
    """Unscales the rest of a group's gradients for the block, as all have one norm."""
    done = set(optimizer_parameters([optimizer for optimizer in _unscaled[scaler] if optimizer]))
    final = (update for update in updates if update.window.phase is Phase.FINAL)
    parameters = [param for update in final for param in update.engine.parameters]
    masters = {param: master for update in updates for param, master in update.engine.master_weights().items()}
    rest = [param for param in parameters if masters.get(param, param) not in done and param.grad is not None]
    loss_scale = scaler.scale(torch.ones((), device=rest[0].device)) if rest else torch.ones(())
    scale([torch_private.local_part(param.grad) for param in rest], loss_scale.reciprocal())
    try:
        yield
    finally:
        scale([torch_private.local_part(param.grad) for param in rest if param.grad is not None], loss_scale)


def _update(original: Callable[..., None], scaler: GradScaler, new_scale: Any = None) -> None:
    if _unscaled.pop(scaler, None) != {None} or new_scale is not None:
        original(scaler, new_scale)
