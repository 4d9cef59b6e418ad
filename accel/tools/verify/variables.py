"""Reads the state that a script keeps in its own variables, which may not have reached the weights yet."""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import torch_private
from accel.accelerator import Accelerator
from accel.tools.trial.frames import frames_of_script

COUNTER, LIMIT, AVERAGE = "counter", "limit", "average"  # a limit is a counter that says when a loop ends
_MOST_ITEMS, _DEPTH = 10_000, 3
_LOOPS = ast.For, ast.While


class ScriptVariables:
    def look(self, acc: Accelerator) -> dict[str, tuple[str, list[float]]]:
        """By name, each variable's kind and the numbers that stand for it."""
        params = [param for group in acc._update_groups.groups for param in group.engine.parameters]
        optimizers = [optimizer for group in acc._update_groups.groups for optimizer in group.optimizers]
        states = [value for optimizer in optimizers for state in optimizer.state.values() for value in _values(state)]
        known = {_memory_of(tensor) for tensor in (*params, *(param.grad for param in params), *states)}
        sizes = [sum(param.numel() for param in group.engine.parameters) for group in acc._update_groups.groups]
        shapes = {param.shape for param in params} | {torch.Size([size]) for size in sizes}
        found: dict[str, tuple[str, list[float]]] = {}
        for frame in frames_of_script():
            variables = frame.f_globals | dict(frame.f_locals)
            for name, kind in _counters_in(frame.f_code.co_filename).items():
                if isinstance(value := _look_up(name, variables), int | float):
                    found.setdefault(name, (kind, [value]))
            for name, value in variables.items():
                if name not in found and not name.startswith("__"):
                    tensors = {_memory_of(tensor): tensor for tensor in _tensors_in(value, _DEPTH)}
                    copies = [own for memory, own in tensors.items() if memory not in known and own.shape in shapes]
                    if 2 * sum(copy.numel() for copy in copies) > min(sizes, default=0) and not _is_batch(
                        copies, sizes
                    ):
                        found[name] = AVERAGE, _summarise(copies)
        return found


def _values(state: object) -> list[Any]:
    return list(state.values()) if isinstance(state, Mapping) else []


def _is_batch(copies: list[Tensor], sizes: list[int]) -> bool:
    """A lone tensor may have a weight's shape by chance, unless it has all of their numbers."""
    return len(copies) == 1 and copies[0].numel() not in sizes


def _memory_of(value: object) -> int | None:
    if not isinstance(value, Tensor) or value.is_sparse:
        return None
    local = torch_private.local_part(value)
    return local.data_ptr() or id(local)


def _tensors_in(value: object, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_floating_point() and not (value.is_sparse or value.is_meta):
            yield value
    elif isinstance(value, nn.Module):
        for tensor in (*value.parameters(), *value.buffers()):
            yield from _tensors_in(tensor, 0)
    elif depth and not (callable(value) or isinstance(value, ModuleType | Optimizer | Accelerator)):
        own = value if isinstance(value, dict | list | tuple) else inspect.getattr_static(value, "__dict__", ())
        own = vars(value) if inspect.isgetsetdescriptor(own) else own
        if isinstance(own, dict | list | tuple) and len(own) <= _MOST_ITEMS:
            for part in own.values() if isinstance(own, dict) else own:
                if isinstance(part, Tensor | nn.Module) or len(own) < 100:
                    yield from _tensors_in(part, depth - 1)


def _summarise(tensors: list[Tensor]) -> list[float]:
    parts = [torch_private.local_part(tensor).detach() for tensor in tensors]
    return [sum(float(measure(part.float())) for part in parts) for measure in (torch.sum, torch.linalg.vector_norm)]


def _look_up(name: str, variables: Mapping[str, Any]) -> object:
    """The value of `step`, `state.step` or `state['step']`, with none of the script's code run."""
    match ast.parse(name, mode="eval").body:
        case ast.Name(own):
            value = variables.get(own)
        case ast.Attribute(ast.Name(owner), attribute):
            value = inspect.getattr_static(variables.get(owner), attribute, None)
        case ast.Subscript(ast.Name(owner), ast.Constant(key)) if type(variables.get(owner)) is dict:
            value = variables[owner].get(key)
        case _:
            value = None
    return value.item() if type(value) is Tensor and value.numel() == 1 and not value.is_meta else value


@functools.cache
def _counters_in(file: str) -> dict[str, str]:
    """The variables that a file's lines add to, and that no loop sets back."""
    tree = ast.parse("".join(linecache.getlines(file)))
    in_loops = {inner for node in ast.walk(tree) if isinstance(node, _LOOPS) for inner in ast.walk(node)}
    added_to, set_back, limits = set(), set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.AugAssign):
            added_to.add(ast.unparse(node.target))
        elif isinstance(node, ast.Assign | ast.For):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = {name for target in targets for name in _names_in(target)}
            kept = names & _names_in(node.value) if isinstance(node, ast.Assign) else set()
            added_to |= kept
            set_back |= names - kept if node in in_loops else set()
        elif isinstance(node, ast.While) or (isinstance(node, ast.If) and any(map(_ends_a_loop, node.body))):
            limits |= _names_in(node.test)
    return {name: LIMIT if name in limits else COUNTER for name in added_to - set_back}


def _names_in(tree: ast.AST) -> set[str]:
    return {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute | ast.Subscript)}


def _ends_a_loop(line: ast.stmt) -> bool:
    is_exit = isinstance(line, ast.Expr) and ast.unparse(line).startswith(("sys.exit(", "exit("))
    return is_exit or isinstance(line, ast.Break | ast.Return)
