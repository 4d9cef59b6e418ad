"""The checks for calls of `set_up`, and of an update, that cannot mean what the script wants. Each names the fix."""

import inspect
import math
import sys
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from accel.backends.base.engine import optimizer_parameters
from accel.backends.base.optimizer_step import StepCall
from accel.comm.communicator import Communicator, digest_of
from accel.config import Config
from accel.config.values import suggest
from accel.data import BatchState
from accel.errors import OPTIMIZER_STEP, AccelError, differ, first_few, warn
from accel.introspection import has_modes
from accel.model.batchnorm import has_synced_norms
from accel.model.forward import check_devices
from accel.model.replicas import named_parameters
from accel.tensors import Scalar, as_bytes
from accel.train import final
from accel.train.group import UpdateGroup
from accel.train.optimizer_state import with_inner
from accel.train.window import JOINT, Phase

NO_OPTIMIZER = "Call set_up(model, optimizer) before training it."
MIXED_REDUCTIONS = (
    "One update has a loss with reduction='sum' and one with reduction='mean'. Give all its losses the same: "
    "divide the sum by its count, or multiply the mean by it. If both are sums, say so to backward_step()."
)
MIXED_WITH_JOINT = (
    "One update has had backward_joint() and another loss. Call it once for each batch, and no backward_step(): "
    "have forward return any other loss as a row for each sample, and add its mean in loss_fn."
)
ALTERNATING = (
    "Under accumulation, one update group's loss cannot pass through another that is updated inside its window: the "
    "run would depend on the split. Make every group's acc.backward_step(loss, optimizer) before any step, or raise "
    "the loader's batch size until an update needs no accumulation."
)
_SECONDS_FOR_ALL_TO_SKIP = 60.0
_MOST_VIEWS = 10  # of one sample, as in multi-crop training. More rows than that are its tokens


def check_set_up(
    comm: Communicator,
    groups: Sequence[UpdateGroup],
    models: Sequence[Any],
    optimizers: Sequence[Any],
    schedulers: Sequence[Any],
) -> None:
    if not models or not all(isinstance(model, nn.Module) for model in models):
        raise AccelError("set_up() takes a torch.nn.Module, or a list of them, as its first argument.")
    for model in models:
        arguments = inspect.signature(type(model).state_dict).parameters.values()
        if not any(argument.name == "keep_vars" or argument.kind is argument.VAR_KEYWORD for argument in arguments):
            raise AccelError(
                f"{type(model).__name__}.state_dict() does not take torch's arguments, which accel needs to find the "
                "model's own tensors. Give it *args and **kwargs, and pass them on to the state_dict() that it calls."
            )
    for module in (module for model in models for module in model.modules()):
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            raise AccelError(f"set_up() got a model inside {type(module).__name__}. Pass the plain model.")
        if isinstance(module, _imported("torch.distributed.fsdp", "FSDPModule", "FullyShardedDataParallel")):
            raise AccelError(
                f"set_up() got a model that torch's FSDP has sharded already ({type(module).__name__}). "
                "Pass the plain model, and set backend: fsdp to shard it."
            )
        if any(map(torch.nn.parameter.is_lazy, [*module.parameters(recurse=False), *module.buffers(recurse=False)])):
            raise AccelError("set_up() got a model with lazy layers. Run one forward first, to give them shapes.")
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise AccelError(f"set_up() got a {type(optimizer).__name__} where the optimizer goes.")
        if any(optimizer in group.optimizers for group in groups):
            raise AccelError("This optimizer is already set up. Call set_up() once for each optimizer.")
    if dtensor := _imported("torch.distributed.tensor", "DTensor"):
        held = [param for model in models for param in (*model.parameters(), *model.buffers())]
        for tensor in (*held, *optimizer_parameters(optimizers)):
            # accel's own shards are of a subclass, and a later set_up may see them again.
            if isinstance(tensor, dtensor) and (type(tensor) in dtensor or not comm.is_shard(tensor)):
                raise AccelError(
                    "set_up() got a model or optimizer that is sharded already: it holds DTensors. "
                    "Build it anew, pass the plain one, and set backend: fsdp to shard it."
                )
    for scheduler in schedulers:
        if not callable(getattr(scheduler, "step", None)):
            raise AccelError(f"set_up() got a {type(scheduler).__name__} where the scheduler goes.")
        if not optimizers or getattr(scheduler, "optimizer", optimizers[0]) not in with_inner(optimizers):
            raise AccelError("set_up() got a scheduler without its optimizer. Pass both in the same call.")


