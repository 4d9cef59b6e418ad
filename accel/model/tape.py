"""Notes the ops that a model's constructor runs on empty parameters, so that they can be run again on real numbers."""

import inspect
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from accel import torch_private
from accel.randomness import derive, seed_host, seeded
from accel.tensors import leaves, map_tensors, size_in_bytes

GIVEN_BYTES = 64 * 2**20  # how much a tape keeps of the real tensors that go into empty ones
OVERWRITES = {"normal_", "uniform_", "kaiming_uniform_", "constant_", "fill_", "zero_"}
_ALLOCATES = {"empty", "empty_like", "new_empty", "empty_strided"}
_COPIES = {"to", "type", "type_as", "clone", "contiguous", "float", "double", "half", "bfloat16"}


@dataclass(frozen=True)
class _View:
    """A tensor on the meta device, as a place in one of the tape's numbered storages."""

    storage: int
    storage_bytes: int
    dtype: torch.dtype
    layout: tuple[Any, ...]  # offset, shape and strides

    def is_whole(self) -> bool:
        return bool(self.layout[1].numel() * self.dtype.itemsize == self.storage_bytes)

    def on(self, storages: dict[int, Tensor]) -> Tensor:
        if self.storage not in storages:  # these bits are NaN in every type, so what nothing writes stays empty
            storages[self.storage] = torch.full((self.storage_bytes,), 255, dtype=torch.uint8, device="cpu")
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        return tensor.set_(storages[self.storage].untyped_storage(), *self.layout)


@dataclass(frozen=True)
class Step:
    """One op that wrote to an empty tensor, or made one."""

    number: int
    func: Callable[..., Any] | None  # None if it cannot be run again
    arguments: Any
    callers: frozenset[CodeType]
    reads: set[int]  # storages, here and in `writes`. One that is written in part is read too
    writes: set[int]
    results: dict[int, _View]  # the new ones, by their place among its results
    is_copy: bool  # it only casts or clones an empty tensor


@dataclass(frozen=True, eq=False)
class History:
    """How an empty tensor got its values."""

    tape: "Tape"
    view: _View
    version: int  # its count of writes as the block ended

    def steps(self) -> list[Step]:
        """Those that its values depend on, in order."""
        needed, found = {self.view.storage}, []
        for step in reversed(self.tape.steps):
            if not needed.isdisjoint(step.writes):
                found.append(step)
                needed = needed - step.writes | step.reads
        return found[::-1]

    def replay(self, seed: int) -> Tensor:
        """Its values, on the host. It seeds the generators for each step, so a copy gets its original's numbers."""
        storages: dict[int, Tensor] = {}

        def real(value: Any) -> Any:
            return value.on(storages) if isinstance(value, _View) else "cpu" if _is_meta_device(value) else value

        for step in self.steps():
            assert step.func is not None
            seed_host(derive(seed, step.number))
            args, kwargs = _map_arguments(real, step.arguments)
            results = list(leaves(step.func(*args, **kwargs)))
            for place, view in step.results.items():
                view.on(storages).copy_(results[place])
        return self.view.on(storages)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # ops cannot be pickled


@dataclass(eq=False)
class Tape:
    """What one `init_empty` block did."""

    steps: list[Step] = field(default_factory=list)
    given: list[Tensor] = field(default_factory=list)  # the real tensors among the steps' arguments
    callers: set[CodeType] = field(default_factory=set)  # all functions that were running at any step


