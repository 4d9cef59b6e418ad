"""A forward that has the whole of its weights while it runs."""

import functools
import types
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from accel import torch_private
from accel.comm.communicator import Communicator
from accel.errors import AccelError
from accel.model.forward import options_to_compile
from accel.patching.registry import MethodPatch
from accel.strategies.fsdp.collectives import FORWARD, CollectiveScheduler
from accel.strategies.fsdp.unit import Unit, starts_of_backward


def gather_for(
    module: nn.Module, units: list[Unit], comm: Communicator, collectives: CollectiveScheduler, *, compiles: bool
) -> None:
    gathering = _Gathering(module, units, comm, collectives, compiles)
    module.forward = gathering
    is_plain = getattr(gathering.original, "__func__", None) is type(module).forward
    is_outermost = any(not unit.shards for unit in units)
    if comm.runtime.config.compile and is_plain and not (compiles or is_outermost):
        # torch.compile tells callable objects apart by identity, and so would compile each block anew.
        vars(module).update(_accel_gathering=gathering, forward=types.MethodType(_inside_compiled_block, module))


def _inside_compiled_block(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() and not module._accel_gathering.must_widen():
        return type(module).forward(module, *args, **kwargs)
    return module._accel_gathering(*args, **kwargs)


class _Gathering(MethodPatch):
    def __init__(
        self, module: nn.Module, units: list[Unit], comm: Communicator, collectives: CollectiveScheduler, compiles: bool
    ) -> None:
        super().__init__(module.forward)
        self._module, self._units, self._comm, self._collectives = module, units, comm, collectives
        self._device_type = comm.runtime.device.type
        options = options_to_compile(module, comm.runtime.config) if compiles else None
        self._run: Callable[..., Any] = self.original if options is None else torch.compile(self.original, **options)
        self._lowered = [
            name
            for name, parameter in module.named_parameters(recurse=False)
            if any(unit.gathered_as != parameter.dtype and any(parameter is p for p in unit.shards) for unit in units)
        ]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        run = self._run_in_fp32 if self.must_widen() else self._run
        closed = [unit for unit in self._units if not unit.is_open]
        output = self._gather_and_run(closed, run, args, kwargs) if closed else run(*args, **kwargs)
        if not closed and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            starts = starts_of_backward(output)
            for unit in self._units:
                unit.inner_outputs += starts
        return output

    def must_widen(self) -> bool:
        """Whether its weight is gathered in autocast's type, and autocast is off."""
        return bool(self._lowered) and not torch.is_autocast_enabled(self._device_type)

    def _gather_and_run(self, units: list[Unit], run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._comm.closed:
            raise AccelError("A sharded model cannot run after close(). Take acc.state_dict(model) before closing.")
        for unit in reversed(units):
            run = functools.partial(unit.run, run)
        trains = self._module.training and torch.is_grad_enabled()
        with self._collectives.in_lockstep(self._comm, FORWARD) if trains else nullcontext():
            return run(*args, **kwargs)

    def _run_in_fp32(self, /, *args: Any, **kwargs: Any) -> Any:
        weights = {name: getattr(self._module, name) for name in self._lowered}
        try:
            for name, weight in weights.items():
                torch_private.put_parameter(self._module, name, weight.float())
            return self._run(*args, **kwargs)
        finally:
            for name, weight in weights.items():
                torch_private.put_parameter(self._module, name, weight)
