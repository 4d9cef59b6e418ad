"""The runner's loop."""

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, Literal, TypedDict, Unpack

import torch
from torch import Tensor

from accel.accelerator import Accelerator, Loader, Models, Optimizers, Place, Schedulers, Step
from accel.errors import AccelError, NameTakenError
from accel.introspection import find_overlong_schedule, has_modes
from accel.runner.checkpointing import Checkpoint
from accel.runner.hooks import Hook, positive
from accel.runner.measures import Means, Outputs
from accel.runner.reporting import Metrics, Progress
from accel.runner.task import StepFunction, modules_of, set_up_tasks, with_total_loss


class SaveOptions(TypedDict, total=False):
    """The keywords of `Accelerator.save`."""

    keep: int | None
    extra: Mapping[str, Any] | None
    blocking: bool
    name: str | None
    sharded: bool
    frozen: bool
    weights: Mapping[Tensor, Tensor] | None


class Runner:
    """Trains and evaluates, for those who would rather not write the loop. It sets up the plain objects it is given.

    Args:
        acc: The accelerator to run on.
        model: A module or a list of them, or a mapping of those, as for a GAN.
        optimizer: An optimizer or a list of them, or a mapping with those of `model`'s keys that are trained.
        scheduler: Schedulers, in the same forms. A `ReduceLROnPlateau` gets each row's `val_loss`, or else its `loss`.
        step: `step(model, batch)` returns the loss, or a mapping with `loss`, an optional `weight`, and other metrics.
            With a mapping of optimizers, it is a mapping of such functions, which run in its order.
        hooks: Instances of `accel.runner.Hook`. A `Progress` is added unless there is one, and with `trackers` a
            `Metrics`.
        scheduler_interval: Whether schedulers advance with each `update` or each `epoch`.

    Attributes:
        acc: The accelerator.
        model: The model, as it was given.
        evaluated_model: What `evaluate` passes to `step`. A hook may set it.
        loader: The training loader, once `fit` has set it up.
        epoch: The epoch that is running, counted from 0.
        updates: The updates applied so far, over resumes and earlier calls of `fit`.
        total_updates: The updates that the run will have, if that is known.
        history: A row of metrics for each epoch or evaluation.
        steps: The latest batch's `Step`, one for each optimizer's key.

    Raises:
        AccelError: An argument is of the wrong kind, or the mappings' keys do not match.

    Example:
        >>> runner = accel.Runner(acc, model, optimizer, step=lambda model, xy: F.cross_entropy(model(xy[0]), xy[1]))
        >>> history = runner.fit(train_loader, val_loader, epochs=10)
    """

    def __init__(
        self,
        acc: Accelerator,
        model: Models | Mapping[str, Models],
        optimizer: Optimizers | Mapping[str, Optimizers],
        scheduler: Schedulers | Mapping[str, Schedulers] | None = None,
        *,
        step: StepFunction | Mapping[str, StepFunction],
        hooks: Sequence[Hook] = (),
        scheduler_interval: str = "update",
    ) -> None:
        if scheduler_interval not in ("update", "epoch"):
            raise AccelError(f"Runner got scheduler_interval={scheduler_interval!r}. Use 'update' or 'epoch'.")
        if not all(isinstance(hook, Hook) for hook in hooks):
            raise AccelError("Runner's hooks must be instances of accel.runner.Hook, such as Progress().")
        self.acc = acc
        self.model: Any = model  # a hook knows which form its own runner's has
        self.evaluated_model: Any = model
        self.history: list[dict[str, float]] = []
        self.updates = self.epoch = 0
        self.total_updates: int | None = None
        self.loader: Loader[Any] = None  # type: ignore[assignment]  # hooks read it only during fit
        self.steps: list[Step] = []  # of the latest batch, one for each key
        self._window_outputs: list[Outputs] = []  # which count once their window has closed
        self._counted_outputs: list[Outputs] = []  # with the latest batch
        self._unrecorded: str | None = None  # the event that follows a row which a resume has to make
        self._tasks = set_up_tasks(acc, model, optimizer, scheduler, step)
        self._scheduler_interval = scheduler_interval
        self._training_means = Means()
        self._loaders: dict[tuple[int, bool], tuple[object, Any]] = {}
        self._batches: Iterator[Any] | None = None
        self._is_stopped = False
        self._optimizer_mode: str | None = None  # None where a load, or the script, may have set it
        usual = (Progress, Metrics) if acc.config.trackers else (Progress,)
        self._hooks = [*hooks, *(kind() for kind in usual if not any(isinstance(hook, kind) for hook in hooks))]
        self._register("runner", self, per_process=False)
        for hook in self._hooks:
            if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
                self._register(type(hook).__name__, hook, per_process=hook.per_process)
        self._call("on_attach")

    def fit(
        self,
        train_loader: Iterable[Any],
        val_loader: Iterable[Any] | None = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        evaluate_every: int | None = None,
    ) -> list[dict[str, float]]:
        """Trains until the first of `epochs` and `max_steps` is reached. Every process must call it.

        Both are totals, counted over resumes and earlier calls.

        Args:
            train_loader: A plain loader, or one that is set up for training.
            val_loader: Is evaluated after each epoch, and at the end.
            epochs: The epochs to train for.
            max_steps: The updates to train for. On its own, it has the loader read again and again.
            evaluate_every: Evaluates every so many updates, in place of each epoch.

        Returns:
            The history. A row has `step`, `epoch`, the training means since the last row, and the evaluation's with
            `val_` in front.

        Raises:
            AccelError: Neither `epochs` nor `max_steps` is given, a count is not above 0, `step` gave no loss at all,
                or the `Checkpoint` hook's directory has the finished run of another runner in this script.
            SystemExit: A signal came, and the `Checkpoint` hook has saved. For Ctrl-C it is KeyboardInterrupt. With
                `handle_signals: true`, or once the script has read `should_stop`, `fit` returns instead.
        """
        positive("fit()", epochs=epochs, max_steps=max_steps, evaluate_every=evaluate_every)
        if epochs is None and max_steps is None:
            raise AccelError("fit() needs to know when to end. Pass epochs= or max_steps=.")
        self._use_loader(self._set_up(train_loader, train=True))
        self._val_loader = None if val_loader is None else self._set_up(val_loader, train=False)
        self._epochs, self._max_steps, self._evaluate_every, self._is_stopped = epochs, max_steps, evaluate_every, False
        self.total_updates = max_steps

        with ExitStack() as stack:
            if any(isinstance(hook, Checkpoint) for hook in self._hooks):
                stack.enter_context(self.acc.defer_signals())
            for hook in self._hooks:
                stack.callback(hook.close)
            stack.push(self._forget_pass_after_error)
            self._optimizer_mode = None
            self._call("on_restore")
            with suppress(TypeError):  # a stream of unknown length
                self._measure_run(train_loader, epochs)  # only now, as a resume may bring the size of its updates
            self._call("on_fit_start")
            for module in (module for task in self._tasks for module in task.models):
                # As from_pretrained leaves it. A teacher, or a layer that the script put in eval mode, stays so.
                if not module.training and any(parameter.requires_grad for parameter in module.parameters()):
                    module.train()
            if self._unrecorded is not None:
                self._record_and_call(self._unrecorded, is_record_due=True)
            while not self._is_over() and not self._is_reached(self.updates, self.loader.epoch):
                self._train_epoch()
            if not self.acc.stop_requested:  # such a run has no time, and its resume will get here
                if self.steps and not self.updates:
                    for task in self._tasks:
                        task.check_has_trained(self.acc)
                self._count_outputs()
                self._record()
                self._set_optimizers_to("eval")
            self._call("on_fit_end")
        return self.history

    def _measure_run(self, train_loader: Any, epochs: int | None) -> None:
        updates = self.loader.updates_per_epoch
        self.total_updates = min(filter(None, (self._max_steps, (epochs or 0) * updates)))
        if epochs and self._max_steps is None and self._scheduler_interval == "update":
            schedulers = (scheduler for task in self._tasks for scheduler in task.schedulers)
            if fault := find_overlong_schedule(schedulers, (len(train_loader), len(self.loader)), updates, epochs):
                raise AccelError(fault)

    def _train_epoch(self) -> None:
        self.epoch = self.loader.epoch
        if self._batches is None:  # a later fit() goes on where this one stops
            self.loader.set_epoch(self.epoch)  # after an error, that epoch starts again
            self._batches = iter(self.loader)
        for batch in self._batches:
            self._set_optimizers_to("train")  # only now, so that a checkpoint after an evaluation has its weights
            results, samples = None, self.loader.samples_in_batch
            with self.acc.retry_on_oom() if self.loader.drives else nullcontext():
                results = [task.train(self.acc, self.model, batch, samples) for task in self._tasks]
            if results is None or (self.acc.has_lost_process and not any(step for _, step in results)):
                self._window_outputs = []  # its batches come again
            else:
                self._end_batch(results)
            if self._is_over():
                return
        self._batches = None
        self._advance_schedulers("epoch")
        self._record_and_call("on_epoch_end", is_record_due=not self._evaluate_every)

    def _end_batch(self, results: Sequence[tuple[Outputs, Step]]) -> None:
        self.steps = [step for _, step in results]
        self.updates += any(self.steps)
        self._window_outputs += [outputs for outputs, _ in results]
        self._counted_outputs = []
        if any(step.loss is not None for step in self.steps):
            self._count_outputs()
        self._call("on_batch_end")
        if any(self.steps):
            self._advance_schedulers("update")
            self._call("on_update")
            is_record_due = bool(self._evaluate_every and self.updates % self._evaluate_every == 0)
            self._record_and_call("on_update_end", is_record_due=is_record_due)

    def _count_outputs(self) -> None:
        for outputs in self._window_outputs:
            self._training_means.add(outputs, finite_only=True)
        self._counted_outputs, self._window_outputs = self._window_outputs, []

    def _record_and_call(self, event: str, *, is_record_due: bool) -> None:
        """An evaluation that has lost a process is left to the resume, with all that follows from it."""
        self._unrecorded = event if is_record_due and not self._record() else None
        if self._unrecorded is None:
            self._call(event)

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        """Runs `step` over a loader, in eval mode and with no gradients. Every process must call it.

        Args:
            loader: A plain loader, or one that is set up with `train=False`.

        Returns:
            The weighted mean over every sample of `loss`, and of each other metric that `step` returns.

        Raises:
            AccelError: The loader is empty, or is set up for training.
        """
        batches, means = self._set_up(loader, train=False), Means()
        self._set_optimizers_to("eval")
        self._call("on_evaluation_start")
        modes = {module: module.training for root in modules_of(self.evaluated_model) for module in root.modules()}
        try:
            for root in modules_of(self.evaluated_model):
                root.eval()
            # Another model, such as an average, has not been set up, so it has no precision of its own.
            with torch.no_grad(), nullcontext() if self.evaluated_model is self.model else self.acc.autocast():
                for batch in batches:
                    for task in self._tasks:
                        means.add(task.run(self.evaluated_model, batch, batches.samples_in_batch)[1])
            return with_total_loss(self._tasks, means.take(self.acc))
        finally:
            for module, mode in modes.items():
                module.training = mode
            self._call("on_evaluation_end")  # also after an error, as a hook may have changed the weights for it

    def stop(self) -> None:
        """Ends `fit` after this batch. Every process must call it at the same one."""
        self._is_stopped = True

    def save(self, directory: str | os.PathLike[str], **options: Unpack[SaveOptions]) -> Place:
        """Writes a checkpoint that also has the running sums of the runner and its hooks. Every process must call it.

        Args:
            directory: Where the run's checkpoints go.
            **options: `Accelerator.save`'s `keep`, `extra`, `blocking`, `name`, `sharded`, `frozen` and `weights`.

        Returns:
            The checkpoint's path.

        Raises:
            AccelError: As for `Accelerator.save`.
        """
        self._training_means.share(self.acc)
        self._call("on_save")
        return self.acc.save(directory, **options)

    def state_dict(self) -> dict[str, Any]:
        """Returns the counters, the history and the running means, for a checkpoint."""
        return {
            "updates": self.updates,
            "epoch": self.epoch,
            "history": self.history,
            "means": self._training_means.shared,
        } | ({} if self._unrecorded is None else {"unrecorded": self._unrecorded})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the runner from a checkpoint.

        Args:
            state: What `state_dict` returned.
        """
        self.updates, self.epoch, self.history = state["updates"], state["epoch"], state["history"]
        self._training_means, self._optimizer_mode, self._window_outputs = Means(), None, []
        self._unrecorded = state.get("unrecorded")
        self._training_means.shared = state["means"]

    def _forget_pass_after_error(self, error: object, *_: object) -> None:
        if error is not None:  # a loader that raised would look as if its epoch had ended
            self._batches = None

    def _is_over(self) -> bool:
        return self._is_stopped or self.acc.stop_requested or self._is_reached(self.updates, 0)

    def _is_reached(self, updates: int, epochs: int) -> bool:
        """Whether a run that has come so far has nothing left of this `fit`."""
        return updates >= (self._max_steps or math.inf) or epochs >= (self._epochs or math.inf)

    def _record(self) -> bool:
        """Returns whether the history is up to date, as it is unless a process has died."""
        if self.updates == (self.history[-1]["step"] if self.history else 0):
            return True
        self._training_means.share(self.acc)
        scores = {} if self._val_loader is None or self.acc.has_lost_process else self.evaluate(self._val_loader)
        if self.acc.has_lost_process:
            return False
        record = {
            "step": self.updates,
            "epoch": self.epoch,
            **with_total_loss(self._tasks, self._training_means.take_shared()),
            **{f"val_{name}": value for name, value in scores.items()},
        }
        self.history.append(record)
        for task in self._tasks:
            task.advance_plateau_schedulers(record)
        self._call("on_record", record)
        return True

    def _set_optimizers_to(self, mode: Literal["train", "eval"]) -> None:
        """A schedule-free optimizer gives the model other weights for each."""
        if mode != self._optimizer_mode:
            self._optimizer_mode = mode
            for optimizer in (
                optimizer for task in self._tasks for optimizer in task.optimizers if has_modes(optimizer)
            ):
                getattr(optimizer, mode)()

    def _advance_schedulers(self, interval: str) -> None:
        if interval == self._scheduler_interval:
            for task in self._tasks:
                task.advance_schedulers()

    def _call(self, event: str, *arguments: Any) -> None:
        for hook in sorted(self._hooks, key=lambda hook: hook.priority):
            getattr(hook, event)(self, *arguments)

    def _use_loader(self, loader: Loader[Any]) -> None:
        if loader is not self.loader:
            if self.loader is not None and loader.epoch < self.loader.epoch:
                loader.set_epoch(self.loader.epoch)
            self.loader, self._batches = loader, None

    def _set_up(self, loader: Any, *, train: bool) -> Any:
        if hasattr(type(loader), "for_training"):  # the script has done so, to learn its length
            if loader.for_training != train:
                raise AccelError(
                    f"This loader was set up with train={not train}, and cannot serve for "
                    f"{'training' if train else 'evaluation'} too. Pass the plain loader."
                )
            return loader
        if (id(loader), train) not in self._loaders:
            self._loaders[id(loader), train] = loader, self.acc.set_up_loader(loader, train=train)
        return self._loaders[id(loader), train][1]

    def _register(self, name: str, owner: Any, *, per_process: bool) -> None:
        for number in itertools.count(1):
            with suppress(NameTakenError):  # by another hook of its class or an earlier runner
                return self.acc.register(name if number == 1 else f"{name}-{number}", owner, per_process=per_process)
