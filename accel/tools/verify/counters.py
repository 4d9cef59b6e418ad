"""Finds a script's counters in its source, and reads them with none of its code run."""

import ast
import functools
import inspect
import linecache
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_NAMES = ast.Name, ast.Attribute, ast.Subscript


class Counter(NamedTuple):
    value: ast.expr
    ends_loop: bool = False
    bound: ast.expr | None = None  # at which it does
    needs_bound: bool = False  # since it may begin anywhere, as a loop's own variable does


@functools.cache
def at(file: str, line: int) -> dict[str, Counter]:
    """What a file's lines add to and no loop sets back, and the variables of the loops over a range around `line`."""
    tree = ast.parse("".join(linecache.getlines(file)))
    found = _added_to(tree)
    for loop in (node for node in ast.walk(tree) if isinstance(node, ast.For)):
        match loop:
            case ast.For(ast.Name(name), ast.Call(ast.Name("range" | "trange"), [stop] | [_, stop])):
                if loop.lineno <= line <= (loop.end_lineno or 0):
                    has_other_end = any(True for test in _exit_tests(loop) for _ in _comparisons(test))
                    found[name] = Counter(loop.target, not has_other_end, stop, needs_bound=True)
    return found


def evaluate(node: ast.expr | None, variables: Mapping[str, Any]) -> float | None:
    """The number that `step`, `args.steps`, `state['step']` or their sum or product comes to, if it is one."""
    value: Any = None
    match node:
        case ast.Constant(constant):
            value = constant
        case ast.Name(name):
            value = variables.get(name)
        case ast.Attribute(ast.Name(owner), attribute):
            value = inspect.getattr_static(variables.get(owner), attribute, None)
        case ast.Subscript(ast.Name(owner), ast.Constant(key)) if type(variables.get(owner)) is dict:
            value = variables[owner].get(key)
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            terms = evaluate(left, variables), evaluate(right, variables)
            value = None if None in terms else _ARITHMETIC[type(op)](*terms)
    if type(value) is Tensor and value.numel() == 1 and not value.is_meta:
        value = value.item()
    return value if isinstance(value, int | float) else None


def _added_to(tree: ast.AST) -> dict[str, Counter]:
    in_loops = {inner for node in ast.walk(tree) if isinstance(node, ast.For | ast.While) for inner in ast.walk(node)}
    added: dict[str, ast.expr] = {}
    set_back: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.AugAssign):
            added[ast.unparse(node.target)] = node.target
        elif isinstance(node, ast.Assign | ast.For):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = {name: part for target in targets for name, part in _names_in(target).items()}
            kept = names.keys() & _names_in(node.value) if isinstance(node, ast.Assign) else set()
            added |= {name: names[name] for name in kept}
            set_back |= names.keys() - kept if node in in_loops else set()
    bounds = {ast.unparse(side): bound for test in _exit_tests(tree) for side, bound in _comparisons(test)}
    return {name: Counter(added[name], name in bounds, bounds.get(name)) for name in added if name not in set_back}


def _names_in(tree: ast.AST) -> dict[str, ast.expr]:
    return {ast.unparse(node): node for node in ast.walk(tree) if isinstance(node, _NAMES)}


def _exit_tests(tree: ast.AST) -> Iterator[ast.expr]:
    for node in ast.walk(tree):
        if isinstance(node, ast.While) or (isinstance(node, ast.If) and any(map(_ends_a_loop, node.body))):
            yield node.test


def _comparisons(test: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each side of each, with the other."""
    for node in ast.walk(test):
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE | ast.Eq):
            yield from ((node.left, node.comparators[0]), (node.comparators[0], node.left))


def _ends_a_loop(line: ast.stmt) -> bool:
    is_exit = isinstance(line, ast.Expr) and ast.unparse(line).startswith(("sys.exit(", "exit("))
    return is_exit or isinstance(line, ast.Break | ast.Return)
