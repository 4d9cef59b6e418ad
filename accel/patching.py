"""The methods that accel replaces on a user's objects. `patches` installs, suspends and undoes every one.

| method                                      | its patch is in   | it lasts          |
|---------------------------------------------|-------------------|-------------------|
| a model's `forward`                         | `model/forward`   | for good          |
| a BatchNorm layer's `forward`               | `model/batchnorm` | for good          |
| with `bitwise`, a module's `forward`        | `backends/exact`  | for good          |
| a block's `forward`                         | `model/recompute` | for good          |
| a patched module's `__reduce_ex__`          | this file         | for good          |
| a sharded module's `forward`                | `backends/fsdp`   | for good          |
| its `state_dict`, copies and pickles        | `backends/fsdp`   | for good          |
| a sharded module's `_apply`                 | `backends/fsdp`   | for good          |
| a sharded model's `resize_token_embeddings` | `backends/fsdp`   | for good          |
| a sharded optimizer's `state_dict`, copies  | `backends/base`   | for good          |
| a sharded or offloaded optimizer's loading  | `backends`        | for good          |
| an optimizer's `step`, `zero_grad`          | `train`           | until `close()`   |
| a model's `zero_grad`                       | `train`           | until `close()`   |
| SAM's `first_step`, `second_step`           | `train`           | until `close()`   |
| an optimizer's `add_param_group`            | `train`           | until `close()`   |
| on XLA, what saves or loads an optimizer    | `train`           | until `close()`   |
| a scheduler's `step`, `state_dict`          | `train`           | until `close()`   |
| a sampler's or dataset's `set_epoch`        | `data/source`     | for good          |
| a `DataLoader`'s `_get_iterator`            | `data/misuse`     | until it is read  |

Apart from those, `train/wrappers` wraps `torch.autograd.backward` and a GradScaler's methods while an accelerator is
open, `train/schedulers` has torch's schedulers register as they are made, and `model/empty` replaces
`nn.Parameter.__new__` for the length of an `init_empty()` block. Once a model is sharded, `backends/fsdp/guarded` has
`Tensor.data`.
"""

import functools
import inspect
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, TypeVar

from torch import nn


class MethodPatch:
    """Stands in for the method named `method` of `owner`, once installed. A subclass defines `__call__`.

    A deep copy or pickle of the owner gets `original` back, and a module's has no trace of the patch. A patch that
    may be suspended or undone calls `original` while `is_active` is false, since the script may have wrapped it.
    """

    method: ClassVar[str]
    bypasses_setattr: ClassVar[bool] = False  # for owners that may forbid or redirect assignment, as frozen datasets do

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.is_active = True
        self.original: Callable[..., Any] = getattr(owner, self.method)
        self.was_on_instance = self.method in vars(owner)
        if isinstance(earlier := self.original, type(self)):  # another accelerator's, which this one replaces
            self.original, self.was_on_instance = earlier.original, earlier.was_on_instance
        self.imitate_original()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((self.original,),)

    def imitate_original(self) -> None:
        """Takes on the original's name, docstring and signature."""
        functools.update_wrapper(self, self.original, updated=())
        self.__signature__ = inspect.signature(self.original)  # transformers' `generate` goes by it
        self.__code__ = getattr(self.original, "__code__", None)  # and torch.export by this

    def attributes(self) -> dict[str, Any]:
        """What installing the patch sets on its owner."""
        return {self.method: self}

    def is_outermost(self) -> bool:
        """Whether a call of the owner's method comes straight to this patch."""
        current = getattr(self.owner, self.method, None)
        return current is self or getattr(current, "__func__", None) is self


