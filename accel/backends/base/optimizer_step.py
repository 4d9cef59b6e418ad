"""Steps an optimizer through torch's fused kernel, which can scale the gradients in the same pass."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import ASGD, SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, Optimizer, RAdam, RMSprop, Rprop
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from accel import torch_private
from accel.tensors import Scalar, by_dtype

_ELEMENTWISE = (Adam, AdamW, SGD, Adagrad, RMSprop, Adadelta, Adamax, NAdam, RAdam, Rprop, ASGD)
_PLAIN_TYPES = (torch.nn.Parameter, Tensor)


class StepCall(NamedTuple):
    """Which optimizers the script steps, and with which arguments."""

    optimizers: Sequence[Optimizer]
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}
    leaves_gradients: bool = True  # for the script to read


class OptimizerStep:
    """Runs one optimizer's own `step`. It is marked as fused only meanwhile, so its saved state stays plain."""

    def __init__(self, optimizer: Optimizer, step: Callable[..., Any], device: torch.device, *, may_fuse: bool) -> None:
        self.optimizer = optimizer
        self.step_plainly = step
        self._device = device
        self._may_fuse = may_fuse and has_fused_kernel(type(optimizer), device)
        # On the CPU a fused 16-bit step gains nothing, and would round differently.
        self._dtypes = (torch.float32,) if device.type == "cpu" else (torch.float32, torch.bfloat16, torch.float16)
        self._is_bare_adam = isinstance(optimizer, Adam) and torch_private.is_own_step(optimizer, step)
        self._adopted_state: object = None
        self._adopted_outline: object = None

    def prepare(self) -> bool:
        """Readies the state for `step_scaled`, and returns whether that would now give `step_plainly`'s result."""
        optimizer = self.optimizer
        if not self._may_fuse or torch_private.has_step_hooks(optimizer):  # a hook would see unscaled gradients
            return False
        if not all(map(self._can_fuse, optimizer.param_groups)):
            return False
        # The script may replace the state, or change a parameter's shape or layout, at any time.
        if optimizer.state is self._adopted_state and self._outline() == self._adopted_outline:
            return True
        fits = self._adopt_state()
        self._adopted_state, self._adopted_outline = optimizer.state if fits else None, self._outline()
        return fits

    def step_scaled(self, factor: Scalar, call: StepCall) -> Any:
        """Multiplies the gradients by `factor` as it steps. torch's own optimizers take no arguments."""
        grad_scale = None
        if isinstance(factor, Tensor):
            grad_scale = factor.float().reciprocal()
        elif factor != 1:
            divisor = 1 / factor if factor else math.inf
            grad_scale = torch.scalar_tensor(divisor, dtype=torch.float32, device=self._device)
        param_groups = self.optimizer.param_groups
        stepped = [[param for param in param_group["params"] if param.grad is not None] for param_group in param_groups]
        if not (self._is_bare_adam and self._call_adam_kernel(stepped, grad_scale)):
            self._step_as_fused(grad_scale)
        for parameters in stepped:
            # The kernels do not, and autograd would then miss a backward through weights that have changed.
            torch.autograd.graph.increment_version(parameters)

    def _call_adam_kernel(self, stepped: list[list[Tensor]], grad_scale: Tensor | None) -> bool:
        """Skips the Python in `step`, which outlasts a small model's kernel. False if `step` has more to do."""
        states: list[list[Any]] = [[*map(self.optimizer.state.get, parameters)] for parameters in stepped]
        if not all(map(all, states)) or torch_private.step_hooks(self.optimizer):
            return False
        if len(self._dtypes) > 1 and any(len(by_dtype(parameters)) > 1 for parameters in stepped):
            return False
        for param_group, parameters, own_states in zip(self.optimizer.param_groups, stepped, states, strict=True):
            if parameters:
                torch_private.fused_adam(param_group, parameters, own_states, grad_scale)
        return True

    def _step_as_fused(self, grad_scale: Tensor | None) -> None:
        optimizer = self.optimizer
        choices = [param_group["fused"] for param_group in optimizer.param_groups]
        try:
            vars(optimizer)["grad_scale"] = grad_scale
            for param_group in optimizer.param_groups:
                param_group["fused"] = True
            self.step_plainly()
        finally:
            vars(optimizer).pop("grad_scale", None)
            for param_group, choice in zip(optimizer.param_groups, choices, strict=True):
                param_group["fused"] = choice

    def _can_fuse(self, param_group: dict[str, Any]) -> bool:
        if not _allows_fusing(param_group):
            return False
        if param_group.get("momentum"):  # the kernel starts either all momentum buffers or none
            state, stepped = self.optimizer.state, (param for param in param_group["params"] if param.grad is not None)
            if len({state.get(parameter, {}).get("momentum_buffer") is None for parameter in stepped}) > 1:
                return False
        for param in param_group["params"]:
            if (grad := param.grad) is None:
                continue
            if type(param) not in _PLAIN_TYPES or param.dtype not in self._dtypes or grad.is_sparse:
                return False
            if not _same_layout(param, grad):
                return False
        return True

    def _outline(self) -> list[tuple[object, ...]]:
        """What tells, at little cost, whether the state is still the one that was adopted."""
        return [
            (param.shape, param.stride(), *map(id, state.values())) for param, state in self.optimizer.state.items()
        ]

    def _adopt_state(self) -> bool:
        """Lays the state out as the kernels need it, or returns False if that would change its numbers."""
        misplaced = []
        for parameter, state in self.optimizer.state.items():
            for key, value in state.items():
                if key == "step":
                    if (
                        not isinstance(value, Tensor)
                        or value.is_cpu != parameter.is_cpu
                        or value.dtype != torch.float32
                    ):
                        misplaced.append((parameter, state, key))
                elif isinstance(value, Tensor):
                    if value.dtype != parameter.dtype or value.shape != parameter.shape:
                        return False
                    if not _same_layout(parameter, value):
                        misplaced.append((parameter, state, key))
        for parameter, state, key in misplaced:
            if key == "step":
                state[key] = torch.as_tensor(state[key]).to(parameter.device, torch.float32)
            else:
                state[key] = torch.empty_like(parameter).copy_(state[key])
        return True


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether the optimizer is known to step each number by itself, with no hook looking on."""
    return type(optimizer) in _ELEMENTWISE and not torch_private.has_step_hooks(optimizer)


def _allows_fusing(param_group: dict[str, Any]) -> bool:
    """Whether the script has asked for the fused kernel or for none, and has set nothing that it lacks."""
    if param_group["differentiable"] or isinstance(param_group["lr"], Tensor):
        return False
    if (fused := param_group.get("fused", False)) is not None:
        return bool(fused)
    return param_group["foreach"] is None and not param_group.get("capturable")


def _same_layout(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors match in raw memory, which the kernels walk whatever the strides say."""
    return (first.is_contiguous() and second.is_contiguous()) or first.stride() == second.stride()


