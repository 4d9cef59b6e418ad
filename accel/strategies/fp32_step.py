"""Steps Adam and its kin in fp32 when the weights are fp16, in which their squares and their `eps` round to zero."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.strategies.gradients import scale
from accel.strategies.optimizer_step import OptimizerStep
from accel.tensors import Scalar


def needs_fp32(optimizer: Optimizer) -> bool:
    """Whether the optimizer has an `eps`, and fp16 weights."""
    return any(
        "eps" in param_group and any(parameter.dtype == torch.float16 for parameter in param_group["params"])
        for param_group in optimizer.param_groups
    )


class Fp32Step(OptimizerStep):
    """Steps fp32 copies of the weights, which it drops afterwards. The optimizer's state stays fp32."""

    def __init__(self, optimizer: Optimizer, step: Callable[[], Any], device: torch.device) -> None:
        super().__init__(optimizer, step, device, may_fuse=False)
        self._loading: dict[str, Any] = {}
        optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: self._loading.update(state_dict))
        optimizer.register_load_state_dict_post_hook(self._undo_cast_of_loaded_state)

    def prepare(self) -> bool:
        return True

    @torch.no_grad()
    def step_scaled(self, factor: Scalar) -> None:
        param_groups, state = self.optimizer.param_groups, self.optimizer.state
        originals = [param_group["params"] for param_group in param_groups]
        copies = {each: each.float() for listed in originals for each in listed if each.grad is not None}
        for parameter, copy in copies.items():
            assert parameter.grad is not None
            copy.grad = parameter.grad.float()
            state[copy] = {key: _widened(value) for key, value in state.pop(parameter, {}).items()}
        scale([copy.grad for copy in copies.values() if copy.grad is not None], factor)
        try:
            for param_group, listed in zip(param_groups, originals, strict=True):
                param_group["params"] = [copies.get(parameter, parameter) for parameter in listed]
            self.step_plainly()
        finally:
            for param_group, listed in zip(param_groups, originals, strict=True):
                param_group["params"] = listed
            for parameter, copy in copies.items():
                state[parameter] = state.pop(copy)
                parameter.copy_(copy)

    def _undo_cast_of_loaded_state(self, optimizer: Optimizer) -> None:
        loaded, self._loading = self._loading, {}
        for saved, param_group in zip(loaded["param_groups"], optimizer.param_groups, strict=True):
            for number, parameter in zip(saved["params"], param_group["params"], strict=True):
                for key, value in loaded["state"].get(number, {}).items():
                    if isinstance(value, Tensor) and optimizer.state[parameter][key].dtype == torch.float16:
                        optimizer.state[parameter][key] = value.to(parameter.device, torch.float32, copy=True)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.float16 else value
