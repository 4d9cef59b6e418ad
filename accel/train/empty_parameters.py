"""What one call of `set_up` does for the parameters that have no numbers yet."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.backends.base.runtime import DistributedRuntime
from accel.errors import AccelError, first_few
from accel.model import empty
from accel.model.replicas import named_buffers, named_parameters
from accel.tensors import leaves

_CALL = "set_up()"


class EmptyParameters:
    """The call's empty parameters. As with weights, rank 0's count: one that is empty only elsewhere is sent there.

    Making it raises on all processes, before anything has changed, if something on the meta device cannot be filled.
    """

    def __init__(
        self, runtime: DistributedRuntime, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]
    ) -> None:
        self._runtime, self._models, self._optimizers = runtime, models, optimizers
        self._unallocated: list[Tensor] = []
        comm = runtime.accel_comm
        own = [name for name, param in empty.find(models).items() if not comm.is_shard(param)]
        reports = comm.all_gather_distinct(_CALL, (own, _find_fault(models, optimizers)))
        self.names = set(reports[0][0])
        for names, fault in reports:
            if fault is not None:
                raise AccelError(fault)
            if filled := sorted(self.names.difference(names)):
                raise AccelError(
                    f"set_up() gives every process rank 0's weights, but {first_few(filled)} are empty there, and not "
                    "on all the others. Build the same model inside init_empty() on every process."
                )

    def take_off_meta(self, model: nn.Module) -> None:
        """Gives a model's empty parameters memory, unless that must wait until they are sharded."""
        empty.note_lost_writes(model)
        for parameter in [param for param in model.parameters() if param.is_meta]:
            if self._runtime.accel_comm.topology.is_sharded:
                empty.give_one_number(parameter)
                self._unallocated.append(parameter)
            else:
                empty.give_memory(parameter, self._runtime.device)

    def leave_out(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those of the call's `parameters` that have numbers to send."""
        if self.names:
            self._runtime.accel_comm.check_layout(_CALL, parameters)
        return {name: param for name, param in parameters.items() if name not in self.names}

    def finish(self, optimizer_states: Sequence[dict[str, Any] | None]) -> None:
        """Once the models are distributed, allocates what has stayed whole, and guards what is still empty."""
        for parameter in self._unallocated:
            if not self._runtime.accel_comm.is_shard(parameter):
                parameter.data = parameter.data.contiguous()
        for optimizer, saved in zip(self._optimizers, optimizer_states, strict=True):
            if isinstance(optimizer, torch.optim.Adagrad) and saved is not None:
                _make_adagrad_sums(optimizer, saved)
        parameters = named_parameters(self._models)
        empty.mark(self._models, {parameters[name] for name in self.names})


def _find_fault(models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> str | None:
    in_models = set(named_parameters(models).values())
    others = {
        name: param
        for name, param in named_parameters(models, optimizers).items()
        if param not in in_models or not empty.can_hold_nan(param)
    }
    if names := [name for name, tensor in (others | named_buffers(models, saved_only=False)).items() if tensor.is_meta]:
        return (
            f"set_up() got {first_few(names)} on the meta device, where only a model's floating-point parameters may "
            "be. Use acc.init_empty() in place of torch.device('meta'), and make outside that block any parameter "
            "that is in no model, and any layer that computes a buffer from its weights."
        )
    for optimizer in (optimizer for optimizer in optimizers if not isinstance(optimizer, torch.optim.Adagrad)):
        if any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in leaves([*optimizer.state.values()])):
            return (
                f"{type(optimizer).__name__} has made its state from empty parameters. Call set_up(model) and fill the "
                "weights first, and then build the optimizer and call set_up(model, optimizer)."
            )
    return None


def _make_adagrad_sums(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Adagrad alone among torch's optimizers makes its state as it is built, and so has made it on the meta device."""
    for param_group, numbered in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, number in zip(param_group["params"], numbered["params"], strict=True):
            if (state := saved["state"].get(number)) and state["sum"].is_meta:
                start = optimizer.defaults["initial_accumulator_value"]
                state["sum"] = torch.full_like(parameter, complex(start, start) if parameter.is_complex() else start)
                if state["step"].is_meta:
                    state["step"] = torch.zeros((), device="cpu")
                optimizer.state[parameter] = state
