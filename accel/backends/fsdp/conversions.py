"""What becomes of a sharded model's `to`, `half` and the like, and of resizing it: its shards cannot change."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from accel import torch_private
from accel.backends.fsdp.whole import ShardError
from accel.errors import AccelError, warn
from accel.patching import MethodPatch, patches


def guard_conversions(module: nn.Module) -> None:
    patches.install(_ConversionPatch(module))
    if hasattr(type(module), _ResizePatch.method):
        patches.install(_ResizePatch(module))


class _ConversionPatch(MethodPatch):
    """Converts all but the shards. torch would swap those for tensors that `fully_shard` knows nothing of."""

    method = torch_private.CONVERT_MODULE
    bypasses_setattr = True

    def __call__(self, /, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        shards = {
            (module, name): parameter
            for module in self.owner.modules()
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
            if isinstance(parameter, DTensor)
        }
        for kind in dict.fromkeys((shard.ndim, shard.dtype, shard.device) for shard in shards.values()):
            _check_conversion(fn, *kind)
        hidden: Any = None
        try:
            for place in shards:
                torch_private.put_parameter(*place, hidden)
            return self.original(fn, *args, **kwargs)
        finally:
            for place, shard in shards.items():
                torch_private.put_parameter(*place, shard)


class _ResizePatch(MethodPatch):
    """Names the script's own line where transformers fails at resizing a sharded layer."""

    method = "resize_token_embeddings"
    bypasses_setattr = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.original(*args, **kwargs)
        except ShardError as error:
            raise AccelError(
                "resize_token_embeddings() cannot resize what fsdp has sharded. Call it before set_up(), and before "
                "building the optimizer."
            ) from error


def _check_conversion(fn: Callable[[Tensor], Tensor], ndim: int, dtype: torch.dtype, device: torch.device) -> None:
    """Finds out what `fn` would do to a shard, by giving it a small tensor of the same kind."""
    sample = torch.empty((2,) * ndim, dtype=dtype, device=device)
    was_shared, converted = sample.is_shared(), fn(sample)
    if converted.dtype != dtype:
        raise AccelError(
            f"A sharded model cannot be cast from {dtype} to {converted.dtype}. Cast it before set_up(), "
            "or set the config key precision."
        )
    if converted.device != device or converted.is_shared() != was_shared:
        target = converted.device if converted.device != device else "shared memory"
        raise AccelError(
            f"A sharded model cannot move from {device} to {target}. "
            "Build another model there, and load acc.state_dict(model) into it."
        )
    if not converted.is_contiguous():
        warn(
            "fsdp keeps sharded weights contiguous, so this memory_format does not apply to them. The results are "
            "the same. Convert the inputs instead, which convolutions then follow."
        )