def check_modes(config: Config, comm: Communicator, optimizers: Sequence[Optimizer]) -> None:
    """Objects where a schedule-free optimizer's `train()` and `eval()` could not change the weights."""
    for optimizer in filter(has_modes, optimizers):
        name = type(optimizer).__name__
        if config.shard_optimizer and comm.world_size > 1 and not comm.topology.is_sharded:
            raise AccelError(
                f"shard_optimizer cannot work with {name}, whose train() and eval() change the weights, as each "
                "process would change only its own part. Turn it off, or use backend: fsdp."
            )
        if config.precision == "fp16-true" and "eps" in optimizer.defaults:
            warn(f"With fp16-true, {name} has fp32 state, on which its eval() may fail. Use precision: fp16.")


def check_scales(comm: Communicator, models: Sequence[nn.Module]) -> None:
    """Raises unless all processes have quantised the same weights, since the scales are no tensors to send."""
    if comm.world_size == 1:
        return
    states = (getattr(param, "quant_state", None) for model in models for param in model.parameters())
    tensors = (tensor for state in states if state is not None for tensor in state.as_dict(packed=True).values())
    checksums = [zlib.crc32(as_bytes(tensor.cpu()).numpy().data) for tensor in tensors]
    if checksums and differ(comm.poll("set_up()", digest_of(checksums)).values):
        raise AccelError(
            "set_up() found quantised weights whose scales (absmax) differ between the processes. Build the same "
            "model on each: load it from one folder, or call torch.manual_seed(0) first."
        )


def _imported(module: str, *names: str) -> tuple[type, ...]:
    """Classes of a module that is slow to import. Until the script has imported it, nothing is an instance of them."""
    return tuple(getattr(sys.modules[module], name) for name in names) if module in sys.modules else ()


def check_block_names(models: Sequence[nn.Module], names: Sequence[str]) -> None:
    classes = sorted({type(module).__name__ for model in models for module in model.modules()}) if names else []
    if classes and set(names).isdisjoint(classes):  # no error, since the names may be meant for another model
        warn(
            f"fsdp_blocks names no class in {type(models[0]).__name__}, so accel picks that model's blocks itself. "
            + suggest(names[0], classes)
        )


def check_weighting(weight: object, reduction: object) -> None:
    if reduction not in ("mean", "sum", "batch", None):
        raise AccelError(
            f"backward_step() got reduction={reduction!r:.60}. Say whether the loss is a 'mean' or a 'sum'."
        )
    if reduction == "sum" and weight is not None:
        raise AccelError(
            "backward_step() got weight= with reduction='sum', but only a mean has a weight. "
            "Multiply the loss itself; to leave a batch out, call acc.skip_batch()."
        )


def check_reduction(group: UpdateGroup, reduction: str) -> None:
    if group.window.reduction not in (None, reduction):
        raise AccelError(MIXED_WITH_JOINT if group.window.reduction == JOINT else MIXED_REDUCTIONS)
    if reduction == "sum" and group.batch_state.has_gathered():
        raise AccelError(
            "backward_step() got reduction='sum' after gather(grad=True), which would count a loss over all rows "
            "once for each process. Leave reduction out: the processes' losses are then averaged."
        )


