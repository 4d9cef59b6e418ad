"""Finds the update groups that a backward pass, or an optimizer that is not set up, is about."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from accel import torch_private
from accel.backends.base.engine import optimizer_parameters
from accel.backends.base.gradients import STANDS_FOR, discarded, nodes_behind, plain_backward
from accel.errors import AccelError
from accel.model import losses
from accel.model.replicas import named_parameters
from accel.train import joint
from accel.train.bitwise import BitwiseUpdate
from accel.train.group import Shared
from accel.train.update import BackwardCall, Update
from accel.train.window import Phase, divide, times


class Routing:
    """Knows which update group has which parameter."""

    def __init__(self, shared: Shared, models: Sequence[nn.Module], updates: Sequence[Update]) -> None:
        """`models` and `updates` are all that are set up, now or later."""
        self._shared, self._models, self._updates = shared, models, updates
        self.scalers = shared.scalers
        self.before_pass: list[Callable[[], None]] = []
        self.unheld: Update | None = None  # the group of the parameters that no optimizer holds, once a loss needs it
        self._owners: dict[Tensor, Update | None] = {}
        self._assigned: dict[Update, list[Tensor]] = {}  # each engine's parameters, as of `assign`
        self._partial: WeakTensorKeyDictionary = WeakTensorKeyDictionary()  # outside all models, with a local gradient

    def create_update(
        self, number: int, models: Sequence[nn.Module], optimizers: Sequence[Optimizer], schedulers: Sequence[Any]
    ) -> Update:
        kind = BitwiseUpdate if self._shared.runtime.config.bitwise else Update
        update = kind(number, self._shared, models, optimizers, schedulers)
        update.join = joint.backward
        return update

    def assign(self) -> None:
        """Learns anew which group trains which parameter. Of two that hold one, the later counts."""
        self._owners = dict.fromkeys(named_parameters(self._models).values())
        for update in self._updates:
            self._owners |= dict.fromkeys(update.engine.parameters, update)
        self._assigned = {update: update.engine.parameters for update in self._updates}
        held = {update: set(params) for update, params in self._assigned.items()}
        for update, own in held.items():
            named = named_parameters(update.models).items()
            update.other_parameters = [param for param in self._owners if param not in own]
            update.unheld = {param: name for name, param in named if self._owners.get(param, update) is None}
            update.overlapping = [other for other, theirs in held.items() if other is not update and own & theirs]
        if self.unheld is not None:
            self.unheld.engine.set_parameters([param for param, owner in self._owners.items() if owner is None])

    def catch_up(self, updates: Sequence[Update]) -> None:
        """Takes in the parameters and schedulers that the script has added to these groups."""
        for update in updates:
            update.catch_up_with_script()
            if update.optimizers and update.engine.parameters is not self._assigned.get(update):
                self.assign()

    def backward_step(self, update: Update, call: BackwardCall) -> None:
        """Runs a pass that is for one group."""
        self.catch_up([update])
        is_as_in_pytorch = update.is_plain() and update.loss_scale.value == 1 and call.weight is None
        leaves = [] if is_as_in_pytorch or not isinstance(call.loss, Tensor) else _leaves_of([call.loss])
        outside = [leaf for leaf in leaves if leaf not in self._owners]
        self._run(call._replace(outside=outside) if outside else call, [update])

    def backward(self, roots: Any, gradients: Any, call: BackwardCall) -> bool:
        """Runs `torch.autograd.backward` if it reaches what is set up here, and returns whether it does.

        `call` has its other arguments, and gets its loss from `roots`.
        """
        listed, inputs = _as_list(roots), call.inputs
        if not all(isinstance(root, Tensor) and root.requires_grad for root in listed):
            return False
        self.catch_up(self._updates)
        leaves = _leaves_of(listed) if inputs is None else [*map(_leaf_of, _as_list(inputs))]
        owners = {self._owners[leaf] for leaf in leaves if leaf in self._owners}
        is_unclaimed = not owners and inputs is None and not any(isinstance(leaf, nn.Parameter) for leaf in leaves)
        if is_unclaimed and _may_hide_leaves(listed):
            owners = set(self._owners.values())
        if not owners:
            return False
        comm = self._shared.runtime.accel_comm
        # In an evaluation loop no collective can be, so the gradient is this process's own. A shard has none.
        if comm.open_evaluations and not self._shared.batch_state.is_fetched_in_evaluation:
            with discarded([param for param in self._owners if comm.is_shard(param)]):
                plain_backward(roots, gradients, call.retain_graph, call.create_graph, inputs=inputs)
            return True
        # The group that is yet to be stepped on this batch comes first, as a GAN's generator does.
        updates = [update for update in self._updates if update in owners]
        updates.sort(key=lambda update: update.window_end.has_ended_on_batch())
        if None in owners or any(update.follower for update in updates):
            updates.append(self.find_unheld())
            updates[0].follower = updates[-1] if len(updates) > 1 else None
        outside = [leaf for leaf in leaves if leaf not in self._owners and leaf.is_leaf]
        loss = self._as_one_number(listed, gradients, is_plain=updates[0].is_plain())
        self._run(call._replace(loss=loss, keeps_to_group=False, outside=outside), updates)
        return True

    def _as_one_number(self, roots: Sequence[Tensor], gradients: Any, *, is_plain: bool) -> Tensor:
        """A loss whose backward is that of these roots from these gradients."""
        if gradients is None and len(roots) == 1:
            return roots[0]
        given = [None] * len(roots) if gradients is None else _as_list(gradients)
        terms: list[Tensor] = []
        with torch.enable_grad():
            for root, gradient in zip(roots, given, strict=True):
                share = None if gradient is None else self._shared.shares.get(torch_private.base_of(gradient))
                if root.numel() != 1 and (gradient is None or (share is None and not is_plain)):
                    raise AccelError(
                        f"backward() got a tensor of shape {tuple(root.shape)}, and cannot tell whether it stands for "
                        "a sum or a mean. Pass one number: acc.backward_step((tensor * gradient).sum(), reduction=...)."
                    )
                term = (root if gradient is None else root * gradient.detach()).sum()
                # The second part of a backward gets a gradient that has been weighed already.
                terms.append(term if share is None else term * divide(1.0, times(*share)))
            return sum(terms[1:], terms[0])

    def _run(self, call: BackwardCall, updates: Sequence[Update]) -> None:
        batches = self._shared.batch_state
        updates[0].comm.check_usable("backward()")
        for check in self.before_pass:
            check()
        find_targets = functools.partial(losses.targets_of, call.loss)
        batches.start_backward(has_weight=call.weight is not None, find_targets=find_targets)
        self._shared.is_in_pass = True
        try:
            updates[0].backward(call, updates[1:])
        finally:
            self._shared.is_in_pass, batches.traced_loss = False, None
        if call.outside and not updates[0].is_plain():
            self._note_partial(call, batches.closed_windows)

    def _note_partial(self, call: BackwardCall, window: int) -> None:
        """An attack's perturbation is rightly this process's own, and unlike a learnt tensor lasts for one update."""
        for tensor in call.outside:
            first_window, _ = self._partial.get(tensor, (window, None))
            is_learnt = call.keeps_to_group or isinstance(tensor, nn.Parameter) or first_window != window
            grad = weakref.ref(tensor.grad) if is_learnt and tensor.grad is not None else None
            self._partial[tensor] = first_window, grad

    def find_unheld(self) -> Update:
        if self.unheld is None:
            self.unheld = self.create_update(0, self._models, (), ())
            self.assign()
        return self.unheld

    def updates_of(self, optimizer: Optimizer, *, before_backward: bool = False) -> list[Update]:
        """The groups that give an optimizer's parameters their gradients."""
        if own := [update for update in self._updates if optimizer in update.optimizers]:
            return own
        owners = [self._owners[param] for param in optimizer_parameters([optimizer]) if param in self._owners]
        if before_backward and None in owners:
            self.find_unheld()
        return [update for update in dict.fromkeys(owner or self.unheld for owner in owners) if update]

    def updates_of_model(self, model: nn.Module) -> list[Update]:
        return [update for update in (*self._updates, self.unheld) if update and model in update.models]

    def is_stepping(self) -> bool:
        """Whether an optimizer that is set up is in its step, or a hook in a pass: either may step another."""
        return self._shared.is_in_pass or any(update.is_half_stepped or update.attempt for update in self._updates)

    def check_foreign(self, optimizer: Optimizer) -> None:
        """Raises if an optimizer that is not set up would step on one process's gradient, or on one that was lost."""
        lost = {param for param in self._shared.discarded if self._owners.get(param) is None}
        for param in optimizer_parameters([optimizer]):
            _, partial = self._partial.get(param, (0, None))
            if param in lost if param.grad is None else partial is not None and partial() is param.grad:
                raise AccelError(
                    f"{type(optimizer).__name__} has not been set up, so the backward pass has not left it the "
                    "update's gradient. Pass every optimizer that trains on one loss to one call: "
                    "set_up(model, [optimizer, other]). It may hold tensors that are in no model."
                )

    def open_updates(self) -> list[Update]:
        """All groups, and that of the unheld parameters if it has a window of its own."""
        is_training = self.unheld is not None and (not self._updates or self.unheld.window.phase is not Phase.EMPTY)
        return [*self._updates, *([self.unheld] if self.unheld and is_training else [])]

    def close(self) -> None:
        if self.unheld is not None:
            self.unheld.close()
        self.unheld, self._owners, self._assigned, self.before_pass = None, {}, {}, []


def _leaves_of(roots: Sequence[Tensor]) -> list[Tensor]:
    """The tensors that a backward pass gives a gradient to."""
    ends = [node.variable for node in nodes_behind(roots) if type(node) is torch_private.AccumulateGrad]
    own = [root for root in roots if root.grad_fn is None and root.requires_grad]
    return own + [getattr(leaf, STANDS_FOR, leaf) for leaf in ends]


def _may_hide_leaves(roots: Sequence[Tensor]) -> bool:
    """Whether there may be more inside a reentrant checkpoint."""
    return any(type(node).__name__.startswith("CheckpointFunction") for node in nodes_behind(roots))


def _leaf_of(given: Tensor | GradientEdge) -> Tensor:
    return given if isinstance(given, Tensor) else getattr(given.node, "variable", torch.empty(0))


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return [value] if isinstance(value, Tensor | GradientEdge) else list(value)
