"""Puts precision and compilation behind the model's own `forward`."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.data.batch_state import BatchState, Forward
from accel.errors import AccelError, ConfigError
from accel.model.blocks import outermost_with_forward
from accel.model.losses import TracingLosses
from accel.model.precision import Precision
from accel.patching import MethodPatch, patches
from accel.tensors import leaves


def patch_forward(
    model: nn.Module, precision: Precision, batch_state: BatchState, compile: object, *, overlaps: bool
) -> None:
    """Patches the model, or if it is only a container, its children. `compile` is the config key's value.

    `overlaps` says that gradients are summed during backward, which one compiled graph would hand over only at its end.
    """
    for module in outermost_with_forward(model):
        patches.install(_ForwardPatch(module, precision, batch_state, compile, overlaps=overlaps))


def compiled(forward: Any, module: nn.Module, compile: object) -> Any:
    """`forward` compiled as the `compile` key asks, unless the script has compiled its module itself."""
    if not compile or torch_private.is_compiled(module):
        return forward
    return torch.compile(forward, **(compile if isinstance(compile, dict) else {}))


def check_compile(compile: object) -> None:
    """Raises for options that torch refuses. It compiles nothing."""
    if isinstance(compile, dict):
        try:
            torch.compile(lambda: None, **compile)
        except Exception as error:
            cause = str(error).partition("\n")[0][:300]
            raise ConfigError(f"compile: torch.compile refuses these options ({cause}). Correct them.") from None


def check_devices(device: torch.device, models: Sequence[nn.Module], inputs: object) -> None:
    """Raises if the script has moved a model, or a tensor among `inputs`, off the device."""
    parameters = [param for model in models for param in model.parameters()]
    for what, tensors in (("model", parameters), ("model's input", leaves(inputs))):
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.device.type != device.type:
                raise AccelError(
                    f"The {what} is on {tensor.device}, but accel trains on {device}. Remove the script's own "
                    ".to(...), .cpu() or .cuda(), or use acc.device. For weights on the CPU, use acc.state_dict(model)."
                )


class _ForwardPatch(MethodPatch):
    method = "forward"

    def __init__(
        self, model: nn.Module, precision: Precision, batch_state: BatchState, compile: object, *, overlaps: bool
    ) -> None:
        super().__init__(model)
        self._precision, self._batch_state = precision, batch_state
        self._run = compiled(self.original, model, compile)
        self._is_compiled = bool(compile) or any(map(torch_private.is_compiled, model.modules()))
        self._cuts_graph = overlaps and self._is_compiled

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_compiling = torch.compiler.is_compiling()
        if self._cuts_graph and torch.is_grad_enabled() and not is_compiling:
            with torch_private.compiling_for_ddp():
                return self._forward(args, kwargs, is_compiling=False)
        return self._forward(args, kwargs, is_compiling=is_compiling)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_compiling: bool) -> Any:
        if self.owner.training and torch.is_grad_enabled():
            if is_compiling:
                self._batch_state.forward = Forward.AWAITING_BACKWARD
            else:
                self._batch_state.begin_forward((args, kwargs))
        if not ((self._is_compiled or is_compiling) and self._may_have_a_loss_to_weigh(args, kwargs)):
            return self._in_precision(args, kwargs)
        tracing = TracingLosses()
        with tracing:
            output = self._in_precision(args, kwargs)
        self._batch_state.traced_loss = tracing.found
        return output

    def _may_have_a_loss_to_weigh(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """A cross-entropy has integers for targets."""
        if not (torch.is_grad_enabled() and self._batch_state.do_weights_matter()):
            return False
        return any(isinstance(leaf, Tensor) and not leaf.is_floating_point() for leaf in leaves((args, kwargs)))

    def _in_precision(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            if self._precision.dtype is None:
                return self._run(*args, **kwargs)
            return self._precision.run(self._run, args, kwargs)
        except RuntimeError as error:
            if re.search(r"same device|XLA tensor|should be the same|is on cpu", str(error)):
                check_devices(self._precision.device, [self.owner], (args, kwargs))
            raise