def check_scaled_sum(factor: float, batches: BatchState) -> None:
    """Raises unless a sum's factor makes it the mean over the batch's samples. A filler has none to tell by."""
    if batches.samples and not math.isclose(factor * batches.samples, 1):
        raise AccelError(
            f"backward_step() got a loss with reduction='sum' times {factor:g}, which may be a sum or a mean. "
            "Say which, with reduction='sum' or reduction='mean'."
        )


def check_gather(config: Config, batches: BatchState) -> None:
    """Objects where a loss over one turn's rows would make the run depend on the split."""
    advice = "acc.backward_joint() gives the loss over the whole update on any split."
    if config.bitwise:
        raise AccelError(f"bitwise cannot work with gather(grad=True), which sums by the process count. {advice}")
    if batches.sharding is not None and batches.accumulation_steps > 1:
        raise AccelError(
            f"gather(grad=True) joins only one of the update's {batches.accumulation_steps} micro-batches from each "
            f"process, so the loss would have fewer samples than the update, and depend on the process count. {advice}"
        )


def check_outside_joint(batches: BatchState) -> None:
    if batches.joint_part is not None:
        raise AccelError(
            f"gather(grad=True) was called in backward_joint()'s {batches.joint_part.value}, so each row would count "
            "once for each process. Remove it: loss_fn gets the rows of all processes."
        )


def check_rows(call: str, tensors: Iterable[object], batches: BatchState) -> None:
    """Refuses a batch's views that lie one below the other, as in SimCLR's code. Joined, they would interleave.

    It goes by the run's first batch that can tell, since a later one's count of tokens may be a multiple by chance.
    """
    samples = batches.samples
    if samples < 2 or batches.are_rows_checked:
        return
    for count in (len(tensor) for tensor in tensors if isinstance(tensor, Tensor) and tensor.ndim):
        if not count % samples and 1 < count // samples <= _MOST_VIEWS:
            raise AccelError(
                f"{call} got {count // samples} rows for each sample, and puts each batch's rows after those of the "
                "batch before. So the views in torch.cat([first, second]) would not stay in two halves. Give each "
                "view a tensor of its own, or an axis: torch.stack([first, second], 1)."
            )
    batches.are_rows_checked = True


def check_joint(group: UpdateGroup, forward: object, loss_fn: object) -> None:
    if not (callable(forward) and callable(loss_fn)):
        raise AccelError("backward_joint() takes a function of the batch, the batch, and a function for the loss.")
    if group.window.running.passes or group.window.reduction not in (None, JOINT):
        raise AccelError(MIXED_WITH_JOINT)


def check_backward(group: UpdateGroup) -> None:
    window = group.window
    is_skipped = window.phase in (Phase.IN_MICRO_BATCH, Phase.FINAL) and not window.running.passes
    if is_skipped and window.is_on_same_batch(group.batch_state):
        raise AccelError(
            "backward() came after skip_batch() on the same batch. "
            "Skip all of a batch's losses; to leave out one, multiply it by 0."
        )
    if any(other.window.phase not in (Phase.EMPTY, Phase.DROPPED) for other in group.overlapping):
        raise AccelError(
            "Two groups share a parameter, and both have a window open, so their gradients would mix. "
            "Pass both optimizers to one set_up() as a list; or name one in acc.backward_step(loss, optimizer), "
            "and finish each update before the next begins."
        )
    steps = group.batch_state.accumulation_steps  # which raises if that needs a loader, and there is none
    is_endless = window.passes_begun > max(8, 2 * steps) and not (window.micro_batches or group.has_stepped())
    if is_endless and steps > 1 and group.batch_state.turn is None and not group.is_updated_by_hand():
        raise AccelError(
            "Under accumulation a micro-batch ends with optimizer.step() or the loader's next batch, and this script "
            "has neither. For an update by hand, loop over acc.set_up_loader(...), or give set_up() no optimizer."
        )


