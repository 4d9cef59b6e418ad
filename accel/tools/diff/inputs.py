"""Compares what goes into an update, which rounding cannot change: the data, the random draws, the learning rates."""

import math
from typing import NamedTuple

from accel.errors import first_few
from accel.run_settings import differences
from accel.tools.diff.finding import counted
from accel.tools.diff.updates import Update
from accel.tools.record.fingerprint import MicroBatch

_GENERATORS = {
    "torch_draws": "torch's CPU generator",
    "device_draws": "the device's generator",
    "python_draws": "Python's or NumPy's generator",
}
_OPTION_TOLERANCE = 1e-6  # one may have been kept in fp32


class Parting(NamedTuple):
    """What differs first."""

    update: Update
    what: str
    detail: str
    parameter: str | None = None
    gap: float | None = None


def compare_parameters(a: Update, b: Update) -> Parting | None:
    if a.names == b.names and (a.sizes == b.sizes).all():
        return None
    first, second = (set(zip(each.names, each.sizes, strict=True)) for each in (a, b))
    odd = sorted({name for name, _ in first ^ second})
    return Parting(a, "parameters", f"the runs train different parameters: {first_few(odd)}", next(iter(odd), None))


def compare_batches(a: Update, b: Update, notes: dict[str, None]) -> Parting | None:
    """The data, and then the draws. Adds to `notes` what could not be compared."""
    first, second = a.micro_batches, b.micro_batches
    if any(each.epoch is None for each in (*first, *second)):
        notes["The data was not compared where no driving loader from set_up_loader gave it."] = None
        is_other_split = differences(a.settings, b.settings).keys() & {"processes", "tensor_parallel"}
        if is_other_split or [each[:2] for each in first] != [each[:2] for each in second]:
            notes["The random draws were not compared there: with no loader they depend on the split."] = None
            return None
        return _compare_draws(a, b)
    samples = [sum(each.samples or 0 for each in side) for side in (first, second)]
    if samples[0] != samples[1]:
        return Parting(a, "data", f"the data differs: A has {counted(samples[0], 'sample')}, and B {samples[1]}")
    if len(first) != len(second) or a.settings.get("batch_size") != b.settings.get("batch_size"):
        notes[
            "The loaders' batch sizes differ, so only the count of samples was compared, and not the data or the "
            "random draws. Dropout draws differently at another batch size."
        ] = None
        return None
    for one, other in zip(first, second, strict=True):
        if one.data is None and other.data is None:
            notes["The data was not compared where a batch had no tensor, array, number or text on the host."] = None
        if one.samples != other.samples or (one.data != other.data and None not in (one.data, other.data)):
            where = f"in {_name(one)}" if one[:2] == other[:2] else f"between A's {_name(one)} and B's {_name(other)}"
            return Parting(a, "data", f"the data differs {where}")
    return _compare_draws(a, b)


def compare_options(a: Update, b: Update) -> Parting | None:
    if len(a.options) != len(b.options):
        counts = f"A has {counted(len(a.options), 'parameter group')}, and B {len(b.options)}"
        return Parting(a, "optimizer", f"the optimizers differ: {counts}")
    for number, (first, second) in enumerate(zip(a.options, b.options, strict=True)):
        for key in (key for key in first if key in second and repr(first[key]) != repr(second[key])):
            if not math.isclose(first[key], second[key], rel_tol=_OPTION_TOLERANCE):
                what, name = ("learning rate",) * 2 if key == "lr" else ("optimizer", f"optimizer's {key}")
                values = f"{first[key]:.8g} in A and {second[key]:.8g} in B"
                return Parting(a, what, f"the {name} of parameter group {number} is {values}")
    return None


def _compare_draws(a: Update, b: Update) -> Parting | None:
    is_same_device = a.settings.get("device") == b.settings.get("device")
    for one, other in zip(a.micro_batches, b.micro_batches, strict=True):
        for key, generator in _GENERATORS.items():
            states = getattr(one, key), getattr(other, key)
            if None not in states and states[0] != states[1] and (is_same_device or key != "device_draws"):
                detail = f"the random draws differ: {generator} is in another state after {_name(one)}"
                return Parting(a, "random draws", detail)
    return None


def _name(batch: MicroBatch) -> str:
    return f"micro-batch {batch.number}" if batch.epoch is None else f"batch {batch.number} of epoch {batch.epoch}"
