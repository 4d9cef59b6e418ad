"""The runtime and its engines, where Apex has `amp` and its own DDP."""

from contextlib import ExitStack
from typing import Any

import torch
from apex import amp
from apex.parallel import DistributedDataParallel
from torch import Tensor, nn

from accel import torch_private
from accel.backends.apex.amp import Amp, choose_level, master_weights_of
from accel.backends.base.engine import BackwardPass, Engine, EngineContext, optimizer_parameters
from accel.backends.base.gradients import ParameterContainer, copies, copy_all, discarded
from accel.backends.base.optimizer_step import OptimizerStep, StepCall
from accel.backends.base.stand_ins import adopt_writes
from accel.backends.gpu import GPURuntime
from accel.comm.by_rank import ByRank
from accel.errors import OPTIMIZER_STEP, AccelError
from accel.model.precision import Precision, choose_precision
from accel.tensors import Scalar, in_portions

_TYPES_THAT_APEX_REDUCES = (torch.float16, torch.float32)  # it passes over bf16, and its kernel fails on float64


class ApexRuntime(GPURuntime):
    """Sums gradients once per update through Apex's DDP, and leaves fp16 to `amp`."""

    _amp: Amp | None = None

    def accel_start(self) -> None:
        super().accel_start()
        if level := choose_level(self.config, choose_precision(self.config, self)):
            self._amp = Amp(level, self.config, self)

    def _accel_own_engine(self, context: EngineContext) -> Engine:
        if self._amp is None or not context.optimizers:
            return _ApexDDPEngine(context)
        return _AmpEngine(context, self._amp)

    def accel_create_precision(self) -> Precision:
        return self._amp or super().accel_create_precision()

    def describe(self) -> list[str]:
        reduction = ["Apex's DDP"] if self.ranks.world_size > 1 else []
        return [*super().describe(), *reduction, "no amp" if self._amp is None else f"amp {self._amp.level}"]

    def close(self) -> None:
        if self._amp is not None:
            self._amp.stop()
        super().close()


class _ApexDDPEngine(Engine):
    """Apex's DDP with `delay_allreduce`, set off as the window closes and not by its own hooks.

    Those would miss a second backward, and pair up different parameters where processes leave different ones unused.
    """

    _ddp: Any = None

    def _all_reduce_dense(self, gradients: dict[Tensor, Tensor]) -> None:
        with self.comm.transport.watch(OPTIMIZER_STEP):
            if self._ddp is None:
                self._wrap()
            # Apex's kernel copies the sum back as flat memory, which would scramble a channels_last gradient.
            by_apex = {param for param in gradients if param in self._wrapped and param.is_contiguous()}
            if by_apex:
                with discarded([parameter for parameter in self._wrapped if parameter not in by_apex]):
                    self._ddp.allreduce_fallback()
        super()._all_reduce_dense({param: gradient for param, gradient in gradients.items() if param not in by_apex})

    def _wrap(self) -> None:
        fitting = (param for param in self.parameters if isinstance(param, nn.Parameter))
        self._wrapped = dict.fromkeys(param for param in fitting if param.dtype in _TYPES_THAT_APEX_REDUCES)
        container = ParameterContainer(list(self._wrapped))
        self._ddp = DistributedDataParallel(container, delay_allreduce=True, gradient_average=False)
        self._ddp.disable_allreduce()
        self._ddp.grad_accs.clear()  # the autograd nodes with its hooks, which would outlive a change of shape