def check_create_graph(group: UpdateGroup) -> None:
    if group.batch_state.do_weights_matter() or group.loss_scale.value != 1:
        raise AccelError(
            "create_graph=True needs one process, with no accumulation, loss scale or bitwise: a gradient that has "
            "been summed or unscaled has no graph. For a gradient penalty, use torch.autograd.grad(create_graph=True)."
        )


def check_reach(group: UpdateGroup, loss: Tensor, others_reached: Sequence[Tensor]) -> None:
    """After a pass for one group, looks at the parameters outside it whose gradients have been thrown away."""
    if loss.is_cpu and group.runtime.device.type != "cpu" and not group.engine.has_gradients():
        check_devices(group.runtime.device, group.models, ())
    if names := [group.unheld[param] for param in others_reached if param in group.unheld]:
        group.unheld = {}  # so that it warns once
        warn(
            f"{first_few(names)} got gradients, but no optimizer that was set up "
            "holds them, so that work is wasted. Freeze them, or pass their optimizer to set_up() too."
        )
    is_for_another = bool(others_reached) and not group.engine.has_gradients()
    if is_for_another and not set(others_reached) <= set(named_parameters(group.models).values()):
        raise AccelError(
            "backward_step() got a loss that reaches none of this optimizer's parameters, only another model's. "
            f"Pass that model's optimizer. If it has none: {NO_OPTIMIZER}"
        )
    for other, index in group.window.others_at_opening.items():
        theirs = other.engine.parameters
        is_newer = group.window.micro_batches and other.index > index
        # A loss may pass through frozen parameters unseen.
        if is_newer and not (set(others_reached).isdisjoint(theirs) and any(param.requires_grad for param in theirs)):
            raise AccelError(ALTERNATING)


def check_skip(group: UpdateGroup) -> None:
    """With synced BatchNorm, raises unless all processes skip. One that does not is in a collective, and cannot say."""
    if group.comm.topology.data_size > 1 and has_synced_norms(group.models, group.config):
        # On the CPU of one host, the others' collective itself shows at once that they have not skipped.
        patience = None if group.runtime.device.type == "cpu" else min(group.config.timeout, _SECONDS_FOR_ALL_TO_SKIP)
        try:
            group.comm.barrier("skip_batch()", patience)
        except AccelError as error:
            raise AccelError(
                "With synced BatchNorm, whose forward and backward need every process, skip_batch() works only on all "
                "at once. Run the forward, on zeros if the batch is bad, and pass weight=0 to backward_step(). "
                f"Here not all came: {error}"
            ) from error


def check_redo(group: UpdateGroup) -> None:
    """Raises if the batch's backward is made again after a drop that has taken earlier micro-batches with it."""
    window = group.window
    if window.phase is Phase.DROPPED and window.micro_batches and window.is_on_same_batch(group.batch_state):
        raise AccelError(
            "zero_grad() after backward(), or an exception in backward, has dropped the window's "
            "earlier micro-batches too, so this batch's second try would make the update by itself. After an "
            "exception, call acc.skip_batch(). For a gradient that is not to be trained on, use torch.autograd.grad."
        )


def check_step(group: UpdateGroup, call: StepCall, *, is_last: bool) -> None:
    """Raises unless a micro-batch is running, which a step can end."""
    window, batches = group.window, group.batch_state
    if group.needing_closure:
        raise AccelError(
            f"{group.needing_closure[0]} needs a closure. In a loop of your own, call optimizer.step(closure) in "
            f"place of {OPTIMIZER_STEP}, and backward() in the closure."
        )
    check_micro_batch(group, OPTIMIZER_STEP)
    if is_last and window.ended_by and call.optimizers and window.ended_by.isdisjoint(call.optimizers):
        raise AccelError(
            "One optimizer was stepped inside this window and another at its end, so the first would never be "
            "updated. Step the same ones after every batch, or give each a set_up() of its own."
        )
    if window.has_missed_step and window.phase is not Phase.DROPPED:
        raise AccelError(
            "backward() ran on two batches with no optimizer step between them, so updates would be larger than "
            f"{batches.update_size_key} says. Call optimizer.step() after each batch, and do not divide the loss; or "
            "leave the size of an update to the script alone."
        )
    if window.turn is None and window.running.passes == batches.accumulation_steps > 1:  # no loader tells
        raise AccelError(
            f"backward() ran {window.running.passes} times in one micro-batch, which is accumulation_steps. "
            "If that is the script's own accumulation, call optimizer.step() after each, or leave "
            "accumulation_steps at 1. If they are several losses of one batch, pass their sum."
        )