def has_fused_kernel(optimizer: type, device: torch.device) -> bool:
    """Whether the device has a fused step for exactly this class of optimizer that divides by its `grad_scale`."""
    if optimizer is Adagrad:
        return device.type == "cpu"
    if optimizer not in torch_private.FUSED_KERNELS:
        return False
    if device.type in ("cpu", "cuda"):
        return True
    # One that only falls back to the CPU would be right, but slow.
    has_kernel = torch_private.has_kernel(torch_private.FUSED_KERNELS[optimizer], device.type)
    try:
        return has_kernel and _applies_grad_scale(optimizer, device)
    except RuntimeError:
        return False


@functools.cache
def _applies_grad_scale(optimizer: type, device: torch.device) -> bool:
    """Tries one step, since a kernel may take `grad_scale` and ignore it, as Apple's did."""
    values = (0.0, 4.0, 0.0, 0.0)
    weight, gradient, mean, square = ([torch.full((4,), value, dtype=torch.float32, device=device)] for value in values)
    step, scale = (torch.full((), value, dtype=torch.float32, device=device) for value in (0.0, 4.0))
    shared = {"lr": 1.0, "weight_decay": 0.0, "maximize": False, "fused": True, "grad_scale": scale}
    if optimizer is SGD:
        sgd(weight, gradient, [None], momentum=0.0, dampening=0.0, nesterov=False, **shared)  # type: ignore[arg-type]
        expected = -1.0
    else:
        shared |= {"beta1": 0.5, "beta2": 0.5, "eps": 1.0, "decoupled_weight_decay": optimizer is AdamW}
        adam(weight, gradient, mean, square, [], [step], amsgrad=False, **shared)  # type: ignore[arg-type]
        expected = -0.5  # a first step is g / (|g| + eps)
    return bool((weight[0].cpu() - expected).abs().max() < 1e-3)
