"""Parameters that are gathered together.

`fully_shard` gets this container of them, not the user's module. So it cannot matter which module is called first, or
through which method: each one that has parameters beneath it gathers them, unless a caller already has.
"""

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from accel import torch_private
from accel.backends.base.gradients import STANDS_FOR, plain_backward
from accel.backends.base.stand_ins import adopt_writes
from accel.backends.fsdp.mesh import as_shard, from_part, local, local_rows
from accel.backends.fsdp.plan import Place, replaced
from accel.comm.topology import Topology
from accel.errors import AccelError
from accel.tensors import as_bytes, leaves, map_tensors
from accel.torch_private import foreach

Forward = Callable[..., Any]


class AnyUnit(Protocol):
    """What a forward needs of the parameters that it opens together. `Unit` explains the attributes."""

    number: int
    shards: list[Tensor]
    places: list[list[Place]]
    gathered_as: torch.dtype | None
    is_open: bool
    inner_start: Tensor | None

    def gathered(self) -> list[Tensor]:
        """The tensors that the modules hold during a forward."""

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward` with this unit open."""


class Unit(nn.Module):
    def __init__(
        self, places: dict[Tensor, list[Place]], topology: Topology, gathered_as: torch.dtype | None = None
    ) -> None:
        super().__init__()
        self.places, self.gathered_as = list(places.values()), gathered_as
        self.topology = topology
        self.number = -1  # among the job's units
        self.shards: list[Tensor] = []
        self.widths: list[int] = []  # of each shard, with its padding
        self.is_open = False  # a forward that has gathered it is running
        self.inner_start: Tensor | None = None  # stands for its layers' outputs, from one of which a loss may start
        self.is_in_a_backward_graph = False
        self.keeps_for_backward = False  # as `fully_shard`'s root does, since backward needs it again at once
        self._is_kept = False  # it is gathered for a backward that has not begun, and the modules hold the shards
        self.reached: set[int] = set()  # the parameters that have had a gradient since they were last reduced
        self._gathered: dict[int, Tensor] = {}  # the full tensors that have required a gradient
        for index, parameter in enumerate(places):
            self.register_parameter(str(index), parameter)  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        """Makes the user's modules follow as `fully_shard` swaps each parameter between its shard and full tensor."""
        if not name.isdecimal():  # nor is it a module or a buffer, for which nn.Module's slow method would be needed
            return object.__setattr__(self, name, value)
        index = int(name)
        torch_private.put_parameter(self, name, value)
        for module, own_name in self.places[index]:
            torch_private.put_parameter(module, own_name, value)
        if index not in self._gathered and value.requires_grad and self.shards and value is not self.shards[index]:
            self._gathered[index], vars(value)[STANDS_FOR] = value, self.shards[index]
            value.register_post_accumulate_grad_hook(functools.partial(_note, self.reached, index))

    def forward(self, body: Forward, *inputs: Tensor) -> Any:
        return body(inputs)

    def gathered(self) -> list[Tensor]:
        """The tensors that the modules hold during a forward."""
        return list(self.parameters(recurse=False))

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward` with this unit gathered.

        `fully_shard` sees only the tensors that it must hook: it would move the rest, and copy their containers.
        """
        if self.is_open:
            return forward(*args, **kwargs)
        check_places(self.shards if self._is_kept else self.parameters(recurse=False), self.places)
        self._let_go()
        was_sharded = self._is_sharded()  # it is not, when backward recomputes a forward
        has_graph = torch.is_grad_enabled()
        inputs = list(dict.fromkeys(_with_graph([*args, *kwargs.values()]))) if has_graph else []
        results: list[Any] = []
        failures: list[BaseException] = []

        def body(hooked: Sequence[Tensor]) -> list[Tensor]:
            swaps = dict(zip(map(id, inputs), hooked, strict=True))
            named = {name: swaps.get(id(value), value) for name, value in kwargs.items()}
            self.is_open = True
            try:
                with self._writes_kept():
                    output = forward(*(swaps.get(id(value), value) for value in args), **named)
                results.append(self._apart_from_weights(output))
            except BaseException as failure:  # raised once the weights are shards again
                failures.append(failure)
            self.is_open, inner, self.inner_start = False, self.inner_start, None
            outer = starts_of_backward(results) if has_graph else []
            for tensor in outer:
                tensor.register_hook(self._note_backward)
            return list(dict.fromkeys(outer if inner is None else [*outer, inner]))

        try:
            starts = self(body, *inputs)
        except BaseException:  # in `fully_shard` itself, as when there is no memory to gather into
            torch_private.reset_fully_sharded(self)
            raise
        if self.keeps_for_backward and was_sharded:
            self._keep_for(starts)
        if failures:
            raise failures.pop()
        return results.pop()

    @contextmanager
    def kept_unsharded(self: Any) -> Iterator[None]:
        """Keeps the unit gathered for a backward through a gradient penalty, say, which uses it with no warning."""
        self.is_in_a_backward_graph = False
        self._let_go()
        self.set_reshard_after_backward(False)
        self.unshard()
        try:
            yield
        finally:
            self.set_reshard_after_backward(True)

    def finish_backward(self) -> None:
        """Reduces and reshards by an empty pass, if backward has not: it does not after two reentrant checkpoints."""
        self._let_go()
        if self.reached or not self._is_sharded():
            with torch.enable_grad():
                plain_backward(self.run(torch.neg, local(self.shards[0]).new_zeros((), requires_grad=True)))

    def abort_backward(self) -> None:
        """Reshards after a backward pass that raised, and forgets the gradients that it had not yet reduced."""
        self.reached.clear()
        self.is_in_a_backward_graph = self._is_kept = False
        for full in self._gathered.values():
            full.grad = None
        torch_private.reset_fully_sharded(self)

    def _keep_for(self, starts: Sequence[Tensor]) -> None:
        """Stays gathered for a backward from these tensors, if there are any. Meanwhile the script sees the shards."""
        self._is_kept = True
        if not starts:
            return self._let_go()
        self._give_modules(self.shards)
        for tensor in starts:
            tensor.register_hook(self._take_up_kept)

    def _take_up_kept(self, _: object) -> None:
        if self._is_kept:
            self._is_kept = False
            self._give_modules(self.parameters(recurse=False))

    def _let_go(self: Any) -> None:
        """Frees what was kept for a backward. It may be stale by now, and that backward can gather it again."""
        if self._is_kept:
            self._is_kept = False
            self.reshard()

    def _give_modules(self, parameters: Iterable[Tensor]) -> None:
        for parameter, places in zip(parameters, self.places, strict=True):
            for module, name in places:
                torch_private.put_parameter(module, name, parameter)

    def _note_backward(self, _: object) -> None:
        self.is_in_a_backward_graph |= torch.is_grad_enabled() and bool(self.shards)

    def _is_sharded(self) -> bool:
        return bool(self.shards) and getattr(self, "0") is self.shards[0]

    @contextmanager
    def _writes_kept(self) -> Iterator[None]:
        """Copies the weights back to the shards, as a forward may change them, and through `.data` nothing tells."""
        gathered = [*map(local, self.gathered())]
        memory = [full.data for full in gathered]
        versions, rank, size = self._count_writes(), self.topology.shard_rank, self.topology.shard_size
        # A copy to the host for each forward would double what crosses the bus, so there a comparison comes first.
        before = _bytes_of([local_rows(own, rank, size) for own in memory]) if self.topology.is_offloaded else None
        try:
            yield
        finally:  # a recomputation ends in an exception, as soon as it has what it needs
            parts, rows = [], []
            are_untouched = map(operator.eq, versions, self._count_writes())  # a forward may write to a shard itself
            for full, own, shard, is_untouched in zip(gathered, memory, self.shards, are_untouched, strict=True):
                if full.data_ptr() != own.data_ptr():  # it would miss every later gather
                    full.data = own.copy_(full.data)
                if is_untouched:
                    parts.append(local(shard).data)
                    rows.append(local_rows(own, rank, size))
            if parts and before is not None:
                is_written = not torch.equal(
                    before, torch.cat([as_bytes(local_rows(own, rank, size)) for own in memory])
                )
                parts, rows = (parts, [own.cpu() for own in rows]) if is_written else ([], [])
            if parts:
                (foreach.copy_ if parts[0].dtype == rows[0].dtype else adopt_writes)(parts, rows)

    def _count_writes(self) -> list[int]:
        with torch_private.without_torch_function():  # a guarded shard is slow to ask
            return [*map(torch_private.version, self.shards)]

    def _apart_from_weights(self, output: Any) -> Any:
        """`output`, with a copy in place of any view of a weight, which resharding would leave with no memory."""
        own = {_address(parameter) for parameter in self.parameters(recurse=False)} - {0}
        views = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor) and _address(leaf) in own]
        clones = {view: view.clone() for view in views}
        return map_tensors(lambda tensor: clones.get(tensor, tensor), output) if clones else output


def note_inner_starts(unit: AnyUnit, starts: Sequence[Tensor]) -> None:
    """Has a backward from these outputs run the hooks that the open unit's own will get. It does not keep them."""
    if starts and not isinstance(unit, ResidentUnit):
        if unit.inner_start is None:
            unit.inner_start = torch.empty(0, device="cpu", requires_grad=True)
        for tensor in starts:
            tensor.register_hook(functools.partial(_run_hooks_of, unit.inner_start))


