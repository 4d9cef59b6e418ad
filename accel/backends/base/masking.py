"""Keeps a backward pass of weight 0 out of the window, NaNs too, also where only the device knows the weight."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from accel.backends.base.gradients import elements
from accel.tensors import by_dtype
from accel.torch_private import foreach

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
# New gradients wait beside the window's until they are this share of all, which bounds the extra memory.
_WAITING_SHARE = 1 / 32


@contextmanager
def masked_one_by_one(has_weight: bool | Tensor, parameters: Sequence[Tensor]) -> Iterator[None]:
    """Turns the gradients that these parameters get inside the block into zeros unless `has_weight`, a launch each."""
    hook = functools.partial(_keep_if, has_weight)
    handles = [parameter.register_hook(hook) for parameter in parameters if parameter.requires_grad]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _keep_if(has_weight: bool | Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if not isinstance(has_weight, Tensor):
        return gradient if has_weight else torch.zeros_like(gradient)
    if gradient.is_sparse:
        gradient = gradient.coalesce()
        gradient.values().masked_fill_(~has_weight, 0)
        return gradient
    return torch.where(has_weight, gradient, 0)


class Mask:
    """Zeroes gradients unless a flag on the device is true, with one launch for any number of them."""

    def __init__(self, has_weight: Tensor) -> None:
        self._as_integer = functools.cache(has_weight.to)

    def apply(self, gradients: Iterable[Tensor]) -> None:
        """Multiplies the gradients' bits by 0 or 1, since 0 times a NaN would be a NaN."""
        for alike in by_dtype(map(elements, gradients)):
            integer = _INTEGERS[alike[0].element_size()]
            foreach.mul_([grad.view(integer) for grad in alike], self._as_integer(integer))


class MaskedPass:
    """Holds the window's gradients aside during a backward pass, so that autograd adds nothing unmasked to them.

    Args:
        mask: Is applied to each new gradient before it joins the window's.
        parameters: Their `.grad` is None from here on, until autograd brings a new one or the pass ends.
    """

    def __init__(self, mask: Mask, parameters: Sequence[Tensor]) -> None:
        self._mask, self._parameters = mask, parameters
        self.earlier = {param: param.grad for param in parameters if param.grad is not None}
        for parameter in self.earlier:
            parameter.grad = None
        self._waiting: dict[Tensor, None] = {}
        self._waiting_size = 0

    @contextmanager
    def merging(self) -> Iterator[None]:
        """Runs the pass in the block, and merges its gradients a few at a time as they come."""
        hook = functools.partial(self._note_arrival, sum(map(Tensor.numel, self.earlier)) * _WAITING_SHARE)
        handles = [param.register_post_accumulate_grad_hook(hook) for param in self.earlier if param.requires_grad]
        try:
            yield
            self._merge(self._parameters)
        finally:
            for handle in handles:
                handle.remove()
            for parameter, gradient in self.earlier.items():
                parameter.grad = gradient

    def merge_into_bucket(self, bucket: Tensor, parameters: Sequence[Tensor]) -> None:
        """Masks a flat buffer, of which these parameters' new gradients are views, and adds the earlier ones to it."""
        self._mask.apply([bucket])
        new = {param: param.grad for param in parameters if param in self.earlier and param.grad is not None}
        _add(list(new.values()), [self.earlier.pop(param) for param in new])

    def _note_arrival(self, limit: float, parameter: Tensor) -> None:
        self._waiting[parameter] = None
        self._waiting_size += parameter.numel()
        if self._waiting_size >= limit:
            self._merge(self._waiting)
            self._waiting, self._waiting_size = {}, 0

    def _merge(self, parameters: Iterable[Tensor]) -> None:
        new = {param: _coalesced(param.grad) for param in parameters if param.grad is not None}
        self._mask.apply(new.values())
        dense = []
        for parameter, gradient in new.items():
            parameter.grad, earlier = None, self.earlier.get(parameter)
            if earlier is None:
                self.earlier[parameter] = gradient
            elif earlier.is_sparse or gradient.is_sparse:
                self.earlier[parameter] = gradient + earlier if earlier.is_sparse else earlier + gradient
            else:
                dense.append(parameter)
        _add([self.earlier[param] for param in dense], [new[param] for param in dense])


def _coalesced(gradient: Tensor) -> Tensor:
    return gradient.coalesce() if gradient.is_sparse else gradient


def _add(targets: list[Tensor], terms: list[Tensor]) -> None:
    with torch.no_grad():
        for own_targets, own_terms in zip(by_dtype(targets), by_dtype(terms), strict=True):
            foreach.add_(own_targets, own_terms)
