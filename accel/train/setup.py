"""Everything that has been set up: the models, and the update groups that train them."""

import gc
import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.offload import keep_state_on_host
from accel.backends.base.optimizer_step import StepCall
from accel.backends.base.runtime import DistributedRuntime
from accel.backends.exact import forward as bitwise
from accel.backends.exact.running_stats import RunningStatistics
from accel.comm import rows
from accel.data import BatchState
from accel.data.batch_state import SavedSize
from accel.data.position import Cursor, Position
from accel.errors import AccelError, differ, warn
from accel.introspection import find_overlong_schedule
from accel.model import empty, losses
from accel.model.batchnorm import patch_batch_norms
from accel.model.forward import patch_forward
from accel.model.precision import Precision
from accel.model.recompute import checkpoint_blocks
from accel.model.replicas import Replicas, named_buffers, named_parameters
from accel.patching import MethodPatch, patches
from accel.randomness import Randomness
from accel.signals import StopRequest
from accel.tensors import leaves
from accel.tools.record import Recorder
from accel.train import checks, dropping, joint, optimizer_state, rewinding, script_settings, wrappers
from accel.train.checks import check_block_names, check_modes, check_set_up
from accel.train.empty_parameters import EmptyParameters
from accel.train.group import Shared
from accel.train.held import HeldBatch
from accel.train.optimizer import ModelZeroGradPatch, patch_optimizers, release_from_earlier_accelerators
from accel.train.retrying import MemoryRetry
from accel.train.routing import Routing
from accel.train.update import BackwardCall, Update
from accel.train.window import Step

T = TypeVar("T")
_NEEDING_NO_OPTIMIZER = ("skip_batch()", "finish_gradients()")

# A patched model refers to itself, so once the script lets go of it, only the garbage collector frees its memory.
_closed_models: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


