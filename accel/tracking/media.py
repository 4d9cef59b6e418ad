"""Images and histograms: what a script may give as one, and the plain data that trackers and checkpoints get."""

import io
import math
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy
import torch
from torch import Tensor

from accel.errors import AccelError, warn

Stored = dict[str, Any]  # with its "type"
Gather = Callable[[Tensor], Tensor]  # makes a shard whole
_LAYOUTS = ("HW", "CHW", "HWC", "NHW", "NCHW", "NHWC")
_CHANNELS = (1, 3, 4)
_MOST_BINS = 512  # which is W&B's limit


class Image:
    """Marks a value for `acc.log` as an image. A PIL image or a matplotlib figure needs no mark.

    Args:
        data: A tensor or an array, of uint8, bools, or floats in [0, 1], with 1, 3 or 4 channels or none. A batch
            becomes one grid. Floats beyond that range are scaled into it, with a warning.
        layout: The order of the axes, where the shape does not tell it.

    Raises:
        AccelError: The data is of another type, or its shape fits no layout or several.

    Example:
        >>> acc.log({"samples": accel.Image(generator(noise) / 2 + 0.5)})
    """

    def __init__(
        self, data: object, *, layout: Literal["HW", "CHW", "HWC", "NHW", "NCHW", "NHWC"] | None = None
    ) -> None:
        self._data: Any = data
        self._layout = ""
        if isinstance(data, Tensor | numpy.ndarray):
            if _kind_of(data) not in ("float", "uint8", "bool"):
                raise AccelError(
                    f"An image of {data.dtype} has no known range. Convert it to uint8, or to floats in [0, 1]."
                )
            self._layout = _layout_of(tuple(data.shape), layout)
        elif not (_is_pil(data) or _is_figure(data)):
            raise AccelError(
                f"accel.Image takes a tensor, an array, a PIL image or a figure, not a {type(data).__name__}. "
                "Open a file with PIL.Image.open, and stack a list of tensors."
            )

    def _encoder(self, name: str, gather: Gather) -> Callable[[], Stored | None]:
        data = gather(self._data) if isinstance(self._data, Tensor) else self._data
        if self._layout:
            return lambda: _array_as_png(name, _on_host(data), self._layout)
        return lambda: pil_as_png(name, data if _is_pil(data) else _draw(data))


class Histogram:
    """Marks numbers for `acc.log` as a distribution, of which it stores the counts in equal bins.

    Args:
        values: A tensor, an array or a list, of any shape. Inf and NaN are left out, with a warning.
        bins: How many bins lie between the least and the greatest value, up to 512.

    Raises:
        AccelError: The values are not real numbers, or `bins` is out of range.

    Example:
        >>> acc.log({name: accel.Histogram(weight) for name, weight in model.named_parameters()})
    """

    def __init__(self, values: Tensor | numpy.ndarray[Any, Any] | Sequence[float], *, bins: int = 64) -> None:
        if not isinstance(bins, int) or not 0 < bins <= _MOST_BINS:
            raise AccelError(f"accel.Histogram got bins={bins!r:.60}. Give a whole number from 1 to {_MOST_BINS}.")
        refusal = "accel.Histogram takes a tensor, an array or a list of real numbers, not {}."
        if not isinstance(values, Tensor | numpy.ndarray):
            try:
                values = torch.tensor(values, dtype=torch.float64, device="cpu")
            except (TypeError, ValueError, RuntimeError) as error:
                raise AccelError(refusal.format(f"this {type(values).__name__}")) from error
        if _kind_of(values) is None:
            raise AccelError(refusal.format(values.dtype))
        self._values, self._bins = values, bins

    def _encoder(self, name: str, gather: Gather) -> Callable[[], Stored | None]:
        values = gather(self._values) if isinstance(self._values, Tensor) else self._values
        return lambda: _count(name, _on_host(values), self._bins)


def is_image(value: Any) -> bool:
    """Whether a value with no mark can only be an image. Its numbers play no part, so all processes agree."""
    if not isinstance(value, Tensor | numpy.ndarray):
        return _is_pil(value) or _is_figure(value)
    is_rgb = value.ndim == 3 and 3 in (value.shape[0], value.shape[-1]) and sorted(value.shape)[1] > max(_CHANNELS)
    return (_kind_of(value) == "uint8" and value.ndim > 1) or (_kind_of(value) == "float" and is_rgb)