class Recorder(TorchFunctionMode):
    """Writes a tape, of what this thread does inside a `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self._tape = Tape()
        self._numbers: dict[torch.UntypedStorage, int] = {}
        self._blanks: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._given_bytes = 0
        self._of_parameters: set[int] = set()  # storages

    def history_of(self, tensor: Tensor) -> History:
        return History(self._tape, self._view(tensor), torch_private.version(tensor))

    def fill_by_products(self, tensors: Iterable[object]) -> None:
        """Gives their numbers to those that are empty only for being made on a weight's device, as Swin's masks are."""
        for tensor in {tensor: None for tensor in tensors if isinstance(tensor, Tensor) and _is_empty(tensor)}:
            history = self.history_of(tensor)
            steps = history.steps()
            if steps and all(step.func and self._of_parameters.isdisjoint(step.reads | step.writes) for step in steps):
                with seeded(seed := int(torch.randint(2**62, (), device="cpu"))):
                    torch_private.replace_data(tensor, history.replay(seed))

    def emptied(self, data: Tensor) -> Tensor:
        """A tensor on the meta device, which stands for `data`."""
        if id(data) in self._blanks and not torch_private.version(data):
            return torch.empty_like(data, device="meta")
        return data.detach().to("meta", copy=True)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, getter = getattr(func, "__name__", ""), getattr(func, "__self__", None)
        kwargs = kwargs or {}
        before = {leaf: torch_private.version(leaf) for leaf in leaves((args, kwargs)) if _is_empty(leaf)}
        if before and name == "__get__" and getter is Tensor.is_meta:
            self._note_skipped_initialiser(args[0])
        views = {tensor: self._view(tensor) for tensor in before}
        try:
            result = func(*args, **kwargs)
        except RuntimeError:  # it may need numbers, as when it writes to a real buffer
            self.fill_by_products(before)
            if all(tensor.is_meta for tensor in before):
                raise
            return self.__torch_function__(func, types, args, kwargs)
        made = {
            place: leaf
            for place, leaf in enumerate(leaves(result))
            if _is_empty(leaf) and leaf.untyped_storage() not in self._numbers
        }
        written = [tensor for tensor, version in before.items() if torch_private.version(tensor) != version]
        if name in _ALLOCATES:
            self._blanks[id(result)] = result
        elif made or written:
            self._note(func, name, (args, kwargs), views=views, written=written, made=made)
        return result

    def _note_skipped_initialiser(self, tensor: Tensor) -> None:
        """`nn.init.trunc_normal_` and a few others return at once for an empty tensor, so the call itself is noted."""
        stack = traceback.walk_stack(inspect.currentframe())
        if frames := [frame for frame, _ in stack if frame.f_globals is vars(nn.init)]:
            code, values = frames[-1].f_code, frames[-1].f_locals
            args = tuple(values[name] for name in code.co_varnames[: code.co_argcount])
            func = inspect.unwrap(getattr(nn.init, code.co_name))
            self._note(func, "fill_", (args, {}), views={tensor: self._view(tensor)}, written=[tensor], made={})
            torch.autograd.graph.increment_version(tensor)

    def _note(
        self,
        func: Callable[..., Any],
        name: str,
        arguments: Any,
        views: dict[Tensor, _View],
        written: Sequence[Tensor],
        made: dict[int, Tensor],
    ) -> None:
        given = [leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor) and leaf not in views]
        size = sum(map(size_in_bytes, given))
        has_generator = any(isinstance(leaf, torch.Generator) for leaf in leaves(arguments))
        can_repeat = self._given_bytes + size <= GIVEN_BYTES and not has_generator
        copies = {tensor: tensor.detach().to("cpu", copy=True).contiguous() for tensor in given if can_repeat}
        self._given_bytes += size * can_repeat
        self._tape.given += copies.values()

        is_overwrite = name in (*OVERWRITES, "copy_") and len(written) == 1 and views[written[0]].is_whole()
        unread = written[0] if is_overwrite else _unread(name, arguments[0])
        results = {place: self._view(tensor) for place, tensor in made.items()}
        stand_ins: dict[Tensor, object] = {**views, **copies}
        step = Step(
            number=len(self._tape.steps),
            func=func if can_repeat else None,
            arguments=map_tensors(stand_ins.get, arguments),
            callers=frozenset(frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())),
            reads={view.storage for tensor, view in views.items() if tensor is not unread},
            writes={view.storage for view in (*map(views.__getitem__, written), *results.values())},
            results=results,
            is_copy=name in _COPIES and not given,
        )
        self._tape.steps.append(step)
        self._tape.callers |= step.callers

    def _view(self, tensor: Tensor) -> _View:
        storage = tensor.untyped_storage()
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        number = self._numbers.setdefault(storage, len(self._numbers))
        if isinstance(tensor, nn.Parameter):
            self._of_parameters.add(number)
        return _View(number, storage.nbytes(), tensor.dtype, layout)


def _unread(name: str, args: Sequence[Any]) -> object:
    """The argument, if any, whose numbers an op does not use."""
    if name.endswith("like") or name.startswith("new_"):
        return args[0] if args else None
    if name in ("to", "type_as"):
        return args[1] if len(args) > 1 else None
    return None


def _map_arguments(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_map_arguments(change, item) for item in value)
    return {key: _map_arguments(change, item) for key, item in value.items()} if type(value) is dict else change(value)


def _is_empty(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_meta and value.layout == torch.strided


def _is_meta_device(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value) == "meta"
