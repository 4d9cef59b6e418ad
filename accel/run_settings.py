"""A run's settings as plain data, for checkpoints and records, and which changes to them alter the run."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from accel.backends.base.runtime import DistributedRuntime
from accel.config.messages import brief
from accel.config.model import MESH_KEYS
from accel.data import BatchState

Settings = Mapping[str, Any]

# How the work is divided, which changes only the order of sums.
_SIZES = ("accumulation_steps", "global_batch_size", "batches_per_update")
SPLIT = ("backend", "processes", *_SIZES, "shard_optimizer", "offload", *MESH_KEYS)
BOOKKEEPING = ("timeout", "handle_signals", "max_skipped_steps", "find_unused_parameters")
_KERNELS = ("device", "matmul_rounding", "threads", "fused", "compile", "activation_checkpointing", "fsdp_blocks")
# The checkpoint's seed replaces the config's, `precision` has what `opt_level` came to, and sizes are compared apart.
_NO_CHANGE = (*SPLIT, *BOOKKEEPING, *_KERNELS, "xla_barrier", "seed", "opt_level", "batch_size", "samples_per_update")
_FOR_FP16 = ("loss_scale", "min_loss_scale", "max_loss_scale", "loss_scale_growth_interval")
_MAX_DEPTH = 4


class RunSettings:
    """The config, with what `auto`, `mixed` and the size of an update have come to."""

    def __init__(self, name: str, runtime: DistributedRuntime, precision: str, batch_state: BatchState) -> None:
        self._name, self._runtime, self._precision, self._batch_state = name, runtime, precision, batch_state

    def describe(self) -> dict[str, Any]:
        """The settings as JSON. A size is None while it depends on a loader that is not set up."""
        config, cursors = self._batch_state.config, self._batch_state.cursors.positions(after=False)
        sizes = (cursor.shape.batch_size for cursor in reversed(cursors) if cursor.role == "training")
        batch_size = next(sizes, self._batch_state.batch_size)
        batch_size, samples = int(batch_size) if batch_size else None, config.global_batch_size
        if samples is not None:
            batches = samples // batch_size if batch_size else None
        else:
            batches = self._batch_state.sharding_for(batch_size).per_update
            samples = batches * batch_size if batch_size else None
        keys = {key: getattr(config, key) for key in _SIZES} | {"batches_per_update": batches}
        return self._fixed | keys | {"batch_size": batch_size, "samples_per_update": samples}

    @functools.cached_property
    def _fixed(self) -> dict[str, Any]:
        config, runtime = self._runtime.config, self._runtime
        return {key: _plain(value) for key, value in config if key not in ("record", "trackers")} | {
            "backend": self._name,
            "device": runtime.device.type,
            "precision": self._precision,
            "processes": runtime.ranks.world_size,
            "matmul_rounding": runtime.matmul_rounding,
        }


def differences(first: Settings, second: Settings) -> dict[str, tuple[Any, Any]]:
    """The settings that both have, with different values."""
    return {key: (value, second[key]) for key, value in first.items() if key in second and value != second[key]}


def changes_to_the_run(then: Settings, now: Settings) -> list[str]:
    """A phrase for each difference that makes another run, and not only rounds it differently."""
    changed = differences(then, now)
    has_loss_scale = now["precision"].startswith("fp16")
    keys = [key for key in changed if key not in _NO_CHANGE and (has_loss_scale or key not in _FOR_FP16)]
    if "threads" in changed and now["bitwise"] and (then["threads"] or 1) != (now["threads"] or 1):
        keys.append("threads")
    phrases = [f"{key} was {brief(then[key])} and is {brief(now[key])}" for key in keys]
    for unit, key in (("samples", "samples_per_update"), ("batches", "batches_per_update")):
        before, after = then.get(key), now[key]
        if before and after:
            if before != after:
                phrases.append(
                    f"an update had {brief(before)} {unit} over all processes and has {after} "
                    "(global_batch_size or batches_per_update holds it on any process count)"
                )
            break
    return phrases


def _plain(value: object, depth: int = 0) -> Any:
    """`value` as JSON. What cannot be stored, such as a function among `compile`'s options, leaves only its name."""
    if value is None or type(value) in (bool, str) or (type(value) is int and value.bit_length() <= 64):
        return value
    if type(value) is float:
        return value if math.isfinite(value) else repr(value)
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        return {str(_plain(key, _MAX_DEPTH)): _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _MAX_DEPTH:
        return [_plain(item, depth + 1) for item in value]
    return f"<{(value if isinstance(value, type | type(_plain)) else type(value)).__name__}>"
