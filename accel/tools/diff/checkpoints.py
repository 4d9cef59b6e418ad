"""Compares two checkpoints: where their runs stand, their weights, and their optimizers' state."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from accel.checkpoint import Place, codec, format, frozen, store
from accel.checkpoint.frozen import Fingerprint, fingerprint_of_whole
from accel.checkpoint.shard_reader import read_whole
from accel.checkpoint.storage import Storage
from accel.errors import AccelError, first_few
from accel.run_settings import Settings, differences
from accel.tensors import as_bytes
from accel.tools.diff.finding import KINK, Finding, counted, tolerance

_GROWTH = 10  # a checkpoint does not show how its gap grew, so it gets this many times a record's tolerance
_NOISE = 1e-4  # a gradient that stays this far below the model's typical one is rounding around a true 0
_PIECE = 2**20  # numbers compared at a time


@dataclass
class _Checkpoint:
    updates: list[int]  # of each update group
    settings: Settings
    place: list[tuple[int, int]]  # each driving loader's epoch, and the samples or batches read of it
    rates: list[float]
    weights: dict[str, Tensor]
    optimizer_state: dict[str, Tensor]
    left_out: dict[str, Fingerprint]  # the frozen weights that it lacks


class _Gap(NamedTuple):
    name: str
    relative: float
    largest_difference: float
    has_same_bits: bool


def compare_checkpoints(first: tuple[Storage, Place], second: tuple[Storage, Place]) -> Finding:
    notes: list[str] = []
    a, b = _open(*first, "A", notes), _open(*second, "B", notes)
    limit = min(0.1, _GROWTH * tolerance(a.settings, b.settings))
    finding = Finding("checkpoints", "different", "", tolerance=limit, notes=notes)
    finding.settings = differences(a.settings, b.settings)
    if not (a.settings and b.settings):
        notes.append("The settings were not compared, as a checkpoint of the first release holds none.")

    def differ(what: str, detail: str, parameter: str | None = None) -> Finding:
        finding.what, finding.parameter, finding.summary = what, parameter, f"The checkpoints differ: {detail}."
        return finding

    prints = _take_out_frozen(a, b)
    if odd := _odd_names(a.weights, b.weights) or _odd_names(*prints):
        return differ("parameters", f"they do not both have {first_few(odd)} in the same shape", odd[0])
    noise = _find_noise(a)
    weights = list(_gaps(a.weights, b.weights, noise))
    worst = max(weights, key=lambda distance: distance.relative, default=_Gap("", 0, 0, True))
    finding.gap = worst.relative
    finding.largest_weight_difference = max((distance.largest_difference for distance in weights), default=0.0)
    if a.updates != b.updates:
        counts = [" and ".join(map(str, checkpoint.updates)) or "0" for checkpoint in (a, b)]
        return differ("updates", f"A was saved after update {counts[0]}, and B after update {counts[1]}")
    if a.place and b.place and a.place != b.place:
        return differ("data", "their training loaders are at different places")
    if len(a.rates) == len(b.rates):
        for one, other in zip(a.rates, b.rates, strict=True):
            if not math.isclose(one, other, rel_tol=1e-6):
                return differ("learning rate", f"the learning rate is {one:.8g} in A and {other:.8g} in B")
    if worst.relative > limit:
        notes.append("Rounding can grow so large over a long run. Records show where a gap began, and how it grew.")
        detail = f"the weights of {worst.name} are {worst.relative:.2g} apart, and the tolerance is {limit:g}"
        return differ("weights", detail, worst.name)
    if odd := [name for name, fingerprint in prints[0].items() if not fingerprint.matches(prints[1][name])]:
        return differ("weights", f"the frozen {first_few(odd)} have different fingerprints", odd[0])
    if prints[0]:
        notes.append(f"Frozen weights that were left out were compared by fingerprint: {first_few([*prints[0]])}.")
    if odd := _odd_names(a.optimizer_state, b.optimizer_state):
        notes.append(f"Optimizer state that only one has was not compared: {first_few(odd)}.")
    common = {name: value for name, value in a.optimizer_state.items() if name not in odd}
    states = list(_gaps(common, b.optimizer_state, noise={}))
    # It follows the latest gradients, whose gap is wider than the weights'.
    if (state := max(states, key=lambda distance: distance.relative, default=worst)).relative > max(4 * limit, KINK):
        return differ("optimizer", f"the optimizer's {state.name} is {state.relative:.2g} apart")
    after = f"after {counted(max(a.updates, default=0), 'update')}"
    have_same_types = all(fingerprint.dtype == prints[1][name].dtype for name, fingerprint in prints[0].items())
    if have_same_types and all(distance.has_same_bits for distance in (*weights, *states)):
        finding.verdict, finding.summary = "identical", f"The checkpoints are the same to the last bit, {after}."
    else:
        if noise:
            notes.append(f"Weights whose gradients are only rounding noise were not judged, in {first_few([*noise])}.")
        size = f"The largest gap in the weights is {worst.relative:.2g}, and the tolerance {limit:g}."
        finding.verdict, finding.summary = "rounding", f"The checkpoints are the same to rounding, {after}. {size}"
    return finding


def _open(storage: Storage, path: Place, label: str, notes: list[str]) -> _Checkpoint:
    """The checkpoint at `path`, or the newest in it. A damaged one is an error, where `load` would take an older."""
    folder = path
    try:
        if not (entries := store.entries(storage, path)):
            raise AccelError(f"There is no checkpoint at {path}. Give one, or the directory that was passed to save().")
        if (folder := entries[0].path) != path:
            notes.append(f"{label} is {folder}.")
        manifest = format.read_manifest(storage, folder)
        return _parse((read_whole if format.is_sharded(manifest) else format.read)(storage, folder, manifest))
    except OSError as error:
        raise AccelError(f"Cannot read {folder}: {error.strerror or error}. Check its permissions.") from None
    except format.DamagedError as damage:
        fault = str(damage)
    except (SafetensorError, LookupError, TypeError, ValueError, AttributeError, RuntimeError):
        fault = "its content is not what accel writes"
    raise AccelError(f"The checkpoint {folder} is damaged: {fault}. `accel inspect` lists those that are whole.")


def _parse(content: format.Content) -> _Checkpoint:
    def part(key: str) -> Any:
        return codec.decode(content.state.get(key), content.tensors[format.STATE_TENSORS].__getitem__)

    groups, rests = part("groups"), part("models")
    weights: dict[str, Any] = {}
    left_out: dict[str, Fingerprint] = {}
    for number, (rest, absent) in enumerate(zip(rests, frozen.decode(content), strict=True)):
        prefix = f"model {number}." if len(rests) > 1 else ""
        weights |= {
            f"{prefix}{key}": value for key, value in (content.tensors[format.model_file(number)] | rest).items()
        }
        left_out |= {f"{prefix}{key}": fingerprint for key, fingerprint in absent.items()}
    state: dict[str, Any] = {}
    rates = []
    for number, group in enumerate(groups, 1):
        suffix = f" in update group {number}" if len(groups) > 1 else ""
        weights |= {f"loose parameter {n}{suffix}": param for n, param in enumerate(group["loose_parameters"])}
        for optimizer in group["optimizers"]:
            saved = optimizer["state"]
            for names, param_group in zip(optimizer["names"], saved["param_groups"], strict=True):
                rates += [] if param_group.get("lr") is None else [float(param_group["lr"])]
                for name, index in zip(names, param_group["params"], strict=True):
                    state |= {f"{key} of {name}{suffix}": value for key, value in saved["state"].get(index, {}).items()}
    settings = dict(part("config") or {})
    float(settings.get("matmul_rounding", 0))
    place = [_place(loader) for loader in part("processes")[0]["loaders"] if loader["role"] == "training"]
    updates = [int(group["index"]) for group in groups]
    return _Checkpoint(
        updates, settings, place, rates, weights=_dense(weights), optimizer_state=_dense(state), left_out=left_out
    )


def _place(loader: Mapping[str, Any]) -> tuple[int, int]:
    position = loader["position"]
    if position["done"]:  # its count has the last turn's fillers
        return position["epoch"] + 1, 0
    return position["epoch"], position["batches"] * (loader["shape"]["batch_size"] or 1)


def _dense(values: Mapping[str, object]) -> dict[str, Tensor]:
    tensors = {name: value.to_dense() for name, value in values.items() if isinstance(value, Tensor)}
    return {name: torch.view_as_real(tensor) if tensor.is_complex() else tensor for name, tensor in tensors.items()}


def _take_out_frozen(*both: _Checkpoint) -> list[dict[str, Fingerprint]]:
    """Each one's fingerprints of the weights that either has left out. Those are taken out of its `weights`."""
    names = [name for checkpoint in both for name in checkpoint.left_out]
    return [
        checkpoint.left_out
        | {name: fingerprint_of_whole(checkpoint.weights.pop(name)) for name in names if name in checkpoint.weights}
        for checkpoint in both
    ]


