"""The interface. A backend subclasses it to say which `Runtime` it runs on."""

import atexit
import itertools
import logging
import os
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel.checkpoint import Checkpointer
from accel.checkpoint.state import Run
from accel.checkpoint.weights import LoadedKeys
from accel.comm.communicator import Communicator, by_rank, differ
from accel.comm.topology import Topology, check_clash, find_topology
from accel.config import Config, read_settings
from accel.data import BatchState, Loader
from accel.data.loader import to_device
from accel.devices.base import Runtime
from accel.errors import ConfigError
from accel.model.precision import Precision, choose_precision
from accel.randomness import Randomness
from accel.tensors import copy_to_cpu, map_tensors
from accel.update import Step, UpdateGroups

T = TypeVar("T")
Models = TypeVar("Models")
Optimizers = TypeVar("Optimizers")
Schedulers = TypeVar("Schedulers")


class Accelerator(ABC):
    """Runs one training script on a backend. Make one with `accel.get_accelerator`."""

    backend: ClassVar[str]

    def __init__(
        self,
        cfg: object = None,
        logger: logging.Logger | None = None,
        *,
        rank: int | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._settings = read_settings(cfg)
        self._logger = logger
        self._side_loaders = itertools.count()
        self._ranks_in_use = False
        self.check_available()
        self._start(find_topology(rank, local_rank, world_size))
        atexit.register(_close_if_alive, weakref.ref(self))

    # What a backend supplies

    @abstractmethod
    def open_runtime(self, config: Config, ranks: Topology) -> Runtime:
        """Claims this process's device and connects to the others."""

    @classmethod
    def check_available(cls) -> None:
        """Raises BackendUnavailableError if it is plain, without claiming a device, that the backend cannot run."""
        return

    @classmethod
    def device_count(cls, config: Config) -> int | None:
        """This host's devices, each of which gets a process by default. None where processes share the CPU."""
        return None

    def _make_precision(self, runtime: Runtime) -> Precision:
        return Precision(choose_precision(runtime), runtime.device)

    # Where this process is

    @property
    def config(self) -> Config:
        return self._settings.config

    @property
    def rank(self) -> int:
        return self._runtime.ranks.rank

    @property
    def local_rank(self) -> int:
        return self._runtime.ranks.local_rank

    @property
    def world_size(self) -> int:
        return self._runtime.ranks.world_size

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device(self) -> torch.device:
        return self._runtime.device

    @property
    def is_sharded(self) -> bool:
        """Whether each process holds only a part of the weights, so that `state_dict` is the way to them."""
        return self._runtime.is_sharded

    # The four methods

    def set_up(
        self,
        model: Models,
        optimizer: Optimizers = None,  # type: ignore[assignment]
        lr_scheduler: Schedulers = None,  # type: ignore[assignment]
        local_rank: int | None = None,
        world_size: int | None = None,
        rank: int | None = None,
    ) -> tuple[Models, Optimizers, Schedulers]:
        """Places the model, gives every process rank 0's weights and turns on precision.

        Returns the very objects that it was given. Each may be a list; one call makes one group, with one window.
        """
        self._settle_ranks(rank=rank, local_rank=local_rank, world_size=world_size)
        self._groups.add(_as_list(model), _as_list(optimizer), _as_list(lr_scheduler))
        self._randomness.seed_per_rank()
        return model, optimizer, lr_scheduler

    def backward_step(
        self, loss: Tensor, optimizer: Any = None, *, weight: float | Tensor | None = None, retain_graph: bool = False
    ) -> None:
        """Adds `loss`, a mean over `weight` things, to the window. The default weight is the batch's sample count."""
        self._groups.backward(loss, optimizer, weight, retain_graph)

    def optimizer_step(self, optimizer: Any = None, model: Any = None, grad_norm: float | None = None) -> Step:
        """Ends the micro-batch, and updates the weights if that closes the window.

        `grad_norm` overrides `clip_grad_norm`. `model` is only there for scripts that pass it.
        """
        group = self._groups.find(optimizer, "optimizer_step()")
        return group.end_micro_batch(None if grad_norm is None else float(grad_norm))

    def broadcast(self, value: T, src: int = 0) -> T:
        """Rank `src`'s value: a module or tensor in place, else any picklable object."""
        return self._comm.broadcast(value, src)

    # The rest of a step

    def finish_gradients(self, optimizer: Any = None) -> bool:
        """Whether this micro-batch closes the window. If so, `.grad` is now final, short of clipping."""
        return self._groups.find(optimizer, "finish_gradients()").finish_gradients()

    def flush(self, optimizer: Any = None) -> Step:
        """Closes a part-filled window: that of `optimizer`, or else every group's, and returns the last step."""
        if optimizer is None and self._groups.groups:
            return [group.flush() for group in self._groups.groups][-1]
        return self._groups.find(optimizer, "flush()").flush()

    def autocast(self) -> AbstractContextManager[Any]:
        """The precision of `model(...)`, for a model's other methods."""
        return self._precision.autocast()

    # Data

    def set_up_loader(
        self, loader: Iterable[Any], *, train: bool = True, drives: bool = True, sharded: bool | None = None
    ) -> Loader:
        """Deals the loader's batches out to the processes in turn, on the device."""
        self._settle_ranks()
        role = "evaluation" if not train else "driver" if drives else next(self._side_loaders)
        return Loader(
            loader,
            self._comm,
            self._batch_state,
            self._randomness,
            train=train,
            drives=drives,
            sharded=sharded,
            role=role,
            before_evaluation=self._groups.broadcast_buffers,
        )

    def to_device(self, batch: T) -> T:
        """`batch` in the same containers, with its tensors on the device."""
        moved: T = to_device(batch, self._runtime)
        return moved

    def peak_memory(self) -> int | None:
        """The most bytes that this process has had in use on its device, if the device says."""
        return self._runtime.peak_memory()

    # Between processes

    def reduce(self, value: Any, op: str = "mean", *, weight: float | Tensor | None = None) -> Any:
        """The `sum`, `mean`, `min` or `max` over processes of a number, a tensor or a dict of them."""
        return self._comm.reduce(value, op, weight)

    def gather(self, value: Any) -> Any:
        """Every process's tensor or list, joined in rank order. Their lengths may differ."""
        return self._comm.gather(value)

    def barrier(self, timeout: float | None = None) -> None:
        self._comm.all_gather_object("barrier()", None, timeout)

    @contextmanager
    def main_first(self, timeout: float | None = None) -> Iterator[None]:
        """Runs the block on rank 0, and then on the others: to fill a cache, say."""
        if not self.is_main:
            self._comm.all_gather_object("main_first()", None, timeout)
        yield
        if self.is_main:
            self._comm.all_gather_object("main_first()", None, timeout)
        self._comm.all_gather_object("the end of main_first()", None, timeout)

    def state_dict(self, model_or_optimizer: nn.Module | Optimizer) -> dict[str, Any]:
        """A copy of the whole state on the CPU, with rank 0's buffers. Every process must call it."""
        self._groups.align("state_dict()")
        runtime = self._runtime
        if isinstance(model_or_optimizer, nn.Module):
            own = model_or_optimizer.state_dict(keep_vars=True)
        else:
            own = runtime.optimizer_state(model_or_optimizer)
        state: dict[str, Any] = map_tensors(lambda each: copy_to_cpu(runtime.full_tensor("state_dict()", each)), own)
        return state

    # Checkpoints

    def save(
        self,
        directory: str | os.PathLike[str],
        *,
        keep: int | None = None,
        extra: Mapping[str, Any] | None = None,
        blocking: bool = True,
        name: str | None = None,
    ) -> Path:
        """Writes a new checkpoint of the whole run under `directory`, and returns its path.

        `keep` removes all but that many of the newest. One with a `name` replaces its namesake, and is otherwise kept.
        """
        return self._checkpointer.save(Path(directory).expanduser().absolute(), keep, extra, blocking, name)

    def load(self, directory_or_checkpoint: str | os.PathLike[str]) -> dict[str, Any] | None:
        """Restores the newest whole checkpoint and returns its `extra`, or None if there is no checkpoint yet."""
        return self._checkpointer.load(Path(directory_or_checkpoint).expanduser())

    def load_weights(self, model: nn.Module, path: str | os.PathLike[str], strict: bool = True) -> LoadedKeys:
        """Loads only weights: from a checkpoint, safetensors or a `torch.save` file. Returns the keys left over."""
        return self._checkpointer.load_weights(model, Path(path).expanduser(), strict)

    def register(self, name: str, obj: Any) -> None:
        """Adds an object with `state_dict` and `load_state_dict` to what is saved and loaded."""
        self._checkpointer.register(name, obj)

    @property
    def should_stop(self) -> bool:
        """With `handle_signals`: true on all processes from the same update on, once any has had a signal."""
        return self._comm.stop.agreed

    # Start and end

    def close(self) -> None:
        """Waits for a background save, lets go of the optimizers, and ends a process group that it started."""
        if not self._comm.closed:
            self._comm.closed = True
            try:
                self._checkpointer.wait()
            finally:
                self._groups.close()
                self._comm.stop.close()
                self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, ranks: Topology) -> None:
        self._runtime = self.open_runtime(self.config, ranks)
        try:
            self._precision = self._make_precision(self._runtime)
            self._comm = Communicator(self._runtime)
            self._batch_state = BatchState(self.config, self.world_size)
            self._groups = UpdateGroups(self._comm, self._batch_state, self._precision)
            self._randomness = Randomness(self._comm, self._agree_on_config())
            self._checkpointer = Checkpointer(Run(self._comm, self._batch_state, self._groups, self._randomness))
        except BaseException:
            self._runtime.close()
            raise
        if self.is_main:
            self._log(self._start_line())

    def _agree_on_config(self) -> int | None:
        """Returns rank 0's seed."""
        mine: dict[str, Any] = self.config.model_dump(exclude={"device", "timeout", "compile"})
        mine |= {"backend": self.backend, "compile": bool(self.config.compile)}  # its options may not pickle
        configs = self._comm.all_gather_object("get_accelerator()", mine)
        for key in mine:
            values = [config.get(key) for config in configs]
            if key != "seed" and differ(values):
                raise ConfigError(f"{key} differs between processes ({by_rank(values)}). Give all the same config.")
        seed: int | None = configs[0]["seed"]
        return seed

    def _settle_ranks(self, **given: int | None) -> None:
        """A process that looked alone may learn its rank as late as `set_up`."""
        self._comm.check("set_up()")
        if self._runtime.ranks.source is None and not self._ranks_in_use:
            ranks = find_topology(**given)
            if ranks != self._runtime.ranks:
                registered = self._checkpointer.run.registered
                self.close()
                self._start(ranks)
                self._checkpointer.run.registered = registered
        check_clash(self._runtime.ranks, **given)
        self._ranks_in_use = True

    def _start_line(self) -> str:
        config, picked = self.config, self._settings.picked
        processes = f"{self.world_size} process{'es' * (self.world_size > 1)}"
        precision = f"precision {self._precision.name}" + f" (opt_level {config.opt_level})" * bool(config.opt_level)
        parts = [f"backend {self.backend}", processes, *self._runtime.describe(), precision]
        keys = "" if picked is None else f"; keys read from the script's settings: {', '.join(picked) or 'none'}"
        if self._settings.passed_over:
            keys += f"; not read, being other spellings: {', '.join(self._settings.passed_over)}"
        return f"accel: {', '.join(parts)}{keys}"

    def _log(self, line: str) -> None:
        logger = self._logger or logging.getLogger("accel")
        if self._logger or logger.hasHandlers() or logger.level:
            logger.info(line)
        else:  # logging is not set up, and would drop it
            print(line, file=sys.stderr, flush=True)


def _as_list(value: Any) -> list[Any]:
    return [each for each in (value if isinstance(value, list | tuple) else [value]) if each is not None]


def _close_if_alive(reference: "weakref.ref[Accelerator]") -> None:
    if (accelerator := reference()) is not None:
        accelerator.close()
