"""The checks for calls that cannot mean what the script wants. Each raises or warns, and names the fix."""

import inspect
import math
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from accel.comm.communicator import Communicator
from accel.config.values import suggest
from accel.data.batch_state import UNEQUAL_LOADERS
from accel.errors import OPTIMIZER_STEP, SKIP_ADVICE, AccelError, by_rank, differ, first_few, warn
from accel.model.batchnorm import has_synced_norms
from accel.model.forward import check_devices
from accel.replicas import named_parameters
from accel.strategies.engine import UNUSED, optimizer_parameters
from accel.tensors import Scalar
from accel.update.group import UpdateGroup
from accel.update.window import Phase, Report

NO_OPTIMIZER = "Call set_up(model, optimizer) before training it."
_MIXED_REDUCTIONS = (
    "One update has a loss with reduction='sum' and one with reduction='mean'. Give all its losses the same: "
    "divide the sum by its count, or multiply the mean by it."
)


# set_up


def check_set_up(
    comm: Communicator,
    groups: Sequence[UpdateGroup],
    models: Sequence[Any],
    optimizers: Sequence[Any],
    schedulers: Sequence[Any],
) -> None:
    if not models or not all(isinstance(model, nn.Module) for model in models):
        raise AccelError("set_up() takes a torch.nn.Module, or a list of them, as its first argument.")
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
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise AccelError(
                f"{type(optimizer).__name__} needs a closure, which cannot span micro-batches and processes. "
                "Use an optimizer that works from gradients alone."
            )
    if dtensor := _imported("torch.distributed.tensor", "DTensor"):
        held = [each for model in models for each in (*model.parameters(), *model.buffers())]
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
        if not optimizers or getattr(scheduler, "optimizer", optimizers[0]) not in optimizers:
            raise AccelError("set_up() got a scheduler without its optimizer. Pass both in the same call.")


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


# The calls of one update group


def check_reduction(group: UpdateGroup, reduction: object, weight: object) -> None:
    if reduction not in ("mean", "sum"):
        raise AccelError(
            f"backward_step() got reduction={reduction!r:.60}. Say whether the loss is a 'mean' or a 'sum'."
        )
    if reduction == "sum" and weight is not None:
        raise AccelError(
            "backward_step() got weight= with reduction='sum', but only a mean has a weight. "
            "Multiply the loss itself; to leave a batch out, call acc.skip_batch()."
        )
    if group.window.reduction not in (None, reduction):
        raise AccelError(_MIXED_REDUCTIONS)


def checked_backward(group: UpdateGroup, loss: object, weight: object) -> tuple[Tensor, Scalar]:
    """Returns the loss as a 0-d tensor of at least fp32, and the weight as a number or else a 0-d device tensor."""
    _check_open(group, "backward_step()")
    weight = _checked_weight(weight)
    return _checked_loss(loss, is_weightless=not isinstance(weight, Tensor) and weight == 0), weight


def check_skip(group: UpdateGroup) -> None:
    _check_open(group, "skip_batch()")
    if group.comm.topology.data_size > 1 and has_synced_norms(group.models, sync_all=group.config.sync_batchnorm):
        raise AccelError(
            "skip_batch() cannot work with synced BatchNorm, whose forward and backward need every process. "
            "Run the forward, on zeros if the batch is bad, and pass weight=0 to backward_step()."
        )


def check_default_weight(group: UpdateGroup, *, is_skipped: bool) -> None:
    """Warns where a script that accumulates by itself gets another sum than in PyTorch, which weights nothing."""
    window, batch = group.window, group.batch_state.batch
    if window.phase is not Phase.IN_MICRO_BATCH or batch is None or window.is_on_same_batch(group.batch_state):
        return
    if is_skipped or not window.passes:  # other processes may have had a batch for that turn
        is_uneven = group.comm.topology.data_size > 1 and window.reduction != "sum"
    else:
        is_uneven = (
            isinstance(window.weight_of_passes, float) and window.weight_of_passes != window.passes * batch.samples
        )
    if is_uneven:
        warn(
            "The script accumulates over batches of different sizes. accel weights each loss by its samples, as in one "
            "large batch, where PyTorch would add them as they are. Set accumulation_steps in place of the script's "
            "own, or say what is meant with weight= in backward_step()."
        )


