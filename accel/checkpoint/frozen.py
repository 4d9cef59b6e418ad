"""Leaves frozen parameters out of a checkpoint, and knows them again by their fingerprints."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from accel.backends.base.device import LocalRuntime
from accel.backends.base.runtime import DistributedRuntime
from accel.checkpoint import codec, weights
from accel.checkpoint.format import Content, is_storable
from accel.comm.communicator import Communicator
from accel.comm.stream import Destination
from accel.errors import AccelError, first_few
from accel.model import adapters
from accel.tools import sketch
from accel.train import UpdateGroups

# A few numbers by which a tensor is known again, however it is split among processes: the record's sketch of it.

_PORTION = 2**22  # numbers at a time, which bounds the copies that a sketch makes
_SAME_TYPE_TOLERANCE = 1e-3  # of the norm. The projections' own rounding depends on the device and the split


class Fingerprint(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    bits: int  # a checksum
    norm: float
    projections: tuple[float, ...]

    def matches(self, other: "Fingerprint") -> bool:
        """Whether both stand for the same numbers: to the last bit, or if their types differ, to rounding."""
        if self.shape != other.shape or (self.dtype == other.dtype and self.bits != other.bits):
            return False
        floats = [side.dtype for side in (self, other) if side.dtype.is_floating_point and self.dtype != other.dtype]
        limit = max([_SAME_TYPE_TOLERANCE, *(2 * torch.finfo(dtype).eps for dtype in floats)]) * self.norm
        if not (math.isfinite(self.norm) and math.isfinite(other.norm)):  # as for a mask of -inf
            return repr(self.norm) == repr(other.norm)
        pairs = zip((self.norm, *self.projections), (other.norm, *other.projections), strict=True)
        return all(abs(ours - theirs) <= limit for ours, theirs in pairs)

    def as_dict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))


def take_fingerprints(runtime: DistributedRuntime, call: str, tensors: Sequence[Tensor]) -> list[Fingerprint]:
    """Every process must call it, with the same tensors."""
    own = runtime.accel_comm.run_or_raise_on_all(call, lambda: own_share(runtime, tensors))
    return _combine_on_all(runtime.accel_comm, call, tensors, own)


def _combine_on_all(comm: Communicator, call: str, tensors: Sequence[Tensor], own: bytes) -> list[Fingerprint]:
    shares = comm.poll(call, None, for_main=own).for_main
    return comm.broadcast_object(call, [] if comm.rank else combine_shares(tensors, shares))


def own_share(runtime: DistributedRuntime, tensors: Sequence[Tensor]) -> bytes:
    """This process's share, for `combine_shares`. Of a tensor that is no shard, rank 0's numbers count."""
    comm, sharding = runtime.accel_comm, runtime.accel_sharding
    own = {
        number: sharding.destination(tensor)
        for number, tensor in enumerate(tensors)
        if (sharding.is_first_copy(tensor) if comm.is_shard(tensor) else comm.rank == 0)
    }
    return _sums(tensors, own, _measuring_device(runtime))


def sums_of(runtime: DistributedRuntime, tensors: Sequence[Tensor]) -> bytes:
    """Bytes that stand for whole tensors as this process has them, and that take no copy of those on the host."""
    return _sums(tensors, dict(enumerate(map(Destination, tensors))), _measuring_device(runtime))


def fingerprint_of_whole(tensor: Tensor) -> Fingerprint:
    """The fingerprint of a tensor that this process has on the CPU."""
    return combine_shares([tensor], [_sums([tensor], {0: Destination(tensor)}, LocalRuntime())])[0]


def _measuring_device(runtime: DistributedRuntime) -> LocalRuntime:
    return LocalRuntime() if runtime.accel_compiles_every_step else runtime


@torch.no_grad()
def _sums(tensors: Sequence[Tensor], own: Mapping[int, Destination], runtime: LocalRuntime) -> bytes:
    sketcher, columns, spans = sketch.Sketcher(runtime), [], []
    for number, part in own.items():
        part = part._replace(rows=part.rows.to(runtime.device))
        for piece in _pieces(number, tensors[number].shape, part):
            more_columns, more_spans = sketcher.reduce([piece])
            columns += more_columns
            spans += more_spans
    return sketch.sum_blocks(torch.cat(columns, 1).cpu().numpy(), tuple(spans)) if columns else b""


def _pieces(number: int, shape: torch.Size, part: Destination) -> Iterator[sketch.Piece]:
    """Whole rows, with zeros for the columns that other processes hold, since zeros add nothing to a sketch."""
    own, width = torch.atleast_1d(part.rows), shape[1:].numel()
    step = max(1, _PORTION // max(1, width))
    for first in range(0, len(own) if own.numel() else 0, step):
        rows = columns = own[first : first + step]
        if columns.shape[1:] != shape[1:]:
            rows = columns.new_zeros(len(columns), *shape[1:])
            rows.narrow(1, part.first_column, columns.shape[1]).copy_(columns)
        yield sketch.Piece(number, rows, (part.first_row + first) * width, shape.numel())


def combine_shares(tensors: Sequence[Tensor], sums_by_rank: Sequence[bytes]) -> list[Fingerprint]:
    return [
        Fingerprint(tuple(tensor.shape), tensor.dtype, int(bits), float(norm), tuple(projections.tolist()))
        for tensor, (bits, norm, projections) in zip(
            tensors, sketch.combine(sums_by_rank, [1.0] * len(tensors)), strict=True
        )
    ]


# The frozen parameters that `frozen=False` leaves out of a checkpoint, and the check that a resume has the same.

LeftOut = Mapping[Tensor, Fingerprint]  # by parameter


class FrozenParameters:
    """A parameter can be left out only if a resume can get it from where the run did: so not if the run changes it."""

    def __init__(self, runtime: DistributedRuntime, update_groups: UpdateGroups) -> None:
        self._runtime, self._update_groups = runtime, update_groups
        self._kept: set[tuple[int, str]] = set()  # by the model's number and the parameter's name
        # By id, this process's share of each parameter's fingerprint, as the script's own set-up left it.
        self._at_start: dict[int, Fingerprint] = {}
        self._models_seen = 0

    def note_start(self) -> None:
        """Called at each backward, save and load. The first ends a model's set-up, which a resume repeats.

        It cannot wait for a save to show that this is needed, and a write through `.data` leaves no other trace.
        """
        models = self._update_groups.models
        if self._models_seen != len(models):
            new, self._models_seen = models[self._models_seen :], len(models)
            self._remember(param for model in new for param in model.parameters() if not param.requires_grad)

    def choose(self, call: str) -> LeftOut:
        """What a save is to leave out. Every process must call it."""
        comm = self._runtime.accel_comm
        comm.run_or_raise_on_all(call, self.note_start)
        named, masters = self._named(), self._update_groups.master_weights()
        groups, models = self._update_groups.groups, self._update_groups.models
        needed = {param for group in groups for one in group.optimizers for param, state in one.state.items() if state}
        needed.update(masters, *(group.trained for group in groups))
        if not comm.rank:  # only it is sure to see the base model's config
            needed.update(*map(adapters.drawn_at_random, models))
        trained = [key for key, param in named.items() if param.requires_grad or param in needed]
        self._kept.update(*comm.all_gather_distinct(call, trained))
        frozen = {key: param for key, param in named.items() if key not in self._kept and is_storable(param)}
        params = [*frozen.values()]
        share = comm.run_or_raise_on_all(call, lambda: own_share(self._runtime, params))
        own = zip(frozen.items(), combine_shares(params, [share]), strict=True)
        changed = [key for (key, param), now in own if not self._is_as_at_start(param, now)]
        self._kept.update(*comm.all_gather_distinct(call, changed))
        whole = zip(frozen.items(), _combine_on_all(comm, call, params, share), strict=True)
        return {param: now for (key, param), now in whole if key not in self._kept}

    def check(self, call: str, expected: LeftOut, source: object) -> None:
        """Raises unless these parameters have the numbers that the checkpoint `source` left out. All must call it."""
        names = {param: name for (_, name), param in self._named().items()}
        found = dict(zip(expected, take_fingerprints(self._runtime, call, [*expected]), strict=True))
        if odd := [names[param] for param in expected if not expected[param].matches(found[param])]:
            raise AccelError(
                f"{source} was saved with frozen=False, so it lacks the frozen parameters, and this run's "
                f"{first_few(odd)} differ from those that it was trained with. Give them the same values first, as "
                "with load_weights()."
            )

    def note_load(self, left_out: LeftOut) -> None:
        """Called before a load changes any weight. If the checkpoint left out any, what it has is in the next too."""
        self.note_start()
        self._remember(left_out)
        self._kept = {key for key, param in self._named().items() if param not in left_out} if left_out else set()

    def _remember(self, parameters: Iterable[Tensor]) -> None:
        new = {id(param): param for param in parameters if id(param) not in self._at_start and is_storable(param)}
        with suppress(RuntimeError, TypeError):  # one that cannot be read, as a quantised one may not, is always saved
            share = own_share(self._runtime, [*new.values()]) if new else b""
            self._at_start |= zip(new, combine_shares([*new.values()], [share]), strict=True)

    def _is_as_at_start(self, param: Tensor, now: Fingerprint) -> bool:
        return id(param) in self._at_start and self._at_start[id(param)].matches(now)

    def _named(self) -> dict[tuple[int, str], Tensor]:
        """Each saved parameter once, under the first of its names."""
        keys: dict[Tensor, tuple[int, str]] = {}
        for number, model in enumerate(self._update_groups.models):
            for name, entry in weights.own_entries(model).items():
                if isinstance(entry, nn.Parameter):
                    keys.setdefault(entry, (number, name))
        return {key: param for param, key in keys.items()}


def encode(entries: Mapping[str, Any], left_out: LeftOut) -> dict[str, dict[str, Any]]:
    """The fingerprints of those of a model's entries that are left out. A tied parameter is there under each key."""
    return {
        key: left_out[entry].as_dict() for key, entry in entries.items() if is_storable(entry) and entry in left_out
    }


def decode(content: Content) -> list[dict[str, Fingerprint]]:
    """For each of a checkpoint's models, the fingerprints of the parameters that it lacks."""
    saved = codec.outline(content.state.get("left_out"), {}) or [{}] * len(content.state["models"])
    return [{key: Fingerprint(**fields) for key, fields in of_model.items()} for of_model in saved]