class _AmpEngine(_ApexDDPEngine):
    """Runs backward under amp. In O2 that fills the model's fp16 gradients, and the update runs on fp32 masters."""

    def __init__(self, context: EngineContext, amp: Amp) -> None:
        super().__init__(context)
        self._amp = amp
        self._masters: dict[Tensor, Tensor] = {}
        self._exposed: dict[Tensor, int] = {}  # by parameter, the version of its master's gradient as it was rounded
        self._has_stepped = False
        amp.add_optimizers(self.optimizers)

    def refresh_parameters(self) -> None:
        self._masters = master_weights_of(self.optimizers)
        originals = {master: parameter for parameter, master in self._masters.items()}
        self.set_parameters([originals.get(param, param) for param in optimizer_parameters(self.optimizers)])

    def begin_backward(self, loss: Tensor, backward_pass: BackwardPass, scope: ExitStack) -> Tensor:
        if not self._amp.has_started and self._amp.casts_weights:
            raise AccelError(
                f"This loss was computed before amp {self._amp.level} had cast the model. "
                "Call model(...), or run its other methods under `with acc.autocast():`."
            )
        self._amp.start()
        loss = super().begin_backward(loss, backward_pass, scope)
        same_loss: Tensor = scope.enter_context(amp.scale_loss(loss, list(self.optimizers), delay_unscale=True))
        return same_loss

    def reduce(self, kinds: bytes, metadata: ByRank[Any]) -> float:
        factor = super().reduce(kinds, metadata)
        nothing = self.parameters[0].new_empty(())
        # Leaving it without delay_unscale hands the gradients to the master weights. If that came first, as on a
        # process that has had no pass, it would clear them.
        for delay_unscale in (True, False):
            with amp.scale_loss(nothing, list(self.optimizers), delay_unscale=delay_unscale):
                pass
        return factor

    def step(self, factor: Scalar, call: StepCall) -> Any:
        self.sync_master_weights()  # or amp's step would undo what the script has loaded or edited
        self._has_stepped = True
        result = super().step(factor, call)
        if self.runtime.accel_offloads:  # amp has copied the masters before they came back from the host
            copy_all([param.detach() for param in self._masters], [*map(Tensor.detach, self._masters.values())])
        return result

    def gradients(self) -> list[Tensor]:
        stepped = (self._masters.get(parameter, parameter) for parameter in self.parameters)
        return [gradient for parameter in stepped if (gradient := parameter.grad) is not None]

    def expose_gradients(self) -> None:
        exact = {param: master.grad for param, master in self._masters.items() if master.grad is not None}
        for param, rounded in zip(exact, copies(list(exact.values()), torch.float16), strict=True):
            param.grad = rounded
        self._exposed = {param: torch_private.version(grad) for param, grad in exact.items()}

    def adopt_edits(self) -> None:
        """What the script has left alone keeps its fp32 digits. It may have edited the masters' own gradients too."""
        compared: dict[Tensor, Tensor] = {}
        for param, master in self._masters.items():
            if param.grad is None or master.grad is None or param.grad.is_sparse:
                master.grad = None if param.grad is None else param.grad.float()
            elif torch_private.version(master.grad) == self._exposed.get(param):
                compared[param.grad] = master.grad
        for rounded in in_portions(list(compared), 3):
            adopt_writes([compared[grad] for grad in rounded], rounded)

    def _to_shares(self, undo: Scalar) -> None:
        super()._to_shares(undo)
        self.expose_gradients()  # where autograd adds to them
        for master in self._masters.values():
            master.grad = None

    def zero_grad(self) -> None:
        super().zero_grad()
        self._exposed = {}
        for master in self._masters.values():
            master.grad = None

    def master_weights(self) -> dict[Tensor, Tensor]:
        return self._masters

    def sync_master_weights(self) -> None:
        if not self._has_stepped:  # a master that was made from an empty parameter is NaN, which would outlast a write
            for master in self._masters.values():
                master.detach().masked_fill_(master.isnan(), 0)
        for parameters in in_portions(list(self._masters), 3):
            adopt_writes([self._masters[param] for param in parameters], parameters)

    def prepare_to_load(self) -> None:
        self._amp.start()  # or the master weights would be made later, from rounded weights
        self.refresh_parameters()

    def _current_optimizer_steps(self) -> list[OptimizerStep]:
        return [self._amp.optimizer_steps[optimizer] for optimizer in self.optimizers]
