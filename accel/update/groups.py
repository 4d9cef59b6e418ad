"""Everything that has been set up: checks and places what `set_up` is given, and keeps the groups apart."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from accel.comm.communicator import Communicator, differ
from accel.config.values import suggest
from accel.data import BatchState
from accel.errors import AccelError, first_few, warn
from accel.model.activation_checkpointing import checkpoint_blocks
from accel.model.batchnorm import patch_batch_norms
from accel.model.forward import patch_forward
from accel.model.precision import Precision
from accel.replicas import named_buffers, named_parameters
from accel.update import optimizer_patches as intercept
from accel.update.step import UpdateGroup

_NO_OPTIMIZER = "Call set_up(model, optimizer) before training it."


class UpdateGroups:
    def __init__(self, comm: Communicator, batch_state: BatchState, precision: Precision) -> None:
        self.models: list[nn.Module] = []
        self.groups: list[UpdateGroup] = []
        self._comm, self._batch_state, self._precision = comm, batch_state, precision
        self._outsiders: dict[UpdateGroup, list[Tensor]] = {}  # by group, the known parameters that are not its own
        self._sharing: dict[
            UpdateGroup, list[UpdateGroup]
        ] = {}  # by group, those that have a parameter in common with it
        self._in_no_optimizer: dict[Tensor, str] = {}  # of the models that have one, with their names
        self._indices_at_opening: dict[
            UpdateGroup, dict[UpdateGroup, int]
        ] = {}  # by group, everyone's as its window opened
        self._frozen: list[Tensor] = []  # of the models that have no optimizer

    def add(self, models: Sequence[Any], optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        self._check(models, optimizers, schedulers)
        runtime = self._comm.runtime
        new = [model for model in dict.fromkeys(models) if model not in self.models]
        self._check_block_names(new)
        for model in new:
            self._precision.prepare(model)
            runtime.place(model)
            patch_batch_norms(model, self._comm, self._batch_state)
        parameters = named_parameters(models, optimizers)
        in_models = set(named_parameters([*self.models, *new], ()).values())
        in_training = {parameter for group in self.groups for parameter in group.engine.parameters}
        for parameter in set(parameters.values()) - in_training:
            parameter.grad = None
            if parameter not in in_models:
                runtime.place_parameter(parameter)
        self._comm.broadcast_tensors("set_up()", parameters | named_buffers(new, saved_only=False))

        saved_states = [optimizer.state_dict() if optimizer.state else None for optimizer in optimizers]
        if differ(self._comm.all_gather_object("set_up()", [len(optimizer.state) for optimizer in optimizers])):
            saved_states = self._comm.broadcast(saved_states, 0, "set_up()")  # loaded on rank 0 alone, say
        runtime.shard(self._comm, new, optimizers)
        if runtime.config.activation_checkpointing:
            checkpoint_blocks(new, runtime)
        for model in new:
            patch_forward(model, runtime, self._precision, self._batch_state)
        for optimizer in optimizers:
            intercept.release(optimizer)
        self.models += new
        if optimizers:
            number = len(self.groups) + 1
            self.groups.append(
                UpdateGroup(number, self._comm, self._batch_state, self._precision, models, optimizers, schedulers)
            )
        for optimizer, state in zip(optimizers, saved_states, strict=True):
            if state is not None:  # loading moves and casts it to match the parameters
                optimizer.load_state_dict(state)
        self._sort_parameters()

    def find(self, optimizer: object, call: str) -> UpdateGroup:
        if not self.groups:
            raise AccelError(f"{call} was called, but no model has been set up with an optimizer. {_NO_OPTIMIZER}")
        if optimizer is None:
            if len(self.groups) > 1:
                raise AccelError(f"{call} cannot tell which of {len(self.groups)} groups is meant. Pass its optimizer.")
            return self.groups[0]
        wanted = optimizer[0] if isinstance(optimizer, list | tuple) and optimizer else optimizer
        for group in self.groups:
            if any(wanted is each for each in group.optimizers):
                return group
        if not isinstance(wanted, Optimizer):
            raise AccelError(f"{call} got a {type(wanted).__name__} where the optimizer goes. Name other arguments.")
        raise AccelError(f"{call} got an optimizer that has not been set up. {_NO_OPTIMIZER}")

    def backward(self, loss: object, optimizer: object, weight: object, retain_graph: bool) -> None:
        self._comm.check("backward_step()")
        group = self.find(optimizer, "backward_step()")
        self._batch_state.start_backward()
        if group.engine.refresh():
            self._sort_parameters()
        if any(parameter.grad is not None for parameter in self._frozen):
            raise AccelError(f"A model that was set up without an optimizer has gradients. {_NO_OPTIMIZER}")
        for other in self.groups:
            if other is not group and other.window.is_open and other in self._sharing[group]:
                raise AccelError(
                    "Two groups share a parameter, and both have a window open, so their gradients would mix. "
                    "Pass both optimizers to one set_up() as a list, or finish each update before the next begins."
                )
        if not group.window.is_open:
            self._indices_at_opening[group] = {other: other.index for other in self.groups}
        if dropped := group.backward(loss, weight, self._outsiders[group], retain_graph):
            self._review_dropped(group, dropped)
        if group.window.micro_batches:
            self._review_other_updates(group, dropped)

    def _review_other_updates(self, group: UpdateGroup, reached: list[Tensor]) -> None:
        for other, index in self._indices_at_opening[group].items():
            theirs = other.engine.parameters
            # A loss may pass through frozen parameters unseen.
            if other.index != index and not (set(reached).isdisjoint(theirs) and any(p.requires_grad for p in theirs)):
                warn(
                    "Another group was updated inside this one's window, so its micro-batches saw different weights, "
                    "and the run depends on accumulation_steps. For the same run on any split, make every group's "
                    "backward_step() before any optimizer_step(), or do not accumulate."
                )

    def _review_dropped(self, group: UpdateGroup, dropped: list[Tensor]) -> None:
        if self._in_no_optimizer and (
            names := [self._in_no_optimizer[p] for p in dropped if p in self._in_no_optimizer]
        ):
            self._in_no_optimizer = {}
            warn(
                f"{first_few(names)} got gradients, but no optimizer that was set up "
                "holds them, so they will not train. Pass their optimizer to set_up() too, or freeze them."
            )
        if not group.engine.has_gradients() and not set(dropped) <= set(named_parameters(group.models, ()).values()):
            raise AccelError(
                "backward_step() got a loss that reaches none of this optimizer's parameters, only another model's. "
                f"Pass that model's optimizer. If it has none: {_NO_OPTIMIZER}"
            )

    def broadcast_buffers(self, call: str) -> None:
        self._comm.broadcast_tensors(
            call, named_buffers(self.models, saved_only=True) if self._comm.world_size > 1 else {}
        )

    def align(self, call: str) -> None:
        """Makes sure that any one process's state stands for all."""
        self.broadcast_buffers(call)
        if self._comm.world_size > 1:
            for group in self.groups:
                group.replicas.check_weights()

    def close(self) -> None:
        for group in self.groups:
            group.discard_window()
            group.interceptor.undo()
            group.engine.close()

    def _sort_parameters(self) -> None:
        owned = {group: set(group.engine.parameters) for group in self.groups}
        known = dict.fromkeys(parameter for model in self.models for parameter in model.parameters())
        trained = {p for group in self.groups for p in named_parameters(group.models, group.optimizers).values()}
        self._frozen = [parameter for parameter in known if parameter not in trained]
        held = set().union(*owned.values())
        named = (item for group in self.groups for item in named_parameters(group.models, ()).items())
        self._in_no_optimizer = {parameter: name for name, parameter in named if parameter not in held}
        everything = [*known, *(trained - known.keys())]
        self._outsiders = {group: [p for p in everything if p not in own] for group, own in owned.items()}
        self._sharing = {group: [other for other in owned if own & owned[other]] for group, own in owned.items()}

    def _check_block_names(self, models: Sequence[nn.Module]) -> None:
        names = self._comm.runtime.config.fsdp_blocks
        classes = sorted({type(module).__name__ for model in models for module in model.modules()}) if names else []
        if classes and set(names).isdisjoint(classes):  # no error, since the names may be meant for another model
            warn(
                f"fsdp_blocks names no class in {type(models[0]).__name__}, so accel picks that model's blocks itself. "
                + suggest(names[0], classes)
            )

    def _check(self, models: Sequence[Any], optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        if not models or not all(isinstance(model, nn.Module) for model in models):
            raise AccelError("set_up() takes a torch.nn.Module, or a list of them, as its first argument.")
        for module in (module for model in models for module in model.modules()):
            if isinstance(module, DistributedDataParallel | nn.DataParallel):
                raise AccelError(f"set_up() got a model inside {type(module).__name__}. Pass the plain model.")
            if any(map(torch.nn.parameter.is_lazy, module.parameters(recurse=False))):
                raise AccelError("set_up() got a model with lazy layers. Run one forward first, to give them shapes.")
        for optimizer in optimizers:
            if not isinstance(optimizer, Optimizer):
                raise AccelError(f"set_up() got a {type(optimizer).__name__} where the optimizer goes.")
            if any(optimizer in group.optimizers for group in self.groups):
                raise AccelError("This optimizer is already set up. Call set_up() once for each optimizer.")
            closure = inspect.signature(type(optimizer).step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                raise AccelError(
                    f"{type(optimizer).__name__} needs a closure, which cannot span micro-batches and processes. "
                    "Use an optimizer that works from gradients alone."
                )
        for scheduler in schedulers:
            if not callable(getattr(scheduler, "step", None)):
                raise AccelError(f"set_up() got a {type(scheduler).__name__} where the scheduler goes.")
            if not optimizers or getattr(scheduler, "optimizer", optimizers[0]) not in optimizers:
                raise AccelError("set_up() got a scheduler without its optimizer. Pass both in the same call.")
