"""Converts tensors between a model's layout and that of its files, each only when it is needed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from accel.errors import AccelError, first_few
from accel.model.hugging_face import Conversion, Translation, outline_of


class Converter:
    """Keeps the results of only its latest conversion. `fetch` gives the whole numbers of a conversion's sources."""

    def __init__(self, fetch: Callable[[Sequence[Tensor]], Iterable[Tensor]]) -> None:
        self._fetch = fetch
        self._origins: dict[Tensor, tuple[Conversion, list[Tensor], str]] = {}
        self._latest: Conversion | None = None
        self._results: dict[str, Tensor] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._origins

    def translate(self, entries: Mapping[str, Any], translation: Translation) -> dict[str, Any]:
        """The entries under their new keys. Those that are converted have no numbers: `compute` gives them."""
        translated = {translation.new_keys[key]: each for key, each in entries.items() if key in translation.new_keys}
        for conversion in translation.conversions:
            sources = [entries[key] for key in conversion.sources]
            try:
                outlines = conversion.run([*map(outline_of, sources)])
            except (RuntimeError, ValueError) as error:
                raise AccelError(
                    f"transformers cannot convert {first_few(conversion.sources)} ({error}). "
                    "Check that the model was built from the config that belongs to these weights."
                ) from error
            for key, outline in outlines.items():
                translated[key] = outline_of(outline)
                self._origins[translated[key]] = conversion, sources, key
        return translated

    def compute(self, outline: Tensor) -> Tensor:
        conversion, sources, key = self._origins[outline]
        if conversion is not self._latest:
            self._results = {}  # first, so that two are never held
            self._results, self._latest = conversion.run([*self._fetch(sources)]), conversion
        return self._results[key]