def _run_hooks_of(stand_in: Tensor, gradient: Tensor) -> None:
    for hook in (torch_private.gradient_hooks(stand_in)[0] or {}).values():
        hook(gradient)


def check_places(parameters: Iterable[Tensor], places_of_each: Sequence[Sequence[Place]]) -> None:
    """Raises unless the modules still hold these parameters."""
    for own, places in zip(parameters, places_of_each, strict=True):
        for module, name in places:
            if getattr(module, name, None) is not own:
                raise AccelError(
                    f"{type(module).__name__}.{name} was replaced after set_up(), but fsdp holds the earlier one. "
                    "Replace it before set_up(), or load into it without assign=True. For functional_call(), "
                    "detach() it."
                )


def _bytes_of(tensors: Sequence[Tensor]) -> Tensor | None:
    return torch.cat([*map(as_bytes, tensors)]) if tensors else None


def _note(reached: set[int], index: int, parameter: Tensor) -> None:
    if parameter.grad is not None:
        reached.add(index)


def _address(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0


def _with_graph(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor) and value.requires_grad]


def starts_of_backward(output: Any) -> list[Tensor]:
    """Where backward enters what a forward has built, and the weights must be gathered again."""
    found = list(leaves(output))
    for _ in range(3):  # into objects, such as a distribution, if it has nothing else
        if not _with_graph(found):
            objects = [leaf for leaf in found if not isinstance(leaf, Tensor | nn.Module | type)]
            found = list(leaves([getattr(holder, "__dict__", None) for holder in objects]))
    # A hook on a view is lost if the view is then changed in place.
    return [base for base in map(torch_private.base_of, _with_graph(found)) if base.grad_fn is not None]


