"""Finds, before a backward pass, the parameters that it will miss. DDP would hold all later buckets back for them."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge


class Lookahead:
    """Walks the graphs of the passes that DDP reduces, but only once one of them has missed a parameter.

    A graph may hide parameters, as a reentrant checkpoint's does. So it is believed only if an earlier one, with the
    same custom functions, has hidden none. Parameters are keyed by id.
    """

    def __init__(self) -> None:
        self._is_needed = False
        self._believed: set[str] | None = None  # the names of those functions
        self._functions: set[str] = set()  # of the running pass
        self._absent: set[int] | None = None  # from its graph, if that was walked

    def find_missed(self, loss: Tensor, nodes: Mapping[int, Any], wrapped: Collection[int]) -> set[int]:
        """Those of `wrapped` that a backward from `loss` is sure to miss. `nodes` add to their gradients."""
        self._absent = None
        if not self._is_needed:
            return set()
        graph = _nodes_behind(loss)
        self._functions = {type(node).__name__ for node in graph if isinstance(node, BackwardCFunction)}
        self._absent = {key for key in wrapped if key in nodes and nodes[key].node not in graph}
        return self._absent if self._believed is not None and self._functions <= self._believed else set()

    def learn(self, reached: Collection[int], wrapped: Collection[int]) -> None:
        """Takes in the parameters that the pass has really reached."""
        if self._absent is None:
            self._is_needed = any(key not in reached for key in wrapped)
        elif self._absent.isdisjoint(reached):
            self._believed = (self._believed or set()) | self._functions


def _nodes_behind(loss: Tensor) -> set[Any]:
    unvisited: list[Any] = [get_gradient_edge(loss).node]
    found = set(unvisited)
    while unvisited:
        for node, _ in unvisited.pop().next_functions:
            if node is not None and node not in found:
                found.add(node)
                unvisited.append(node)
    return found