class UpdateGroups:
    """Sets models up, and hands each call of the script's to its update group."""

    def __init__(
        self,
        runtime: DistributedRuntime,
        precision: Precision,
        batch_state: BatchState,
        stop_request: StopRequest,
        logger: logging.Logger,
        recorder: Recorder | None,
    ) -> None:
        self.recorder = recorder
        self.models: list[nn.Module] = []
        self.groups: list[Update] = []
        self._runtime, self._precision = runtime, precision
        self._batch_state = batch_state
        self._running_statistics = RunningStatistics(runtime.accel_comm, batch_state)
        self.shared = Shared(
            runtime=runtime,
            precision=precision,
            batch_state=batch_state,
            running_statistics=self._running_statistics,
            stop_request=stop_request,
            logger=logger,
            recorder=recorder,
            groups=self.groups,
        )
        self.routing = Routing(self.shared, self.models, self.groups)
        self.memory_retry = MemoryRetry(self.shared, self.routing, self.models)
        self._patches: list[MethodPatch] = []
        self._shapes: dict[Tensor, torch.Size] = {}  # of the parameters as they were set up
        self._loaded_in_part_at: int | None = None  # the count of backward passes, at a load that left groups out
        self._frozen_replicas: Replicas | None = None
        self._was_given_empty = False  # the same on all processes

    def set_up(
        self, models: Sequence[Any], optimizers: Sequence[Any], schedulers: Sequence[Any], *, pace_schedulers: bool
    ) -> None:
        """Prepares the models that are new, and makes an update group if there are optimizers."""
        runtime, comm = self._runtime, self._runtime.accel_comm
        check_set_up(comm, self.groups, models, optimizers, schedulers)
        check_modes(runtime.config, comm, optimizers)
        empties = EmptyParameters(runtime, models, optimizers)
        for optimizer in optimizers:
            optimizer_state.pin_overrides(optimizer)
            if runtime.accel_offloads:
                keep_state_on_host(optimizer)
        new = [model for model in dict.fromkeys(models) if model not in self.models]
        check_block_names(new, runtime.config.fsdp_blocks)
        if runtime.config.bitwise:
            bitwise.check_layers(new)
        if optimizers and self._loaded_in_part_at == self._batch_state.backward_count:
            raise AccelError(
                "load() gave the checkpoint's latest optimizer state to an earlier optimizer, so this one would start "
                "afresh. Set up the optimizer that was in use before load()."
            )
        if _closed_models:
            _closed_models.clear()
            gc.collect()

        parameters = empties.leave_out(self._place(new, models, optimizers, empties))
        with runtime.accel_weights_of_rank_0(parameters | named_buffers(new, saved_only=False)):
            saved_states = [optimizer.state_dict() if optimizer.state else None for optimizer in optimizers]
            if differ(comm.poll("set_up()", [len(optimizer.state) for optimizer in optimizers]).values):
                saved_states = comm.broadcast("set_up()", saved_states)  # loaded on rank 0 alone, say
            checks.check_scales(comm, new)
            runtime.accel_distribute(self._precision, new, optimizers)
            empties.finish(saved_states)
        self._was_given_empty |= bool(empties.names)
        self._batch_state.buffers.note_load(new)
        self._patch_forwards(new)
        self.models += new

        release_from_earlier_accelerators(optimizers)
        if optimizers:
            self.groups.append(self.routing.create_update(len(self.groups) + 1, models, optimizers, schedulers))
            self.groups[-1].schedulers.paces = pace_schedulers
            patch_optimizers(self.groups[-1])
            # A script may compile its whole training step, and the compiler fails on an update's bookkeeping.
            torch_private.never_compile(UpdateGroups.backward, UpdateGroups.optimizer_step, UpdateGroups.skip_batch)
            torch_private.never_compile(UpdateGroups.gather, losses.TracingLosses.__torch_function__)
        for optimizer, state in zip(optimizers, saved_states, strict=True):
            if state is not None:  # loading moves and casts it to match the parameters
                optimizer.load_state_dict(state)
        self._patches += [patches.install(ModelZeroGradPatch(model, self.routing.updates_of_model)) for model in new]
        self._assign_owners()
        wrappers.add(self.routing)
        if comm.world_size > 1 and not comm.topology.is_sharded:
            self._shapes |= {param: param.shape for param in named_parameters(new).values()}
        self._batch_state.before_first_forward = self._before_first_forward

    def _before_first_forward(self) -> None:
        for group in self.groups:
            if group.schedulers.expects_new_scheduler:  # the loop may step it before its first backward
                group.schedulers.discover()
        self.share_resized()

    def share_resized(self) -> None:
        """Once the script has resized a parameter, gives all processes rank 0's values of it, and of new ones."""
        if all(param.shape == shape for param, shape in self._shapes.items()):
            return
        named = named_parameters(self.models)
        changed = {name: param for name, param in named.items() if self._shapes.get(param) != param.shape}
        for param in changed.values():
            self._runtime.accel_place_parameter(param)
        self._runtime.accel_comm.broadcast_tensors("the first forward after a resize", changed)
        self._shapes = {param: param.shape for param in named.values()}
        self._assign_owners()

    def find(self, optimizer: object, call: str) -> Update:
        """The update group of an optimizer or a list of them. None stands for the only group."""
        if not self.groups and self.models and optimizer is None and call in _NEEDING_NO_OPTIMIZER:
            return self.routing.find_unheld()
        if not self.groups:
            self._runtime.accel_comm.check_usable(call)
            raise AccelError(
                f"{call} was called, but no model has been set up with an optimizer. {checks.NO_OPTIMIZER}"
            )
        if optimizer is None:
            if len(self.groups) > 1:
                raise AccelError(f"{call} cannot tell which of {len(self.groups)} groups is meant. Pass its optimizer.")
            return self.groups[0]
        wanted = optimizer[0] if isinstance(optimizer, list | tuple) and optimizer else optimizer
        for group in self.groups:
            if any(wanted is own for own in group.optimizers):
                return group
        if not isinstance(wanted, Optimizer):
            raise AccelError(f"{call} got a {type(wanted).__name__} where the optimizer goes. Name other arguments.")
        raise AccelError(f"{call} got an optimizer that has not been set up. {checks.NO_OPTIMIZER}")

    def backward(self, optimizer: object, call: BackwardCall) -> None:
        """Runs a backward pass for the optimizer's update group, or for all that it reaches."""
        if call.keeps_to_group:
            self.routing.backward_step(self.find(optimizer, "backward_step()"), call)
        elif not self.routing.backward([checks.checked_loss(call.loss, "backward_step()")], None, call):
            call.loss.backward(retain_graph=call.retain_graph, create_graph=call.create_graph)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        earlier, self.shared.may_send = self.shared.may_send, False
        try:
            yield
        finally:
            self.shared.may_send = earlier

    def backward_joint(
        self, forward: Any, batch: object, loss_fn: Any, optimizer: object, randomness: Randomness
    ) -> None:
        """Runs `forward`, and `joint.hold` on the optimizer's update group."""
        group = self._find_for_pass(optimizer, "backward_joint()")
        dropping.notice_zero_grad(group)
        checks.check_joint(group, forward, loss_fn)
        held = HeldBatch(forward, batch, loss_fn, self.models, self._runtime.accel_comm, self._batch_state, randomness)
        self._batch_state.start_backward(has_weight=False)
        joint.hold(group, held)

    def gather(self, value: T) -> T:
        """Joins the processes' rows for a loss, with their graphs."""
        batches = self._batch_state
        checks.check_outside_joint(batches)
        if self._runtime.accel_comm.topology.data_size > 1:
            checks.check_rows(rows.GATHER, leaves(value), batches)
        if torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in leaves(value)):
            checks.check_gather(self._runtime.config, batches)
        joined = rows.gather(
            self._runtime.accel_comm, value, is_filler=batches.batch is not None and batches.batch.is_filler
        )
        if torch.is_grad_enabled() and any(getattr(leaf, "requires_grad", False) for leaf in leaves(joined)):
            batches.note_gather()
        return joined

    def optimizer_step(self, optimizer: object, max_norm: float | None) -> Step:
        """Ends the micro-batch of the optimizer's update group. An update steps all its optimizers, and clears."""
        group = self.find(optimizer, "optimizer_step()")
        step = group.step_for_script(StepCall(group.optimizers, leaves_gradients=False), max_norm)
        assert step is not None
        return step

    def skip_batch(self, optimizer: object) -> None:
        """Leaves this process's batch out of the optimizer's update group."""
        group = self._find_for_pass(optimizer, "skip_batch()")
        checks.check_skip(group)
        group.skip_batch()

    def before_collective(self) -> None:
        """Lets processes that have more losses on this batch finish them, so that they come to the same call."""
        if self._runtime.accel_comm.world_size > 1 and not self._runtime.accel_comm.open_evaluations:
            for group in self.groups:
                group.await_further_passes()

    def open_window_starts(self) -> list[dict[Cursor, Position]]:
        """For each window that is open or was interrupted, where the loaders were as it opened."""
        if (lost := self._batch_state.lost_window) is not None:
            return [lost.start]
        return [start for group in self.routing.open_updates() if (start := group.unfinished_start()) is not None]

    def rewound(self, call: str) -> AbstractContextManager[None]:
        """For a save: makes the buffers alike, or takes them and the generators back to where a resume begins."""
        return rewinding.rewound(call, self._runtime.accel_comm, self.routing.open_updates(), self._batch_state)

    def state_dict(self) -> list[dict[str, Any]]:
        """Each update group's state. Where groups have the same models, each also has the numbers of its own."""
        numbers = [tuple(map(self.models.index, group.models)) for group in self.groups]
        states = [group.state_dict() for group in self.groups]
        if len(set(numbers)) == len(numbers):
            return states
        return [state | {"models": own} for state, own in zip(states, numbers, strict=True)]

    def in_use(self, state: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """A saved state without the groups whose optimizers were replaced, where this run has not set those up."""
        replaced = [
            saved
            for number, saved in enumerate(state)
            if any(self._overlap(saved, later) for later in state[number + 1 :])
        ]
        left_out = replaced[: max(0, len(state) - len(self.groups))]
        return [saved for saved in state if not any(saved is other for other in left_out)]

    def keep_update_size(self, size: SavedSize | None, state: list[dict[str, Any]]) -> None:
        """Goes on with a checkpoint's size of an update, or raises if the script has made its schedule for another."""
        if size is not None and (epoch := self._batch_state.find_misread_epoch(size)):
            for group, saved in zip(self.groups, self.in_use(state), strict=True):
                script_settings.check_schedules_scale(group.schedulers.with_own_state(), saved, epoch, size.batches)
        self._batch_state.keep_saved_size(size)

    def load_state_dict(
        self, state: list[dict[str, Any]], weights: Mapping[Tensor, Tensor], *, same_layout: bool
    ) -> None:
        """Restores a `state_dict`, once the models have their `weights`."""
        self._running_statistics.discard()
        if self.routing.unheld is not None:
            self.routing.unheld.prepare_to_load()
        self._batch_state.buffers.note_load(self.models)
        self._batch_state.closed_windows, self._batch_state.mark = 0, None
        for group, saved in zip(self.groups, self.in_use(state), strict=True):
            group.load_state_dict(saved, weights, same_layout=same_layout)
        self._runtime.accel_comm.note_load(named_parameters(self.models).values())
        self._loaded_in_part_at = self._batch_state.backward_count if len(state) > len(self.groups) else None

    def master_weights(self) -> dict[Tensor, Tensor]:
        """By parameter, the more exact copies, if any, that the optimizers step in its place."""
        return {param: master for group in self.groups for param, master in group.engine.master_weights().items()}

    def check_filled(self, call: str, models: Sequence[nn.Module]) -> None:
        """Raises if parameters of these models were set up empty, and still are. Every process must call it."""
        if self._was_given_empty:
            empty.refuse(call, empty.agree(self._runtime.accel_comm, call, models))

    def align_replicas(self, call: str) -> None:
        """Makes sure that any one process's state stands for all. Every process must call it."""
        self._batch_state.buffers.align(call)
        self.check_weights(call)

    def check_weights(self, call: str) -> None:
        """Raises unless all processes have the same weights. Every process must call it."""
        if self._runtime.accel_comm.world_size > 1:
            self._batch_state.before_first_forward()
            for replicas in filter(None, (*(group.replicas for group in self.groups), self._frozen_replicas)):
                replicas.reconcile_weights(call)

    def check_schedules(self) -> None:
        """As the run ends, warns of a schedule that would have ended with it, had each batch been an update."""
        epoch = self._batch_state.epoch_length
        if epoch is not None and not epoch.is_known_to_script:
            for group in self.groups:
                group.settle()
                counts, epochs = (epoch.batches, epoch.turns), group.index / epoch.updates
                if fault := find_overlong_schedule(group.schedulers.per_update(), counts, epoch.updates, epochs):
                    warn(fault)

    def close(self) -> None:
        """Makes the optimizers and schedulers ordinary again, and lets go of all that was set up."""
        for group in self.groups:
            group.close()
        self._running_statistics.close()
        self._batch_state.buffers.close()
        wrappers.remove(self.routing)
        self.routing.close()
        for patch in self._patches:
            patches.undo(patch)
        _closed_models.update({id(model): model for model in self.models})
        for held in (self.models, self.groups, self._patches, self._shapes, self.shared.published):
            held.clear()
        self._frozen_replicas, self.shared.discarded = None, ()
        self._batch_state.before_first_forward = self.shared.on_lost_step = list

    def _overlap(self, first: dict[str, Any], second: dict[str, Any]) -> bool:
        """Whether two saved groups train a parameter in common. A checkpoint may not number their models."""
        are_same_models = first["models"] == second["models"] if "models" in first else len(self.models) == 1
        names = [
            {name for entry in saved["optimizers"] for listed in entry["names"] for name in listed}
            for saved in (first, second)
        ]
        return are_same_models and not names[0].isdisjoint(names[1])

    def _find_for_pass(self, optimizer: object, call: str) -> Update:
        """Finds the optimizer's update group, which then takes in any new parameters and schedulers."""
        self._runtime.accel_comm.check_usable(call)
        group = self.find(optimizer, call)
        self.routing.catch_up([group])
        for check in self.routing.before_pass:
            check()
        return group

    def _place(
        self,
        new: Sequence[nn.Module],
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        empties: EmptyParameters,
    ) -> dict[str, Tensor]:
        """Casts and moves the `new` models and any loose parameters. Returns all the call's parameters, by name."""
        runtime = self._runtime
        for model in new:
            self._precision.prepare(model)
            empties.take_off_meta(model)
            runtime.place(model)
            sync_all = runtime.config.sync_batchnorm
            patch_batch_norms(model, runtime, runtime.accel_comm, self._batch_state, sync_all=sync_all)
            self._batch_state.buffers.watch(model)
            if runtime.config.bitwise:
                self._running_statistics.patch(model)
                bitwise.patch_modules(model, runtime.accel_comm, self._batch_state)
        parameters = named_parameters(models, optimizers)
        in_models = set(named_parameters([*self.models, *new]).values())
        in_training = {parameter for group in self.groups for parameter in group.engine.parameters}
        for parameter in set(parameters.values()) - in_training:
            parameter.grad = None
            if parameter not in in_models:
                runtime.accel_place_parameter(parameter)
        return parameters

    def _patch_forwards(self, models: Sequence[nn.Module]) -> None:
        config, runtime = self._runtime.config, self._runtime
        if config.activation_checkpointing:
            checkpoint_blocks(models, runtime, config.fsdp_blocks)
        compile = not (runtime.accel_compiles_every_step or runtime.accel_compiles_blocks) and config.compile
        for model in models:
            patch_forward(model, self._precision, self._batch_state, compile, overlaps=runtime.accel_overlaps_reduction)

    def _assign_owners(self) -> None:
        in_groups = dict.fromkeys(
            param for group in self.groups for param in named_parameters(group.models, group.optimizers).values()
        )
        untrained = [model for model in self.models if in_groups.keys().isdisjoint(model.parameters())]
        runtime = self._runtime
        replicas = Replicas(runtime.accel_comm, runtime, untrained, (), runtime.accel_sharding.is_first_copy)
        self._frozen_replicas = replicas if untrained else None
        for group in self.groups:
            group.frozen_replicas, group.replicas.is_check_due = self._frozen_replicas, True
        self.routing.assign()