def check_pass(group: UpdateGroup) -> None:
    """Warns if the backward pass that is about to begin gives an update more or fewer batches than the config says."""
    window, batches = group.window, group.batch_state
    if window.phase is Phase.DROPPED:
        if window.micro_batches and (window.is_on_same_batch(batches) or group.restarts):
            warn(
                "optimizer.zero_grad() after backward_step(), or an exception in backward, has dropped the window's "
                "earlier micro-batches too, so updates are smaller than asked for, or never come. For a gradient that "
                "is not to be trained on, use torch.autograd.grad; or do not accumulate."
            )
    elif window.passes and window.turn != batches.turn and None not in (window.turn, batches.turn):
        key = "accumulation_steps" if group.config.global_batch_size is None else "global_batch_size"
        if key == "global_batch_size" or batches.accumulation_steps > 1:
            warn(
                "backward_step() ran on two batches with no optimizer_step() between them, so updates are larger than "
                f"{key} says. Call optimizer_step() after each batch, and do not divide the loss; or remove {key}."
            )


def check_optimizer_step(group: UpdateGroup) -> None:
    window = group.window
    if window.phase is Phase.FINISHED:
        return
    check_micro_batch(group, OPTIMIZER_STEP)
    if window.turn is None and window.passes == group.batch_state.accumulation_steps > 1:  # no loader tells
        warn(
            f"backward_step() ran {window.passes} times in one micro-batch, which is accumulation_steps. "
            "If that is the script's own accumulation, call optimizer_step() after each, or leave "
            "accumulation_steps at 1. If they are several losses of one batch, all is well."
        )


def check_micro_batch(group: UpdateGroup, call: str) -> None:
    """Raises unless a micro-batch is running, whose gradients all came from `backward_step`."""
    group.comm.check_usable(call)
    group.optimizer_calls.check()
    check_gradients(group, call)
    if group.window.phase not in (Phase.IN_MICRO_BATCH, Phase.DROPPED):
        raise AccelError(
            f"{call} has no gradients to work with: call backward_step(loss) first, once per micro-batch. "
            "To leave a batch out, call acc.skip_batch(). If one loss trains several optimizers, "
            "give them to one set_up() as a list."
        )


def check_gradients(group: UpdateGroup, call: str) -> None:
    """Raises if the script has made, cleared or edited a gradient that is not final."""
    change = group.engine.guard.first_change(group.engine.parameters)
    if change is None:
        return
    then, now = change
    if group.foreign_optimizer is not None:
        raise AccelError(
            f"{call} found that {group.foreign_optimizer}, which has not been set up, has stepped on this window's "
            "gradients. Pass every optimizer to set_up(), a new one too, and name it in backward_step()."
        )
    if then is None:
        raise AccelError(
            f"{call} found that gradients were made by something other than backward_step(), so they have no weight "
            "or loss scale. Replace loss.backward() with acc.backward_step(loss)."
        )
    if now is None or _is_zero(now):
        raise AccelError(
            f"{call} found that the window's gradients were cleared before their update. "
            "Remove model.zero_grad(): optimizer_step() clears gradients itself. "
            "To drop an update, call optimizer.zero_grad()."
        )
    raise AccelError(
        f"{call} found that unfinished gradients were changed; they are still scaled, and not summed over the window "
        "and the processes. For clip_grad_norm_, set the config key clip_grad_norm. For loss.backward(), call "
        "acc.backward_step(loss). Put any other edit under `if acc.finish_gradients():`."
    )


def check_reports(group: UpdateGroup, reports: Sequence[Report]) -> None:
    """Raises, on all processes alike, if they are not making the same update."""
    if len(reports) > 1:
        _check_alike(reports)
    if not group.config.find_unused_parameters:
        _check_all_used(group, reports)
    _check_zeros_kept(group, reports)


