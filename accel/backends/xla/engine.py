"""XLA's engine: all-reduce, with what XLA's autograd and optimizers need. It does not import torch_xla."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, Optimizer, RAdam, RMSprop

from accel import torch_private
from accel.backends.base.engine import BackwardPass, Engine, EngineContext
from accel.backends.base.optimizer_step import OptimizerStep
from accel.errors import AccelError
from accel.tensors import Scalar


class XLAEngine(Engine):
    has_step_if = True

    def __init__(self, context: EngineContext) -> None:
        self._xla_steps: list[XLAStep] = []
        super().__init__(context)

    def begin_backward(self, loss: Tensor, backward_pass: BackwardPass, scope: ExitStack) -> Tensor:
        scope.enter_context(_explaining_a_late_import())
        return super().begin_backward(loss, backward_pass, scope)

    def can_step_if(self) -> bool:
        # Without the barrier, nothing says that an update's graph has been started by the time its result is read.
        is_on_device = self.config.xla_barrier and not self.runtime.accel_offloads
        return is_on_device and all(step.can_step_if() for step in self._xla_steps)

    def step_if(self, condition: Tensor, factor: Scalar) -> list[Callable[[], None]]:
        self.scale(factor)
        for optimizer in self.optimizers:
            torch_private.mark_as_stepped(optimizer)
        return [step.step_if(condition) for step in self._xla_steps]

    @torch.no_grad()
    def scale(self, factor: Scalar) -> None:
        if isinstance(factor, Tensor) or factor != 1:
            for gradient in self.gradients():
                gradient.copy_(gradient * factor)  # several times quicker to record than a multiplication in place

    def _create_optimizer_step(self, optimizer: Optimizer) -> OptimizerStep:
        if self.runtime.accel_offloads:
            return super()._create_optimizer_step(optimizer)
        self._xla_steps.append(XLAStep(optimizer, may_fuse=self.config.fused))
        return OptimizerStep(optimizer, self._xla_steps[-1].step, self.runtime.device, may_fuse=False)


@contextmanager
def _explaining_a_late_import() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "device_ready_queues_" not in str(error):
            raise
        raise AccelError(
            "This process ran a backward pass before torch_xla was loaded, so autograd has no thread for XLA. "
            "Call get_accelerator() before the first one; in a notebook, restart the kernel."
        ) from None


# Their step changes only weights and `state`, reads nothing from the device, and keeps only numbers on the host.
_KNOWN = (SGD, Adam, AdamW, Adamax, NAdam, RAdam, Adagrad, Adadelta, RMSprop)
_LAMB = ("accel.optim.lamb", "LAMB")  # by name, as that package lies above this one


class XLAStep:
    """Records one optimizer's step. It must be made while the optimizer's `step` is not patched."""

    def __init__(self, optimizer: Optimizer, *, may_fuse: bool) -> None:
        self._optimizer, self._own_step = optimizer, optimizer.step
        kind = type(optimizer)
        is_known = kind in _KNOWN or (kind.__module__, kind.__name__) == _LAMB
        self._is_known = is_known and torch_private.is_own_step(optimizer, optimizer.step)
        self._may_fuse = may_fuse and self._is_known and kind in (Adam, AdamW)

    def can_step_if(self) -> bool:
        """Whether all that a step would now change is known, and exists already."""
        return self._is_known and not torch_private.has_step_hooks(self._optimizer) and self._has_state()

    def step(self, *args: Any, **kwargs: Any) -> Any:
        return self._step_fused(None) if self._can_fuse() else self._step_plainly(*args, **kwargs)

    @torch.no_grad()
    def step_if(self, condition: Tensor) -> Callable[[], None]:
        """Steps what is on the device if `condition`, and the host's counters anyway. Returns what takes those back."""
        parameters = [param for param_group in self._optimizer.param_groups for param in _stepped(param_group)]
        states = [self._optimizer.state.get(param, {}) for param in parameters]
        entries = [(state, key) for state in states for key, value in state.items() if value is not None]
        counters = [(state, key) for state, key in entries if getattr(state[key], "is_cpu", True)]
        before = [float(state[key]) for state, key in counters]
        if self._can_fuse():
            self._step_fused(condition)
        else:
            on_device = [(state, key) for state, key in entries if not getattr(state[key], "is_cpu", True)]
            old = [
                tensor.clone() for tensor in (*parameters, *(state[key] for state, key in on_device))
            ]  # only recorded
            self._step_plainly()
            for tensor, value in zip((*parameters, *(state[key] for state, key in on_device)), old, strict=True):
                torch.where(condition, tensor, value, out=tensor)
        after = [float(state[key]) for state, key in counters]

        def take_back() -> None:
            for (state, key), then, now in zip(counters, before, after, strict=True):
                if key in state and float(state[key]) == now:  # or else the script has set it since
                    value = state[key]
                    state[key] = value.fill_(then) if isinstance(value, Tensor) else type(value)(then)

        return take_back

    def _has_state(self) -> bool:
        state, is_sgd = self._optimizer.state, type(self._optimizer) is SGD
        return all(
            state.get(param, {}).get("momentum_buffer" if is_sgd else "step") is not None
            for param_group in self._optimizer.param_groups
            if not is_sgd or param_group["momentum"]
            for param in _stepped(param_group)
        )

    def _step_plainly(self, *args: Any, **kwargs: Any) -> Any:
        # A script that asks for fused=True, for its GPU, must run here too.
        fused = [param_group for param_group in self._optimizer.param_groups if param_group.get("fused")]
        try:
            for param_group in fused:
                param_group["fused"] = False
            return self._own_step(*args, **kwargs)
        finally:
            for param_group in fused:
                param_group["fused"] = True

    def _can_fuse(self) -> bool:
        optimizer = self._optimizer
        skips_hooks = torch_private.step_hooks(optimizer) or torch_private.has_step_hooks(optimizer)
        if not self._may_fuse or skips_hooks or not self._has_state():
            return False
        return all(
            param_group["fused"] is not False
            and param_group["foreach"] is None
            and not any(param_group[key] for key in ("amsgrad", "maximize", "capturable", "differentiable"))
            and not any(isinstance(setting, Tensor) for setting in (param_group["lr"], *param_group["betas"]))
            and all(param.dtype == torch.float32 for param in _stepped(param_group))
            for param_group in optimizer.param_groups
        )

    @torch.no_grad()
    def _step_fused(self, condition: Tensor | None) -> None:
        for param_group in self._optimizer.param_groups:
            by_count: dict[float, list[Tensor]] = {}
            for parameter in _stepped(param_group):
                state = self._optimizer.state[parameter]
                state["step"] += 1
                by_count.setdefault(float(state["step"]), []).append(parameter)
            for count, parameters in by_count.items():
                _adam(param_group, count, {param: self._optimizer.state[param] for param in parameters}, condition)


