"""`backward_joint`: one loss over all of an update's samples, in the memory of one micro-batch.

Each micro-batch's forward runs, and only its rows are held. After the window's last, the rows of all processes are
joined, and the loss gives each row its gradient. Then each forward runs again, and backward starts from its rows.
"""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel.backends.base.engine import BackwardPass
from accel.comm import rows
from accel.comm.rows import Layout, Outline, Place
from accel.data.batch_state import JointPart
from accel.errors import AccelError, differ
from accel.model.replicas import UPDATES_BETWEEN_CHECKS
from accel.randomness import derive
from accel.train import checks, dropping
from accel.train.held import CALL, HeldBatch, autocast_to
from accel.train.update import BackwardCall, Update
from accel.train.window import JOINT, Scaling

_FIRST_UPDATES_CHECKED = 3
_LARGEST_CHANGE = 0.02  # between a forward's two runs. Another batch or dropout mask gives more, and rounding less


class _Offer(NamedTuple):
    """What a process brings to the joint loss."""

    outlines: dict[Place, Outline]  # of its batches that are not fillers
    turns: list[int]  # in which it has had any batch
    drops: tuple[int, ...] | None  # as in its report
    reduction: str | None


def hold(group: Update, held: HeldBatch) -> None:
    """Adds a micro-batch to the window, and after the last makes the gradients final."""
    group.expects_joint = True
    if group.comm.topology.data_size * group.batch_state.accumulation_steps > 1:
        checks.check_rows(CALL, held.rows, group.batch_state)
    weight = 1.0 if held.batch is None else float(held.batch.samples)
    group.open()
    group.begin_pass(weight)
    window = group.window
    window.reduction, window.held[window.micro_batches] = JOINT, held
    scale = group.loss_scale
    window.scaling = Scaling(scale.value, 1.0, scale.is_dynamic or scale.value != 1)
    window.running.add_weight(weight)
    window.samples += group.batch_state.samples
    if group.is_in_last_micro_batch():
        group.finish()


def backward(group: Update) -> None:
    """Makes the gradients of the joint loss over what all processes hold. One that holds nothing must call it too."""
    window, topology = group.window, group.comm.topology
    held, window.held, window.has_joined = window.held, {}, True
    places = {turn: (turn, batch.batch.number if batch.batch else topology.data_rank) for turn, batch in held.items()}
    own = {places[turn]: batch for turn, batch in held.items() if not batch.is_filler}
    drops = window.drops_to_agree_on()
    offer = _Offer({place: batch.outline for place, batch in own.items()}, list(held), drops, window.reduction)
    offers = topology.per_data_rank(group.comm.all_gather_object(CALL, offer))
    if not any(theirs.turns for theirs in offers):
        group.expects_joint = not any(
            theirs.reduction for theirs in offers
        )  # the script has gone over to backward_step
        return
    if drops is None or differ([theirs.drops for theirs in offers]):
        dropping.drop(group)
        return
    if not (outlines := {place: outline for theirs in offers for place, outline in theirs.outlines.items()}):
        return

    latest = [*held.values()][-1] if held else None
    draws = latest.randomness.state_dict() if latest else {}
    try:
        with torch.enable_grad(), autocast_to(group.runtime.device, None):
            layout = Layout(CALL, outlines)
            joined = layout.join(group.comm, {place: batch.rows for place, batch in own.items()})
            # Each process that has the loss works it out, and the first one's counts.
            counts = topology.data_rank == next(rank for rank, theirs in enumerate(offers) if theirs.turns)
            _backward_of_loss(group, latest, joined, layout.have_graphs, counts=counts)
            turns = sorted({turn for theirs in offers for turn in theirs.turns})
            # All are cut out now, so that on XLA each turn has the same graph.
            by_turn = {
                place[0]: [
                    None if tensor.grad is None else tensor.grad[at]
                    for tensor, at in zip(joined, own_rows, strict=True)
                ]
                for place, own_rows in layout.rows.items()
                if place in own
            }
            for turn in turns:
                group.engine.end_turn(group.step_call)
                group.runtime.sync()
                gradients = by_turn.get(turn, [None] * len(joined))
                _backward_of_rows(group, held.pop(turn, None), gradients, is_last=turn == turns[-1])
    except BaseException:
        dropping.interrupt(group)
        raise
    finally:
        if latest is not None:
            latest.randomness.rewind(draws)


