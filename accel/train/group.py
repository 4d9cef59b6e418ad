"""An update group: the parts that an update works with, and their saved state."""

import functools
import itertools
import logging
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from accel.backends.base.runtime import DistributedRuntime
from accel.backends.exact.running_stats import RunningStatistics
from accel.data import BatchState
from accel.data.position import Cursor, Position
from accel.errors import END_OF_BACKWARD, OPTIMIZER_STEP, RESUME_ADVICE, AccelError, first_few
from accel.introspection import needs_closure
from accel.model.precision import Precision
from accel.model.replicas import UPDATES_BETWEEN_CHECKS, Replicas, named_parameters
from accel.patching import MethodPatch, patches
from accel.signals import StopRequest
from accel.tensors import Scalar
from accel.tools.record import Recorder
from accel.torch_private import plain_name
from accel.train import optimizer_state, schedule_length
from accel.train.attempt import Attempt
from accel.train.scaler import LossScale, OverflowPolicy, ScriptScalers
from accel.train.schedulers import SchedulerGate
from accel.train.script_settings import ScriptSettings
from accel.train.window import Phase, Verdict, Window, WindowEnd


@dataclass
class Shared:
    """What all update groups of an accelerator work with."""

    runtime: DistributedRuntime
    precision: Precision
    batch_state: BatchState
    running_statistics: RunningStatistics
    stop_request: StopRequest
    logger: logging.Logger
    recorder: Recorder | None
    groups: "Sequence[UpdateGroup]"  # those that have optimizers
    # By parameter, the gradient that accel has last made final, and its count of writes then.
    published: "dict[Tensor, tuple[weakref.ref[Tensor], int]]" = field(default_factory=dict)
    discarded: Sequence[Tensor] = ()  # the parameters whose gradients the latest pass has thrown away
    # By gradient of a tensor outside all models, what its loss had been multiplied by to give it.
    shares: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary)
    scalers: ScriptScalers = field(default_factory=ScriptScalers)
    on_lost_step: Callable[[], object] = list  # for each update that is dropped for a dead process
    offer_registered: Callable[[], object] = lambda: None  # what to send with an update about the script's objects
    compare_registered: Callable[[Sequence[Any]], object] = len  # takes the processes' offers, if any has one
    is_in_pass: bool = False
    may_send: bool = True  # false under no_sync()