def check_late_finish(group: UpdateGroup, call: StepCall) -> None:
    """Raises where gradients become final only in the step, and the script's lines before that must have had them."""
    if group.window.has_own_scaler:
        raise AccelError(
            "This update's gradients were never final for the script's GradScaler to unscale. End each window with "
            "scaler.step(optimizer), or remove the scaler and set precision: fp16."
        )
    if group.window.is_unsent and call.leaves_gradients:
        raise AccelError(
            "optimizer.step() came after a backward under no_sync(), so the lines between them found no gradients. "
            "Make the last backward before each step outside that block."
        )


def check_further_pass(group: UpdateGroup, *, is_edited: bool) -> None:
    """Raises if the script has acted on final gradients that the window's earlier micro-batches did not have."""
    window, what = group.window, "gradients" if is_edited else None
    if window.weight_norm is not None:
        then, now = group.runtime.accel_read([window.weight_norm, final.measure_weights(group)])
        what = "weights" if then != now and math.isfinite(then) else what
    if what:
        raise AccelError(
            f"The {what} were edited between two backward passes of one batch, which under accumulation or bitwise "
            "would depend on the split. Add the losses and call backward() once, or edit after the last."
        )


def check_clipping_by_hand(group: UpdateGroup) -> None:
    if group.optimizers:
        raise AccelError(
            "The config's clipping is part of the optimizer's step, which this script never calls. "
            "Call clip_grad_norm_ before the update by hand, or give set_up() no optimizer."
        )


def check_micro_batch(group: UpdateGroup, call: str) -> None:
    group.comm.check_usable(call)
    if group.window.phase in (Phase.EMPTY, Phase.BETWEEN_MICRO_BATCHES):
        raise AccelError(
            f"{call} has no gradients to work with: call loss.backward() first, once per micro-batch. "
            "To leave a batch out, call acc.skip_batch(). If one loss trains several optimizers, "
            "give them to one set_up() as a list; of two on one model, name one in acc.backward_step(loss, optimizer)."
        )


def checked_weight(weight: object) -> Scalar:
    """Returns the weight as a number, or else as a 0-d tensor on the device."""
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_cpu:
        return weight.detach().reshape(()).to(torch.float32, copy=True)  # it may be all-reduced in place
    try:
        number = float(weight.detach() if isinstance(weight, Tensor) else weight)  # type: ignore[arg-type]
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise AccelError(
            f"backward_step() got weight={weight!r:.60}. It must be one number, 0 or more: "
            "what the loss is a mean over, such as mask.sum()."
        )
    return number


def checked_loss(loss: object, call: str, *, is_weightless: bool = False) -> Tensor:
    """Returns the loss as a 0-d tensor of at least fp32."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise AccelError(f"{call} needs the loss as a tensor of one number, not {got}. Pass its mean.")
    if not loss.requires_grad:
        if not is_weightless:
            raise AccelError(
                f"{call} got a loss with no graph. Compute it outside torch.no_grad(), from parameters that require "
                "grad, and without .item(), .detach() or acc.reduce(). acc.gather() needs grad=True."
            )
        loss = loss.float().detach().requires_grad_()
    if loss.element_size() < 4:  # it would overflow as it is scaled
        loss = loss.float()
    return loss.squeeze() if loss.ndim else loss
