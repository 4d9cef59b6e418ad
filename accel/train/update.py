"""One update, from top to bottom.

Its gradient is sum(weight * gradient) / sum(weight) over all micro-batches of all processes, where a "weight" is what
a loss is a mean over. `.grad` is None or final: the sums wait out of sight until a backward pass of the window's last
micro-batch ends. `engine` does what differs between backends.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.backends.base.engine import BackwardPass
from accel.backends.base.gradients import discarded, plain_backward
from accel.backends.base.optimizer_step import StepCall
from accel.comm.by_rank import ByRank, Terms
from accel.data.batch_state import NEXT_FORWARD
from accel.errors import OPTIMIZER_STEP, SKIP_ADVICE, AccelError, differ
from accel.model import losses
from accel.patching import Suspension
from accel.tensors import Scalar
from accel.train import checks, dropping, final, recording, reports, rewinding, weighting
from accel.train.group import UpdateGroup
from accel.train.reports import ADD_TO_THEM, LOOK, STEP, WAIT, Offer, Reports, Signal
from accel.train.window import Phase, Scaling, Step, Tally, Totals, Verdict, WindowState, divide, snapped, times

NO_WEIGHT = "its weight is 0, and the schedule waits"
_NOTHING_TO_UNSCALE = nullcontext()


class BackwardCall(NamedTuple):
    """What the script asks of one backward pass."""

    loss: Tensor
    weight: object = None
    reduction: str | None = None
    retain_graph: bool | None = None
    create_graph: bool = False
    inputs: Any = None
    keeps_to_group: bool = True  # it leaves other parameters no gradient
    outside: Sequence[Tensor] = ()  # the tensors that it reaches outside all models, such as an input


class Update(UpdateGroup):
    """Takes an update group's gradients through backward, `finish` and `step`."""

    join: Callable[["Update"], None]  # makes the gradients of a joint loss
    follower: "Update | None" = None  # the parameters with no optimizer, once its losses have reached those
    latest_step: Step | None = None  # until the next pass
    result: Any = None  # what the optimizer's own step has last returned

    # Backward

    def backward(self, call: BackwardCall, others: Sequence["Update"] = ()) -> None:
        """Adds a loss's gradients to the window, and to those of the `others` that it reaches."""
        updates, batches, runtime = (self, *others), self.batch_state, self.runtime
        # WEIGH the loss, which goes into backward as its expected share of the update, times any loss scale.
        weighings = [update._weigh(call, self, is_shared=bool(others)) for update in updates]
        weighed, weight = weighings[0], weighings[0].weight
        loss = checks.checked_loss(
            call.loss,
            "backward_step()" if call.keeps_to_group else "backward()",
            is_weightless=isinstance(weight, float) and not weight,
        )
        unscaled = losses.find_unscaled(loss)
        gain, expected_weight, _ = self._agree_on_scaling(updates, weighed, has_own_scaler=unscaled is not None)
        multiplier = times(weight, gain) if isinstance(weight, Tensor) else snapped(weight * gain)

        # SUM it into the window. Rows that were gathered have gradients from other processes' losses, at any weight.
        has_weight = weighed.has_weight()
        are_last = [self.shared.may_send and update.is_in_last_micro_batch() for update in updates]
        backward_pass = BackwardPass(are_last[0], batches.shares_rows() or has_weight)
        to_share = snapped(1 / (gain * expected_weight))
        with final.unscaled(self, call.outside, multiplier, to_share) if call.outside else _NOTHING_TO_UNSCALE:
            self.run(call if loss is call.loss else call._replace(loss=loss), multiplier, backward_pass, others)

            value = loss.detach() if unscaled is None else unscaled
            if isinstance(weight, Tensor):  # at a weight of 0 the loss counts for nothing, even if it is NaN
                counts = has_weight if weighed.is_finite is None and isinstance(has_weight, Tensor) else weight > 0
                weighted_loss: Scalar = torch.where(counts, value * times(multiplier, to_share), 0)
            elif weight:
                weighted_loss = runtime.accel_scalar(value) * runtime.accel_scalar(weight / expected_weight)
            else:
                weighted_loss = 0.0
            for update, own, is_last in zip(updates, weighings, are_last, strict=True):
                window = update.window
                window.add(weighted_loss, own.weight, own.counted)
                window.samples += 0 if backward_pass.is_weightless else batches.samples
                window.shared_with = [other for other in updates if other is not update] if others else ()
                window.is_unsent = not self.shared.may_send
                if is_last:
                    update.finish()
                else:
                    update.engine.hide()
        if are_last[0] and self.is_updated_by_hand():
            self._end_by_hand()

    def run(
        self, call: BackwardCall, multiplier: Scalar, backward_pass: BackwardPass, others: Sequence["Update"] = ()
    ) -> None:
        """Has autograd add the gradients of `multiplier` times the loss to the sums, which it leaves in `.grad`.

        At a weight of 0 the engine drops them, NaNs included. Backward runs even then, since other processes may wait
        for its collectives.
        """
        # Only one group's reduction overlaps with the pass, so that all processes keep one order.
        passes = [(self, backward_pass)]
        for other in others:
            passes.append((other, backward_pass._replace(is_last=False)))
        is_final_as_made = self.is_plain() and not isinstance(multiplier, Tensor) and multiplier == 1
        root, reached = call.loss, []
        try:
            with ExitStack() as scope:
                if call.keeps_to_group and self.other_parameters:
                    reached = scope.enter_context(discarded(self.other_parameters))
                for update, own_pass in passes:
                    update.engine.reveal()
                    is_deferred = not is_final_as_made or update.window.has_deferred_hooks or update.engine.carried
                    if is_deferred and (hooked := final.with_hooks(update)):
                        update.window.has_deferred_hooks = True
                        scope.enter_context(final.hooks_deferred(hooked))
                    root = update.engine.begin_backward(root, own_pass, scope)
                start = (
                    multiplier.to(root)
                    if isinstance(multiplier, Tensor)
                    else self.runtime.accel_full_like(root, multiplier)
                )
                plain_backward(root, start, call.retain_graph, call.create_graph, inputs=call.inputs)
                for update, own_pass in passes:
                    update.engine.end_backward(own_pass)
            checks.check_reach(self, call.loss, [] if backward_pass.is_weightless else reached)
            self.shared.discarded = reached
        except BaseException as error:  # the script may catch it and go on, and a part of the pass is in the sums
            is_outlived = self.comm.survival.outlives(error)
            for update, _ in passes:
                update.engine.abort_backward()
                if is_outlived:  # its window ends as usual, and is then dropped
                    update.engine.drop()
                else:
                    dropping.interrupt(update)
            if not is_outlived:
                raise

    def finish(self) -> None:
        """Makes the gradients final. Every process must call it."""
        engine = self.engine
        if self.expects_joint and not self.window.has_joined:
            self.join(self)
        try:
            # SUM the weights, losses and gradients over the processes. They first say which gradients they have.
            engine.reveal()
            everyone, total = self._exchange_reports()
            totals = reports.conclude(self, everyone.by_rank, total)
            self.note_trained(everyone.gradient_kinds)
            mean_to_sum = engine.reduce(everyone.gradient_kinds, everyone.by_rank.map(lambda report: report.metadata))
            engine.end_reduction()
            self.comm.survival.check_none_lost()
        except BaseException as error:
            if not self.comm.survival.outlives(error):
                self._give_up_for(error)
                raise
            rewinding.hold(self)
            engine.drop()
            engine.end_reduction()
            totals, mean_to_sum = Totals.of_dropped(self.comm.rank), 1.0
        window = self.window
        window.phase, window.totals, window.reductions = Phase.FINAL, totals, window.reductions + 1
        if totals.dropped_by == [] and engine.carried:
            totals.dropped_by, totals.needs_weight = None, False
        try:
            if totals.dropped_by is None:
                self._normalise(totals, mean_to_sum)
            else:
                window.is_given_up |= bool(totals.dropped_by)
                engine.zero_grad()
        except BaseException:
            dropping.interrupt(self)
            raise
        final.publish(self)
        window.weight_norm = final.measure_weights(self) if window.running.passes < window.most_passes else None
        if self.is_updated_by_hand():
            self.batch_state.open_windows.discard(self.number)

    def _exchange_reports(self) -> tuple[Reports, Tally]:
        own = self.window.tally()
        everyone = reports.exchange(self, *own)
        return everyone, reports.add_up(self, everyone, own)

    def _normalise(self, totals: Totals, mean_to_sum: float) -> None:
        """One factor mends the weight that was expected, and takes out the loss scale. It is often 1."""
        engine, has_deferred_hooks = self.engine, self.window.has_deferred_hooks
        if totals.has_loss_scale and mean_to_sum == 1 and not (has_deferred_hooks or engine.carried or self.zeroed):
            engine.keep_digits()
        engine.scale(self.runtime.accel_scalar(times(totals.factor, mean_to_sum)))
        if totals.has_loss_scale:
            self._look_for_overflow()
        engine.expose_gradients()
        if has_deferred_hooks:
            final.run_hooks(self)
        engine.add_carried()
        final.add_zeros(self)

    def _look_for_overflow(self) -> None:
        """An overflow is of accel's making, so the script sees zeros in its place. The step reads the norm."""
        norm = self.engine.compute_norm()
        self.window.final_norms.append(norm)
        if self.loss_scale.is_dynamic:
            self.engine.zero_unless(norm.isfinite() if isinstance(norm, Tensor) else math.isfinite(norm))

    # The step

    def step_for_script(self, call: StepCall, max_norm: float | None = None) -> Step | None:
        """Is `step`, for a call that may come with no backward pass before it. Returns None if that ends nothing."""
        self.comm.check_usable(OPTIMIZER_STEP)
        self.is_step_seen = True
        dropping.notice_zero_grad(self)
        window, is_first = self.window, self.unit_weight is None
        if window.phase is Phase.DROPPED and self.batch_state.turn not in (None, window.turn):
            self.skip_batch(may_finish=False)
        elif window.phase in (Phase.EMPTY, Phase.BETWEEN_MICRO_BATCHES):
            # A first step with no backward is an error where the loss may have been meant for another group too.
            is_left_out = self.window_end.is_batch_new() and not (is_first and len(self.shared.groups) > 1)
            if is_left_out or final.made_by_script(self):
                self.catch_up_with_script()
                self.skip_batch(may_finish=False)
            elif call.leaves_gradients and not is_first:
                if self.latest_step is not None and final.are_present(self) and self.latest_step:
                    self.engine.adopt_edits()  # another optimizer of the group, or the same once more
                    self.run_optimizers(call)
                    self._leave_gradients(call, self.unstepped)
                return None
        return self.step(call, max_norm)

    def step(self, call: StepCall, max_norm: float | None = None) -> Step:
        """Ends the micro-batch, and makes the update if it was the window's last."""
        if self.window.has_missed_drop:
            dropping.drop(self)
        window = self.window
        is_last = window.totals is not None or self.is_in_last_micro_batch()
        checks.check_step(self, call, is_last=is_last)
        window.ended_by.update(call.optimizers)
        self.count_micro_batch(window.micro_batches + 1)
        if self.recorder:
            recording.note_micro_batch(self)
        for other in window.shared_with:
            dropping.note_by_product(other)
        if is_last:
            return self.close_window(functools.partial(self._apply, call, max_norm), call)
        self._end_micro_batch()
        return self.outcome()

    def close_window(self, conclude: Callable[[ByRank[Signal]], Step], call: StepCall) -> Step:
        """Has the processes agree on final gradients, runs `conclude`, and starts a new window even if that raises."""
        index = self.index
        has_seen, signals = self.window.totals is not None, None
        try:
            if not has_seen:
                checks.check_late_finish(self, call)
                self._finish_with_follower()
            signals = self.agree(STEP, reports.offer_upkeep(self), has_seen=has_seen)
            self.comm.survival.check_none_lost()
            step = conclude(signals)
        except BaseException as error:
            if self.comm.survival.outlives(error):
                return self._drop_for_dead_process()
            if signals is not None and not isinstance(error, AccelError):  # the others may have stepped
                self.comm.failed_step = f"{type(error).__name__}: {error}"[:500]
            self._give_up_for(error, is_applied=self.index != index)
            raise
        fingerprint, self.expected_reductions = self.window.fingerprint, self.window.reductions or 1
        self.start_new_window()
        self.latest_step, self.zeroed = step, set()
        self._leave_gradients(call, self.optimizers if 0 < len(call.optimizers) < len(self.optimizers) and step else ())
        self.batch_state.closed_windows += 1
        self.runtime.sync()
        if fingerprint:
            recording.note_update(self, fingerprint, step)
        if self.verdict is not None and self.overflow.may_raise():  # so that an error comes from this very call
            self.settle()
        if self.comm.world_size > 1 and self.is_replica_check_due() and step.updated:
            self.check_replicas()
        return step

    def _leave_gradients(self, call: StepCall, unstepped: Sequence[Optimizer]) -> None:
        self.unstepped = [optimizer for optimizer in unstepped if optimizer not in call.optimizers]
        if call.leaves_gradients:
            final.publish(self)  # the script may have replaced some
        else:
            self.engine.zero_grad()

    def _apply(self, call: StepCall, max_norm: float | None, signals: ByRank[Signal]) -> Step:
        engine, runtime, window, totals = self.engine, self.runtime, self.window, self.totals
        # SKIP an update that was dropped, or has no weight, or an inf or NaN gradient.
        have_dropped = [signal.has_dropped for signal in signals.values]
        is_edited = any(have_dropped) or any(signal.has_edited for signal in signals.values)
        dropped_by = totals.dropped_by
        if any(have_dropped) and not (all(have_dropped) and final.are_present(self)):  # or it has assigned new ones
            dropped_by = signals.ranks_where(lambda signal: signal.has_dropped)
        if dropped_by is not None:
            engine.zero_grad()
        engine.adopt_edits()
        if self.recorder:
            recording.note_gradients(self, totals)
        norm = engine.compute_norm()
        loss, grad_norm = runtime.accel_as_tensor(totals.loss), runtime.accel_as_tensor(norm)
        self.settle()  # the update before this one, which the device has had until now to finish
        if dropped_by is not None:
            dropping.leave_out(self, dropped_by)
            if self.loss_scale.is_dynamic and not math.isfinite(sum(runtime.accel_read(window.final_norms))):
                self.overflow.record(self.index + 1, is_finite=False)  # or the loss scale might never shrink
            return self.outcome(loss, grad_norm, skipped=True)
        # What stays on the device is judged there, as it steps, or with `on_nonfinite: ignore` not at all.
        is_unchanged = False
        device_decides = engine.has_step_if and self._can_device_decide(call)
        if (self.overflow.must_check or engine.has_kept_digits()) and not device_decides:
            norm, has_changed = self.read_norm(norm, may_differ=is_edited or window.is_asked_for)
            is_unchanged = not (is_edited or has_changed)
        elif isinstance(norm, Tensor):
            self.comm.survival.note_blind_step(runtime.accel_mark)
        self.comm.survival.check_none_lost(has_waited_for_device=runtime.device.type != "cpu")
        if not isinstance(totals.weight, Tensor):
            if totals.weight == 0 and totals.needs_weight:
                self.log_skip(NO_WEIGHT)
                return self.outcome(loss, grad_norm, skipped=True)
            if (typical_weight := totals.weight / max(1, totals.micro_batches)) > 2 * (self.unit_weight or 0):
                self.unit_weight = typical_weight  # so that larger weights still fit fp16
        if not isinstance(norm, Tensor):
            self.overflow.record(self.index + 1, is_finite=math.isfinite(norm))  # this moves the loss scale, or raises
            if self.overflow.skipped_in_a_row:
                self.log_skip(self.overflow.describe())
                return self.outcome(loss, runtime.accel_as_tensor(norm), skipped=True)

        # CLIP by norm, as a factor, and then by value.
        factor = self.clip(totals.factor if engine.restore_digits(is_wanted=is_unchanged) else 1.0, norm, max_norm)

        # STEP on the gradients times the factor, which a fused kernel applies as it reads them.
        if device_decides:
            self._step_unless_skipped(factor, grad_norm, totals.weight if totals.needs_weight else 1)
        else:
            self.run_optimizers(call, factor)
            self.index += 1
            self.schedulers.end_window(self.index)  # so the next scheduler.step() advances
        return self.outcome(loss, grad_norm)

    def read_norm(self, norm: Scalar, *, may_differ: bool) -> tuple[float, bool]:
        """The update's one wait for the device, which also turns the totals' weight into a number.

        Returns the norm, which is finite on all processes or on none, and whether it has changed since `finish`.
        """
        totals = self.totals
        now, totals.weight, *as_finished = self.runtime.accel_read([norm, totals.weight, *self.window.final_norms])
        has_changed = bool(as_finished) and as_finished[-1] != now
        if as_finished and self.loss_scale.is_dynamic and not math.isfinite(sum(as_finished)):
            now = sum(as_finished)
        if may_differ and not all(self.comm.poll(f"{self.step_call} after edits", math.isfinite(now)).values):
            now = now if not math.isfinite(now) else math.nan
        return now, has_changed

    def clip(self, factor: Scalar, norm: Scalar, max_norm: float | None = None) -> Scalar:
        """Clips the gradients, which times `factor` have this norm. Returns the factor that they are still to get."""
        max_norm = self.config.clip_grad_norm if max_norm is None else max_norm
        if max_norm is not None and max_norm > 0:
            ratio = max_norm / (norm + 1e-6)  # as in torch's clip_grad_norm_
            factor = times(ratio.clamp(max=1.0) if isinstance(ratio, Tensor) else min(ratio, 1.0), factor)
        if self.config.clip_grad_value is not None:
            self.engine.scale(self.runtime.accel_scalar(factor))
            self.engine.clamp(self.config.clip_grad_value)
            factor = 1.0
        return factor

    def run_optimizers(self, call: StepCall, factor: Scalar = 1.0) -> None:
        self.is_half_stepped = True
        with Suspension(self.step_patches):
            self.result = self.engine.step(self.runtime.accel_scalar(factor), call)
        self.is_half_stepped = False

    def _can_device_decide(self, call: StepCall) -> bool:
        """A loss scale must move before the next backward pass, and the script's edits may differ between processes."""
        is_host_needed = self.loss_scale.is_dynamic or self.window.is_asked_for
        is_whole = bool(call.optimizers) and len(call.optimizers) == len(self.optimizers)
        return self.overflow.must_check and is_whole and not is_host_needed and self.engine.can_step_if()

    def _step_unless_skipped(self, factor: Scalar, norm: Tensor, weight: Scalar) -> None:
        """Leaves SKIP to the device. The host counts the update as applied, until something reads the verdict."""
        is_finite = norm.isfinite()
        has_weight = weight != 0 if isinstance(weight, Tensor) else torch.ones_like(is_finite)
        self.is_half_stepped = True
        with Suspension(self.step_patches):
            take_back = self.engine.step_if(is_finite & has_weight, factor)
        self.is_half_stepped, self.index = False, self.index + 1
        self.verdict = Verdict(is_finite, has_weight, functools.partial(self._settle, take_back))
        self.schedulers.end_window_if(self.verdict.read, self.index)

    def _settle(self, take_back: list[Callable[[], None]], is_finite: bool, has_weight: bool) -> None:
        """The host's part of SKIP, once the verdict is read. `unit_weight` stays, as processes read at other times."""
        self.verdict, number = None, self.index
        if not (is_finite and has_weight):
            self.index -= 1
            for undo in take_back:
                undo()
        if has_weight:
            self.overflow.record(number, is_finite=is_finite)
        if not (is_finite and has_weight):
            self.log_skip(self.overflow.describe() if has_weight else NO_WEIGHT)

    def outcome(self, loss: Tensor | None = None, norm: Tensor | None = None, skipped: bool = False) -> Step:
        """The `Step` of a window that has closed with this loss and norm, or with none, of one that is still open."""
        step = Step(loss is not None and not skipped, skipped, self.index, loss, norm, self.loss_scale.value)
        return step if self.verdict is None else self.verdict.defer(step)

    def describe(self) -> WindowState:
        awaits_step = self.window.phase not in (Phase.EMPTY, Phase.BETWEEN_MICRO_BATCHES)
        return WindowState(self.is_in_last_micro_batch(), awaits_step, self.latest_step)

    @property
    def totals(self) -> Totals:
        assert self.window.totals is not None
        return self.window.totals

    # Before a pass

    def _weigh(self, call: BackwardCall, first: "Update", *, is_shared: bool) -> weighting.Weighting:
        dropping.notice_zero_grad(self)
        checks.check_backward(self)
        self.open(is_shared=is_shared)
        weighed = weighting.weigh(self, call.loss, call.weight, call.reduction)
        if call.create_graph:
            checks.check_create_graph(self)
            weighed = weighed._replace(weight=float(weighed.weight), is_finite=None)
        self.unit_weight = self.unit_weight or first.unit_weight
        self.begin_pass(weighed.weight)
        self.window.reduction, self.latest_weighting = weighed.reduction, (weighed.reduction, weighed.weight)
        return weighed

    def _agree_on_scaling(
        self, updates: Sequence["Update"], weighed: weighting.Weighting, *, has_own_scaler: bool
    ) -> Scaling:
        """One pass has one scaling, which a window keeps until it closes."""
        scaling, lowest = None, self.loss_scale
        for update in updates:
            if scaling and update.window.scaling not in (None, scaling):
                raise AccelError(checks.ALTERNATING)
            scaling = scaling or update.window.scaling
            lowest = update.loss_scale if update.loss_scale.value < lowest.value else lowest
        scaling = scaling or weighting.choose_scaling(self, weighed, None if has_own_scaler else lowest)
        for update in updates:
            update.window.scaling, update.window.has_own_scaler = scaling, has_own_scaler
        return scaling

    def open(self, *, is_shared: bool = False) -> None:
        """Takes up what the script has done since the last pass, so that another can be added."""
        window, batches = self.window, self.batch_state
        is_new_batch = window.turn != batches.turn or (window.turn is None and self.is_updated_by_hand())
        if window.totals is not None:
            self._go_on_from_final(window.totals, is_new_batch=is_new_batch, is_shared=is_shared)
        elif window.phase is Phase.IN_MICRO_BATCH and is_new_batch and batches.accumulation_steps > 1:
            window.has_missed_step, window.has_missed_drop = True, window.has_missed_drop or bool(window.cleared)
            window.cleared = set()
            self._end_micro_batch()
        self.latest_step = None
        final.clear_leftovers(self)
        self.unstepped = []

    def _go_on_from_final(self, totals: Totals, *, is_new_batch: bool, is_shared: bool) -> None:
        """For a pass that comes after final gradients, with no step between."""
        window, batches, is_by_hand = self.window, self.batch_state, self.is_updated_by_hand()
        signals = [] if is_by_hand else self.agree(ADD_TO_THEM).values
        if signals and not is_new_batch and all(signal.has_dropped for signal in signals):
            self.engine.keep_final_memory()  # the script may compare this pass's gradients with those
        if is_new_batch and (window.phase is Phase.DROPPED or final.are_edited(self)):
            self.unstepped_windows += 1
        counts_batches = batches.accumulation_steps > 1 or batches.update_size_key != "accumulation_steps"
        if window.phase is Phase.DROPPED:
            window.totals = None
        elif is_new_batch and (counts_batches or is_by_hand or is_shared):
            self._carry_over(has_missed_step=counts_batches)
        elif is_new_batch and totals.dropped_by:  # all know that it is lost, so the next need not go with it
            dropping.drop(self)
            self.window.totals = None
        else:
            self._reopen()

    def begin_pass(self, weight: Scalar) -> None:
        """Gets the window ready for a backward pass, or a skip in its place."""
        batches = self.batch_state
        if self.window.phase is Phase.DROPPED:
            checks.check_redo(self)
            if not self.window.is_on_same_batch(batches):
                self.restart_window()
        if self.unit_weight is None:
            largest = Terms(least=-float(weight) if self._may_set_unit_weight() else None)
            expect_joint = self.comm.poll("the first backward_step()", self.expects_joint, largest)
            self.unit_weight, self.expects_joint = -expect_joint.total.least or 1.0, any(expect_joint.values)
        if not self.window.micro_batches and len(self.shared.groups) > 1:
            self.window.others_at_opening = {other: other.index for other in self.shared.groups if other is not self}
        self.window.begin_pass(batches)
        batches.open_windows.add(self.number)
        self.schedulers.begin_micro_batch()

    def _may_set_unit_weight(self) -> bool:
        return True

    def _may_have_earlier_batches(self) -> bool:
        """Whether the window has micro-batches that the script's lines between two passes would have missed."""
        return self.window.micro_batches > 0

    def _reopen(self) -> None:
        """Makes final gradients the window's sums again, with whatever the script has done to them."""
        window, is_edited = self.window, final.are_edited(self)
        if self._may_have_earlier_batches():
            checks.check_further_pass(self, is_edited=is_edited)
        undo = 1.0 if self.engine.restore_digits(is_wanted=not is_edited) else divide(1.0, self.totals.factor)
        self.engine.reopen(undo, final.with_hooks(self) if window.has_deferred_hooks else ())
        window.phase, window.totals = Phase.IN_MICRO_BATCH, None

    def _carry_over(self, *, has_missed_step: bool) -> None:
        """Starts another window, whose final gradients are added to these."""
        earlier = self.window
        self.start_new_window()
        self.engine.carry(self.engine.parameters)
        if not self.is_updated_by_hand() and not earlier.is_by_product:
            self.window.start, self.window.mark = earlier.start, earlier.mark
            self.window.final_norms = earlier.final_norms
        self.window.has_missed_step = has_missed_step and bool(self.engine.carried) and not earlier.is_by_product

    def _end_micro_batch(self) -> None:
        self.window.end_micro_batch()
        self.batch_state.open_windows.add(self.number)
        self.engine.end_turn(self.step_call)
        self.runtime.sync()

    # Between final gradients and the step

    def agree(self, intent: int, offer: Offer | None = None, *, has_seen: bool = True) -> ByRank[Signal]:
        """Tells the other processes what this one does next. Until they do the same, it sums their further passes."""
        while True:
            signals = self._signal(intent, offer, has_seen)
            intents = {signal.intent for signal in signals.values}
            if intents == {STEP}:
                self._keep_up(signals)
                # One that came late has missed what the script did with the gradients, such as an update by hand.
                self.replicas.is_check_due |= differ([signal.has_seen for signal in signals.values])
                return signals
            if intent == ADD_TO_THEM or (intent == WAIT and intents <= {WAIT, STEP}):
                return signals
            if ADD_TO_THEM in intents:
                has_seen = False
                self._take_part()

    def _keep_up(self, signals: ByRank[Signal]) -> None:
        reports.keep_up(self, signals)

    def _signal(self, intent: int, offer: Offer | None, has_seen: bool) -> ByRank[Signal]:
        has_dropped = self.window.phase is Phase.DROPPED
        do_edits_matter = not has_dropped and (self.comm.world_size > 1 or self.engine.has_kept_digits())
        own = Signal(intent, self.batch_state.place, has_dropped, do_edits_matter and final.are_edited(self), has_seen)
        signals = reports.signal(self, own, offer)
        if self.comm.world_size > 1 and any(signal.has_edited for signal in signals.values):
            add = [signal.intent == ADD_TO_THEM for signal in signals.values]
            if (any(add) and not all(add)) or not all(signal.has_seen for signal in signals.values):
                raise AccelError(
                    "The gradients were edited on some processes before they were final on all, so the weights would "
                    f"drift apart. Make the same backward() calls on every process. {SKIP_ADVICE}"
                )
        return signals

    def _take_part(self) -> None:
        """Sums a further pass that only other processes make."""
        is_dropped = self.window.phase is Phase.DROPPED
        if not is_dropped:
            self._reopen()
        self.finish()

    def finish_gradients(self) -> bool:
        """Whether the gradients are final. Every process must call it, and one that has had no pass catches up."""
        dropping.notice_zero_grad(self)
        checks.check_micro_batch(self, "finish_gradients()")
        if self.window.totals is None:
            if not self.is_in_last_micro_batch():
                return False
            self._finish_with_follower()
        self.agree(WAIT)
        self.window.is_asked_for = True
        return True

    def catch_up_with_others(self) -> None:
        """Makes the gradients final on a process whose last micro-batch has had no pass that did."""
        window = self.window
        if window.phase in (Phase.EMPTY, Phase.BETWEEN_MICRO_BATCHES):
            if self.window_end.is_batch_new() and self.comm.world_size > 1:
                self.skip_batch()
        elif window.totals is None and self.is_in_last_micro_batch():
            self._finish_with_follower()

    def await_further_passes(self) -> None:
        """Before a collective of the script's, sums any passes that only other processes make first."""
        if self.window.totals is not None and not self.is_updated_by_hand() and not self.window.is_by_product:
            self.agree(WAIT)

    def _finish_with_follower(self) -> None:
        final.clear_leftovers(self)
        self.finish()
        if (follower := self.follower) and follower.window.totals is None and follower.window.phase is not Phase.EMPTY:
            follower.finish()

    def _end_by_hand(self) -> None:
        """Does for a script that never steps what a step would do beside changing the weights."""
        self.agree(STEP, reports.offer_upkeep(self))
        if self.comm.is_cut_off():
            self._drop_for_dead_process()
            return
        if self.config.clip_grad_norm or self.config.clip_grad_value is not None:
            checks.check_clipping_by_hand(self)
            self.engine.scale(self.runtime.accel_scalar(self.clip(1.0, self.engine.compute_norm())))
            final.publish(self)
        if self.loss_scale.is_dynamic and self.window.final_norms:
            [norm], self.window.final_norms = self.runtime.accel_read(self.window.final_norms[-1:]), []
            self.overflow.record(self.index + 1, is_finite=math.isfinite(norm))
        self.batch_state.closed_windows += 1
        self.runtime.sync()

    def flush(self) -> Step:
        """Closes the window, however few micro-batches it has."""
        dropping.notice_zero_grad(self)
        self.window_end.note_flush()
        is_spent = self.window.phase is Phase.FINAL and self.window.is_by_product
        if self.window.phase is Phase.EMPTY or is_spent or self.is_updated_by_hand():
            return self.outcome()
        call = StepCall(self.optimizers, leaves_gradients=False)
        return self.close_window(functools.partial(self._apply, call, None), call)

    # Leaving out a batch or an update

    def skip_batch(self, *, may_finish: bool = True) -> None:
        """Stands in for a backward pass, and adds nothing."""
        batches = self.batch_state
        if batches.is_gather_pending():  # its backward needs every process, so either all skip or none
            self.comm.barrier("skip_batch() after gather(grad=True)")
        batches.note_training()
        batches.buffers.catch_up(NEXT_FORWARD)
        dropping.notice_zero_grad(self)
        if self.window.running.passes and self.window.is_on_same_batch(batches):  # that loss cannot be taken out
            dropping.drop(self)
        if self.window.phase is Phase.DROPPED and self.window.turn == batches.turn and self.attempt is None:
            self.window.is_given_up = True
            if may_finish and self.window.totals is None and self.is_in_last_micro_batch():
                self._finish_with_follower()
            return
        is_first = self.window.totals is None or self.window.turn != batches.turn
        updates = (self, self.follower) if self.follower else (self,)
        for update in updates:
            update.open(is_shared=len(updates) > 1)
            if weighting.begin_own_turn(update, 0.0) is not None:
                update.window.running.default_weight = None
            update.begin_pass(0.0)
        if may_finish and self.shared.may_send and self.is_in_last_micro_batch():
            self._finish_with_follower()
            if self.is_updated_by_hand():
                return self._end_by_hand()
            for _ in range(self.expected_reductions - 1 if is_first else 0):  # the other processes' further losses
                if ADD_TO_THEM not in (signal.intent for signal in self._signal(LOOK, None, True).values):
                    break
                self._take_part()

    def _drop_for_dead_process(self) -> Step:
        """Ends the window with nothing changed or counted, so that a save has its batches still to come."""
        if self.attempt is not None and self.attempt.has_failed:
            self.attempt.take_back()
        elif self.attempt is not None:
            self.is_half_stepped = True
        rewinding.hold(self)
        self.abandon_window()
        nothing = self.runtime.accel_as_tensor(math.nan)
        self.latest_step = self.outcome(nothing, nothing, skipped=True)
        self.shared.on_lost_step()
        return self.latest_step

    def _give_up_for(self, error: BaseException, *, is_applied: bool = False) -> None:
        window = self.window if self.window.phase is not Phase.EMPTY else self.interrupted
        self.abandon_window()
        if not is_applied and not isinstance(error, AccelError):  # which would only come again
            self.interrupted = window