class UpdateGroup:
    """The models, optimizers and schedulers of one call to `set_up`: one window, one norm, one decision to skip.

    Number 0 has no optimizers. It stands for the parameters that are set up and in no other group.
    """

    def __init__(
        self,
        number: int,
        shared: Shared,
        models: Sequence[nn.Module],
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
    ) -> None:
        runtime, batch_state = shared.runtime, shared.batch_state
        self.number, self.shared, self.models, self.optimizers = number, shared, models, optimizers
        self.config, self.runtime, self.comm = runtime.config, runtime, runtime.accel_comm
        self.batch_state, self.recorder = batch_state, shared.recorder
        of_group = "" if number == 1 else f" of group {number}" if number else " for parameters with no optimizer"
        self.step_call, self.backward_call = OPTIMIZER_STEP + of_group, END_OF_BACKWARD + of_group  # name its messages
        self._sharding, self._logger = runtime.accel_sharding, shared.logger
        self.engine = runtime.accel_create_engine(models, optimizers)
        self.engine.refresh_parameters()
        self.schedulers = SchedulerGate(optimizer_state.with_inner(optimizers), schedulers, batch_state.find_place)
        self.schedulers.note_new_scheduler(batch_state.is_length_read)
        self.schedulers.note_metric = self.comm.survival.note_metric
        self.script_settings = ScriptSettings(optimizers, self.schedulers, functools.partial(_by_plain_name, models))
        self.window_end = WindowEnd(batch_state)
        self.replicas = Replicas(runtime.accel_comm, runtime, models, optimizers, runtime.accel_sharding.is_first_copy)
        self.loss_scale = LossScale(runtime.config, shared.precision)
        self.overflow = OverflowPolicy(runtime.config, self.loss_scale)
        self.patches: list[MethodPatch] = []  # on its optimizers
        self.step_patches: list[MethodPatch] = []  # those of them that an optimizer's own step must go past
        self.needing_closure = [type(optimizer).__name__ for optimizer in optimizers if needs_closure(optimizer)]
        self.frozen_replicas: Replicas | None = None  # of the models that have no optimizer
        self.other_parameters: list[Tensor] = []  # the parameters that are set up, but not in this group's optimizers
        self.unheld: dict[Tensor, str] = {}  # those of its models that no group's optimizers hold, with their names
        self.overlapping: list[UpdateGroup] = []  # the groups that have a parameter in common with it
        self.recorded_names: tuple[object, list[str]] = None, []  # a list of the engine's parameters, and their names

        self.index = 0  # the updates applied so far, and the one whose `verdict` is unread
        self.verdict: Verdict | None = None  # on the latest update, until it is read
        self.window = Window()
        self.unit_weight: float | None = None  # a typical weight, the same on all processes; None before any backward
        self.latest_weighting: tuple[str, Scalar] | None = None  # the latest loss's reduction and weight
        self.accumulates_by_itself = False  # the script has put several of the loader's batches in one micro-batch
        self.expects_joint = False  # all processes meet for `backward_joint`'s loss, even one that skips its batches
        self.expected_reductions = 1  # on one batch, as many as the latest update's last had
        self.interrupted: Window | None = None  # by an exception, which a handler may follow with a save
        self.is_half_stepped = False  # the optimizer's latest step has not ended
        self.attempt: Attempt | None = None  # while an optimizer looks at several gradients
        self._last_kinds = b""  # of the last update's gradients
        self.trained: set[Tensor] = set()  # the parameters that have had a gradient in any update
        self.zeroed: set[Tensor] = set()  # by zero_grad(set_to_none=False), so that they are stepped even if unused
        self.is_step_seen = False  # the script has called one
        self.unstepped: list[Optimizer] = []  # on the latest update, though another of the group's optimizers was
        self.unstepped_windows = 0  # whose final gradients the script has used up by itself

    def catch_up_with_script(self) -> None:
        """Takes in the parameters and schedulers that the script has added since the last backward pass."""
        if not self.optimizers:
            return
        self.engine.refresh_parameters()
        if self.schedulers.expects_new_scheduler:
            self.schedulers.discover()
        self.script_settings.note_start()
        if self.schedulers.unchecked:
            schedule_length.check_early(
                self.schedulers.take_unchecked(), self.batch_state, self.schedulers.is_built_after_len
            )

    def is_plain(self) -> bool:
        """Whether a micro-batch's gradient is the update's, with nothing to add to it."""
        return self.comm.topology.data_size == self.batch_state.accumulation_steps == 1

    def has_stepped(self) -> bool:
        return self.is_step_seen or self.index > 0

    def is_updated_by_hand(self) -> bool:
        """Whether no step is to be expected. One window with none may just have been left out."""
        return not self.has_stepped() and (not self.optimizers or self.unstepped_windows > 1)

    def is_in_last_micro_batch(self) -> bool:
        return self.window_end.is_next(self.window.micro_batches)

    def count_micro_batch(self, number: int) -> None:
        """Notes that the current micro-batch ends. `number` is its place in the window, from 1."""
        self.window_end.count_micro_batch(number)
        self.schedulers.end_micro_batch()
        self.batch_state.finish_with_batch()

    def note_trained(self, gradient_kinds: bytes) -> None:
        """Notes which parameters have had a gradient on any process."""
        if gradient_kinds != self._last_kinds:
            self._last_kinds = gradient_kinds
            self.trained.update(itertools.compress(self.engine.parameters, gradient_kinds))

    def settle(self) -> None:
        """Reads any verdict, after which `index`, `overflow` and the optimizers' counters are right."""
        if self.verdict is not None:
            self.verdict.read()

    def unfinished_start(self) -> dict[Cursor, Position] | None:
        """Where the loaders were as the window opened, if its batches have yet to make their update."""
        window, batches = self.window, self.batch_state
        if window.phase not in (Phase.EMPTY, Phase.DROPPED) and self.number in batches.open_windows:
            return window.start
        if window.phase is Phase.DROPPED and window.is_given_up and not self.is_in_last_micro_batch():
            return window.start  # its remaining batches would else open a window of their own
        is_next_batch_due = batches.turn not in (None, window.turn) and not batches.is_trained_on
        if window.phase is Phase.DROPPED and window.mark is batches.mark and is_next_batch_due:
            return window.start  # it was open at the latest fetch, so the draws and schedules were kept no later
        is_current = self.interrupted is not None and self.interrupted.turn == batches.turn
        return self.interrupted.start if self.interrupted and is_current else None

    def has_failed_in_update(self) -> bool:
        """Whether an exception on this batch has come from the reduction or the step, and not from a pass."""
        is_abandoned = self.interrupted is not None and self.interrupted is not self.window
        return self.is_half_stepped or (is_abandoned and self.unfinished_start() is not None)

    def restart_window(self) -> None:
        """Starts the dropped window again from its first micro-batch."""
        self.settle()
        if self.window.micro_batches and not self.window.has_missed_step and self.comm.rank == 0:
            lost = self.window.micro_batches
            self._logger.warning(
                "accel: update %d starts anew, as %d micro-batch(es) were dropped", self.index + 1, lost
            )
        self.window = self.window.restarted(self.batch_state.mark)
        self.schedulers.end_window(self.index)

    def start_new_window(self) -> None:
        """Ends the window. Any final gradients stay in `.grad`."""
        self.window, self.attempt, self.interrupted, self.schedulers.is_window_open = Window(), None, None, False
        self.batch_state.open_windows.discard(self.number)
        self.engine.end_window()

    def abandon_window(self) -> None:
        """Ends the window wherever it stands, with no gradients. All processes must."""
        self.engine.drop()
        self.engine.end_reduction()
        self.start_new_window()

    def log_skip(self, reason: str) -> None:
        if self.comm.rank == 0:
            self._logger.warning("accel: update %d is skipped: %s", self.index + 1, reason)

    def is_replica_check_due(self) -> bool:
        """Whether to compare the processes' weights: after the first update, a change of shape, and now and then."""
        return self.replicas.is_check_due or self.index % UPDATES_BETWEEN_CHECKS == 0

    def check_replicas(self) -> None:
        for replicas in filter(None, (self.replicas, self.frozen_replicas)):
            replicas.reconcile_weights(OPTIMIZER_STEP)

    def release(self, optimizers: Sequence[Optimizer]) -> None:
        """Makes these optimizers, and all the group's schedulers, ordinary again."""
        self.settle()
        for patch in self.patches:
            if any(patch.owner is optimizer for optimizer in optimizers):
                patches.undo(patch)
        self.schedulers.release()

    def close(self) -> None:
        self.abandon_window()
        self.release(self.optimizers)
        self.engine.close()

    # Saved state

    def refresh(self) -> None:
        """Before a save or a load, catches up with the parameters, schedulers and weights that the script changed."""
        self.settle()
        self.engine.refresh_parameters()
        self.engine.sync_master_weights()
        self.schedulers.refresh()

    def state_dict(self) -> dict[str, Any]:
        """The group's state, less its models' weights, after a `refresh`. Its tensors are not copies."""
        masters, names = self.engine.master_weights(), self.parameter_names()
        return {
            "index": self.index,
            **self.overflow.state_dict(),
            **self.window_end.state_dict(),
            "unit_weight": self.unit_weight,
            **({"joint": True} if self.expects_joint else {}),
            "loss_scale": self.loss_scale.state_dict(),
            **({"grad_scalers": scalers} if (scalers := self.shared.scalers.state_dict()) else {}),
            "frozen": [name for name, param in self._model_parameters().items() if not param.requires_grad],
            "engine": self.engine.state_dict(),
            "loose_parameters": [masters.get(param, param) for param in self._loose_parameters()],
            "optimizers": [self._state_of(optimizer, names) for optimizer in self.optimizers],
            "schedulers": self.schedulers.state_dict(),
            "script": self.script_settings.state_dict(),
        }

    def _state_of(self, optimizer: Optimizer, names: Mapping[Tensor, str]) -> dict[str, Any]:
        wrapped = [self._state_of(inner, names) for inner in optimizer_state.stepped_by_two_passes(optimizer)]
        return {
            "class": type(optimizer).__name__,
            "names": optimizer_state.names_by_param_group(optimizer, names),
            "state": self._sharding.optimizer_state("save()", optimizer),
            **({"wrapped": wrapped} if wrapped else {}),
        }

    def owners_of_state(self, state: dict[str, Any]) -> dict[Tensor, Tensor]:
        """For each tensor of the optimizers in a saved `state_dict`, the parameter that it belongs to."""
        parameters = self._model_parameters()
        return dict(pair for saved in state["optimizers"] for pair in optimizer_state.owners(saved, parameters).items())

    def check_state_dict(self, state: dict[str, Any], source: object) -> None:
        """Raises if `state`, from the checkpoint `source`, does not fit this group. It needs a `refresh` first."""
        optimizers = [type(optimizer).__name__ for optimizer in self.optimizers]
        for kind, now in (("optimizers", optimizers), ("schedulers", self.schedulers.class_names())):
            if (then := [saved["class"] for saved in state[kind]]) != now:
                raise AccelError(
                    f"{source} has the {kind} {then}, and this run has {now}. Make all before load(). {RESUME_ADVICE}"
                )
        names = self.parameter_names()
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            ours = optimizer_state.names_by_param_group(optimizer, names)
            for number, pair in enumerate(itertools.zip_longest(saved["names"], ours, fillvalue=())):
                if odd := sorted(set(pair[0]) ^ set(pair[1])):
                    raise AccelError(
                        f"Parameter group {number} differs from that in {source} by {first_few(odd)}. {RESUME_ADVICE}"
                    )
        shapes = [[tuple(p.shape) for p in params] for params in (state["loose_parameters"], self._loose_parameters())]
        if shapes[0] != shapes[1]:
            raise AccelError(
                f"{source} has parameters of shapes {shapes[0]} outside its models, not {shapes[1]}. {RESUME_ADVICE}"
            )

    def prepare_to_load(self) -> None:
        """Drops the window and the optimizers' state, so that the old and the new are never held together."""
        self.abandon_window()
        self.is_half_stepped, self.zeroed, self.unstepped = False, set(), []
        self.engine.prepare_to_load()
        for optimizer in self.optimizers:
            optimizer.state.clear()

    def load_state_dict(self, state: dict[str, Any], weights: Mapping[Tensor, Tensor], *, same_layout: bool) -> None:
        """Restores a `state_dict`, once the models have their `weights`, which are given by parameter as saved."""
        unloaded = self.script_settings.before_load()
        self.index = state["index"]
        self.schedulers.end_window(self.index)
        self.window_end.load_state_dict(state)
        self.unit_weight, self.expects_joint = state["unit_weight"], state.get("joint", False)
        self.overflow.load_state_dict(state)
        self.loss_scale.load_state_dict(state["loss_scale"])
        self.shared.scalers.load_state_dict(state.get("grad_scalers", []))
        self._load_weights(weights, state["loose_parameters"])
        frozen = set(state["frozen"])
        for name, parameter in self._model_parameters().items():
            if parameter.requires_grad == (name in frozen):
                parameter.requires_grad_(name not in frozen)
        names = self.parameter_names()
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer_state.load(optimizer, names, saved)
        self.engine.load_state_dict(state["engine"] if same_layout else {})
        self.schedulers.load_state_dict(state["schedulers"])
        keeps_schedules = self.batch_state.has_misread_epoch
        for change in self.script_settings.keep_changes(state.get("script"), unloaded, keeps_schedules=keeps_schedules):
            if self.comm.rank == 0:
                self._logger.warning("accel: the run changes as it resumes: %s", change)
        self.schedulers.make_missed_steps()

    @torch.no_grad()
    def _load_weights(self, in_models: Mapping[Tensor, Tensor], loose: Sequence[Tensor]) -> None:
        saved = dict(zip(self._loose_parameters(), loose, strict=True))
        for parameter, value in saved.items():
            parameter.copy_(value)
        for parameter, master in self.engine.master_weights().items():
            master.copy_(saved[parameter] if parameter in saved else in_models[parameter])

    def _model_parameters(self) -> dict[str, Tensor]:
        return _by_plain_name(self.models)

    def _loose_parameters(self) -> list[Tensor]:
        """The parameters that an optimizer trains outside any model: a learnt temperature, say."""
        in_models = {parameter for model in self.models for parameter in model.parameters()}
        return [parameter for parameter in self.engine.parameters if parameter not in in_models]

    def parameter_names(self) -> dict[Tensor, str]:
        """The saved name of everything that an optimizer may hold. A master weight has its parameter's."""
        names = {param: name for name, param in self._model_parameters().items()}
        names |= {param: f"loose parameter {number}" for number, param in enumerate(self._loose_parameters())}
        return names | {master: names[param] for param, master in self.engine.master_weights().items()}


def _by_plain_name(models: Sequence[nn.Module]) -> dict[str, Tensor]:
    return {plain_name(name): parameter for name, parameter in named_parameters(models).items()}
