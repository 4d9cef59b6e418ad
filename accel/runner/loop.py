"""The loop."""

import itertools
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from accel.accelerator import Accelerator
from accel.errors import AccelError
from accel.runner.hook import Hook, positive
from accel.runner.measures import Means, Outputs
from accel.runner.progress import Progress
from accel.runner.task import modules_of, set_up_tasks
from accel.step import Step


class Runner:
    """Trains and evaluates, for those who would rather not write the loop. It sets up the plain objects it is given.

    `step(model, batch)` returns the loss, or a mapping with `loss`, an optional `weight`, and other metrics.
    """

    def __init__(
        self,
        acc: Accelerator,
        model: Any,
        optimizer: Any,
        scheduler: Any = None,
        *,
        step: Any,
        hooks: Sequence[Hook] = (),
        scheduler_interval: str = "update",
    ) -> None:
        if scheduler_interval not in ("update", "epoch"):
            raise AccelError(f"Runner got scheduler_interval={scheduler_interval!r}. Use 'update' or 'epoch'.")
        if not all(isinstance(hook, Hook) for hook in hooks):
            raise AccelError("Runner's hooks must be instances of accel.runner.Hook, such as Progress().")
        self.acc, self.model, self.evaluated_model = acc, model, model
        self.history: list[dict[str, float]] = []
        self.updates = self.epoch = 0
        self.total_updates: int | None = None
        self.loader: Any = None
        self.steps: list[Step] = []  # of the latest batch, one for each key
        self.outputs: list[Outputs] = []
        self.tasks = set_up_tasks(acc, model, optimizer, scheduler, step)
        self._scheduler_interval = scheduler_interval
        self._training_means = Means()
        self._loaders: dict[tuple[int, bool], tuple[object, Any]] = {}
        self._is_stopped = False
        has_progress = any(isinstance(hook, Progress) for hook in hooks)
        self._hooks = [*hooks, *([] if has_progress else [Progress()])]
        self._register("runner", self)
        for hook in self._hooks:
            if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
                self._register(type(hook).__name__, hook)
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
        """Trains until `epochs` or `max_steps` updates in all, and returns the history."""
        positive("fit()", epochs=epochs, max_steps=max_steps, evaluate_every=evaluate_every)
        if epochs is None and max_steps is None:
            raise AccelError("fit() needs to know when to end. Pass epochs= or max_steps=.")
        self.loader, self._val_loader = self._set_up(train_loader, train=True), val_loader
        self._max_steps, self._evaluate_every, self._is_stopped = max_steps, evaluate_every, False
        self.total_updates = max_steps
        with suppress(TypeError):  # a stream of unknown length
            self.total_updates = min(filter(None, (max_steps, (epochs or 0) * self.loader.updates_per_epoch)))

        with ExitStack() as stack:
            for hook in self._hooks:
                stack.callback(hook.close)
            self._call("on_restore")
            self._call("on_fit_start")
            for module in (module for task in self.tasks for module in task.models):
                module.train()
            while not self._is_over() and (epochs is None or self.loader.epoch < epochs):
                self._train_epoch()
            if not self.acc.should_stop:  # a preempted run has no time, and its resume will get here
                self._record()
            self._call("on_fit_end")
        return self.history

    def _train_epoch(self) -> None:
        self.epoch = self.loader.epoch
        for batch in self.loader:
            results = [task.train(self.acc, self.model, batch, self.loader.samples_in_batch) for task in self.tasks]
            self.outputs, self.steps = [outputs for outputs, _ in results], [step for _, step in results]
            self.updates += any(self.steps)
            for outputs in self.outputs:
                self._training_means.add(outputs)
            self._call("on_batch_end")
            if any(self.steps):
                self._advance_schedulers("update")
                self._call("on_update")
                if self._evaluate_every and self.updates % self._evaluate_every == 0:
                    self._record()
                self._call("on_update_end")
            if self._is_over():
                return
        self._advance_schedulers("epoch")
        if not self._evaluate_every:
            self._record()
        self._call("on_epoch_end")

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        """The weighted mean over every sample of `loss`, and of each other metric that `step` returns."""
        batches, means = self._set_up(loader, train=False), Means()
        self._call("on_evaluation_start")
        modes = {module: module.training for root in modules_of(self.evaluated_model) for module in root.modules()}
        try:
            for root in modules_of(self.evaluated_model):
                root.eval()
            with torch.no_grad():
                for batch in batches:
                    for task in self.tasks:
                        means.add(task.run(self.evaluated_model, batch, batches.samples_in_batch)[1])
        finally:
            for module, mode in modes.items():
                module.training = mode
        metrics = self._with_total_loss(means.take(self.acc))
        self._call("on_evaluation_end")
        return metrics

    def stop(self) -> None:
        """Ends `fit` after this batch. Every process must call it at the same one."""
        self._is_stopped = True

    def save(self, directory: str | os.PathLike[str], **options: Any) -> Path:
        """`acc.save`, once the runner and its hooks have brought their running sums together."""
        self._training_means.share(self.acc)
        self._call("on_save")
        return self.acc.save(directory, **options)

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "epoch": self.epoch,
            "history": self.history,
            "means": self._training_means.shared,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates, self.epoch, self.history = state["updates"], state["epoch"], state["history"]
        self._training_means = Means()
        self._training_means.shared = state["means"]

    def _is_over(self) -> bool:
        return self._is_stopped or self.acc.should_stop or self.updates >= (self._max_steps or self.updates + 1)

    def _record(self) -> None:
        if self.updates == (self.history[-1]["step"] if self.history else 0):
            return
        record = {
            "step": self.updates,
            "epoch": self.epoch,
            **self._with_total_loss(self._training_means.take(self.acc)),
        }
        if self._val_loader is not None:
            record |= {f"val_{name}": value for name, value in self.evaluate(self._val_loader).items()}
        self.history.append(record)
        for task in self.tasks:
            task.advance_plateau_schedulers(record)
        self._call("on_record", record)

    def _with_total_loss(self, metrics: dict[str, float]) -> dict[str, float]:
        losses = [metrics[name] for task in self.tasks if (name := f"{task.prefix}loss") in metrics]
        return {"loss": sum(losses), **metrics} if losses else metrics

    def _advance_schedulers(self, interval: str) -> None:
        for task in self.tasks if interval == self._scheduler_interval else ():
            task.advance_schedulers()

    def _call(self, event: str, *arguments: Any) -> None:
        for hook in sorted(self._hooks, key=lambda hook: hook.priority):
            getattr(hook, event)(self, *arguments)

    def _set_up(self, loader: Any, *, train: bool) -> Any:
        if hasattr(type(loader), "is_filler"):  # the script has done so, to learn its length
            return loader
        if (id(loader), train) not in self._loaders:
            self._loaders[id(loader), train] = loader, self.acc.set_up_loader(loader, train=train)
        return self._loaders[id(loader), train][1]

    def _register(self, name: str, owner: object) -> None:
        for number in itertools.count(1):
            with suppress(AccelError):  # the name is taken, by another hook of its class or an earlier runner
                return self.acc.register(name if number == 1 else f"{name}-{number}", owner)
