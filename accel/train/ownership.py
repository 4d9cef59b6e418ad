"""The checks between update groups."""

from collections.abc import Sequence

from torch import Tensor

from accel.errors import AccelError, first_few, warn
from accel.model.forward import check_devices
from accel.model.replicas import named_parameters
from accel.train.group import UpdateGroup
from accel.train.misuse import NO_OPTIMIZER
from accel.train.window import Phase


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

    def after_backward(self, group: UpdateGroup, loss: Tensor | None, others_reached: list[Tensor]) -> None:
        if (
            loss is not None
            and loss.is_cpu
            and loss.requires_grad
            and group.device.torch_device.type != "cpu"
            and not group.engine.has_gradients()
        ):
            check_devices(group.device.torch_device, group.models, ())
        if others_reached:
            self._check_others_reached(group, others_reached)
        for other, index in self._indices_at_opening.get(group, {}).items() if group.window.micro_batches else ():
            theirs = other.engine.parameters
            # A loss may pass through frozen parameters unseen.
            if other.index > index and (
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
                "holds them, so that work is wasted. Freeze them, or pass their optimizer to set_up() too."
            )
        if not group.engine.has_gradients() and not set(reached) <= set(named_parameters(group.models).values()):
            raise AccelError(
                "backward_step() got a loss that reaches none of this optimizer's parameters, only another model's. "
                f"Pass that model's optimizer. If it has none: {NO_OPTIMIZER}"
            )
