"""Sets up what a script prepares, and turns `accumulate` and `backward` into accel's windows."""

import gc
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from accelerate.state import GradientState
from torch import Tensor, nn

from accel.accelerate.loader import Loop, PreparedLoader
from accel.accelerate.prepared import PreparedOptimizer, PreparedScheduler
from accel.accelerator import Accelerator
from accel.errors import AccelError, ConfigError
from accel.introspection import learning_rates, length_of

_SIZE_KEYS = {"accumulation_steps", "global_batch_size", "batches_per_update"}


class Training:
    """Each optimizer is an update group of its own, as Accelerate steps each by itself.

    Attributes:
        steps: The script's `gradient_accumulation_steps`.
        is_by_hand: Whether the script ends its windows by itself, as it has called `backward` and never `accumulate`.
        parts_of_batch: How many of accel's batches make one of the script's, under `split_batches`.
        has_changed_size: Whether a load has given updates another size than the script's.
    """

    def __init__(self, acc: Accelerator, reopen: Callable[[], Accelerator]) -> None:
        self.acc, self._reopen, self._flags = acc, reopen, GradientState()
        self.models: list[nn.Module] = []
        self.optimizers: list[PreparedOptimizer] = []
        self.schedulers: list[PreparedScheduler] = []
        self.loaders: weakref.WeakValueDictionary[int, PreparedLoader] = weakref.WeakValueDictionary()
        self.loops: list[Loop] = []
        self.steps, self.micro_batches, self.parts_of_batch = 1, 0, 1
        self.is_by_hand = self.has_changed_size = self._has_accumulated = self._is_ready = False
        self._driving: Loop | None = None  # the loop of the latest backward, if it drove that
        self._freed: weakref.WeakSet[PreparedOptimizer] | None = None  # from `free` until the next accelerator
        self._accumulates_until: float = 0  # the count of backward passes that `accumulate` has covered
        self._waiting_models: list[nn.Module] = []
        self._open_window: tuple[Loop | None, tuple[float, ...]] = None, ()  # its loop, and its latest backward's rates

    # Setting up

    def set_steps(self, steps: int, *, is_by_hand: bool = False) -> None:
        """accel's own keys for the size of an update go before the script's."""
        self.steps, self.is_by_hand, self._is_ready = steps, is_by_hand, False
        if not self.has_size_key():
            self.acc.accumulation_steps = 1 if is_by_hand else steps

    def has_size_key(self) -> bool:
        return not _SIZE_KEYS.isdisjoint(self.acc.config.model_fields_set)

    def add_model(self, model: nn.Module) -> None:
        if model not in self.models:
            self._start_anew_if_freed()
            self.models.append(model)
            self._waiting_models.append(model)

    def add_scheduler(self, scheduler: PreparedScheduler) -> None:
        self.schedulers.append(scheduler)
        self._is_ready = False

    def set_up(self, *, leaves_loose: bool = True) -> None:
        """With `leaves_loose`, an optimizer whose parameters are in no model waits for that to be prepared."""
        self._is_ready = False
        for optimizer in (optimizer for optimizer in self.optimizers if optimizer.acc is None):
            held = {param for param_group in optimizer.param_groups for param in param_group["params"]}
            models = [model for model in self.models if not held.isdisjoint(model.parameters())]
            if models or not leaves_loose:
                self.acc.set_up(models or nn.Module(), optimizer.optimizer, pace_schedulers=False)
                optimizer.acc, optimizer.around_step = self.acc, self._stepping
                self._waiting_models = [model for model in self._waiting_models if model not in models]
        while self._waiting_models:
            self.acc.set_up(self._waiting_models.pop(0))

    def get_ready(self) -> None:
        """Settles what depends on all that is prepared."""
        if not self._is_ready:
            self.set_up(leaves_loose=False)
            for scheduler in self.schedulers:
                scheduler.stride.pace = self._find_pace(scheduler) if scheduler.step_with_optimizer else 1
            self._is_ready = True

    def _find_pace(self, scheduler: PreparedScheduler) -> float:
        """Accelerate's is the process count. Where a key of accel's holds the update's size, it holds the pace too."""
        acc, steps = self.acc, 1 if self.is_by_hand else self.steps
        width = acc.batches_per_update / steps
        if acc.accumulation_steps == steps or not scheduler.may_be_stretched:
            return width / self.parts_of_batch
        length = length_of(scheduler.scheduler)
        for loader in filter(PreparedLoader.has_length, self.loaders.values()):
            epochs = -(-len(loader.base_dataloader) // steps), -(-len(loader.share) // steps) * acc.data_size
            if length and loader.is_length_read and any(length % epoch == 0 for epoch in epochs):
                raise ConfigError(
                    f"An update has {acc.accumulation_steps} micro-batch(es), and the script has made its schedule for "
                    f"epochs with {steps}. Give the script gradient_accumulation_steps={acc.accumulation_steps}."
                )
        return acc.data_size / self.parts_of_batch

    def free(self, objects: Sequence[object]) -> None:
        """Lets go of all that is prepared, at once if the script has, and else when it prepares another model."""
        self._freed, self.optimizers, self.schedulers = weakref.WeakSet(self.optimizers), [], []
        is_given_up = any(isinstance(given, nn.Module | PreparedOptimizer) for given in objects)
        gc.collect()
        if is_given_up or not (self._freed or self.loops):
            self._start_anew_if_freed()
        else:
            self.optimizers = [*self._freed]

    def _start_anew_if_freed(self) -> None:
        freed, self._freed = self._freed, None
        if freed is not None and self.models:
            for optimizer in freed:
                optimizer.acc = None
            self.acc.close()
            self.acc, self.models, self.has_changed_size = self._reopen(), [], False
            self.optimizers = [optimizer for optimizer in self.optimizers if optimizer not in freed]
            self.set_steps(self.steps, is_by_hand=self.is_by_hand)

    # An update

    @contextmanager
    def accumulating(self, models: Sequence[nn.Module]) -> Iterator[None]:
        self.end_micro_batch()
        if self.is_by_hand:
            self.set_steps(self.steps)
        self._has_accumulated, first = True, self.micro_batches
        self._choose_driver()
        self._set_sync(models)
        self._accumulates_until = math.inf
        try:
            yield
        finally:
            self._accumulates_until = self.micro_batches + (self.micro_batches == first)  # a backward may follow it

    def backward(self, loss: Tensor, options: dict[str, Any]) -> None:
        if self._has_accumulated and self.micro_batches >= self._accumulates_until and self._flags.sync_gradients:
            self._has_accumulated = bool(self._awaiting_step())  # or else a loop of another kind has begun
        if not self._has_accumulated:
            if self.steps > 1 and not self.is_by_hand:
                self.set_steps(self.steps, is_by_hand=True)
            self.end_micro_batch()
            self._choose_driver()
            self._set_sync(())
        self._count_backward()
        self._check_rates_hold()
        if self.is_by_hand:
            loss = loss / self.steps
        if options.keys() - {"retain_graph", "create_graph"}:
            loss.backward(**options)
        else:  # with no driver the script may have weighed its losses by itself, for DDP's plain mean
            weight = None if self._has_accumulated or self._driving else 1.0
            self.acc.backward_step(loss, weight=weight, reduction="batch", all_groups=True, **options)

    def _check_rates_hold(self) -> None:
        """A schedule that goes by batches would depend on the process count, where accel adds micro-batches."""
        if self.acc.accumulation_steps == (1 if self.is_by_hand else self.steps):
            return
        rates = learning_rates(self.optimizers)
        loop, earlier = self._open_window
        self._open_window = None if self._flags.sync_gradients else self._driving, rates
        if loop is not None and loop is self._driving and len(rates) == len(earlier) and rates != earlier:
            raise AccelError(
                f"An update has {self.acc.accumulation_steps} micro-batches, and the learning rate has changed between "
                "two of them, so the schedule would depend on the process count. Pass the scheduler to prepare(), or "
                "change the rate only if accelerator.sync_gradients."
            )

    def _count_backward(self) -> None:
        for loop in self.loops:
            if loop.fetched:
                loop.fetched, loop.is_trained_on, loop.loader.resumed_at = 0, True, None
        for optimizer in self.optimizers:
            optimizer.has_new_backward = True
        self.micro_batches += 1

    @contextmanager
    def _stepping(self, optimizer: PreparedOptimizer) -> Iterator[None]:
        """A plain `loss.backward()` shows only here, as gradients that no `backward` of this class has made."""
        is_plain = not optimizer.has_new_backward and self.acc.window(optimizer.optimizer).awaits_step
        if is_plain and (self.steps > 1 or self.has_size_key() or self.has_changed_size):
            raise AccelError(
                "The script calls loss.backward(), which does not say how the loss counts in an update of several "
                "batches. Call accelerator.backward(loss) in its place, and do not divide the loss."
            )
        yield
        if is_plain:
            self._choose_driver()
            self._count_backward()
        optimizer.stepped_at, optimizer.has_new_backward = self.micro_batches, False

    def end_micro_batch(self) -> None:
        """For a script that steps only `if accelerator.sync_gradients:`. Inside a window, a step changes no weight."""
        if self.acc.accumulation_steps == 1 or not (awaiting := self._awaiting_step()):
            return
        has_stepped = any(own.stepped_at == self.micro_batches for own in self.optimizers)
        if has_stepped and any(own.stepped_at == self.micro_batches - 1 for own in awaiting):
            raise AccelError(
                "A backward has reached an optimizer's parameters after its step, as a GAN's does. Under accumulation "
                "that gradient would join its next update. Use gradient_accumulation_steps=1, with larger batches."
            )
        for optimizer in () if self._flags.sync_gradients else awaiting:
            if not self.acc.window(optimizer.optimizer).is_last:
                optimizer.optimizer.step()

    def _awaiting_step(self) -> list[PreparedOptimizer]:
        return [own for own in self.optimizers if own.acc and self.acc.window(own.optimizer).awaits_step]

    def is_between_epochs(self) -> bool:
        return self._driving is not None and self._driving not in self.loops

    def _choose_driver(self) -> None:
        """The loop that has just given a batch, so that its fillers count for nothing and its end ends the window."""
        self.get_ready()
        if self._driving is not None and self._driving.fetched and self._driving in self.loops:
            return
        fresh = sorted((loop for loop in self.loops if loop.fetched), key=lambda loop: not loop.loader.has_driven)
        if not fresh:
            self._driving = None if self.is_between_epochs() else self._driving
            return
        loop = fresh[0]
        if not (loop.is_trained_on or self._has_accumulated):
            if loop.repeats not in (0, loop.loader.resumed_at):
                raise AccelError(
                    f"After load_state(), the script has passed over {loop.repeats} batch(es), where the saved run had "
                    f"done {loop.loader.resumed_at}. Call accelerator.skip_first_batches(loader, n) in its place."
                )
            loop.fetches_ahead = loop.fetched > 1
        self._driving = None if loop.fetches_ahead else loop
        if self._driving is not None:
            loop.loader.share.drive()
            loop.loader.has_driven = True
            self._is_ready = False  # global_batch_size goes by its batch size
            self.get_ready()

    def _set_sync(self, models: Sequence[nn.Module]) -> None:
        optimizers = self.optimizers
        if len(optimizers) > 1 and models and self.acc.accumulation_steps > 1:
            held = {param for model in models for param in model.parameters()}
            optimizers = [own for own in optimizers if own.param_groups[0]["params"][0] in held] or optimizers
        windows = [self.acc.window(own.optimizer) for own in optimizers]
        # An idle optimizer's window stands still, and one that the script never steps stays at its end.
        in_use = [window for window in windows if not window.awaits_step] or windows
        self._flags.sync_gradients = not in_use or any(window.is_last for window in in_use)
