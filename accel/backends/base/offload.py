"""`offload`: an optimizer steps host copies of its parameters, so that its state never comes to the device.

torchao's `CPUOffloadOptimizer` takes each gradient as backward makes it, before the reduction, the script's edits and
the clipping, and so would make another update.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.backends.base.device import LocalRuntime
from accel.backends.base.stand_ins import standing_in
from accel.errors import NotOfferedError
from accel.introspection import has_two_passes, needs_closure
from accel.patching import MethodPatch, patches
from accel.tensors import map_tensors
from accel.torch_private import has_own_step_hooks, local_part


def keep_state_on_host(optimizer: Optimizer) -> None:
    """Raises for an optimizer that reaches the weights in other ways than through its parameter groups."""
    wraps_another = any(isinstance(value, Optimizer) for value in vars(optimizer).values())
    if needs_closure(optimizer) or has_two_passes(optimizer) or wraps_another:
        raise NotOfferedError(
            f"offload cannot work with {type(optimizer).__name__}, which runs the model or another optimizer in its "
            "step. Turn it off, or use a plain optimizer."
        )
    patches.install(_LoadOnHost(optimizer))


class _LoadOnHost(MethodPatch):
    """torch moves a loaded state to its parameter's device, so this shows it parameters with no memory on the host."""

    method = "load_state_dict"
    bypasses_setattr = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        listed = (param for param_group in self.owner.param_groups for param in param_group["params"])
        outlines = {param: _outline_on_host(param) for param in listed if not param.is_cpu}
        with standing_in(self.owner, outlines):
            return self.original(*args, **kwargs)


def _outline_on_host(param: Tensor) -> Tensor:
    return torch.empty((), dtype=param.dtype, device="cpu").expand(param.shape)


@contextmanager
def on_host(optimizers: Sequence[Optimizer], runtime: LocalRuntime) -> Iterator[list[Tensor]]:
    """Inside the block, the optimizers hold host copies of what has a gradient. Yields the gradients that they read.

    The weights are copied anew each time, since a write through `.data` leaves no trace.
    """
    listed = (param for optimizer in optimizers for group in optimizer.param_groups for param in group["params"])
    gradients = {param: param.grad for param in listed if param.grad is not None}
    moved = [param for param in gradients if not param.is_cpu]
    if moved and any(map(has_own_step_hooks, optimizers)):
        raise NotOfferedError(
            "With offload, a step hook would miss the copies that are stepped. Put its lines around optimizer.step()."
        )
    copies = runtime.accel_to_host([*(param.detach() for param in moved), *(gradients[param] for param in moved)])
    stand_ins = dict(zip(moved, copies, strict=False))
    for param, gradient in zip(moved, copies[len(moved) :], strict=True):
        stand_ins[param].requires_grad_(param.requires_grad).grad = gradients[param] = gradient
    with ExitStack() as stack:
        for optimizer in optimizers:
            for param in stand_ins.keys() & optimizer.state.keys():  # as Adagrad's, which it makes as it is built
                optimizer.state[param] = map_tensors(Tensor.cpu, optimizer.state[param])
            stack.enter_context(standing_in(optimizer, stand_ins))
        yield [*map(local_part, gradients.values())]
    with torch.no_grad():
        for param, stepped in stand_ins.items():
            local_part(param).copy_(local_part(stepped), non_blocking=True)
    torch.autograd.graph.increment_version(moved)
