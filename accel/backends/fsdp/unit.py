"""Parameters that are gathered together.

`fully_shard` gets this holder of them, not the user's module. So it cannot matter which module is called first, or
through which method: each one that has parameters beneath it gathers them, unless a caller already has.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accel import torch_private
from accel.backends.fsdp.plan import Place
from accel.tensors import leaves, map_tensors

Forward = Callable[..., Any]


class Unit(nn.Module):
    def __init__(self, places: dict[Tensor, list[Place]], gathered_as: torch.dtype | None = None) -> None:
        super().__init__()
        self.places, self.gathered_as = list(places.values()), gathered_as
        self.number = -1  # among the job's units
        self.shards: list[Tensor] = []
        self.widths: list[int] = []  # of each shard, with its padding
        self.is_open = False  # a forward that has gathered it is running
        self.reached: set[int] = set()  # the parameters that have had a gradient since they were last reduced
        self._watched: set[int] = set()
        for index, parameter in enumerate(places):
            self.register_parameter(str(index), parameter)  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        """`fully_shard` sets each parameter to its whole and back to its shard, and the user's modules follow."""
        super().__setattr__(name, value)
        if not name.isdecimal():
            return
        index = int(name)
        for module, own_name in self.places[index]:
            torch_private.put_parameter(module, own_name, value)
        if index not in self._watched and value.requires_grad and not isinstance(value, DTensor):
            self._watched.add(index)
            value.register_post_accumulate_grad_hook(functools.partial(_note, self.reached, index))

    def forward(self, body: Forward, *inputs: Tensor) -> Any:
        return body(inputs)

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """`fully_shard` sees only the tensors that it must hook: it would move the rest, and miss some containers."""
        if self.is_open:
            return forward(*args, **kwargs)
        inputs = list(dict.fromkeys(_with_graph(leaves((args, kwargs))))) if torch.is_grad_enabled() else []
        results: list[Any] = []
        failures: list[BaseException] = []

        def body(hooked: Sequence[Tensor]) -> list[Tensor]:
            swap = functools.partial(_swapped, dict(zip(inputs, hooked, strict=True)))
            self.is_open = True
            try:
                output = forward(*map(swap, args), **{name: swap(value) for name, value in kwargs.items()})
                results.append(self._apart_from_weights(output))
            except BaseException as failure:  # raised once the weights are shards again
                failures.append(failure)
            self.is_open = False
            return _starts_of_backward(results) if torch.is_grad_enabled() else []

        self(body, *inputs)
        if failures:
            raise failures.pop()
        return results.pop()

    def _apart_from_weights(self, output: Any) -> Any:
        """A view of a weight would be left with no memory."""
        own = {_address(parameter) for parameter in self.parameters(recurse=False)}
        views = [each for each in leaves(output) if isinstance(each, Tensor) and _address(each) in own - {0}]
        return _swapped({view: view.clone() for view in views}, output)


def _note(reached: set[int], index: int, parameter: Tensor) -> None:
    if parameter.grad is not None:
        reached.add(index)


def _address(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


def _with_graph(values: Iterator[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


def _swapped(swaps: dict[Tensor, Tensor], value: Any) -> Any:
    """A container with nothing to swap is not copied, as the forward may fill it."""
    if not swaps or not any(isinstance(leaf, Tensor) and leaf in swaps for leaf in leaves(value)):
        return value
    return map_tensors(lambda tensor: swaps.get(tensor, tensor), value)


def _starts_of_backward(output: Any) -> list[Tensor]:
    """Where backward enters what a forward has built, and the weights must be whole again."""
    found = list(leaves(output))
    for _ in range(3):  # into objects, such as a distribution, if it has nothing else
        if not _with_graph(iter(found)):
            holders = [each for each in found if not isinstance(each, Tensor | nn.Module | type)]
            found = list(leaves([getattr(each, "__dict__", None) for each in holders]))
    # A hook on a view is lost if the view is then changed in place.
    bases = [(torch_private.base_of(tensor), tensor) for tensor in _with_graph(iter(found))]
    return [tensor if base.grad_fn is None else base for base, tensor in bases if tensor.grad_fn is not None]
