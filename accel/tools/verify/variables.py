"""Reads the state that a script keeps in its own variables, which may not have reached the weights yet."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import torch_private
from accel.accelerator import Accelerator
from accel.tools.trial.frames import frames_of_script
from accel.tools.verify import counters

COUNTER, LIMIT, AVERAGE = "counter", "limit", "average"  # a limit is a counter that says when a loop ends
_MOST_ITEMS, _DEPTH = 10_000, 3


class Variable(NamedTuple):
    kind: str
    numbers: list[float]  # its value, or what stands for that
    bound: float | None = None  # at which its loop ends, if that is known


def look(acc: Accelerator) -> dict[str, Variable]:
    """By name, those of the script's functions that are running, and of their modules."""
    groups = acc._update_groups.groups
    params = [param for group in groups for param in group.engine.parameters]
    optimizers = [optimizer for group in groups for optimizer in group.optimizers]
    states = [value for optimizer in optimizers for state in optimizer.state.values() for value in _values(state)]
    known = {_memory_of(tensor) for tensor in (None, *params, *(param.grad for param in params), *states)}
    sizes = [sum(param.numel() for param in group.engine.parameters) for group in groups]
    shapes = {param.shape for param in params} | {torch.Size([size]) for size in sizes}
    found: dict[str, Variable] = {}
    for frame in frames_of_script():
        variables = frame.f_globals | dict(frame.f_locals)
        for name, counter in counters.at(frame.f_code.co_filename, frame.f_lineno).items():
            if (value := counters.evaluate(counter.value, variables)) is not None:
                is_limit = counter.ends_loop and isinstance(value, int)
                bound = counters.evaluate(counter.bound, variables)
                if bound is not None or not counter.needs_bound:
                    found.setdefault(name, Variable(LIMIT if is_limit else COUNTER, [value], bound))
        for name, held in variables.items():
            if name not in found and not name.startswith("__") and sizes:
                tensors = {_memory_of(tensor): tensor for tensor in _tensors_in(held, _DEPTH)}
                copies = [own for memory, own in tensors.items() if memory not in known and own.shape in shapes]
                if 2 * sum(copy.numel() for copy in copies) > min(sizes) and not _is_batch(copies, sizes):
                    found[name] = Variable(AVERAGE, _summarise(copies))
    return found


def _values(state: object) -> list[Any]:
    return list(state.values()) if isinstance(state, Mapping) else []


def _is_batch(copies: list[Tensor], sizes: list[int]) -> bool:
    """A lone tensor may have a weight's shape by chance, unless it has all of their numbers."""
    return len(copies) == 1 and copies[0].numel() not in sizes


def _memory_of(value: object) -> int | None:
    """None for what is no plain tensor, such as a sparse, nested or lazy one."""
    if isinstance(value, Tensor) and value.layout == torch.strided and not (value.is_meta or value.is_nested):
        with suppress(RuntimeError, ValueError):
            return (local := torch_private.local_part(value)).data_ptr() or id(local)
    return None


def _tensors_in(value: object, depth: int) -> Iterator[Tensor]:
    """Running statistics are left out, as they depend on the split."""
    if isinstance(value, Tensor):
        if value.is_floating_point() and not nn.parameter.is_lazy(value):
            yield value
    elif isinstance(value, nn.Module):
        for param in value.parameters():
            yield from _tensors_in(param, 0)
    elif depth and not (callable(value) or isinstance(value, ModuleType | Optimizer | Accelerator)):
        own = value if isinstance(value, dict | list | tuple) else inspect.getattr_static(value, "__dict__", ())
        own = vars(value) if inspect.isgetsetdescriptor(own) else own
        if isinstance(own, dict | list | tuple) and len(own) <= _MOST_ITEMS:
            # Not a subclass's own `items`, which in transformers' tables of models imports them all.
            for key, part in dict.items(own) if isinstance(own, dict) else enumerate(own):
                is_statistic = isinstance(key, str) and ".running_" in key
                if not is_statistic and (isinstance(part, Tensor | nn.Module) or len(own) < 100):
                    yield from _tensors_in(part, depth - 1)


def _summarise(tensors: list[Tensor]) -> list[float]:
    parts = [torch_private.local_part(tensor).detach() for tensor in tensors]
    return [sum(float(measure(part.float())) for part in parts) for measure in (torch.sum, torch.linalg.vector_norm)]
