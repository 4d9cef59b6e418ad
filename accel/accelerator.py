"""The interface. A backend subclasses it to say which runtime it opens."""

import atexit
import logging
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import host_memory, other_names, weights
from accel.backends.base.runtime import DistributedRuntime
from accel.backends.base.subclasses import unflattened
from accel.backends.exact.kernels import KernelSettings
from accel.checkpoint import Checkpointer, LoadedKeys, Place, Registry, Rescue, RunState, SaveCall, Stateful
from accel.comm import metrics
from accel.comm.rendezvous import with_local_rank
from accel.comm.topology import Topology, check_clash, find_topology
from accel.config import Config, ConfigSource, read_settings
from accel.data import BatchState, Loader
from accel.data.loader import to_device
from accel.errors import AccelError, ConfigError, by_rank, differ
from accel.model import empty
from accel.model.buffers import Buffers
from accel.randomness import Randomness
from accel.run_settings import RunSettings
from accel.signals import StopRequest
from accel.tensors import copy_to_cpu, map_tensors
from accel.tools.record import Recorder
from accel.tracking import Clock, Hyperparameters, Job, Trackers, step_of
from accel.train import BackwardCall, Step, UpdateGroups, WindowState

__all__ = ["Accelerator", "Loader", "Models", "Optimizers", "Place", "Scheduler", "Schedulers", "Step"]


class Scheduler(Protocol):
    """A learning-rate scheduler: one of torch's, or anything else that has a `step`."""

    def step(self, *args: Any, **kwargs: Any) -> object: ...


Models = nn.Module | Sequence[nn.Module]
Optimizers = Optimizer | Sequence[Optimizer]
Schedulers = Scheduler | Sequence[Scheduler]

T = TypeVar("T")
M = TypeVar("M", bound=Models)
O = TypeVar("O", bound=Optimizers | None)  # noqa: E741
S = TypeVar("S", bound=Schedulers | None)


