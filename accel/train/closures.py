"""Updates in which the optimizer looks at several gradients: through a closure as L-BFGS, or in two passes as SAM.

Each backward pass is finished as an update's last is: summed, normalised, checked and clipped. If one would be skipped,
the whole update is, and the weights are put back.
"""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel.backends.base.optimizer_step import StepCall
from accel.backends.base.stand_ins import needs_fp32
from accel.comm import metrics
from accel.comm.by_rank import ByRank
from accel.errors import AccelError
from accel.introspection import needs_closure
from accel.patching import patches
from accel.tensors import Scalar
from accel.train import dropping, recording
from accel.train.attempt import Attempt
from accel.train.reports import Signal
from accel.train.update import NO_WEIGHT, Update
from accel.train.window import Phase, Step

STEP_WITH_CLOSURE = "optimizer.step(closure)"
_STEPS = ("step", "first_step", "second_step")


class _SkippedError(Exception):
    """Leaves the optimizer's `step` from inside the closure."""


def find(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any] | None:
    """The closure among the arguments of a `step`."""
    closure = args[0] if args else kwargs.get("closure")
    return closure if callable(closure) else None


def with_loss_of_all(group: Update, closure: Callable[..., Any]) -> Callable[..., Any]:
    """For an optimizer that is not set up: a closure that returns the loss over all processes."""

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        passes_before = group.batch_state.backward_count
        result = closure(*args, **kwargs)
        if group.batch_state.backward_count == passes_before:
            return _reduce_loss(group, result) if _is_number(result) else result
        return _as_returned(group.window.totals and group.window.totals.loss, result)  # type: ignore[arg-type]

    return evaluate


def step_with(group: Update, call: StepCall, own_step: Callable[..., Any]) -> Any:
    """Makes an update with the optimizer's `own_step`, and returns what that does."""
    [optimizer], closure = call.optimizers, find(call.args, call.kwargs)
    assert closure is not None
    _check_alone(group, STEP_WITH_CLOSURE)
    if type(optimizer).__module__.startswith(("torch.optim", "accel.optim")) and not needs_closure(optimizer):
        with torch.enable_grad():  # these call it once, first of all, so their usual step serves
            result = closure()
        return _as_returned(_step(group, optimizer).loss, result)

    def evaluate(*args: Any, **kwargs: Any) -> Any:
        passes_before = group.batch_state.backward_count
        result = closure(*args, **kwargs)
        if group.batch_state.backward_count == passes_before:  # a line search may want only the loss
            return _reduce_loss(group, result) if _is_number(result) else result
        loss = _finish_pass(group, attempt)
        results.append(loss if result is None else _as_returned(loss, result))  # `backward_joint` has none to return
        if attempt.has_failed:
            raise _SkippedError
        return results[-1]

    results: list[Any] = []
    attempt = _begin(group, optimizer, STEP_WITH_CLOSURE)
    try:
        if group.window.phase in (Phase.IN_MICRO_BATCH, Phase.FINAL):  # SAM's first pass comes before the call
            _finish_pass(group, attempt)
        with patches.suspended([optimizer], *_STEPS):
            args = (evaluate, *call.args[1:]) if call.args else ()
            kwargs = call.kwargs if call.args else {**call.kwargs, "closure": evaluate}
            returned = None if attempt.has_failed else own_step(*args, **kwargs)
    except _SkippedError:
        returned = results[0]
    except BaseException:
        attempt.take_back()
        window = group.window
        group.abandon_window()
        group.interrupted = window
        raise
    _end(group, attempt)
    return returned


def first_step(group: Update, optimizer: Optimizer, run: Callable[[], Any]) -> Any:
    """Finishes the first pass's gradients, and has `run` move the weights by them."""
    _check_alone(group, "first_step()")
    attempt = _begin(group, optimizer, "first_step()")
    _finish_pass(group, attempt)
    if attempt.has_failed:
        return dropping.drop(group)
    with patches.suspended([optimizer], *_STEPS):
        return run()


def second_step(group: Update, optimizer: Optimizer, run: Callable[[], Any]) -> Any:
    """Finishes the second pass's gradients, and has `run` make the update."""
    if (attempt := group.attempt) is None:
        raise AccelError("second_step() came with no first_step() in this update. Call both, each after a backward.")
    _finish_pass(group, attempt)
    with patches.suspended([optimizer], *_STEPS):
        returned = None if attempt.has_failed else run()
    _end(group, attempt)
    return returned


def _step(group: Update, optimizer: Optimizer) -> Step:
    dropping.notice_zero_grad(group)
    return group.step(StepCall([optimizer]))


