"""The backend's primitives where Apex has `amp` and its own DDP."""

from collections.abc import Sequence
from typing import Any

import torch
from apex import amp
from apex.parallel import DistributedDataParallel
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.comm.communicator import Communicator
from accel.comm.topology import Topology
from accel.config import Config
from accel.devices.gpu import GPURuntime
from accel.errors import AccelError
from accel.model.precision import choose_precision
from accel.strategies.apex.amp import Amp, choose_level, masters_of
from accel.strategies.container import ParameterContainer
from accel.strategies.engine import CALL, BackwardPass, Engine
from accel.update.backward import Shield

_TYPES_THAT_APEX_REDUCES = (torch.float16, torch.float32, torch.float64)


class ApexRuntime(GPURuntime):
    def __init__(self, config: Config, ranks: Topology) -> None:
        super().__init__(config, ranks)
        level = choose_level(config, choose_precision(self))
        self.amp = None if level is None else Amp(level, self.device)

    def close(self) -> None:
        if self.amp is not None:
            self.amp.stop()
        super().close()

    def describe(self) -> list[str]:
        casting = "no amp" if self.amp is None else f"amp {self.amp.level}"
        return [*super().describe(), *["Apex's DDP"] * (self.ranks.world_size > 1), casting]

    def engine(self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> Engine:
        if self.amp is None:
            return _ApexDDPEngine(comm, models, optimizers)
        return _AmpEngine(comm, models, optimizers, self.amp)


class _ApexDDPEngine(Engine):
    """Apex's DDP with `delay_allreduce`, set off as the window closes and not by its own hooks.

    Those would miss a second backward, and pair up different parameters where processes leave different ones unused.
    """

    runtime: ApexRuntime
    _wrapper: Any = None

    def sum_dense(self, gradients: dict[Tensor, Tensor]) -> None:
        with self.runtime.link.watch(CALL):
            if self._wrapper is None:
                self._wrap()
            if self._wrapped:
                with Shield([parameter for parameter in self._wrapped if parameter not in gradients]):
                    self._wrapper.allreduce_fallback()
        super().sum_dense({each: gradient for each, gradient in gradients.items() if each not in self._wrapped})

    def _wrap(self) -> None:
        fitting = (each for each in self.parameters if isinstance(each, nn.Parameter))
        self._wrapped = dict.fromkeys(each for each in fitting if each.dtype in _TYPES_THAT_APEX_REDUCES)
        holder = ParameterContainer(list(self._wrapped))
        self._wrapper = DistributedDataParallel(holder, delay_allreduce=True, gradient_average=False)
        self._wrapper.disable_allreduce()


class _AmpEngine(_ApexDDPEngine):
    """Under O2, backward fills the model's fp16 gradients, and the update runs on fp32 master copies."""

    def __init__(
        self, comm: Communicator, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], amp: Amp
    ) -> None:
        super().__init__(comm, models, optimizers)
        self._amp = amp
        self._masters: dict[Tensor, Tensor] = {}
        self._shown: dict[Tensor, Tensor] = {}
        amp.enlist(list(optimizers), self._on_start)

    def _on_start(self) -> None:
        self.optimizer_steps = [
            self.optimizer_step(optimizer) for optimizer in self.optimizers
        ]  # amp has wrapped their steps
        self.refresh()

    def listed_parameters(self) -> list[Tensor]:
        self._masters = {
            each: master for optimizer in self.optimizers for each, master in masters_of(optimizer).items()
        }
        originals = {master: parameter for parameter, master in self._masters.items()}
        return [originals.get(parameter, parameter) for parameter in super().listed_parameters()]

    def backward(self, loss: Tensor, how: BackwardPass) -> None:
        if not self._amp.has_started and self._amp.casts_weights:
            raise AccelError(
                f"This loss was computed before amp {self._amp.level} had cast the model. "
                "Call model(...), or run its other methods under `with acc.autocast():`."
            )
        self._amp.start()
        with amp.scale_loss(loss, list(self.optimizers), delay_unscale=True) as same_loss:
            super().backward(same_loss, how)

    def reduce(self, usages: Sequence[bytes], metadata: Sequence[Any]) -> float:
        factor = super().reduce(usages, metadata)
        with amp.scale_loss(self.parameters[0].new_zeros(()), list(self.optimizers)):
            pass  # leaving it without delay_unscale hands the gradients to the master copies
        return factor

    def gradients(self) -> list[Tensor]:
        stepped = (self._masters.get(parameter, parameter) for parameter in self.parameters)
        return [gradient for parameter in stepped if (gradient := parameter.grad) is not None]

    def show_gradients(self) -> None:
        for parameter, master in self._masters.items():
            if master.grad is not None:
                self._shown[parameter] = master.grad.to(parameter.dtype)
                parameter.grad = self._shown[parameter].clone()

    def take_edits(self) -> None:
        for parameter, master in self._masters.items():
            shown, edited = self._shown.get(parameter), parameter.grad
            if edited is None or shown is None or master.grad is None:
                master.grad = None if edited is None else edited.float()
            else:  # what the script left alone keeps its fp32 digits
                master.grad = torch.where(edited == shown, master.grad, edited.float())

    def step(self, factor: float | Tensor) -> None:
        self.masters()
        super().step(factor)

    @torch.no_grad()
    def masters(self) -> dict[Tensor, Tensor]:
        """They take over any weight that the script has loaded or edited, which amp's next step would undo."""
        for parameter, master in self._masters.items():
            torch.where(parameter == master.to(parameter.dtype), master, parameter.to(master.dtype), out=master)
        return self._masters

    def before_loading(self) -> None:
        self._amp.start()  # or the masters would be made later, from rounded weights

    def clear(self) -> None:
        super().clear()
        self._shown = {}
        for master in self._masters.values():
            master.grad = None
