"""Everything that has been set up: the models, and the update groups that train them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from accel.backend import Backend
from accel.data import BatchState
from accel.data.position import Cursor, Position
from accel.errors import AccelError, differ
from accel.model.activation_checkpointing import checkpoint_blocks
from accel.model.batchnorm import patch_batch_norms
from accel.model.forward import patch_forward
from accel.model.precision import Precision
from accel.replicas import broadcast_buffers, named_buffers, named_parameters
from accel.signals import StopRequest
from accel.update import misuse, step
from accel.update.group import UpdateGroup
from accel.update.optimizer_patches import patch_optimizers, release_from_earlier_accelerators
from accel.update.window import Phase


class UpdateGroups:
    """Sets models up, and hands each call of the script's to its update group."""

    def __init__(
        self, backend: Backend, precision: Precision, batch_state: BatchState, stop_request: StopRequest
    ) -> None:
        self.models: list[nn.Module] = []
        self.groups: list[UpdateGroup] = []
        self._backend, self._precision = backend, precision
        self._batch_state, self._stop_request = batch_state, stop_request
        self._ownership = misuse.OwnershipChecks()
        self._assigned_parameters: dict[
            UpdateGroup, list[Tensor]
        ] = {}  # each engine's, as of the latest _assign_owners

    def set_up(self, models: Sequence[Any], optimizers: Sequence[Any], schedulers: Sequence[Any]) -> None:
        """Prepares the models that are new, and makes an update group if there are optimizers."""
        backend, comm = self._backend, self._backend.comm
        misuse.check_set_up(self.groups, models, optimizers, schedulers)
        new = [model for model in dict.fromkeys(models) if model not in self.models]
        misuse.check_block_names(new, backend.config.fsdp_blocks)

        parameters = self._place(new, models, optimizers)
        comm.broadcast_tensors("set_up()", parameters | named_buffers(new, saved_only=False))
        saved_states = [optimizer.state_dict() if optimizer.state else None for optimizer in optimizers]
        if differ(comm.all_gather_object("set_up()", [len(optimizer.state) for optimizer in optimizers])):
            saved_states = comm.broadcast("set_up()", saved_states)  # loaded on rank 0 alone, say
        backend.strategy.distribute(comm, self._precision, new, optimizers)
        self._patch_forwards(new)
        self.models += new

        release_from_earlier_accelerators(optimizers)
        if optimizers:
            shared = backend, self._precision, self._batch_state, self._stop_request
            self.groups.append(UpdateGroup(len(self.groups) + 1, *shared, models, optimizers, schedulers))
            patch_optimizers(self.groups[-1])
        for optimizer, state in zip(optimizers, saved_states, strict=True):
            if state is not None:  # loading moves and casts it to match the parameters
                optimizer.load_state_dict(state)
        self._assign_owners()

    def find(self, optimizer: object, call: str) -> UpdateGroup:
        """The update group of an optimizer or a list of them. None stands for the only group."""
        if not self.groups:
            raise AccelError(
                f"{call} was called, but no model has been set up with an optimizer. {misuse.NO_OPTIMIZER}"
            )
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
        raise AccelError(f"{call} got an optimizer that has not been set up. {misuse.NO_OPTIMIZER}")

    def backward(self, loss: Tensor, optimizer: object, weight: object, retain_graph: bool) -> None:
        """Runs `step.backward` on a group, once that has taken in any new parameters and schedulers."""
        self._backend.comm.check_usable("backward_step()")
        group = self.find(optimizer, "backward_step()")
        self._batch_state.start_backward()
        group.engine.refresh_parameters()
        if group.engine.parameters is not self._assigned_parameters.get(group):
            self._assign_owners()
        if group.schedulers.expects_new_scheduler:
            group.schedulers.discover()
        self._ownership.before_backward(group, self.groups)
        self._ownership.after_backward(group, step.backward(group, loss, weight, retain_graph))

    def open_window_starts(self) -> list[dict[Cursor, Position]]:
        """For each window that is open, where the loaders were as it opened."""
        return [group.window.start for group in self.groups if group.window.phase is not Phase.EMPTY]

    def master_weights(self) -> dict[Tensor, Tensor]:
        """By parameter, the more exact copies, if any, that the optimizers step in its place."""
        return {each: master for group in self.groups for each, master in group.engine.master_weights().items()}

    def align_replicas(self, call: str) -> None:
        """Makes sure that any one process's state stands for all. Every process must call it."""
        broadcast_buffers(self._backend.comm, call, self.models)
        if self._backend.comm.world_size > 1:
            for group in self.groups:
                group.replicas.reconcile_weights()

    def close(self) -> None:
        for group in self.groups:
            group.close()

    def _place(
        self, new: Sequence[nn.Module], models: Sequence[nn.Module], optimizers: Sequence[Optimizer]
    ) -> dict[str, Tensor]:
        """Casts and moves the `new` models and any loose parameters. Returns all the call's parameters, by name."""
        backend = self._backend
        for model in new:
            self._precision.prepare(model)
            backend.strategy.place(model)
            sync_all = backend.config.sync_batchnorm
            patch_batch_norms(model, backend.device, backend.comm, self._batch_state, sync_all=sync_all)
        parameters = named_parameters(models, optimizers)
        in_models = set(named_parameters([*self.models, *new]).values())
        in_training = {parameter for group in self.groups for parameter in group.engine.parameters}
        for parameter in set(parameters.values()) - in_training:
            parameter.grad = None
            if parameter not in in_models:
                backend.device.place_parameter(parameter)
        return parameters

    def _patch_forwards(self, models: Sequence[nn.Module]) -> None:
        config, device = self._backend.config, self._backend.device
        if config.activation_checkpointing:
            checkpoint_blocks(models, device, config.fsdp_blocks)
        is_compiled_elsewhere = device.compiles_every_step or self._backend.strategy.compiles_blocks
        for model in models:
            patch_forward(model, self._precision, self._batch_state, not is_compiled_elsewhere and config.compile)

    def _assign_owners(self) -> None:
        in_groups = dict.fromkeys(
            each for group in self.groups for each in named_parameters(group.models, group.optimizers).values()
        )
        frozen = [each for each in named_parameters(self.models).values() if each not in in_groups]
        for group in self.groups:
            own = set(group.engine.parameters)
            group.other_parameters = [parameter for parameter in (*in_groups, *frozen) if parameter not in own]
            self._assigned_parameters[group] = group.engine.parameters
        self._ownership.assign_owners(self.groups, frozen)