def _backward_of_loss(
    group: Update, held: HeldBatch | None, joined: Sequence[Tensor], have_graphs: Sequence[bool], *, counts: bool
) -> None:
    """Gives the `joined` rows their gradients, and if this process `counts`, the loss's own parameters too."""
    backward_pass = BackwardPass(is_last=False, has_weight=counts)
    if held is None:
        return
    # Copies, which the loss may change in place as it could a forward's outputs.
    given = [tensor.requires_grad_(has_graph).clone() for tensor, has_graph in zip(joined, have_graphs, strict=True)]
    held.randomness.seed_all(derive(held.randomness.seed, JOINT, group.number, group.index))
    with held.autocast(), group.batch_state.running(JointPart.LOSS):
        loss = checks.checked_loss(_call(held.loss_fn, rows.with_tensors(held.output, given)), CALL)
    group.run(BackwardCall(loss), group.loss_scale.value, backward_pass)
    if counts:
        group.window.add_joint_loss(group.runtime.accel_scalar(loss.detach()))


def _backward_of_rows(
    group: Update, held: HeldBatch | None, gradients: Sequence[Tensor | None], *, is_last: bool
) -> None:
    """Runs a forward again, and backward from its rows. A filler's runs too, since others may wait for it."""
    tensors = [] if held is None else held.run_again()
    if held is not None and (group.index < _FIRST_UPDATES_CHECKED or not group.index % UPDATES_BETWEEN_CHECKS):
        _check_repeats(group, held.rows, tensors)
    is_filler = held is None or held.is_filler
    backward_pass = BackwardPass(is_last, has_weight=not is_filler)
    # A sum whose gradient is those of the rows, as an engine starts backward from one number. A filler's have
    # none: synced BatchNorm would pass it on to the other processes.
    terms = [
        (tensor * (0 if gradient is None else gradient)).sum(dtype=torch.float32)
        for tensor, gradient in zip(tensors, gradients, strict=False)
        if tensor.requires_grad and (is_filler or gradient is not None)
    ]
    if not terms:
        return
    group.run(BackwardCall(sum(terms[1:], terms[0])), 1.0, backward_pass)


@torch.no_grad()
def _check_repeats(group: Update, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
    """Raises unless a forward's second run gave what its first did. It waits for the device."""
    is_alike = [tensor.shape for tensor in first] == [tensor.shape for tensor in second]
    if is_alike:
        pairs = [(a.float(), b.float()) for a, b in zip(first, second, strict=True)]
        excess = group.runtime.accel_read([(a - b).norm() - _LARGEST_CHANGE * a.norm() for a, b in pairs])
        is_alike = not any(gap > 0 for gap in excess)
    if not is_alike:
        raise AccelError(
            f"{CALL} runs each forward twice, and the second run gave other results. forward must read its batch "
            "from its argument, not from the loop's variables, and draw only from the global random generators."
        )


def _call(loss_fn: Callable[..., Any], joined: Any) -> Any:
    """Spreads a tuple, list or dict over the arguments, unless `loss_fn` asks for just one."""
    if not isinstance(joined, Mapping | tuple | list) or _takes_whole(loss_fn, joined):
        return loss_fn(joined)
    return loss_fn(**joined) if isinstance(joined, Mapping) else loss_fn(*joined)


def _takes_whole(loss_fn: Callable[..., Any], joined: Collection[Any]) -> bool:
    try:
        parameters = inspect.signature(loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn).parameters
    except ValueError:  # a function of torch's that is written in C
        return False
    needed = [
        argument
        for argument in parameters.values()
        if argument.default is argument.empty and argument.kind is not argument.VAR_KEYWORD
    ]
    if len(needed) != 1 or needed[0].kind not in (needed[0].POSITIONAL_ONLY, needed[0].POSITIONAL_OR_KEYWORD):
        return False
    if len(joined) < 2:
        return True
    if isinstance(joined, Mapping):
        return not joined.keys() <= parameters.keys()
    first, *others = parameters.values()
    if others and others[0].default is None and others[0].kind is not first.KEYWORD_ONLY:
        raise AccelError(
            f"{CALL} cannot tell whether loss_fn takes all that forward returns as `{first.name}`, or the second as "
            f"`{others[0].name}`. Pass `lambda first, second: loss_fn(first, second)`, or `lambda rows: loss_fn(rows)`."
        )
    return True
