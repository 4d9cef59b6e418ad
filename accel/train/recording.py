"""What the `record` key takes from an update, and when."""

import numbers
import random
import zlib
from collections.abc import Sequence
from typing import Any

import numpy
from torch import Tensor
from torch.optim import Optimizer

from accel import torch_private
from accel.randomness import unmarked_torch_state
from accel.tensors import Scalar
from accel.tools.record import GRADIENTS, INITIAL_WEIGHTS, WEIGHTS, Fingerprint, MicroBatch
from accel.train.group import UpdateGroup
from accel.train.window import Step, Totals

_OPTIONS = ("lr", "weight_decay", "momentum", "betas", "eps")


def note_micro_batch(group: UpdateGroup) -> None:
    """As a micro-batch ends. The loader has seeded the generators for its batch, so their state shows each draw."""
    batch, place, topology = group.batch_state.batch, group.batch_state.place, group.comm.topology
    is_repeat = topology.tensor_rank > 0 or (batch is not None and batch.is_filler)  # peers share a batch
    if group.recorder is None or is_repeat:
        return
    noted = group.window.recorded
    # Without bitwise, Python's and NumPy's generators are not seeded for each batch, and depend on the split.
    python = (random.getstate()[1], *numpy.random.get_state()[1:3]) if group.config.bitwise else None  # type: ignore[index]
    draws = (
        _checksum(unmarked_torch_state()),
        None if (state := group.runtime.rng_state()) is None else _checksum(state),
        None if python is None else _checksum(numpy.hstack(python)),
    )
    if batch is None or place is None:
        noted.append(MicroBatch(None, len(noted) * topology.data_size + topology.data_rank, None, None, *draws))
    else:
        noted.append(MicroBatch(place[0], batch.number, batch.samples, batch.checksum, *draws))


def note_gradients(group: UpdateGroup, totals: Totals) -> None:
    """Once the gradients are reduced and edited, and before they are clipped."""
    recorder, engine = group.recorder, group.engine
    if recorder is None:
        return
    if group.recorded_names[0] is not engine.parameters:
        names = group.parameter_names()
        group.recorded_names = engine.parameters, [names[param] for param in engine.parameters]
    with torch_private.without_torch_function():
        parameters = list(zip(group.recorded_names[1], map(Tensor.numel, engine.parameters), strict=True))
    group.window.fingerprint = fingerprint = Fingerprint(
        serial=next(recorder.serials),
        group=group.number,
        update=group.index + 1,
        parameters=parameters,
        settings=recorder.settings.describe(),
        micro_batches=group.window.recorded,
        loss=totals.loss,
        factor=1.0,
        options=_options_of(group.optimizers),
    )
    fingerprint.measure(GRADIENTS, engine.gradient_rows(), engine.parameters, group.runtime, recorder.sketcher)
    if not group.index:
        fingerprint.measure(INITIAL_WEIGHTS, engine.weight_rows(), engine.parameters, group.runtime, recorder.sketcher)


def note_update(group: UpdateGroup, fingerprint: Fingerprint, step: Step) -> None:
    """Once the window has closed, and the device has had its `sync`."""
    recorder, engine = group.recorder, group.engine
    if recorder is None:
        return
    fingerprint.is_skipped = step.skipped
    fingerprint.measure(WEIGHTS, engine.weight_rows(), engine.parameters, group.runtime, recorder.sketcher)
    recorder.add(fingerprint)


def _options_of(optimizers: Sequence[Optimizer]) -> list[dict[str, Scalar]]:
    """Each parameter group's learning rate, and the other numbers that a schedule or a slip may change."""
    found = []
    for param_group in (param_group for optimizer in optimizers for param_group in optimizer.param_groups):
        options = {key: param_group.get(key) for key in _OPTIONS}
        if isinstance(betas := options["betas"], tuple | list):
            options |= {f"betas[{number}]": beta for number, beta in enumerate(betas)}
        found.append({key: scalar for key, value in options.items() if (scalar := _as_scalar(value)) is not None})
    return found


def _as_scalar(value: object) -> Scalar | None:
    if isinstance(value, Tensor) and value.numel() == 1:  # copied, since a scheduler changes it in place
        return value.item() if value.is_cpu else value.detach().reshape(()).clone()
    return float(value) if isinstance(value, numbers.Real) else None


def _checksum(state: Any) -> int:
    return zlib.crc32(numpy.asarray(state.cpu() if isinstance(state, Tensor) else state).tobytes())