def pil_as_png(name: str, image: Any) -> Stored | None:
    if image.mode[0] in "IF":  # more than 8 bits, which `convert` would clip
        return _array_as_png(name, numpy.asarray(image, dtype=float), "HW")
    if image.mode not in ("L", "RGB", "RGBA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.save(file := io.BytesIO(), "PNG")
    return {"type": "image", "width": image.width, "height": image.height, "png": file.getvalue()}


def as_pil(image: Stored) -> Any:
    import PIL.Image

    return PIL.Image.open(io.BytesIO(image["png"]))


def _is_pil(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _is_figure(value: object) -> bool:
    """A figure, one of its axes, or pyplot for its current one."""
    is_artist = isinstance(value, getattr(sys.modules.get("matplotlib.artist"), "Artist", ()))
    return is_artist or (value is not None and value is sys.modules.get("matplotlib.pyplot"))


def _draw(figure: Any) -> Any:
    (figure if hasattr(figure, "savefig") else figure.figure).savefig(file := io.BytesIO(), format="png")
    return as_pil({"png": file.getvalue()})


def _kind_of(data: Any) -> str | None:
    """None for what holds no real numbers."""
    found = re.match(r"(?:torch\.)?(?:(uint8|bool)|b?(float)|u?(int))", str(data.dtype))
    return None if found is None else next(filter(None, found.groups()))


def _layout_of(shape: tuple[int, ...], given: str | None) -> str:
    def fits(layout: str) -> bool:
        return len(layout) == len(shape) and ("C" not in layout or shape[layout.index("C")] in _CHANNELS)

    possible = [layout for layout in _LAYOUTS if fits(layout)]
    likely = [layout for layout in possible if (layout == given if given else layout != "NHW")]
    if len(likely) == 1:
        return likely[0]
    if possible:
        raise AccelError(
            f"Name the axes of this image of shape {shape}: accel.Image(data, layout=...) with "
            f"{' or '.join(map(repr, possible))}."
        )
    raise AccelError(f"The shape {shape} is no image's. Give one of {', '.join(_LAYOUTS)}, where C is 1, 3 or 4.")


def _on_host(data: Any) -> Any:
    if not isinstance(data, Tensor):
        return numpy.asarray(data)
    data = data.detach().cpu().to_dense()
    return (data.float() if data.is_floating_point() and data.element_size() < 4 else data).numpy(force=True)


def _array_as_png(name: str, pixels: Any, layout: str) -> Stored | None:
    import PIL.Image

    if not pixels.size:
        return None
    pixels = pixels if "N" in layout else pixels[None]
    pixels = numpy.moveaxis(pixels, 1, 3) if "CH" in layout else pixels if "C" in layout else pixels[..., None]
    grid = _as_grid(pixels if pixels.dtype == numpy.uint8 else _as_uint8(name, pixels.astype(float)))
    return pil_as_png(name, PIL.Image.fromarray(grid[..., 0] if grid.shape[2] == 1 else grid))


def _as_uint8(name: str, pixels: Any) -> Any:
    """Raises nothing, since one process's numbers may be out of range where another's are not."""
    finite = pixels[numpy.isfinite(pixels)]
    low, high = finite.min(initial=0), finite.max(initial=1)
    if finite.size < pixels.size:
        warn(f"The image {name!r:.100} holds inf or NaN, which it shows as white or black.")
    if low < -0.01 or high > 1.01:  # more than rounding in 16 bits
        warn(
            f"The image {name!r:.100} has floats beyond [0, 1], so it is scaled to fit. Scale or clamp it yourself, "
            "or if it is no image, give it as accel.Histogram(values)."
        )
        pixels = (pixels - low) / (high - low)
    return (numpy.nan_to_num(pixels).clip(0, 1) * 255).round().astype(numpy.uint8)


def _as_grid(batch: Any) -> Any:
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    filled = numpy.pad(batch, [(0, -count % columns), (0, 0), (0, 0), (0, 0)])
    return filled.reshape(-1, columns, height, width, channels).swapaxes(1, 2).reshape(-1, columns * width, channels)


def _count(name: str, values: Any, bins: int) -> Stored | None:
    if not (is_finite := numpy.isfinite(values)).all():
        warn(f"The histogram {name!r:.100} leaves out the inf or NaN among its values.")
        values = values[is_finite]
    if not values.size:
        return None
    low, high = float(values.min()), float(values.max())
    margin = 0.5 if low == high else 0
    edges = numpy.linspace(low - margin, high + margin, bins + 1)  # in float64, in which close values still part
    counts, _ = numpy.histogram(values.view(numpy.uint8) if values.dtype == bool else values, edges)
    return {"type": "histogram", "counts": counts.tolist(), "edges": edges.tolist()}
