"""Tensors that an optimizer steps in place of its parameters: parts of them, or wider or padded copies."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.backends.base.gradients import copies, copy_all, scale
from accel.backends.base.optimizer_step import OptimizerStep, StepCall
from accel.tensors import Scalar
from accel.torch_private import foreach, local_part


@contextmanager
def standing_in(optimizer: Optimizer, stand_ins: Mapping[Tensor, Tensor | None]) -> Iterator[None]:
    """Inside the block, the optimizer holds each stand-in, with its parameter's state. None leaves a parameter out."""
    param_groups, state = optimizer.param_groups, optimizer.state
    originals = [param_group["params"] for param_group in param_groups]
    moves = {parameter: other for parameter, other in stand_ins.items() if other is not None}
    state.update({other: state.pop(parameter) for parameter, other in moves.items() if parameter in state})
    try:
        for param_group, listed in zip(param_groups, originals, strict=True):
            held = (stand_ins.get(parameter, parameter) for parameter in listed)
            param_group["params"] = [param for param in held if param is not None]
        yield
    finally:
        state = optimizer.state  # which a load replaces, as it does the groups
        for param_group, listed in zip(optimizer.param_groups, originals, strict=True):
            param_group["params"] = listed
        state.update({parameter: state.pop(other) for parameter, other in moves.items() if other in state})


@torch.no_grad()
def adopt_writes(exact: Sequence[Tensor], rounded: Sequence[Tensor]) -> None:
    """Sets each number of `exact` that does not round to its counterpart to that counterpart, in four launches.

    The tensors of each list have one dtype. Its temporaries are two and a half times the size of `exact`.
    """
    sizes = [tensor.numel() for tensor in exact]

    def flat_copy(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
        flat = tensors[0].new_empty(sum(sizes), dtype=dtype)
        foreach.copy_(parts := split(flat), list(tensors))
        return flat, parts

    def split(flat: Tensor) -> list[Tensor]:
        return [part.view(tensor.shape) for part, tensor in zip(flat.split(sizes), exact, strict=True)]

    (then, _), (now, new_values) = flat_copy(exact, rounded[0].dtype), flat_copy(rounded, exact[0].dtype)
    is_written = torch.ne(then, now, out=torch.empty_like(now))
    foreach.lerp_(list(exact), new_values, split(is_written))  # which is exact at 0 and at 1


def needs_fp32(optimizer: Optimizer) -> bool:
    """Whether it is Adam or its kin on fp16 weights, in which their squares and their `eps` round to zero."""
    return any(
        "eps" in param_group and any(parameter.dtype == torch.float16 for parameter in param_group["params"])
        for param_group in optimizer.param_groups
    )


class Fp32Step(OptimizerStep):
    """Steps fp32 copies of the weights, which it drops afterwards. The optimizer's state stays fp32."""

    def __init__(self, optimizer: Optimizer, step: Callable[..., Any], device: torch.device, *, may_fuse: bool) -> None:
        super().__init__(optimizer, step, device, may_fuse=may_fuse and device.type != "cpu")
        self._loading: dict[str, Any] = {}
        optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: self._loading.update(state_dict))
        optimizer.register_load_state_dict_post_hook(self._undo_cast_of_loaded_state)

    def prepare(self) -> bool:
        return True

    @torch.no_grad()
    def step_scaled(self, factor: Scalar, call: StepCall) -> Any:
        listed = (param for param_group in self.optimizer.param_groups for param in param_group["params"])
        gradients = {param: param.grad for param in listed if param.grad is not None}
        narrow = [param for param in gradients if param.dtype == torch.float16]
        widened = dict(zip(narrow, copies(narrow, torch.float32), strict=True))
        for parameter, gradient in zip(
            narrow, copies([gradients[param] for param in narrow], torch.float32), strict=True
        ):
            widened[parameter].requires_grad_(parameter.requires_grad).grad = gradients[parameter] = gradient
            state = self.optimizer.state[parameter]
            state.update({key: _widened(value) for key, value in state.items()})
        try:
            with standing_in(self.optimizer, widened):
                if super().prepare():
                    return super().step_scaled(factor, call)
                scale([*map(local_part, gradients.values())], factor)
                return self.step_plainly(*call.args, **call.kwargs)
        finally:
            if call.leaves_gradients:
                scale([local_part(param.grad) for param in narrow], factor)
            copy_all(narrow, list(widened.values()))
            torch.autograd.graph.increment_version(narrow)  # a write to its part does not count as one to a shard

    def _undo_cast_of_loaded_state(self, optimizer: Optimizer) -> None:
        loaded, self._loading = self._loading, {}
        for saved, param_group in zip(loaded["param_groups"], optimizer.param_groups, strict=True):
            for number, parameter in zip(saved["params"], param_group["params"], strict=True):
                for key, value in loaded["state"].get(number, {}).items():
                    if isinstance(value, Tensor) and optimizer.state[parameter][key].dtype == torch.float16:
                        optimizer.state[parameter][key] = value.to(parameter.device, torch.float32, copy=True)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float16 else value
