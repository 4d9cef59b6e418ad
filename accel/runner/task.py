"""One key's optimizer, scheduler and `step`, and what the runner's arguments become."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from accel.accelerator import Accelerator, Step
from accel.errors import AccelError, warn
from accel.introspection import has_two_passes
from accel.runner.measures import Outputs
from accel.tensors import Scalar, leaves

# Takes the runner's model and a batch, of whatever types the script has.
StepFunction = Callable[[Any, Any], Tensor | Mapping[str, Any] | None]
_ADVICE = "Return the loss, or a mapping with it under 'loss'."


@dataclass
class Task:
    """One update group of a runner."""

    prefix: str  # of its metrics' names: "critic/", or nothing where it is the only one
    step: StepFunction
    models: list[nn.Module]
    optimizers: list[Any]
    schedulers: list[Any]
    batches_without_loss: int = 0  # in a row
    has_had_loss: bool = False

    def train(self, acc: Accelerator, model: Any, batch: Any, samples: int) -> tuple[Outputs, Step]:
        loss, outputs = self.run(model, batch, samples)
        self.batches_without_loss = 0 if loss is not None else self.batches_without_loss + 1
        if loss is None:  # the other processes may have one, so this one still takes its turn
            self._complain(acc)
            acc.backward_step(torch.zeros((), device=acc.device), self.optimizers, weight=0)
        else:
            self.has_had_loss = True
            acc.backward_step(loss, self.optimizers, weight=outputs.weight if outputs.states_weight else None)
        return outputs, acc.optimizer_step(self.optimizers)

    def run(self, model: Any, batch: Any, samples: int) -> tuple[Any, Outputs]:
        """The loss, and the metrics with their weight. A filler has no samples, and so no weight."""
        result = self.step(model, batch)
        named: dict[str, Any] = dict(result) if isinstance(result, Mapping) else {"loss": result}
        weight = named.pop("weight", None)
        values = {self.prefix + name: _number(name, value) for name, value in named.items() if _is_metric(name, value)}
        if samples and weight is not None:
            return named.get("loss"), Outputs(values, _number("weight", weight), states_weight=True)
        return named.get("loss"), Outputs(values, samples, states_weight=not samples)

    def check_has_trained(self, acc: Accelerator) -> None:
        """For the end of a run too short to reach `max_skipped_steps`. Every process must call it."""
        if not any(acc.gather([self.has_had_loss])):
            raise AccelError(f"{self._name} returned no loss for any batch, so it has trained nothing. {_ADVICE}")

    def advance_schedulers(self) -> None:
        for scheduler in self.schedulers:
            if not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()

    def advance_plateau_schedulers(self, record: Mapping[str, float]) -> None:
        for scheduler in self.schedulers:
            loss = record.get(f"val_{self.prefix}loss", record.get(f"{self.prefix}loss"))
            if isinstance(scheduler, ReduceLROnPlateau) and loss is not None:
                scheduler.step(loss)

    @property
    def _name(self) -> str:
        return f"step['{self.prefix[:-1]}']" if self.prefix else "step"

    def _complain(self, acc: Accelerator) -> None:
        if self.batches_without_loss >= acc.config.max_skipped_steps:
            raise AccelError(f"{self._name} returned no loss {self.batches_without_loss} times in a row. {_ADVICE}")
        warn(f"{self._name} returned no loss, so this batch trains nothing. {_ADVICE}")


def set_up_tasks(acc: Accelerator, model: Any, optimizer: Any, scheduler: Any, step: Any) -> list[Task]:
    for sam_like in filter(has_two_passes, leaves(optimizer)):
        raise AccelError(
            f"Runner makes one pass for each batch, and {type(sam_like).__name__} needs two. Write the loop yourself, "
            "with acc.backward_step(loss) before each of first_step() and second_step()."
        )
    if not isinstance(optimizer, Mapping):
        if not callable(step) or optimizer is None:
            raise AccelError(
                "Runner needs an optimizer and a function as step, or mappings of both with the same keys."
            )
        acc.set_up(modules_of(model), optimizer, scheduler)
        return [Task("", step, modules_of(model), _listed(optimizer), _listed(scheduler))]

    schedulers = {} if scheduler is None else scheduler
    is_keyed = all(hasattr(argument, "keys") for argument in (model, step, schedulers))
    if not (is_keyed and set(step) == set(optimizer) >= set(schedulers) and set(optimizer) <= set(model.keys())):
        raise AccelError(
            f"Runner got optimizers for {list(optimizer)}, so step must be a mapping with just those keys, "
            "model one with at least those, and scheduler one with at most those."
        )
    for key in model.keys():  # noqa: SIM118 (it may be a ModuleDict)
        acc.set_up(model[key], optimizer.get(key), schedulers.get(key))
    return [
        Task(f"{key}/", step[key], modules_of(model[key]), _listed(optimizer[key]), _listed(schedulers.get(key)))
        for key in step
    ]


def with_total_loss(tasks: list[Task], metrics: dict[str, float]) -> dict[str, float]:
    losses = [metrics[name] for task in tasks if (name := f"{task.prefix}loss") in metrics]
    return {"loss": sum(losses), **metrics} if losses else metrics


def modules_of(model: Any) -> list[nn.Module]:
    """The modules in a runner's `model`, which is a module, or a list or mapping of them."""
    return (
        [module for part in model.values() for module in _listed(part)]
        if isinstance(model, Mapping)
        else _listed(model)
    )


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _is_metric(name: str, value: Any) -> bool:
    """Whether an entry of a step's result is one number. So a model's logits and caches are passed over."""
    if name == "loss":
        return value is not None
    return hasattr(value, "__float__") and not getattr(value, "ndim", 0)


def _number(name: str, value: Any) -> Scalar:
    if isinstance(value, Tensor) and value.numel() == 1:
        # A copy, since a CUDA graph's next replay would overwrite it.
        return value.item() if value.is_cpu else value.detach().reshape(()).to(torch.float32, copy=True)
    if isinstance(value, Tensor) or not hasattr(value, "__float__"):
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise AccelError(f"step's {name} must be one number, not {got}. Return the mean loss, or a mapping with it.")
    return float(value)
