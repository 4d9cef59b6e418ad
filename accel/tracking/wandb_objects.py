"""W&B's own objects among what a script logs. W&B gets each as it is, and other trackers get its plain form."""

import math
import sys
import uuid
from typing import Any

import numpy
from torch import Tensor

from accel.tracking.media import Stored, pil_as_png
from accel.tracking.text import encodable


def is_wandb_object(value: object) -> bool:
    """One of them, or a list of them, which W&B shows as a gallery."""
    if isinstance(value, list | tuple):
        return bool(value) and all(not isinstance(item, list | tuple) and is_wandb_object(item) for item in value)
    if not any(kind.__module__.startswith("wandb.") for kind in type(value).__mro__):
        return False
    wandb = sys.modules["wandb"]
    return isinstance(value, wandb.data_types.WBValue | wandb.plot.CustomChart | wandb.plot.Visualize)


def has_plain_form(value: object) -> bool:
    wandb = sys.modules["wandb"]
    items = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(item, wandb.Image | wandb.Histogram | wandb.Table) for item in items)


def stored(name: str, value: Any) -> Stored:
    """The plain form, with the object under `wandb`."""
    if isinstance(value, list | tuple):
        return {"type": "list", "items": [_plain_form(name, item) for item in value], "wandb": list(value)}
    return {**_plain_form(name, value), "wandb": value}


def _plain_form(name: str, value: Any) -> Stored:
    wandb = sys.modules["wandb"]
    if isinstance(value, wandb.Image) and value.image is not None and (image := pil_as_png(name, value.image)):
        return image
    if isinstance(value, wandb.Histogram):
        return {"type": "histogram", "counts": [*map(_cell, value.histogram)], "edges": [*map(_cell, value.bins)]}
    if isinstance(value, wandb.Table):
        rows = [[*map(_cell, row)] for row in value.data]
        return {"type": "table", "columns": [*map(_cell, value.columns)], "data": rows}
    return {"type": "wandb", "id": uuid.uuid4().hex}  # by which W&B's journal knows it


def _cell(value: Any) -> Any:
    if isinstance(value, Tensor | numpy.ndarray | numpy.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [*map(_cell, value)]
    if isinstance(value, dict):
        return {_cell(str(name)): _cell(item) for name, item in value.items()}
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return f"<{type(value).__name__}>" if is_wandb_object(value) else encodable(str(value))