class _CopyWithoutPatches(MethodPatch):
    """Leaves a module's patches out of its pickles and copies. `weights_only` loading refuses even a bound method."""

    method = "__reduce_ex__"
    bypasses_setattr = True

    def __init__(self, owner: nn.Module) -> None:
        super().__init__(owner)
        if not self.was_on_instance:  # a deep copy binds this anew, and would leave a built-in method on the original
            self.original = types.MethodType(type(owner).__reduce_ex__, owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._without_patches(self.original(*args, **kwargs))

    def _without_patches(self, part: Any) -> Any:
        """A class's own `__reduce__` may put its attributes among the arguments, and not only in the state."""
        if type(part) is tuple:
            return tuple(map(self._without_patches, part))
        if type(part) is not dict or not any(isinstance(value, MethodPatch) for value in part.values()):
            return part
        attributes = dict(part)
        for name in part:
            while isinstance(patch := attributes.get(name), MethodPatch) and patch.method == name:
                if patch.was_on_instance:
                    attributes[name] = patch.original
                else:
                    del attributes[name]
        return attributes


Patch = TypeVar("Patch", bound=MethodPatch)


class PatchRegistry:
    """Knows the latest patch of each method of each object, and keeps none of them alive."""

    def __init__(self) -> None:
        # By id, as an owner may be unhashable. A patch holds its owner, so the id is not reused meanwhile.
        self._latest: weakref.WeakValueDictionary[tuple[int, str], MethodPatch] = weakref.WeakValueDictionary()

    def install(self, patch: Patch) -> Patch:
        """Puts `patch` in place of its method, and returns it."""
        for name, value in patch.attributes().items():
            _assign(patch, name, value)
        self._latest[id(patch.owner), patch.method] = patch
        if isinstance(patch.owner, nn.Module) and not isinstance(patch.owner.__reduce_ex__, MethodPatch):
            self.install(_CopyWithoutPatches(patch.owner))
        return patch

    def find(self, owner: object, kind: type[Patch]) -> Patch | None:
        """The patch of this kind that is in force on `owner`, even if the script has wrapped it."""
        patch = self._latest.get((id(owner), kind.method))
        return patch if isinstance(patch, kind) else None

    def undo(self, patch: MethodPatch) -> None:
        """Gives the owner its own method back. Where the script has wrapped the patch, it passes calls on instead."""
        patch.is_active = False
        if self.find(patch.owner, type(patch)) is patch:
            del self._latest[id(patch.owner), patch.method]
        if patch.is_outermost():
            _put_original_back(patch)

    def suspended(self, owners: Iterable[object], *methods: str) -> AbstractContextManager[None]:
        """Inside the block, these methods of these objects are their originals in all but name."""
        return Suspension(self._patches_of(owners, methods))

    @contextmanager
    def uninstalled(self, owners: Iterable[object], *methods: str) -> Iterator[None]:
        """Lets another library wrap these methods inside the block. accel's patches then go on top of its wrappers."""
        found = [patch for patch in self._patches_of(owners, methods) if patch.is_outermost()]
        for patch in found:
            _put_original_back(patch)
        try:
            yield
        finally:
            for patch in found:
                patch.original = getattr(patch.owner, patch.method)
                patch.was_on_instance = patch.method in vars(patch.owner)
                self.install(patch)

    def _patches_of(self, owners: Iterable[object], methods: Iterable[str]) -> list[MethodPatch]:
        found = []
        for owner in owners:
            for method in methods:
                if (patch := self._latest.get((id(owner), method))) is not None and patch.is_active:
                    found.append(patch)
        return found


class Suspension:
    """Makes patches inactive for a block. Each update enters one, and a generator would take several times as long."""

    def __init__(self, patches: Iterable[MethodPatch]) -> None:
        self._suspended = [patch for patch in patches if patch.is_active]

    def __enter__(self) -> None:
        for patch in self._suspended:
            patch.is_active = False

    def __exit__(self, *exception: object) -> None:
        for patch in self._suspended:
            patch.is_active = True


def _assign(patch: MethodPatch, name: str, value: object) -> None:
    if patch.bypasses_setattr:
        vars(patch.owner)[name] = value
    else:
        setattr(patch.owner, name, value)


def _put_original_back(patch: MethodPatch) -> None:
    if patch.method in vars(patch.owner) and not patch.was_on_instance:
        del vars(patch.owner)[patch.method]
    else:
        _assign(patch, patch.method, patch.original)


# One for the process, since patches outlive their accelerator, and the next must find them.
patches = PatchRegistry()