def _check_alone(group: Update, call: str) -> None:
    group.comm.check_usable(call)
    group.is_step_seen = True
    batches = group.batch_state
    if batches.accumulation_steps > 1:
        raise AccelError(
            f"{call} cannot work with gradient accumulation, as it runs only one of the update's "
            f"{batches.accumulation_steps} micro-batches again. Raise the loader's batch size, or the process count, "
            f"until {batches.update_size_key} needs no accumulation."
        )
    if len(group.optimizers) > 1:
        raise AccelError(f"{call} needs an optimizer that is the only one in its call of set_up().")


def _begin(group: Update, optimizer: Optimizer, call: str) -> Attempt:
    name, topology = type(optimizer).__name__, group.comm.topology
    if group.config.bitwise:
        raise AccelError(f"bitwise cannot work with {name}'s {call}, which needs one batch for each process.")
    if group.config.shard_optimizer and topology.world_size > 1 and not topology.is_sharded:
        raise AccelError(f"shard_optimizer cannot work with {name}'s {call}, which needs all the weights. Turn it off.")
    group.settle()
    if group.window.phase is Phase.EMPTY:
        group.latest_weighting = None
    group.attempt = Attempt(optimizer, group.engine.parameters)
    return group.attempt


def _finish_pass(group: Update, attempt: Attempt) -> Scalar:
    """Makes the latest pass's gradients what the optimizer is to see, or marks the attempt. Returns its loss."""
    engine, runtime = group.engine, group.runtime
    if engine.master_weights() or needs_fp32(group.optimizers[0]):
        raise AccelError(
            f"{type(group.optimizers[0]).__name__} would move fp32 copies of the weights, which its next forward "
            "does not see. Use precision: fp16 or bf16, and with Apex opt_level: O1."
        )
    group.finish_gradients()
    totals, norm = group.totals, engine.compute_norm()
    if attempt.loss is None:
        recording.note_micro_batch(group)
        recording.note_gradients(group, totals)
        attempt.fingerprint = group.window.fingerprint
        attempt.loss, attempt.norm = runtime.accel_as_tensor(totals.loss), runtime.accel_as_tensor(norm)
    if group.overflow.must_check:
        norm, _ = group.read_norm(norm, may_differ=True)
        attempt.is_finite &= math.isfinite(norm)
    attempt.dropped_by = totals.dropped_by if attempt.dropped_by is None else attempt.dropped_by
    attempt.has_weight &= isinstance(totals.weight, Tensor) or totals.weight != 0 or not totals.needs_weight
    if not attempt.has_failed:
        engine.scale(runtime.accel_scalar(group.clip(1.0, norm)))
    group.window.weighted_loss = 0.0  # a next pass may add to these gradients, and has a loss of its own
    runtime.sync()
    return totals.loss


def _end(group: Update, attempt: Attempt) -> None:
    def conclude(_: ByRank[Signal]) -> Step:
        if attempt.has_failed:
            attempt.take_back()
        if attempt.dropped_by is not None:
            dropping.leave_out(group, attempt.dropped_by)
        elif not attempt.has_weight:
            group.log_skip(NO_WEIGHT)
        else:
            group.overflow.record(group.index + 1, is_finite=attempt.is_finite)
            if attempt.is_finite:
                group.index += 1
                group.schedulers.end_window(group.index)
            else:
                group.log_skip(group.overflow.describe())
        return group.outcome(attempt.loss, attempt.norm, skipped=attempt.has_failed)

    if attempt.loss is None:
        group.abandon_window()
        raise AccelError(f"{STEP_WITH_CLOSURE} has had no gradients. Call loss.backward() in the closure.")
    group.window.fingerprint = attempt.fingerprint
    group.count_micro_batch(1)
    group.close_window(conclude, StepCall(group.optimizers))


def _reduce_loss(group: Update, loss: Any) -> Any:
    """A loss that has had no backward, over all processes. With no graph, it is weighed as the batch's last was."""
    reduction, weight = group.latest_weighting or ("mean", group.batch_state.samples)
    loss = loss.detach() if isinstance(loss, Tensor) else loss
    return metrics.reduce(group.comm, loss, reduction, float(weight != 0) if reduction == "sum" else weight)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _as_returned(loss: Scalar | None, result: Any) -> Any:
    """The loss over all processes, in the form in which the closure returned its own."""
    if loss is None or not _is_number(result):
        return result
    if not isinstance(result, Tensor):
        return float(loss)
    dtype = torch.promote_types(result.dtype, torch.float32)
    return loss.to(dtype) if isinstance(loss, Tensor) else torch.full((), loss, dtype=dtype, device=result.device)