def _check_open(group: UpdateGroup, call: str) -> None:
    if group.window.phase is Phase.FINISHED:
        raise AccelError(f"{call} came after finish_gradients(). Call optimizer_step() between them.")
    group.optimizer_calls.check()
    check_gradients(group, call)


def _is_zero(gradient: Tensor) -> bool:
    with warnings.catch_warnings(action="ignore"):  # this read is not the script's
        return not gradient.any()


def _check_alike(reports: Sequence[Report]) -> None:
    if differ(counts := [len(report.gradient_kinds) for report in reports]):
        raise AccelError(
            f"The optimizers hold different numbers of parameters ({by_rank(counts)}). "
            "Add parameter groups on every process at the same step."
        )
    if differ(sizes := [report.size for report in reports]):
        raise AccelError(f"The parameters' sizes differ between processes ({by_rank(sizes)}). Resize them on all.")
    if {"sum", "mean"} <= {report.reduction for report in reports}:
        raise AccelError(_MIXED_REDUCTIONS)
    if differ(places := [report.place for report in reports]):
        shown = by_rank("no batch" if each is None else "turn {1} of epoch {0}".format(*each) for each in places)
        raise AccelError(
            f"The processes are at different places in the training loader ({shown}). All must train on every batch, "
            f"and start the same passes and epochs. {SKIP_ADVICE}"
        )
    orders: dict[object, object] = {}
    for report in reports:
        if any(orders.setdefault(loader, order) != order for loader, order in report.orders.items()):
            raise AccelError(f"The processes' training loaders are not dealing the same batches. {UNEQUAL_LOADERS}")
    if differ(rates := [report.learning_rates for report in reports]):
        shown = by_rank(", ".join(map(repr, each)) for each in rates)
        raise AccelError(
            f"The learning rates differ between processes ({shown}). Step the scheduler on every process, "
            "and give a plateau scheduler the same metric on all, from acc.reduce(metric, 'mean')."
        )


def _check_all_used(group: UpdateGroup, reports: Sequence[Report]) -> None:
    for rank, report in enumerate(reports):
        if report.weight == 0 or UNUSED not in report.gradient_kinds:
            continue
        kinds = dict(zip(group.engine.parameters, report.gradient_kinds, strict=True))
        named = named_parameters(group.models, group.optimizers)
        if unused := [name for name, each in named.items() if each.requires_grad and kinds.get(each) == UNUSED]:
            raise AccelError(
                f"No gradient reached {first_few(unused)} on rank {rank}. "
                "Freeze what is not used, or set find_unused_parameters: true."
            )


def _check_zeros_kept(group: UpdateGroup, reports: Sequence[Report]) -> None:
    """Warns where PyTorch would step a parameter on the zeros that `zero_grad(set_to_none=False)` leaves."""
    earlier, group.last_kinds = group.last_kinds, [report.gradient_kinds for report in reports]
    if not group.optimizer_calls.keeps_zeros or not earlier:
        return
    then, now = ([any(kinds) for kinds in zip(*each, strict=True)] for each in (earlier, group.last_kinds))
    if any(was_used and not is_used for was_used, is_used in zip(then, now, strict=False)):
        warn(
            "A parameter has no gradient in this update, so it is not stepped. After zero_grad(set_to_none=False), "
            "PyTorch would step it on zeros, with momentum and decay. Add 0 * its sum to the loss for that, "
            "or remove set_to_none=False."
        )


def _checked_weight(weight: object) -> Scalar:
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_cpu:
        return weight.detach().reshape(()).float()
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