class _Base(ABC):  # noqa: B024
    """Apart from `Accelerator`, whose signature would else be that of this `__new__`."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if cls is Accelerator:
            raise other_names.for_constructor()
        return super().__new__(cls)


class Accelerator(_Base):
    """Runs one training script on a backend. Make one with `accel.get_accelerator`.

    One pass through the loop's body is a *micro-batch*, and the micro-batches of one update are a *window*. A
    backend's class can also be built directly, with the arguments below.

    Args:
        cfg: The config, in any form that `get_accelerator` takes.
        logger: Gets the start line, and a line for each update that is skipped.
        rank: This process's number in the job. By default it comes from the launcher, as do the next two.
        local_rank: This process's number on its host.
        world_size: The number of processes.

    Attributes:
        backend: The backend's name, such as `ddp`.

    Example:
        >>> acc = accel.get_accelerator({"backend": "auto", "global_batch_size": 256})
        >>> model, optimizer, scheduler = acc.set_up(model, optimizer, scheduler)
        >>> for x, y in acc.set_up_loader(loader):
        ...     F.cross_entropy(model(x), y).backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        ...     scheduler.step()
    """

    backend: ClassVar[str]
    _processes_to_check: ClassVar[int] = 2  # where they share the CPU: enough that there is something to reduce

    def __init__(
        self,
        cfg: ConfigSource = None,
        logger: logging.Logger | None = None,
        *,
        rank: int | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._settings = read_settings(cfg)
        self._logger = logger
        self._ranks_in_use = False
        self.check_available()
        self._start(find_topology(rank, local_rank, world_size))
        atexit.register(_close_if_alive, weakref.ref(self))

    # The four methods

    def set_up(
        self,
        model: M,
        optimizer: O = None,  # type: ignore[assignment]
        lr_scheduler: S = None,  # type: ignore[assignment]
        local_rank: int | None = None,
        world_size: int | None = None,
        rank: int | None = None,
        *,
        pace_schedulers: bool = True,
    ) -> tuple[M, O, S]:
        """Puts a model on the device with rank 0's weights, in the config's precision. Every process must call it.

        One call makes one *update group*, which has one window, one gradient norm and one decision to skip. Call it
        again for an independent one, such as a GAN's second, and then name each by its optimizer in other calls.

        Args:
            model: A module, or a list of them. It must not be wrapped in DDP. Parameters from `init_empty` get their
                memory here, and stay empty.
            optimizer: An optimizer, or a list of them. With none, accel steps nothing until a later call gives it one.
            lr_scheduler: A scheduler, or a list of them. Its `step()` then advances only once per update.
            local_rank: This process's number on its host. Like the next two, it is only for a process that no launcher
                started, and that gave `get_accelerator` no ranks.
            world_size: The number of processes.
            rank: This process's number in the job.
            pace_schedulers: With False, every `step()` of these optimizers' schedulers goes through, as in PyTorch.

        Returns:
            The very three objects that it was given, so there is nothing to unwrap.

        Raises:
            AccelError: An argument is of the wrong kind, the optimizer is already set up, the processes' models
                differ, or a rank clashes with the one in use.

        Example:
            >>> model, optimizer, scheduler = acc.set_up(model, optimizer, scheduler)
        """
        empty.check_not_building("set_up()")
        self._settle_ranks("set_up()", rank=rank, local_rank=local_rank, world_size=world_size)
        with self._comm.survival.needing_all(changes_state=True), self._sparing_memory():
            given = _as_list(model), _as_list(optimizer), _as_list(lr_scheduler)
            self._update_groups.set_up(*given, pace_schedulers=pace_schedulers)
            self._randomness.seed_per_rank()
        return model, optimizer, lr_scheduler

    def backward_step(
        self,
        loss: Tensor,
        optimizer: Optimizers | None = None,
        *,
        weight: float | Tensor | None = None,
        retain_graph: bool = False,
        reduction: Literal["mean", "sum", "batch"] | None = None,
        create_graph: bool = False,
        all_groups: bool = False,
    ) -> None:
        """Is `loss.backward()` for one update group, with arguments that say what the loss is a mean over.

        `.grad` is None inside a window, and final after a backward in its last micro-batch, which every process must
        make or skip. It leaves no gradient on parameters outside the group.

        An update's gradient is sum(weight * gradient) / sum(weight), over all micro-batches of all processes. So do
        not divide the loss by the accumulation steps, or scale it. Several calls in one micro-batch add up. If
        backward raises, the update so far is dropped, and the script may catch the exception and go on.

        Args:
            loss: One number, which is a mean over `weight` things, or a sum.
            optimizer: Says which update group is meant, if there are several.
            weight: What the loss is a mean over. By default that is a cross-entropy's own total, such as its tokens,
                or the tensor that a sum is divided by; and else the samples in the training loader's batch, or 1 with
                no loader. At 0 the batch is left out, even if its loss is NaN. A tensor on a GPU adds no wait.
            retain_graph: Keeps the graph for another backward, as in `Tensor.backward`.
            reduction: `sum` says that the loss is a sum, which has no `weight`. The update's gradient is then the sum
                over all micro-batches of all processes, with fillers left out. By default a loss is a sum if its graph
                shows a `reduction="sum"`, and else a mean. `batch` is for a loss that was written for DDP: a mean is
                weighed as usual, and a sum is averaged over the update's batches.
            create_graph: Gives the gradients a graph, on one process with no accumulation or loss scale.
            all_groups: With True, it is for all that the loss reaches, as `loss.backward()` is.

        Raises:
            AccelError: The loss is not one number with a graph, the weight is negative, or the processes
                disagree.

        Example:
            >>> acc.backward_step(model(**batch).loss)
            >>> acc.backward_step(errors[mask].mean(), weight=mask.sum())
        """
        call = BackwardCall(loss, weight, reduction, retain_graph or create_graph, create_graph, None, not all_groups)
        self._update_groups.backward(optimizer, call)

    def optimizer_step(
        self, optimizer: Optimizers | None = None, model: Models | None = None, grad_norm: float | None = None
    ) -> Step:
        """Ends the micro-batch, and updates the weights if the window is full or the loader has run out.

        An update checks the gradients for inf and NaN, clips them, steps all the group's optimizers, and clears them.
        After `set_up`, `optimizer.step()` does the same for that one optimizer, and leaves the gradients.

        Args:
            optimizer: Says which update group is meant, if there are several.
            model: Not used. It is there for scripts that pass it.
            grad_norm: Overrides the config's `clip_grad_norm` for this update. Zero or less is off.

        Returns:
            A `Step`, which is true if the weights changed, and has the window's loss and gradient norm.

        Raises:
            AccelError: No backward came first, the processes disagree, or a gradient is not finite where
                `on_nonfinite` or `max_skipped_steps` makes that an error.

        Example:
            >>> if step := acc.optimizer_step():
            ...     print(step.index, step.loss.item())
        """
        return self._update_groups.optimizer_step(optimizer, None if grad_norm is None else float(grad_norm))

    def broadcast(self, value: T, src: int = 0) -> T:
        """Gives every process the value of one. Every process must call it.

        Args:
            value: A module or a tensor, which is overwritten in place, or any other object that pickles.
            src: The rank whose value all get.

        Returns:
            The value of rank `src`.

        Raises:
            AccelError: There is no such rank, the value does not pickle, or a process made another call or none.

        Example:
            >>> run_name = acc.broadcast(time.strftime("%H-%M-%S"))
        """
        self._update_groups.before_collective()
        result = self._comm.broadcast("broadcast()", value, src)
        self._comm.survival.note_answer()
        return result

    # The rest of an update

    def backward_joint(
        self,
        forward: Callable[[T], object],
        batch: T,
        loss_fn: Callable[..., Tensor],
        optimizer: Optimizers | None = None,
    ) -> None:
        """Trains on one loss over all of an update's samples, such as a contrastive one, in place of `backward_step`.

        The gradient is that of one process with the whole batch, in the memory of one micro-batch, on any split. For
        that each forward runs twice, with the same random draws. `optimizer_step` follows as usual, and has the loss.

        Args:
            forward: `forward(batch)` returns a tensor with a row for each sample, or a tuple or dict of those.
            batch: This micro-batch, which is held until the window's last.
            loss_fn: Gets those tensors, joined over all micro-batches and processes in the loader's order, as its
                arguments, or if it takes only one, in their tuple or dict. It may use parameters of its own.
            optimizer: Says which update group is meant, if there are several.

        Raises:
            AccelError: A tensor has no rows, a forward's second run differs, or the update has another loss too.

        Example:
            >>> acc.backward_joint(lambda batch: model(*batch), (images, texts), clip_loss)
            >>> acc.optimizer_step()
        """
        self._update_groups.backward_joint(forward, batch, loss_fn, optimizer, self._randomness)

    def skip_batch(self, optimizer: Optimizers | None = None) -> None:
        """Leaves this process's batch out, in place of `backward_step`. `optimizer_step` follows as usual.

        Any processes may call it, where a `continue` would put them out of step with the rest. If a loader's batch has
        had a `backward_step`, or one that raised, the whole update is skipped, on all processes.

        Args:
            optimizer: Says which update group is meant, if there are several.

        Raises:
            AccelError: Only some processes call it, and the model has synced BatchNorm, which needs them all.

        Example:
            >>> try:
            ...     acc.backward_step(F.cross_entropy(model(x), y))
            ... except ValueError:
            ...     acc.skip_batch()
            >>> acc.optimizer_step()
        """
        self._update_groups.skip_batch(optimizer)

    def retry_on_oom(self) -> AbstractContextManager[None]:
        """Goes around the body of a loop over a training loader, so that running out of memory costs only time.

        When any process runs out, all leave the block, and the loader gives the window again, with the same draws. It
        then runs with activation checkpointing, and if that is not enough, with its saved tensors in host memory, or
        on the CPU in a temporary file. The bits are those of a run that had the memory. Later updates run at full
        speed, unless it keeps happening.

        Returns:
            A context manager.

        Raises:
            AccelError: Nothing fits, or the update cannot run again. It says what took the memory, and is a
                `torch.OutOfMemoryError` too.

        Example:
            >>> for x, y in loader:
            ...     with acc.retry_on_oom():
            ...         F.cross_entropy(model(x), y).backward()
            ...         acc.optimizer_step()
        """
        return self._update_groups.memory_retry

    def finish_gradients(self, optimizer: Optimizers | None = None) -> bool:
        """Says whether `.grad` is final, as it is after a backward in the window's last micro-batch.

        Call it between the backward and the step, on every process. The config's clipping still comes afterwards.

        Args:
            optimizer: Says which update group is meant, if there are several.

        Returns:
            Whether `.grad` is now final: summed over the window and the processes, unscaled and normalised.

        Raises:
            AccelError: No backward came first.

        Example:
            >>> if acc.finish_gradients():
            ...     model.head.weight.grad.mul_(0.1)
        """
        return self._update_groups.find(optimizer, "finish_gradients()").finish_gradients()

    def window(self, optimizer: Optimizers | None = None) -> WindowState:
        """Says where an update group stands, for a library that wraps the loop's calls. It sends nothing.

        Args:
            optimizer: Says which update group is meant, if there are several.

        Returns:
            A `WindowState`.
        """
        return self._update_groups.find(optimizer, "window()").describe()

    def loss_scale_state(self, optimizer: Optimizers | None = None) -> dict[str, Any]:
        """The loss scale of fp16, for a script or a library that writes its own checkpoints. `save` does not need it.

        Args:
            optimizer: Says which update group is meant, if there are several.

        Returns:
            What the `state_dict` of torch's `GradScaler` has. In other precisions the scale is 1.
        """
        return self._update_groups.find(optimizer, "loss_scale_state()").loss_scale.as_grad_scaler()

    def load_loss_scale_state(self, state: Mapping[str, Any], optimizer: Optimizers | None = None) -> None:
        """Has a dynamic loss scale go on from a saved one, within the config's bounds. Call it on every process.

        Args:
            state: From `loss_scale_state`, or from a `GradScaler`'s `state_dict`.
            optimizer: Says which update group is meant, if there are several.
        """
        self._update_groups.find(optimizer, "load_loss_scale_state()").loss_scale.load_grad_scaler(state)

    @property
    def accumulation_steps(self) -> int:
        """The micro-batches in a window. Setting it, between windows and on all processes, overrides the config."""
        return self._batch_state.accumulation_steps

    @accumulation_steps.setter
    def accumulation_steps(self, steps: int) -> None:
        self._batch_state.set_accumulation_steps(steps)

    @property
    def batches_per_update(self) -> int:
        """The training loader's batches in an update, over all processes."""
        return self._batch_state.known_sharding().per_update

    def no_sync(self) -> AbstractContextManager[None]:
        """Keeps the gradients of a `with` block's backward passes on this process, and out of sight.

        It is for a script that accumulates by itself, which else sums over the processes in every backward. On `fsdp`
        each pass still does, since only shards of the gradients are kept.

        Returns:
            A context manager. The first backward after it makes all the gradients final.

        Example:
            >>> with acc.no_sync():
            ...     (first_loss / 2).backward()
            >>> (second_loss / 2).backward()
        """
        return self._update_groups.no_sync()

    def flush(self, optimizer: Optimizers | None = None) -> Step:
        """Makes an update from a window that is only part-filled, as at the end of a loop with no loader.

        Args:
            optimizer: Says which update group is meant. By default it is all of them, in turn.

        Returns:
            The `Step` of the last update group. It is false if that window was empty.

        Raises:
            AccelError: As for `optimizer_step`.
        """
        if optimizer is None and self._update_groups.groups:
            return [group.flush() for group in self._update_groups.groups][-1]
        return self._update_groups.find(optimizer, "flush()").flush()

    def autocast(self) -> AbstractContextManager[object]:
        """Gives a model's other methods the precision that `model(...)` has by itself.

        Returns:
            A context manager, which does nothing in fp32.

        Example:
            >>> with acc.autocast():
            ...     features = model.encode(x)
        """
        return self._precision.autocast()

    # Data

    def set_up_loader(
        self, loader: Iterable[T], *, train: bool = True, drives: bool | None = True, sharded: bool | None = None
    ) -> Loader[T]:
        """Deals a loader's batches out to the processes in turn, on the device. Every process must call it.

        Args:
            loader: A `DataLoader`, or any other iterable of batches, built alike on every process.
            train: With True, a process that has no batch left gets a filler with a weight of 0. With False, every
                sample is seen exactly once, and no collective may be called inside the loop.
            drives: Whether its batches give the default weight, and its last batch ends the window. Pass False for a
                loader that is read beside the main one. None is for a library that cannot know what the loader is
                for: it drives a loop once `loader.drive()` is called there, and its fillers are the caller's concern.
            sharded: True if the loader already gives each process data of its own. False turns off the check that
                all processes' datasets and streams are alike. By default a sampler's `num_replicas` decides.

        Returns:
            This process's share, with the wrapped loader's attributes.

        Raises:
            AccelError: The loader is empty or already set up, or it or its dataset differs between processes.
            ConfigError: `global_batch_size` is no multiple of its batch size.

        Example:
            >>> val_loader = acc.set_up_loader(DataLoader(val_set, batch_size=64), train=False)
        """
        self._settle_ranks("set_up_loader()")
        earlier_sharding = self._batch_state.sharding
        share = Loader(
            loader,
            self._runtime,
            self._comm,
            self._batch_state,
            self._randomness,
            train=train,
            drives=drives,
            sharded=sharded,
            handles_signals=self.config.handle_signals is not False,
        )
        if (
            self.is_main and self._batch_state.sharding != earlier_sharding
        ):  # the start line could not know the batch size
            for clause in self._describe_fillers():
                self._log(f"accel: {clause}")
        return share

    def to_device(self, batch: T) -> T:
        """Moves a batch that does not come from a loader that is set up.

        Args:
            batch: A tensor, or tuples, lists, dicts and dataclasses that hold tensors.

        Returns:
            The batch in the same containers, with its tensors on `device`.
        """
        return to_device(batch, self._runtime)

    # Between processes

    @overload
    def reduce(self, value: Tensor, op: str = ..., *, weight: float | Tensor | None = ...) -> Tensor: ...
    @overload
    def reduce(self, value: float, op: str = ..., *, weight: float | Tensor | None = ...) -> float: ...
    @overload
    def reduce(self, value: Mapping[T, Any], op: str = ..., *, weight: float | Tensor | None = ...) -> dict[T, Any]: ...
    def reduce(self, value: object, op: str = "mean", *, weight: float | Tensor | None = None) -> object:
        """Combines a metric over the processes. Every process must call it.

        It passes through the host, and carries no gradient.

        Args:
            value: A number, a tensor, or a dict of them, with the same keys and shapes on every process.
            op: `sum`, `mean`, `min` or `max`.
            weight: For `sum` and `mean`, this process's weight, such as its sample count. At 0 it is left out.

        Returns:
            The result, in the form of `value`, and the same on every process.

        Raises:
            AccelError: The op is unknown, the values do not match, or a process made another call or none.

        Example:
            >>> accuracy = acc.reduce(correct / seen, "mean", weight=seen)
        """
        self._update_groups.before_collective()
        result = metrics.reduce(self._comm, value, op, weight)
        self._comm.survival.note_answer()
        return metrics.as_unknown(result) if self.has_lost_process else result

    @overload
    def gather(self, value: Tensor, *, grad: bool = ...) -> Tensor: ...
    @overload
    def gather(self, value: list[T], *, grad: bool = ...) -> list[T]: ...
    @overload
    def gather(self, value: object, *, grad: bool = ...) -> Any: ...
    def gather(self, value: object, *, grad: bool = False) -> Any:
        """Joins every process's results, in rank order. Every process must call it.

        By default it passes through the host, and carries no gradient. For an evaluation loop's results in the loader's
        order, use that loader's `gather`.

        Args:
            value: A tensor or a list of any length, a dict or tuple of those, or any other object that pickles.
            grad: True is for a loss over all processes' samples. It takes a tensor with a row for each sample, or a
                tuple, list or dict of those, stays on the device, carries gradients, and leaves fillers out.

        Returns:
            Tensors joined along their first axis and lists end to end, in the structure of `value`. Other objects
            come as a list with one for each process.

        Raises:
            AccelError: The values' structures or other axes differ, or a process made another call or none.

        Example:
            >>> images, texts = acc.gather(model(images, texts), grad=True)
            >>> acc.backward_step(clip_loss(images, texts))
        """
        self._update_groups.before_collective()
        result = self._update_groups.gather(value) if grad else metrics.gather(self._comm, value)
        self._comm.survival.note_answer()
        return result

    def barrier(self, timeout: float | None = None) -> None:
        """Waits until every process has called it.

        Args:
            timeout: Seconds to wait, in place of the config's `timeout`.

        Raises:
            AccelError: A process made another call, or none in time. The message names it.
        """
        if timeout is None:
            self._update_groups.before_collective()
        self._comm.barrier("barrier()", timeout)

    @contextmanager
    def main_first(self, timeout: float | None = None) -> Iterator[None]:
        """Runs a `with` block on rank 0, and then on the other processes: to fill a cache, say.

        Args:
            timeout: Seconds to wait for the block, in place of the config's `timeout`.

        Raises:
            AccelError: A process made another call, or did not finish in time.

        Example:
            >>> with acc.main_first():
            ...     dataset = download_and_tokenise()
        """
        if not self.is_main:
            self._comm.barrier("main_first()", timeout)
        yield
        if self.is_main:
            self._comm.barrier("main_first()", timeout)
        self._comm.barrier("the end of main_first()", timeout)

    def state_dict(self, model_or_optimizer: nn.Module | Optimizer) -> dict[str, Any]:
        """Copies a model's or an optimizer's whole state to the CPU, also on `fsdp`. Every process must call it.

        First it makes the processes' buffers alike, and checks that their weights are.

        Args:
            model_or_optimizer: One that has been set up.

        Returns:
            Its `state_dict`, which loads into a plain model or optimizer.

        Raises:
            AccelError: The weights are still empty or have drifted apart, or a process made another call or none.

        Example:
            >>> weights = acc.state_dict(model)
            >>> if acc.is_main:
            ...     torch.save(weights, "model.pt")
        """
        sharding = self._runtime.accel_sharding
        with self._comm.survival.needing_all():
            if isinstance(model_or_optimizer, nn.Module):
                self._update_groups.check_filled("state_dict()", [model_or_optimizer])
            self._update_groups.align_replicas("state_dict()")
            if isinstance(model_or_optimizer, nn.Module):
                own = model_or_optimizer.state_dict(keep_vars=True)
            else:
                own = sharding.optimizer_state("state_dict()", model_or_optimizer)
            state: dict[str, Any] = map_tensors(
                lambda tensor: copy_to_cpu(sharding.full_tensor("state_dict()", tensor)), own
            )
        return state if isinstance(model_or_optimizer, nn.Module) else unflattened(state)

    # Logging

    def print(self, *values: object, **options: object) -> None:
        """Prints on the main process only.

        Args:
            *values: As for Python's `print`.
            **options: Its keywords, such as `end` and `file`.
        """
        if self.is_main:
            print(*values, **options)  # type: ignore[call-overload]

    def log(self, values: Mapping[str, object] | Hyperparameters, step: int | Step | None = None) -> None:
        """Sends the main process's metrics to the config's `trackers`, or if those are unset, to a new file.

        As training goes on, numbers and text wait neither for the device nor for a server, unless they go to a W&B run
        that the script has started. An image or a histogram waits for the device, and is encoded at once. If it is of
        a sharded tensor, every process must log it. A tracker that fails draws a warning, its rows are kept, and the
        run goes on.

        Args:
            values: By name: numbers, one-number tensors, text, PIL images, matplotlib figures, `accel.Image`,
                `accel.Histogram` and W&B's own objects, or dicts and lists of those. None is left out. Or in place of
                the dict, the run's `accel.Hyperparameters`.
            step: Where they go on the x-axis. By default, the updates applied so far. A `Step` stands for its `index`.

        Raises:
            AccelError: A value is none of those or could be several, a text is named like a secret, or `step` is not a
                whole number.

        Example:
            >>> acc.log(accel.Hyperparameters(args))
            >>> if step := acc.optimizer_step():
            ...     acc.log({"loss": step.loss, "lr": scheduler.get_last_lr()[0], "inputs": accel.Image(x)})
        """
        if isinstance(values, Hyperparameters):
            self._trackers.log_hyperparameters(values)
            return
        if not isinstance(values, Mapping):
            raise AccelError(
                f"log() takes a dict, such as {{'loss': step.loss}}, not a {type(values).__name__}. "
                "Give settings as acc.log(accel.Hyperparameters(config))."
            )
        argument, value = (given.index if isinstance(given, Step) else given for given in (step, values.get("step")))
        trackers = self.config.trackers
        job = Job(self._whole_for_log, takes_wandb_objects=trackers == {} or "wandb" in (trackers or ()))
        if self._comm.survival.has_answered_in_part or self._batch_state.lost_window is not None:
            return
        self._trackers.log({**values, "step": value}, step_of(argument, value), job)
        if self.is_main and (lifeline := self._comm.survival.lifeline) is not None:
            lifeline.pass_on(self._trackers.known_run_ids() or None)

    @overload
    def get_tracker(self, name: Literal["jsonl"]) -> Path: ...
    @overload
    def get_tracker(self, name: str) -> Any: ...
    def get_tracker(self, name: str) -> object:
        """Gives a tracker's own object, for what `log` does not do. It waits for the connection and the rows so far.

        Call it after `load`, which says what W&B or MLflow run goes on.

        Args:
            name: One of the config's `trackers`.

        Returns:
            For `tensorboard` a `SummaryWriter`, for `wandb` and `mlflow` their `Run`, and for `jsonl` the file's path.
            Other processes than the main one get an object that is false, and takes any call and does nothing. So
            does the main one with `trackers: false`, or with a warning, if the tracker has failed.

        Raises:
            AccelError: The config has no such tracker.

        Example:
            >>> acc.get_tracker("tensorboard").add_embedding(features)
        """
        names = ["jsonl"] if self.config.trackers is None else list(self.config.trackers)
        if names and name not in names:
            raise AccelError(
                f"get_tracker() got {name!r:.60}, and the run has only {', '.join(names)}. "
                "Name one of those, or add it to the config's trackers."
            )
        return self._trackers.get(name)

    def _whole_for_log(self, tensor: Tensor) -> Tensor:
        if not self._comm.is_shard(tensor):
            return tensor
        self._update_groups.before_collective()
        self._comm.barrier(f"log() of a sharded tensor of shape {tuple(tensor.shape)}")
        return self._runtime.accel_sharding.full_tensor("log()", tensor.detach())

    # Checkpoints

    def save(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int | None = None,
        extra: Mapping[str, Any] | None = None,
        blocking: bool = True,
        name: str | None = None,
        sharded: bool = False,
        frozen: bool = True,
        weights: Mapping[Tensor, Tensor] | None = None,
        alone: bool = False,
    ) -> Place:
        """Writes a new checkpoint of the whole run, which appears whole or not at all. Every process must call it.

        It holds everything that is set up or registered, the random generators and the loaders' positions. Inside a
        window, or after an exception, those are as the window began, so that a resume runs it again. After the death
        of a process, the others write it.

        Args:
            directory: Where the run's checkpoints go: a path, or an fsspec URL. Give each job its own. A
                numbered checkpoint stands for its directory.
            keep: How many of this run's newest numbered checkpoints stay. By default, all. Other runs' always do.
            extra: Rank 0's own values, which `load` returns: numbers, text, tensors, arrays, and containers of them.
            blocking: With False, it copies the state to host memory and writes in the background. On `fsdp` that needs
                `sharded`. The next `save`, `load` or `close` raises any failure.
            name: Writes `directory/name`, replacing this run's earlier one of that name, or moving another run's
                aside. `keep` leaves it alone.
            sharded: With True, each process writes its own shards, so all must see the same storage. By default
                everything passes through rank 0. Either kind loads on any backend and process count.
            frozen: With False, it leaves out the frozen parameters that the run has not changed, such as the base of
                a LoRA model. `load` leaves those as they are, and checks them by fingerprint: fill them first.
            weights: By parameter or buffer, what the weights file has in its place, such as its moving average.
                `load_weights` gives these, and `load` still resumes with the model's own.
            alone: With True, only the main process calls it, and must hold all the state. On resuming, the others
                get its Python and NumPy generators.

        Returns:
            The checkpoint's path.

        Raises:
            AccelError: On all processes, if the storage fails, a value cannot be stored, the weights are still
                empty, or the update that is under way cannot be run again. Earlier checkpoints stay.

        Example:
            >>> if step and step.index % 1000 == 0:
            ...     acc.save("runs/first", keep=3)
        """
        call = SaveCall(directory, keep, extra, blocking, name, sharded, frozen, weights)
        with self._sparing_memory():
            return self._rescue.save_alone(call) if alone else self._rescue.save(call)

    def load(self, directory_or_checkpoint: str | os.PathLike[str]) -> dict[str, Any] | None:
        """Resumes from the newest whole checkpoint, on any backend and process count. Every process must call it.

        Set up everything first, as the run that saved it did. That run's checkpoints then count as this one's. A
        damaged checkpoint is passed over with a warning. A rate, schedule or config key that the script has changed
        takes effect, and is reported. On another process count, updates keep their size unless the script sets one.

        Args:
            directory_or_checkpoint: The directory or URL that was given to `save`, or one checkpoint in it.

        Returns:
            The checkpoint's `extra`, as a dict that is true even if it is empty. None if the directory is new or empty.

        Raises:
            AccelError: The checkpoint does not fit what is set up, all are damaged, or the path has none and is no
                new run's directory: a misspelt snapshot, say, or another library's checkpoint.

        Example:
            >>> acc.load("runs/first")
            >>> for epoch in range(loader.epoch, epochs):
            ...     train_one_epoch()
        """
        with self._comm.survival.needing_all(changes_state=True), self._sparing_memory():
            extra = self._checkpointer.load(directory_or_checkpoint)
        empty.guard(self._update_groups.models)  # which takes the hooks off those that are filled now
        return extra

    def list_checkpoints(self, directory: str | os.PathLike[str]) -> list[Place]:
        """Lists a directory's checkpoints as rank 0 sees them, and verifies none. Every process must call it.

        Args:
            directory: The directory or URL that was given to `save`.

        Returns:
            Their absolute paths: numbered ones first, and of each kind the newest. A new directory has none.

        Raises:
            AccelError: The path is a file, or its storage fails.
        """
        with self._comm.survival.needing_all():
            return self._checkpointer.list_checkpoints(directory)

    def register(self, name: str, obj: Stateful, *, per_process: bool = True) -> None:
        """Adds an object to what `save` and `load` cover. After a `load`, it gets its saved state at once.

        Args:
            name: Its name in checkpoints.
            obj: Anything with `state_dict` and `load_state_dict`.
            per_process: Whether each process gets its own state back. States that differ then need the same process
                count. With False, all get rank 0's.

        Raises:
            AccelError: It lacks one of those methods, another object has that name, or its states that were loaded
                are those of another process count.
        """
        self._registry.add(name, obj, per_process=per_process)

    @property
    def should_stop(self) -> bool:
        """True on all processes from the same update on, once any has had SIGTERM, SIGINT or SIGUSR1.

        From its first read on, those signals no longer end the process, unless `handle_signals` is false. Nor does
        the death of another process: the update in flight is dropped, and this turns true.
        """
        self._stop_request.read()
        return self.stop_requested

    @property
    def stop_requested(self) -> bool:
        """`should_stop`, for a library's loop. Reading it does not change how signals are handled."""
        if self.has_lost_process:
            self._rescue.note_stop_read()
        return self._stop_request.is_agreed or self.has_lost_process

    @property
    def has_lost_process(self) -> bool:
        """Whether the cause of `should_stop` is a dead process. Nothing then trains, and only `save` is of use."""
        return self._comm.survival.has_lost

    def defer_signals(self) -> AbstractContextManager[None]:
        """Lets a library's loop see a signal in `stop_requested` and save, before that signal ends the script.

        It does nothing if `handle_signals` is set, or once the script has read `should_stop`.

        Returns:
            A context manager. If a signal came, it ends in `SystemExit`, or for Ctrl-C in `KeyboardInterrupt`.
        """
        return self._stop_request.postponing(lambda: self.has_lost_process)

    # Weights alone

    @contextmanager
    def init_empty(self) -> Iterator[None]:
        """Lets a `with` block build a model whose parameters take no memory. Its buffers are real.

        `set_up` then gives each process only its own part. Fill the model after that, with `load`, `load_weights` or
        `init_weights`. Until then a forward, a save or a `state_dict` is an error. What the constructor writes to
        parameters is noted, for `init_weights`.

        Returns:
            A context manager, inside which each new floating-point `nn.Parameter` is on the meta device.

        Example:
            >>> with acc.init_empty():
            ...     model = LlamaForCausalLM(config)
            >>> acc.set_up(model, torch.optim.AdamW(model.parameters()))
            >>> acc.load_weights(model, "Llama-3-8B")
        """
        with self._sparing_memory(), empty.building():
            yield

    def init_weights(self, model: nn.Module, fn: Callable[[nn.Module], object] | None = None) -> None:
        """Gives a model's empty parameters their first values, a module at a time. Every process must call it.

        Parameters that are filled already stay as they are. The numbers follow from rank 0's random generator, and are
        the same on every backend and process count.

        Args:
            model: A module from `init_empty`, or a part of one.
            fn: Is called with each module, as by `model.apply(fn)`, and sees whole tensors on the CPU. It has the last
                word, after the model's own initialisers and what its constructor wrote.

        Raises:
            AccelError: A parameter is left without values, or a write to it cannot be repeated. Or there is an `fn`,
                and the model was never empty.

        Example:
            >>> acc.load_weights(model, "bert-base-uncased", strict=False)
            >>> acc.init_weights(model)  # only the new head
        """
        with self._comm.survival.needing_all(changes_state=True), self._sparing_memory():
            weights.init_weights(self._runtime, self._update_groups, model, fn)

    def load_weights(self, model: nn.Module, path: str | os.PathLike[str], strict: bool = True) -> LoadedKeys:
        """Loads only weights into a model, running no code from the files. Every process must call it.

        Only rank 0 needs to see the files. Where all processes do, each reads only its own shards.

        Args:
            model: Any module, set up or not, and empty or not.
            path: A path or an fsspec URL of: a `save_pretrained` folder of transformers, diffusers or peft, or its
                index; a diffusers pipeline; a safetensors file; a `torch.save` file with a `state_dict`; or a
                checkpoint or a directory of them. The prefixes `module.` and `_orig_mod.` are taken off its keys, and
                those libraries' keys are matched as there.
            strict: Whether a missing or unexpected key is an error. No match at all always is.

        Returns:
            The `missing_keys`, which keep their values or stay empty, and the `unexpected_keys`, which were not used.

        Raises:
            AccelError: There are no weights at `path`; a file is missing, damaged or quantised, or holds NaN; or they
                do not fit the model or its adapter's config.
        """
        with self._comm.survival.needing_all(changes_state=True), self._sparing_memory():
            return weights.load_weights(self._runtime, self._update_groups, self._checkpointer, model, path, strict)

    def save_weights(self, model: nn.Module, path: str | os.PathLike[str]) -> None:
        """Writes a model's weights for other tools, a tensor at a time, from rank 0. Every process must call it.

        They replace earlier weights at `path` at once or not at all. A folder's other files stay.

        Args:
            model: Any module, set up or not.
            path: A path or an fsspec URL. One that ends in `.safetensors` becomes a file with the whole `state_dict`.
                Any other becomes a folder that `from_pretrained` opens, with the configs that `save_pretrained` writes.
                For a peft model that holds the adapter, and what the base's files would not restore.

        Raises:
            AccelError: On all processes, if the storage fails, the weights are still empty, safetensors cannot hold an
                entry, or `from_pretrained` would open another model from that folder.

        Example:
            >>> acc.save_weights(model, "tuned")
        """
        with self._comm.survival.needing_all(), self._sparing_memory():
            weights.save_weights(self._runtime, self._update_groups, model, path)

    # Where this process is

    @property
    def config(self) -> Config:
        """The settings in use, from all sources."""
        return self._settings.config

    @property
    def rank(self) -> int:
        """This process's number in the job, from 0."""
        return self._comm.rank

    @property
    def local_rank(self) -> int:
        """This process's number on its host, from 0."""
        return self._comm.topology.local_rank

    @property
    def world_size(self) -> int:
        """The number of processes in the job."""
        return self._comm.world_size

    @property
    def data_rank(self) -> int:
        """This process's place among those that see different batches. It is `rank`, but for `tensor_parallel`."""
        return self._comm.topology.data_rank

    @property
    def data_size(self) -> int:
        """How many different batches the job trains on at once. It is `world_size` over `tensor_parallel`."""
        return self._comm.topology.data_size

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which should do the printing and logging."""
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        """The device that this process trains on."""
        return self._runtime.device

    @property
    def precision(self) -> str:
        """What the keys `precision` and `opt_level` have come to on this device, such as `bf16`."""
        return self._precision.name

    @property
    def is_sharded(self) -> bool:
        """Whether each process holds only a part of the weights, so that `state_dict` is the way to them."""
        return self._comm.topology.is_sharded

    def peak_memory(self) -> int | None:
        """Returns the most bytes that this process has had in use on its device, or None if the device does not say."""
        return self._runtime.peak_memory()

    # What a backend supplies

    @abstractmethod
    def open_runtime(self, config: Config, ranks: Topology) -> DistributedRuntime:
        """Claims this process's device, and connects to the other processes. A backend defines it, and accel calls it.

        Args:
            config: The settings.
            ranks: This process's `rank`, `local_rank` and `world_size`.

        Returns:
            An instance of `accel.DistributedRuntime`, or of a subclass that overrides what its device does differently.

        Raises:
            BackendUnavailableError: The device cannot be used.
        """

    @classmethod
    def check_available(cls) -> None:
        """Checks, without claiming a device, that the backend can run here. A backend may override it.

        Raises:
            BackendUnavailableError: The backend cannot run here. The message names the cause and the fix.
        """
        return

    @classmethod
    def device_count(cls, config: Config) -> int | None:
        """Counts this host's devices, each of which gets a process by default. A backend may override it.

        Args:
            config: The settings, whose `device` may matter.

        Returns:
            The count, or None where processes share the CPU.
        """
        return None

    # Start and end

    def close(self) -> None:
        """Ends the accelerator, as leaving its `with` block or exiting does. A second call does nothing.

        It waits for a background save and the trackers, makes the optimizers and schedulers ordinary again, lets go of
        the models, and ends the process group if it started that.

        Raises:
            AccelError: A save with `blocking=False` has failed.
        """
        if not self._comm.is_closed:
            try:
                self._rescue.close(is_stopping=self._stop_request.is_agreed)
                self._trackers.close()
                if self._recorder is not None:
                    self._recorder.close()
                with self._comm.working("close()"):  # on fsdp the others wait for this process
                    self._checkpointer.wait()
                self._update_groups.check_schedules()
            finally:
                self._update_groups.close()
                self._registry.clear()
                self._stop_request.close()
                self._randomness.close()
                self._kernel_settings.close()
                self._runtime.close()

    if not TYPE_CHECKING:  # or any name would pass

        def __getattr__(self, name: str) -> object:
            other_names.check_attribute(name)
            return object.__getattribute__(self, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, topology: Topology) -> None:
        self._runtime = runtime = self.open_runtime(self.config, with_local_rank(topology, self.config.timeout))
        try:
            runtime.accel_start()
            self._comm = comm = runtime.accel_comm
            self._precision = runtime.accel_create_precision()
            self._stop_request = StopRequest(self.config.handle_signals)
            logger = self._logger or logging.getLogger("accel")
            seed, record = self._agree_on_config()
            self._randomness = Randomness(runtime, comm, seed, is_bitwise=self.config.bitwise)
            buffers = Buffers(
                comm, runtime, are_batch_norms_synced=self.config.sync_batchnorm, is_bitwise=self.config.bitwise
            )
            self._batch_state = BatchState(self.config, comm.topology.data_size, self._randomness, buffers)
            settings = RunSettings(self.backend, runtime, self._precision.name, self._batch_state)
            self._recorder = recorder = None if record is None else Recorder(record, runtime, comm, settings)
            self._batch_state.wants_checksums = recorder is not None
            groups = UpdateGroups(runtime, self._precision, self._batch_state, self._stop_request, logger, recorder)
            self._update_groups = groups
            destinations = self.config.trackers if self.is_main else {}
            clock = Clock(lambda: [group.index for group in groups.groups])
            self._trackers = comm.run_or_raise_on_all(
                "get_accelerator()", lambda: Trackers(destinations, clock, runtime.accel_start_read)
            )
            self._registry = Registry(runtime)
            parts = groups, self._randomness, self._registry, settings, recorder, self._trackers
            run = RunState(runtime, comm, self._batch_state, *parts)
            self._checkpointer = Checkpointer(runtime, run, self._log)
            self._rescue = Rescue(runtime, run, self._checkpointer, self._stop_request.is_listening, self._log)
            self._kernel_settings = KernelSettings(self.config, comm)
            groups.routing.before_pass.append(self._checkpointer.note_backward)
            if self.config.bitwise:
                groups.routing.before_pass.append(self._kernel_settings.check_bitwise)
        except BaseException:
            self._runtime.close()
            raise
        if self.is_main:
            self._log(self._start_line())

    def _agree_on_config(self) -> tuple[int | None, str | None]:
        """Raises unless all processes have the same settings, but for `seed` and `record`. Returns rank 0's."""
        mine: dict[str, Any] = self.config.model_dump(exclude={"device", "timeout", "compile", "trackers"})
        mine |= {"backend": self.backend, "compile": bool(self.config.compile)}  # its options may not pickle
        mine |= {"trackers": sorted(self.config.trackers or ())}  # rank 0's options are the ones in use
        own = mine.pop("seed"), mine.pop("record")
        configs = self._comm.poll("get_accelerator()", mine)
        for key in mine:
            if differ([config.get(key) for config in configs.values]):
                shown = by_rank(config.get(key) for config in configs)
                raise ConfigError(f"{key} differs between processes ({shown}). Give all the same config.")
        return self._comm.broadcast_object("get_accelerator()", own)

    def _sparing_memory(self) -> AbstractContextManager[None]:
        """For a call that passes a sharded model's tensors through, whole: the heap must not keep each of them."""
        return host_memory.returning_freed_blocks() if self.is_sharded else nullcontext()

    def _settle_ranks(self, call: str, **given: int | None) -> None:
        """Starts anew if a process that looked alone learns its rank only now. Raises if the ranks clash."""
        self._comm.check_usable(call)
        if self._comm.topology.source is None and not (self._ranks_in_use or self.is_sharded):
            topology = find_topology(**given)
            if topology != self._comm.topology:
                registered = dict(self._registry.objects)
                self.close()
                self._start(topology)
                self._registry.objects.update(registered)
        check_clash(self._comm.topology, **given)
        self._ranks_in_use = True

    def _start_line(self) -> str:
        opt_level = self.config.opt_level
        processes = "1 process" if self.world_size == 1 else f"{self.world_size} processes"
        precision = f"precision {self._precision.name}" + (f" (opt_level {opt_level})" if opt_level else "")
        switches = [key for key in ("bitwise", "shard_optimizer") if getattr(self.config, key)]
        switches += [f"offload {self.config.offload}"] if self._runtime.accel_offloads else []
        line = ", ".join([f"accel: backend {self.backend}", processes, *self._runtime.describe(), precision, *switches])
        return "; ".join([line, *self._describe_fillers(), *self._settings.describe()])

    def _describe_fillers(self) -> list[str]:
        sharding = self._batch_state.sharding
        return [sharding.describe()] if sharding and sharding.fillers_per_update else []

    def _log(self, line: str) -> None:
        logger = self._logger or logging.getLogger("accel")
        if self._logger or logger.level or logger.getEffectiveLevel() > logging.WARNING:  # the script has chosen
            logger.info(line)
        elif logger.hasHandlers():  # past the root's default level, which logging.basicConfig() leaves in place
            logger.handle(logger.makeRecord(logger.name, logging.INFO, __file__, 0, line, (), None))
        else:
            print(line, file=sys.stderr, flush=True)


def _as_list(value: object) -> list[Any]:
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if item is not None]


def _close_if_alive(reference: "weakref.ref[Accelerator]") -> None:
    if (accelerator := reference()) is not None:
        accelerator.close()