class ResidentUnit:
    """Parameters that are split among tensor-parallel peers and not sharded further, so that nothing is gathered.

    It takes a `Unit`'s place in a forward. The script sees guarded shards, and autograd their plain local parts.
    """

    number = -1

    def __init__(self, places: dict[Any, list[Place]]) -> None:
        self.shards, self.places = list(places), list(places.values())
        self.gathered_as = self.shards[0].dtype if places else None
        self.is_open = False
        self.inner_start: Tensor | None = None
        self.parts = {shard: local(shard).detach().requires_grad_() for shard in self.shards}
        for shard, part in self.parts.items():
            vars(part)[STANDS_FOR] = shard

    def gathered(self) -> list[Tensor]:
        """The tensors that the modules hold during a forward."""
        return [getattr(*places[0]) for places in self.places]

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Runs `forward` on DTensors whose gradients go to `parts`."""
        if self.is_open:
            return forward(*args, **kwargs)
        check_places(self.shards, self.places)
        weights: dict[Place, Tensor] = {}
        with torch_private.without_torch_function():
            for (shard, part), places in zip(self.parts.items(), self.places, strict=True):
                part.requires_grad_(shard.requires_grad)
                own = part if torch.is_grad_enabled() else part.detach()  # or the oldest torch fails in inference mode
                weights |= dict.fromkeys(places, from_part(own, shard.shape, shard.device_mesh, shard.placements))
        self.is_open = True
        try:
            with replaced(weights):
                return forward(*args, **kwargs)
        finally:
            self.is_open, self.inner_start = False, None

    def drop_gradients(self) -> None:
        for part in self.parts.values():
            part.grad = None


@contextmanager
def gradients_on_parts(
    units: Sequence[ResidentUnit], trained: Collection[Tensor], *, is_weightless: bool
) -> Iterator[list[Tensor]]:
    """Moves the `trained` shards' gradients to their parts, which it yields, and back."""
    parts = {shard: part for unit in units for shard, part in unit.parts.items() if shard in trained}
    with torch_private.without_torch_function():
        for shard, part in parts.items():
            part.grad = local(shard.grad)
    try:
        yield list(parts.values())
    finally:
        with torch_private.without_torch_function(), torch.no_grad():
            for shard, part in parts.items():
                if part.grad is not local(shard.grad) and not is_weightless:
                    shard.grad = None if part.grad is None else as_shard(part.grad, shard)
                part.grad = None
