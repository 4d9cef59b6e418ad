"""Replaces a method on one of the user's objects, without changing the object's class."""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any


class MethodPatch:
    """Stands in for the method `original`. A deep copy or pickle of its owner gets the original back."""

    def __init__(self, original: Callable[..., Any]) -> None:
        if isinstance(original, type(self)):  # an earlier accelerator's
            original = original.original
        self.original: Callable[..., Any] = original
        functools.update_wrapper(self, self.original, updated=())
        self.__signature__ = inspect.signature(self.original)  # transformers' `generate` goes by it
        self.__code__ = getattr(self.original, "__code__", None)  # and torch.export by this

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((self.original,),)
