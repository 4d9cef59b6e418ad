"""A moving average of the weights."""

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import swa_utils

from accel.errors import AccelError
from accel.runner.hooks import Hook

if TYPE_CHECKING:
    from accel.runner.loop import Runner


class EMA(Hook):
    """Keeps an exponential moving average of the weights, in fp32. Checkpoints hold it too.

    Args:
        decay: The share of the average that each update keeps, from 0 to 1.
        evaluate: Whether evaluation uses the average in place of the model.

    Raises:
        AccelError: `decay` is out of range.
    """

    priority = 10
    per_process = False

    def __init__(self, decay: float = 0.999, *, evaluate: bool = True) -> None:
        if not 0 <= decay <= 1:
            raise AccelError(f"EMA got decay={decay}. It must be from 0 to 1, such as 0.999.")
        self._decay, self._evaluates = decay, evaluate
        self._model: nn.Module | dict[str, nn.Module] | None = None

    @property
    def model(self) -> nn.Module | dict[str, nn.Module]:
        """The averaged model, or for a mapping of models, one for each key.

        Raises:
            AccelError: The hook has no runner yet, or the backend is sharded and so has no copy of the model.
        """
        if self._model is None:
            raise AccelError(
                "EMA has no model before its runner is made, nor on a sharded backend. There, the average is used by "
                "runner.evaluate(), and kept in checkpoints, which any other backend can load."
            )
        self._follow_until_first_update()
        return self._model

    def on_attach(self, runner: "Runner") -> None:
        keyed = isinstance(runner.model, Mapping)
        self._source = nn.ModuleDict(runner.model) if keyed else runner.model
        if not isinstance(self._source, nn.Module):
            self._source = nn.ModuleList(self._source)
        if runner.acc.is_sharded:
            self._average: Any = _ShardedAverage(self._source, self._decay)
            return
        # The fast form needs both sides in one type, and an average in 16 bits would stop moving.
        if runner.acc.config.precision.endswith("-true") or runner.acc.config.opt_level in ("O2", "O3"):
            self._average = swa_utils.AveragedModel(
                self._source, avg_fn=functools.partial(_average_in_fp32, self._decay)
            ).float()
        else:
            multi_avg_fn = swa_utils.get_ema_multi_avg_fn(self._decay)
            self._average = swa_utils.AveragedModel(self._source, multi_avg_fn=multi_avg_fn)
        self._average.requires_grad_(False)
        self._model = dict(self._average.module.named_children()) if keyed else self._average.module
        if self._evaluates:
            runner.evaluated_model = self._model

    def on_update(self, runner: "Runner") -> None:
        self._average.update_parameters(self._source)

    def on_evaluation_start(self, runner: "Runner") -> None:
        self._follow_until_first_update()
        if self._evaluates and runner.acc.is_sharded:
            self._average.swap_in()
        elif self._evaluates and next(self._average.module.buffers(), None) is not None:
            runner.acc.broadcast(self._average.module)  # for rank 0's BatchNorm statistics

    def on_evaluation_end(self, runner: "Runner") -> None:
        if runner.acc.is_sharded:
            self._average.swap_out()

    def state_dict(self) -> dict[str, Any]:
        self._follow_until_first_update()
        # A load asks for it too, when the model may be empty and would refuse without keep_vars.
        return {key: _detached(entry) for key, entry in self._average.state_dict(keep_vars=True).items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average.load_state_dict(state)

    def _swapped_in(self) -> dict[Tensor, Tensor]:
        """By parameter, what evaluation puts in its place, where the average has no model of its own."""
        return self._average.averages if self._evaluates and isinstance(self._average, _ShardedAverage) else {}

    def _follow_until_first_update(self) -> None:
        """An average of no updates is the model as it is now, which may have been filled since the runner was made."""
        if not self._average.n_averaged:
            self._average.update_parameters(self._source)
            self._average.n_averaged.zero_()


def _detached(value: object) -> object:
    return value.detach() if isinstance(value, Tensor) else value


def _average_in_fp32(decay: float, average: Tensor, weight: Tensor, _: object) -> Tensor:
    return average.lerp(weight.to(average.dtype), 1 - decay)


class _ShardedAverage:
    """The average of a sharded model, which has no copy: each process averages its shards, and swaps them in.

    Its state has `AveragedModel`'s keys, so that checkpoints pass between the two.
    """

    def __init__(self, source: nn.Module, decay: float) -> None:
        self._source, self._decay, self.n_averaged = source, decay, torch.tensor(0, device="cpu")
        self.averages: dict[Tensor, Tensor] = {
            param: param.detach().to(torch.float32, copy=True) for param in source.parameters()
        }
        self._raw: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def update_parameters(self, _: nn.Module) -> None:
        for parameter, average in self.averages.items():
            if self.n_averaged:
                average.lerp_(parameter.to(average.dtype), 1 - self._decay)
            else:
                average.copy_(parameter)
        self.n_averaged += 1

    @torch.no_grad()
    def swap_in(self) -> None:
        self._raw = self._raw or {parameter: parameter.clone() for parameter in self.averages}
        for parameter, average in self.averages.items():
            parameter.copy_(average)

    @torch.no_grad()
    def swap_out(self) -> None:
        while self._raw:
            Tensor.copy_(*self._raw.popitem())

    def state_dict(self, *, keep_vars: bool) -> dict[str, Any]:
        own = self._source.state_dict(prefix="module.", keep_vars=keep_vars)
        averaged = {
            key: self.averages.get(entry, entry) if isinstance(entry, nn.Parameter) else entry
            for key, entry in own.items()
        }
        return {"n_averaged": self.n_averaged.clone(), **averaged}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.n_averaged.fill_(int(state["n_averaged"]))
        for name, parameter in self._source.named_parameters("module"):
            self.averages[parameter].copy_(state[name])