def _odd_names(first: Mapping[str, Tensor | Fingerprint], second: Mapping[str, Tensor | Fingerprint]) -> list[str]:
    shapes = [{(name, tuple(tensor.shape)) for name, tensor in side.items()} for side in (first, second)]
    return sorted({name for name, _ in shapes[0] ^ shapes[1]})


def _find_noise(checkpoint: _Checkpoint) -> dict[str, Tensor]:
    """By name, masks of the weights that Adam moves by noise, such as attention's key bias. They change nothing."""
    squares = {name: checkpoint.optimizer_state.get(f"exp_avg_sq of {name}") for name in checkpoint.weights}
    known = {
        n: square for n, square in squares.items() if square is not None and square.shape == checkpoint.weights[n].shape
    }
    mean = sum(float(square.sum(dtype=torch.float32)) for square in known.values()) / (
        sum(map(Tensor.numel, known.values())) or 1
    )
    masks = ((name, (square > 0) & (square < _NOISE**2 * mean)) for name, square in known.items())
    return {name: mask for name, mask in masks if mask.any()}


def _gaps(first: Mapping[str, Tensor], second: Mapping[str, Tensor], noise: Mapping[str, Tensor]) -> Iterator[_Gap]:
    """As for a record, a distance is taken over a tensor's own size and the typical size of all."""
    measured = {name: _measure(tensor, second[name], noise.get(name)) for name, tensor in first.items()}
    floats = [name for name, tensor in first.items() if tensor.is_floating_point() and tensor.ndim]
    typical = math.hypot(*(measured[name][1] for name in floats)) / math.sqrt(
        sum(first[n].numel() for n in floats) or 1
    )
    for name, (distance, size, largest, has_same_bits) in measured.items():
        scale = size + typical * math.sqrt(first[name].numel())
        yield _Gap(name, distance / scale if distance and scale else distance, largest, has_same_bits)


def _measure(first: Tensor, second: Tensor, noise: Tensor | None) -> tuple[float, float, float, bool]:
    """The distance outside `noise`, the larger norm, the largest difference, and whether all bits are the same."""
    distance = size = largest = 0.0
    has_same_bits = first.dtype == second.dtype
    flats = first.reshape(-1), second.reshape(-1)
    for start in range(0, first.numel(), _PIECE):
        one, other = (flat[start : start + _PIECE] for flat in flats)
        has_same_bits = has_same_bits and torch.equal(as_bytes(one), as_bytes(other))
        one, other = one.double(), other.double()
        size = math.hypot(size, max(float(piece.nan_to_num(0, 0, 0).norm()) for piece in (one, other)))
        if not has_same_bits:
            is_same = (one == other) | (one.isnan() & other.isnan())
            difference = (one - other).abs().masked_fill(is_same, 0).nan_to_num(math.inf, math.inf)
            largest = max(largest, float(difference.max()))
            if noise is not None:
                difference.masked_fill_(noise.reshape(-1)[start : start + _PIECE], 0)
            distance = math.hypot(distance, float(difference.norm()))
    return distance, size, largest, has_same_bits