def _checked_loss(loss: object, *, is_weightless: bool) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise AccelError(f"backward_step() needs the loss as a tensor of one number, not {got}. Pass its mean.")
    if not loss.requires_grad:
        if not is_weightless:
            raise AccelError(
                "backward_step() got a loss with no graph. Compute it outside torch.no_grad(), from parameters that "
                "require grad, and without .item(), .detach(), acc.gather() or acc.reduce()."
            )
        loss = loss.float().detach().requires_grad_()
    if loss.element_size() < 4:  # it would overflow as it is scaled
        loss = loss.float()
    return loss.squeeze() if loss.ndim else loss


# Between update groups


class OwnershipChecks:
    """Checks that each loss trains the update group that it is given to, and that groups keep out of each other."""

    def __init__(self) -> None:
        self._frozen: list[Tensor] = []  # of the models that have no optimizer
        self._in_no_optimizer: dict[Tensor, str] = {}  # of the models that have one, with their names
        self._sharing: dict[UpdateGroup, list[UpdateGroup]] = {}  # the others that have a parameter in common with it
        self._indices_at_opening: dict[UpdateGroup, dict[UpdateGroup, int]] = {}  # all groups', as its window opened

    def assign_owners(self, groups: Sequence[UpdateGroup], frozen: list[Tensor]) -> None:
        """Learns anew which group trains which parameter. `frozen` are those of the models that have no optimizer."""
        self._frozen = frozen
        owned = {group: set(group.engine.parameters) for group in groups}
        held = set().union(*owned.values())
        named = (item for group in groups for item in named_parameters(group.models).items())
        self._in_no_optimizer = {parameter: name for name, parameter in named if parameter not in held}
        self._sharing = {
            group: [other for other in groups if other is not group and owned[group] & owned[other]] for group in groups
        }

    def before_backward(self, group: UpdateGroup, groups: Sequence[UpdateGroup]) -> None:
        if self._frozen and any(parameter.grad is not None for parameter in self._frozen):
            raise AccelError(f"A model that was set up without an optimizer has gradients. {NO_OPTIMIZER}")
        if (sharing := self._sharing[group]) and any(
            other.window.phase not in (Phase.EMPTY, Phase.DROPPED) for other in sharing
        ):
            raise AccelError(
                "Two groups share a parameter, and both have a window open, so their gradients would mix. "
                "Pass both optimizers to one set_up() as a list, or finish each update before the next begins."
            )
        if group.window.phase in (Phase.EMPTY, Phase.DROPPED):
            self._indices_at_opening[group] = {other: other.index for other in groups}

    def after_backward(self, group: UpdateGroup, loss: Tensor, others_reached: list[Tensor]) -> None:
        if (
            loss.is_cpu
            and loss.requires_grad
            and group.device.torch_device.type != "cpu"
            and not group.engine.has_gradients()
        ):
            check_devices(group.device.torch_device, group.models, ())
        if others_reached:
            self._check_others_reached(group, others_reached)
        for other, index in self._indices_at_opening[group].items() if group.window.micro_batches else ():
            theirs = other.engine.parameters
            # A loss may pass through frozen parameters unseen.
            if other.index != index and (
                not set(others_reached).isdisjoint(theirs) or not any(each.requires_grad for each in theirs)
            ):
                warn(
                    "Another group was updated inside this one's window, so its micro-batches saw different weights, "
                    "and the run depends on accumulation_steps. For the same run on any split, make every group's "
                    "backward_step() before any optimizer_step(), or do not accumulate."
                )

    def _check_others_reached(self, group: UpdateGroup, reached: list[Tensor]) -> None:
        if self._in_no_optimizer and (
            names := [self._in_no_optimizer[p] for p in reached if p in self._in_no_optimizer]
        ):
            self._in_no_optimizer = {}  # so that it warns once
            warn(
                f"{first_few(names)} got gradients, but no optimizer that was set up "
                "holds them, so they will not train. Pass their optimizer to set_up() too, or freeze them."
            )
        if not group.engine.has_gradients() and not set(reached) <= set(named_parameters(group.models).values()):
            raise AccelError(
                "backward_step() got a loss that reaches none of this optimizer's parameters, only another model's. "
                f"Pass that model's optimizer. If it has none: {NO_OPTIMIZER}"
            )