def _stepped(param_group: dict[str, Any]) -> list[Tensor]:
    return [param for param in param_group["params"] if param.grad is not None]


def _adam(
    param_group: dict[str, Any], count: float, states: dict[Tensor, dict[str, Any]], condition: Tensor | None
) -> None:
    """Records step number `count` of torch's Adam or AdamW, in the ops that are quickest to record.

    torch's own step uses `lerp_`, `addcmul_` and `addcdiv_`, each of which takes as long as all of these. And with a
    `where` only after it, XLA computes the new means twice: once to keep them, and once for the weights.
    """

    def assign(tensor: Tensor, value: Tensor) -> None:
        if condition is None:
            tensor.copy_(value)
        else:
            torch.where(condition, value, tensor, out=tensor)

    rate, (first, second), weight_decay = param_group["lr"], param_group["betas"], param_group["weight_decay"]
    is_decoupled = param_group["decoupled_weight_decay"]
    numbers = [1 - first, second, 1 - second, 1 - rate * weight_decay if is_decoupled else weight_decay]
    numbers += [rate / (1 - first**count), (1 - second**count) ** 0.5, param_group["eps"]]
    # As data, in one transfer: a number of 0 or 1 would be a constant of the graph.
    on_device = torch.tensor([float(number) for number in numbers], dtype=torch.float32).to(next(iter(states)).device)
    mean_share, square_kept, square_share, decay, step_size, correction, eps = on_device.unbind()
    for parameter, state in states.items():
        gradient, mean, square = parameter.grad, state["exp_avg"], state["exp_avg_sq"]
        assert gradient is not None
        if weight_decay and not is_decoupled:
            gradient = gradient + parameter * decay
        assign(mean, mean + (gradient - mean) * mean_share)
        assign(square, square * square_kept + gradient * gradient * square_share)
        change = mean / (square.sqrt() / correction + eps) * step_size
        assign(parameter, (parameter * decay if is_decoupled else parameter) - change)
