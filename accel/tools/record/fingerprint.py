"""One update's fingerprint: each process's share of it, and the line that rank 0 makes of those."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from accel import torch_private
from accel.backends.base.device import Device, PendingRead, pack_scalars, unpack_scalars
from accel.backends.base.engine import Rows
from accel.backends.base.gradients import elements
from accel.tensors import Scalar
from accel.tools.record import sketch
from accel.tools.record.sketch import Piece, Sketcher, Span

GRADIENTS, WEIGHTS, INITIAL_WEIGHTS = KINDS = "gradients", "weights", "initial_weights"


class MicroBatch(NamedTuple):
    """Checksums of a micro-batch's data, and of the generators as it ends. None is for what is not known."""

    epoch: int | None  # None with no driving loader
    number: int  # in the epoch, or else in the update
    samples: int | None
    data: int | None
    torch_draws: int
    device_draws: int | None
    python_draws: int | None  # NumPy's too


class Share(NamedTuple):
    """What one process adds to an update's line."""

    serial: int
    micro_batches: list[MicroBatch]
    sums: bytes


@dataclass
class Fingerprint:
    """An update, as one process has measured it."""

    serial: int  # counts the windows of all update groups
    group: int
    update: int
    parameters: list[tuple[str, int]]  # each one's name and size
    settings: dict[str, Any]
    micro_batches: list[MicroBatch]
    loss: Scalar
    factor: Scalar  # what makes the gradients, as they were measured, final
    options: list[dict[str, Scalar]]  # of each parameter group
    is_skipped: bool = False
    kinds: list[str] = field(default_factory=list)  # of the tensors that were measured
    _held: list[Piece] = field(default_factory=list)
    _columns: list[Tensor] = field(default_factory=list)
    _spans: list[Span] = field(default_factory=list)
    _reads: list[PendingRead | None] = field(default_factory=list)

    def measure(
        self, kind: str, rows: Mapping[Tensor, Rows], parameters: Sequence[Tensor], device: Device, sketcher: Sketcher
    ) -> None:
        """Takes this process's `rows` of each of the `parameters`, before anything overwrites them."""
        first_number, pieces = len(self.kinds) * len(parameters), []
        self.kinds.append(kind)
        with torch_private.without_torch_function():
            for number, parameter in enumerate(parameters, first_number):
                if (own := rows.get(parameter)) is not None and own.values.numel():
                    values = elements(own.values.to_dense() if own.values.is_sparse else own.values.detach())
                    size = parameter.numel() * (2 if parameter.is_complex() else 1)
                    start = own.first * (size // len(parameter)) if own.first else 0
                    pieces.append(Piece(number, values, start, size))
        if device.compiles_every_step:  # the processes count different tensors, and must all run the same graph
            self._held += [each._replace(values=each.values.clone()) for each in pieces]
        else:
            self._reduce(pieces, sketcher)

    def start_read(self, device: Device, sketcher: Sketcher) -> None:
        """Sends the measures on their way to the host, once the update has had its `sync`."""
        self._reduce([each._replace(values=each.values.cpu()) for each in self._held], sketcher)
        results = [torch.cat(self._columns, 1) if self._columns else None, pack_scalars(self._scalars())]
        self._reads = [None if each is None else device.start_read(each) for each in results]
        self._held, self._columns = [], []

    def is_ready(self) -> bool:
        return all(each is None or each.is_ready() for each in self._reads)

    def take_share(self) -> Share:
        """This process's part of the line. Unless it `is_ready`, this waits for the device."""
        columns, packed = (None if each is None else each.result() for each in self._reads)
        numbers = iter(unpack_scalars(self._scalars(), packed))
        self.loss, self.factor = next(numbers), next(numbers)
        self.options = [{key: next(numbers) for key in each} for each in self.options]
        self._reads = []
        sums = b"" if columns is None else sketch.sum_blocks(columns.numpy(), tuple(self._spans))
        return Share(self.serial, self.micro_batches, sums)

    def line(self, shares: Sequence[Share]) -> dict[str, Any]:
        """The record's entry, from every process's share."""
        micro_batches = [each for share in shares for each in share.micro_batches]
        line = {
            "group": self.group,
            "update": self.update,
            "skipped": self.is_skipped,
            "batches": sorted(micro_batches, key=lambda each: (each.epoch or 0, each.number)),
            "options": [{key: _finite(value) for key, value in each.items()} for each in self.options],
            "loss": _finite(self.loss),
            "factor": _finite(self.factor),
        }
        factors = [float(self.factor) if kind == GRADIENTS else 1.0 for kind in self.kinds for _ in self.parameters]
        sketches = sketch.combine([share.sums for share in shares], factors)
        for kind, of_kind in zip(self.kinds, numpy.split(sketches, len(self.kinds)), strict=True):
            if kind == GRADIENTS:  # the sign bits, which a sum of zeros has by chance
                of_kind["bits"] &= 2**31 - 1
            line[kind] = base64.b64encode(of_kind.tobytes()).decode()
        return line

    def _reduce(self, pieces: Sequence[Piece], sketcher: Sketcher) -> None:
        if pieces:
            columns, spans = sketcher.reduce(pieces)
            self._columns += columns
            self._spans += spans

    def _scalars(self) -> list[Scalar]:
        return [self.loss, self.factor, *(value for each in self.options for value in each.values())]


def _finite(value: Scalar) -> float | None:
    return float(value) if math.isfinite(value) else None
