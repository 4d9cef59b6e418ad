"""The policy of a training step, for the models and optimizers of one call to `set_up`."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.comm.communicator import Communicator
from accel.data import BatchState
from accel.errors import AccelError, warn
from accel.model.precision import LossScale, Precision
from accel.replicas import CHECK_EVERY, Replicas
from accel.strategies.engine import CALL, BackwardPass
from accel.strategies.gradients import clip_factor
from accel.strategies.guard import GradientGuard
from accel.tensors import Scalar
from accel.update import reports as totals
from accel.update.backward import Shield, checked_loss, checked_weight, copied_out, zeroed_unless
from accel.update.optimizer_patches import Interceptor
from accel.update.overflow import Skipping
from accel.update.window import Step, Window


@dataclass
class _Reduced:
    """A window whose gradients are the same on every process, and final once multiplied by `factor`."""

    factor: Scalar
    weight: Scalar
    loss: Scalar
    micro_batches: int
    norm_before_edits: Scalar | None = None  # set by finish_gradients


class UpdateGroup:
    """One window, one norm and one decision to skip."""

    def __init__(
        self,
        number: int,
        comm: Communicator,
        batch_state: BatchState,
        precision: Precision,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
    ) -> None:
        self.models, self.optimizers = models, optimizers
        self.index = 0
        self.window = Window()
        self.engine = comm.runtime.engine(comm, models, optimizers)
        self.engine.refresh()
        self.loss_scale = LossScale(comm.runtime.config, precision)
        self.interceptor = Interceptor(self, optimizers, schedulers)
        self.skipping = Skipping(comm.runtime.config, self.loss_scale)
        # Weights are divided by this, the same on all processes, or token counts would overflow fp16.
        self.unit_weight: float | None = None
        self._comm, self._runtime, self._config, self._batch_state = (
            comm,
            comm.runtime,
            comm.runtime.config,
            batch_state,
        )
        self._call = CALL if number == 1 else f"{CALL} of group {number}"
        self._guard = GradientGuard(self.engine.unfinished_types)
        self.engine.rewrote_gradients = lambda: self._guard.remember(self.engine.parameters)
        self.replicas = Replicas(comm, models, optimizers)
        self._reduced: _Reduced | None = None

    def backward(self, loss: object, weight: object, others: Sequence[Tensor], retain_graph: bool) -> list[Tensor]:
        """Adds one loss to the window. Returns those of `others` that it reached: they keep no gradient from it."""
        if self._reduced is not None:
            raise AccelError("backward_step() came after finish_gradients(). Call optimizer_step() between them.")
        self.interceptor.find_new_schedulers()
        self._guard.check(self.engine.parameters, "backward_step()")
        batch = self._batch_state.batch
        if batch is not None and (weight is None or batch.is_filler):
            weight = batch.samples
        weight = checked_weight(1 if weight is None else weight)
        weightless = not isinstance(weight, Tensor) and weight == 0
        loss = checked_loss(loss, weightless=weightless)
        closing = self._is_closing()
        if self.unit_weight is None:
            self.unit_weight = max(self._comm.all_gather_object("the first backward_step()", float(weight))) or 1.0

        multiplier = self._runtime.scalar(weight * (self.loss_scale.value / self.unit_weight))
        counts = weight > 0
        with ExitStack() as stack:
            shield = stack.enter_context(Shield(others))
            if weightless or isinstance(weight, Tensor):
                whole = [each for each in self.engine.parameters if not self._runtime.is_shard(each)]
                stack.enter_context(zeroed_unless(counts, whole))  # shards are their engine's to see to
            if self._runtime.replays_graphs:
                stack.enter_context(copied_out(self.engine.parameters))
            scaled = loss if not isinstance(multiplier, Tensor) and multiplier == 1 else loss * multiplier
            self.engine.backward(scaled, BackwardPass(closing, counts, retain_graph))
        self._guard.remember(self.engine.parameters)

        weighted_loss = 0.0 if weightless else self._runtime.scalar(loss.detach()) * self._runtime.scalar(weight)
        if isinstance(weight, Tensor):
            weighted_loss = torch.where(weight > 0, weighted_loss, 0)
        if not self.window.is_open:
            self.window.start = self._batch_state.cursors.positions(after=False)
        self.window.add(weight, weighted_loss)
        return [] if weightless else shield.hit

    def finish_gradients(self) -> bool:
        if self._reduced is None:
            self._check_micro_batch("finish_gradients()")
            if not self._is_closing():
                return False
            self._reduced = self._reduce()
        if self._reduced.norm_before_edits is None:
            self.engine.scale(self._runtime.scalar(self._reduced.factor))
            self._reduced.factor, self._reduced.norm_before_edits = 1.0, self.engine.norm()
            self.engine.show_gradients()
        return True

    def end_micro_batch(self, max_norm: float | None = None) -> Step:
        if self._reduced is None:
            self._check_micro_batch(CALL)
            if self.window.calls == self._batch_state.accumulation_steps > 1:
                warn(
                    f"backward_step() ran {self.window.calls} times in one micro-batch, which is accumulation_steps. "
                    "If that is the script's own accumulation, call optimizer_step() after each, or leave "
                    "accumulation_steps at 1. If they are several losses of one batch, all is well."
                )
            if not self._is_closing():
                self.window.end_micro_batch()
                self._runtime.sync()
                return self._step()
        return self._close_window(max_norm)

    def flush(self) -> Step:
        if self._reduced is None:
            self._guard.check(self.engine.parameters, "flush()")
            if not self.window.is_open:
                return self._step()
        return self._close_window(None)

    def on_optimizer_step(self) -> None:
        if self.window.calls or self._reduced is not None or self.unit_weight is None:  # None before any backward
            self.end_micro_batch()
        else:
            self._guard.check(self.engine.parameters, "optimizer.step()")

    def on_new_parameters(self, parameters: Sequence[Tensor]) -> None:
        """A new layer was made from torch's generator, which differs between processes by now."""
        for parameter in parameters:
            self._runtime.place_parameter(parameter)
        self._comm.broadcast_tensors("add_param_group()", {f"parameter {n}": each for n, each in enumerate(parameters)})

    def on_zero_grad(self) -> None:
        if not self.window.is_open:
            self.engine.clear()

    def _is_closing(self) -> bool:
        batch = self._batch_state.batch
        return self.window.micro_batches + 1 >= self._batch_state.accumulation_steps or (
            batch is not None and batch.is_last
        )

    def _check_micro_batch(self, call: str) -> None:
        self._comm.check(call)
        self._guard.check(self.engine.parameters, call)
        if not self.window.calls:
            raise AccelError(
                f"{call} has no gradients to work with: call backward_step(loss) first, once per micro-batch. "
                "To leave a batch out, pass it weight=0. If one loss trains several optimizers, "
                "give them to one set_up() as a list."
            )

    def _close_window(self, max_norm: float | None) -> Step:
        try:
            step = self._update(self._reduced or self._reduce(), max_norm)
        finally:
            self.discard_window()
        self._runtime.sync()
        if step.updated and self._comm.world_size > 1 and self.index % CHECK_EVERY == 0:
            self.replicas.check_weights()
        return step

    def discard_window(self) -> None:
        self._guard.release()
        self.window, self._reduced = Window(), None
        self.engine.clear()

    def _reduce(self) -> _Reduced:
        window, engine, alone = self.window, self.engine, self._comm.world_size == 1
        window.end_micro_batch()
        self._guard.release()
        report = totals.Report(
            weight=totals.on_host(window.weight),
            weighted_loss=totals.on_host(window.weighted_loss),
            micro_batches=window.micro_batches,
            usage=engine.usage(),
            metadata=engine.metadata(),
            learning_rates=() if alone else self.replicas.learning_rates(),
            changed_buffers=[] if alone else self.replicas.changed_buffers(),
            orders=self._batch_state.orders,
            wants_to_stop=self._comm.stop.received_at is not None,
        )
        reports = self._comm.all_gather_object(self._call, report)
        totals.check_alike(reports)
        self._comm.stop.agreed = any(each.wants_to_stop for each in reports)
        self.replicas.check_learning_rates([each.learning_rates for each in reports])
        if not self._config.find_unused_parameters:
            totals.refuse_unused(reports, engine)
        self.replicas.broadcast_buffers([each.changed_buffers for each in reports])

        to_sum = engine.reduce([each.usage for each in reports], [each.metadata for each in reports])
        weight, loss = totals.add_up(self._comm, (window.weight, window.weighted_loss), [each[:2] for each in reports])
        assert self.unit_weight is not None
        if isinstance(weight, Tensor):
            share: Scalar = torch.where(weight > 0, weight.reciprocal(), 0)
        else:
            share = 1 / weight if weight else 0.0
        factor = share * (to_sum * self.unit_weight / self.loss_scale.value)
        loss = loss * self._runtime.scalar(share)
        return _Reduced(factor, weight, loss, sum(each.micro_batches for each in reports))

    def _update(self, reduced: _Reduced, max_norm: float | None) -> Step:
        runtime, config = self._runtime, self._config
        if reduced.norm_before_edits is not None:
            self.engine.take_edits()
        norm = self.engine.norm() * runtime.scalar(reduced.factor)
        loss, grad_norm = (self._as_tensor(value) for value in (reduced.loss, norm))
        if self.skipping.must_look:
            norm = self._read(reduced, norm)
        if not isinstance(reduced.weight, Tensor):
            if not reduced.weight:
                return self._step(loss, grad_norm, skipped=True)
            assert self.unit_weight is not None
            if reduced.weight / reduced.micro_batches > 2 * self.unit_weight:
                self.unit_weight = reduced.weight / reduced.micro_batches
        if not isinstance(norm, Tensor) and self.skipping.skips(self.index + 1, finite=math.isfinite(norm)):
            return self._step(loss, grad_norm, skipped=True)

        factor = reduced.factor
        max_norm = config.clip_grad_norm if max_norm is None else max_norm
        if max_norm is not None and max_norm > 0:
            factor = factor * clip_factor(norm, max_norm)
        if config.clip_grad_value is not None:
            self.engine.scale(runtime.scalar(factor))
            self.engine.clamp(config.clip_grad_value)
            factor = 1.0
        self.interceptor.passes_through = True
        try:
            self.engine.step(runtime.scalar(factor))
        finally:
            self.interceptor.passes_through = False
        self.index += 1
        return self._step(loss, grad_norm)

    def _read(self, reduced: _Reduced, norm: Scalar) -> float:
        """The update's one wait for the device. The norm that it returns is finite on all processes or on none."""
        earlier = reduced.norm_before_edits
        norm, reduced.weight, reduced.factor, earlier_norm = self._runtime.read(
            [norm, reduced.weight, reduced.factor, 0.0 if earlier is None else earlier]
        )
        if earlier is None:
            return norm
        # An edit may differ between processes, or hide an overflow from the loss scale.
        finite = math.isfinite(norm) and (math.isfinite(earlier_norm) or not self.loss_scale.is_dynamic)
        return norm if all(self._comm.all_gather_object(CALL, finite)) else math.nan

    def _step(self, loss: Tensor | None = None, grad_norm: Tensor | None = None, skipped: bool = False) -> Step:
        return Step(loss is not None and not skipped, skipped, self.index, loss, grad_norm, self.loss_scale.value)

    def _as_tensor(self, value: Scalar) -> Tensor:
        value = self._runtime.scalar(value)
        return value if isinstance(value, Tensor) else torch.scalar_tensor(value, device=self._runtime.device)
