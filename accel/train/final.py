"""Final gradients in the script's hands: which accel has left in `.grad`, and what has become of them."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from accel import torch_private
from accel.backends.base.engine import optimizer_parameters
from accel.backends.base.gradients import OwnHook, elements, scale
from accel.errors import AccelError
from accel.tensors import Scalar
from accel.train.group import UpdateGroup


def publish(group: UpdateGroup) -> None:
    """Notes the gradients as they are now."""
    published = group.shared.published
    with torch_private.without_torch_function():
        for param in group.engine.parameters:
            if (grad := param.grad) is not None:
                published[param] = weakref.ref(grad), torch_private.version(grad)
            else:
                published.pop(param, None)


def are_edited(group: UpdateGroup) -> bool:
    """Whether any has been written, replaced or cleared since `publish`. A write through `.data` does not show."""
    published = group.shared.published
    with torch_private.without_torch_function():
        for param in group.engine.parameters:
            grad, known = param.grad, published.get(param)
            if grad is None or known is None:
                if grad is not None or known is not None:
                    return True
            elif known[1] != torch_private.version(grad) or known[0]() is not grad:
                return True
    return False


def are_present(group: UpdateGroup) -> bool:
    with torch_private.without_torch_function():
        for param in group.engine.parameters:
            if param.grad is not None:
                return True
    return False


def are_cleared(group: UpdateGroup) -> bool:
    """Whether there were gradients, and the script has set all to None."""
    return not are_present(group) and not group.shared.published.keys().isdisjoint(group.engine.parameters)


def made_by_script(group: UpdateGroup) -> list[Tensor]:
    """Outside a pass and a final window, the parameters whose gradient is not one that an earlier update has left."""
    published = group.shared.published
    with torch_private.without_torch_function():
        present = [(param, grad) for param in group.engine.parameters if (grad := param.grad) is not None]
    return [param for param, grad in present if param not in published or published[param][0]() is not grad]


def clear_leftovers(group: UpdateGroup) -> None:
    """Empties `.grad` of an earlier update's gradients. Any that the script has made by itself are carried."""
    if not are_present(group):
        return
    own = made_by_script(group)
    group.zeroed.update(zeros := {param for param in own if param.grad is not None and not param.grad.any()})
    own = [param for param in own if param not in zeros]
    if own and not group.is_plain():
        raise AccelError(
            "A parameter has a gradient that no training backward() has made, so it is not summed over the processes "
            "and the window. Train with loss.backward(); after a gradient of one process's own, call zero_grad()."
        )
    if group.unstepped:  # as in PyTorch, their gradients go on adding up
        stepped = optimizer_parameters([other for other in group.optimizers if other not in group.unstepped])
        own += set(optimizer_parameters(group.unstepped)).difference(stepped, own)
    group.engine.carry(own)
    group.engine.zero_grad()


def add_zeros(group: UpdateGroup) -> None:
    """Gives unused parameters the zeros that `zero_grad(set_to_none=False)` would have left them."""
    for param in group.zeroed:
        if param.grad is None:
            param.grad = torch.zeros_like(param)


@contextmanager
def unscaled(
    group: UpdateGroup, tensors: Sequence[Tensor], multiplier: Scalar, expected_factor: float
) -> Iterator[None]:
    """Around a pass: gives tensors outside all models, such as an input, the gradient of the update's own loss."""
    earlier = {tensor: tensor.grad for tensor in tensors}
    for tensor in tensors:
        tensor.grad = None
    try:
        yield
        factor = expected_factor if group.window.totals is None else group.window.totals.factor
        for tensor in tensors:
            if (grad := tensor.grad) is not None:
                scale([grad], factor.to(grad.device) if isinstance(factor, Tensor) else factor)
                before = earlier[tensor]
                earlier[tensor] = total = grad if before is None else before + grad
                group.shared.shares[total] = multiplier, factor
    finally:
        for tensor, grad in earlier.items():
            tensor.grad = grad


def measure_weights(group: UpdateGroup) -> Scalar:
    """A number that changes with this process's part of the weights, also if they are written through `.data`."""
    with torch_private.without_torch_function():
        return group.runtime.accel_norm(
            [elements(torch_private.local_part(param).data) for param in group.engine.parameters]
        )


def with_hooks(group: UpdateGroup) -> list[Tensor]:
    """The parameters on which the script has hooks. It can have none on a shard."""
    with torch_private.without_torch_function():
        return [
            param
            for param in filter(torch_private.has_gradient_hooks, group.engine.parameters)
            if not group.comm.is_shard(param) and any(map(_of_script, torch_private.gradient_hooks(param)))
        ]


def _of_script(hooks: Mapping[int, Any] | None) -> dict[int, Any]:
    return {key: hook for key, hook in (hooks or {}).items() if not isinstance(hook, OwnHook)}


@contextmanager
def hooks_deferred(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Keeps the script's hooks on these parameters from seeing the partial gradients of the block."""
    kept = [
        (hooks, _of_script(hooks)) for param in parameters for hooks in torch_private.gradient_hooks(param) if hooks
    ]
    for hooks, own in kept:
        for key in own:
            del hooks[key]
    try:
        yield
    finally:
        for hooks, own in kept:
            hooks.update(own)


@torch.no_grad()
def run_hooks(group: UpdateGroup) -> None:
    """Runs the deferred hooks as autograd would have, around adding the new gradients to any that were carried."""
    reached = [param for param in with_hooks(group) if param.grad is not None]
    for param in reached:
        for hook in _of_script(torch_private.gradient_hooks(param)[0]).values():
            if (replaced := hook(param.grad)) is not None:
                param.grad = replaced
    group.engine.add_carried()
    for param in reached:
        for hook in _of_script(torch_private.gradient_hooks(param)[1]).values():
            hook(param)
