"""The small hooks."""

import functools
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from accel.errors import AccelError
from accel.runner.hook import Hook, positive
from accel.runner.measures import Best

if TYPE_CHECKING:
    from accel.runner.loop import Runner


class EMA(Hook):
    """Keeps an exponential moving average of the weights in fp32, as `model`. With `evaluate`, evaluation uses it."""

    priority = 10

    def __init__(self, decay: float = 0.999, *, evaluate: bool = True) -> None:
        if not 0 <= decay <= 1:
            raise AccelError(f"EMA got decay={decay}. It must be from 0 to 1, such as 0.999.")
        self._decay, self._evaluates = decay, evaluate

    def on_attach(self, runner: "Runner") -> None:
        keyed = isinstance(runner.model, Mapping)
        self._source = nn.ModuleDict(runner.model) if keyed else runner.model
        if not isinstance(self._source, nn.Module):
            self._source = nn.ModuleList(self._source)
        # The fast form needs both sides in one type, and an average in 16 bits would stop moving.
        if runner.acc.config.precision.endswith("-true") or runner.acc.config.opt_level in ("O2", "O3"):
            self._average = swa_utils.AveragedModel(
                self._source, avg_fn=functools.partial(_average_in_fp32, self._decay)
            ).float()
        else:
            multi_avg_fn = swa_utils.get_ema_multi_avg_fn(self._decay)
            self._average = swa_utils.AveragedModel(self._source, multi_avg_fn=multi_avg_fn)
        self._average.requires_grad_(False)
        self.model: Any = dict(self._average.module.named_children()) if keyed else self._average.module
        if self._evaluates:
            runner.evaluated_model = self.model

    def on_update(self, runner: "Runner") -> None:
        self._average.update_parameters(self._source)

    def on_evaluation_start(self, runner: "Runner") -> None:
        if self._evaluates and next(self._average.module.buffers(), None) is not None:
            runner.acc.broadcast(self._average.module)  # for rank 0's BatchNorm statistics

    def state_dict(self) -> dict[str, Any]:
        return dict(self._average.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average.load_state_dict(state)


def _average_in_fp32(decay: float, average: Tensor, weight: Tensor, _: object) -> Tensor:
    return average.lerp(weight.to(average.dtype), 1 - decay)


class EarlyStopping(Hook):
    """Stops once `patience` rows of the history in a row have not improved `metric` by more than `min_delta`."""

    priority = 70

    def __init__(
        self, metric: str = "val_loss", *, patience: int = 3, mode: str = "min", min_delta: float = 0.0
    ) -> None:
        positive("EarlyStopping", patience=patience)
        self._best, self._patience, self._waited = Best(metric, mode, min_delta), patience, 0

    def on_fit_start(self, runner: "Runner") -> None:
        if self._waited >= self._patience:
            runner.stop()

    def on_record(self, runner: "Runner", record: dict[str, float]) -> None:
        self._waited = 0 if self._best.is_beaten_by(record) else self._waited + 1
        self.on_fit_start(runner)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best.value, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best.value, self._waited = state["best"], state["waited"]


class EmptyCache(Hook):
    """Hands the device's cached, unused memory back every `every` updates."""

    priority = 60

    def __init__(self, every: int = 100) -> None:
        positive("EmptyCache", every=every)
        self._every = every

    def on_update(self, runner: "Runner") -> None:
        empty_cache = getattr(getattr(torch, runner.acc.device.type, None), "empty_cache", None)
        if empty_cache is not None and runner.updates % self._every == 0:
            empty_cache()


class Profiler(Hook):
    """Runs torch.profiler on a schedule counted in updates. Each process writes its traces into `directory`."""

    priority = 20

    def __init__(
        self, directory: str | os.PathLike[str], *, wait: int = 1, warmup: int = 1, active: int = 3, repeat: int = 1
    ) -> None:
        if min(wait, warmup, active - 1, repeat) < 0:
            raise AccelError("Profiler needs active of 1 or more, and wait, warmup and repeat of 0 or more.")
        self._directory, self._lead = os.path.expanduser(directory), wait + warmup
        self._schedule = torch.profiler.schedule(wait=wait, warmup=warmup, active=active, repeat=repeat)
        self._profile: torch.profiler.profile | None = None

    def on_fit_start(self, runner: "Runner") -> None:
        write = torch.profiler.tensorboard_trace_handler(self._directory, f"rank{runner.acc.rank}")
        self._profile = torch.profiler.profile(schedule=self._schedule, on_trace_ready=write)
        self._profile.start()

    def on_update(self, runner: "Runner") -> None:
        if self._profile is not None:
            self._profile.step()

    def on_fit_end(self, runner: "Runner") -> None:
        if self._profile is not None and self._profile.step_num <= self._lead:
            warnings.warn(
                "The run ended before the profiler's active updates. Lower its wait and warmup.", stacklevel=2
            )

    def close(self) -> None:
        if self._profile is not None:
            self._profile.stop()
        self._profile = None
