"""The frozen parameters that `frozen=False` leaves out of a checkpoint, and the check that a resume has the same."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from accel.backend import Backend
from accel.checkpoint import codec, fingerprint, weights
from accel.checkpoint.fingerprint import Fingerprint
from accel.checkpoint.format import Content
from accel.checkpoint.tensor_file import is_storable
from accel.errors import AccelError, first_few, warn
from accel.model import adapters
from accel.update import UpdateGroups

LeftOut = Mapping[Tensor, Fingerprint]  # by parameter


class FrozenParameters:
    """A parameter can be left out only if a resume can get it from where the run did: so not if the run changes it."""

    def __init__(self, backend: Backend, update_groups: UpdateGroups) -> None:
        self._backend, self._update_groups = backend, update_groups
        # By the model's number and the parameter's name.
        self._known: dict[tuple[int, str], Fingerprint] = {}
        self._kept: set[tuple[int, str]] = set()

    def choose(self, call: str) -> LeftOut:
        """What a save is to leave out. Every process must call it."""
        named, masters = self._named(), self._update_groups.master_weights()
        groups, models = self._update_groups.groups, self._update_groups.models
        needed = {each for group in groups for one in group.optimizers for each, state in one.state.items() if state}
        needed.update(masters, *(group.trained for group in groups))
        if not self._backend.comm.rank:  # only it is sure to see the base model's config
            needed.update(*map(adapters.drawn_at_random, models))
        trained = [key for key, each in named.items() if each.requires_grad or each in needed]
        self._kept.update(*self._backend.comm.all_gather_distinct(call, trained))
        frozen = {key: each for key, each in named.items() if key not in self._kept and is_storable(each)}
        now = dict(zip(frozen, fingerprint.take(self._backend, call, [*frozen.values()]), strict=True))
        if changed := [key for key, each in now.items() if not self._known.setdefault(key, each).matches(each)]:
            self._kept.update(changed)
            warn(
                f"save() got frozen=False, but the frozen {first_few([name for _, name in changed])} changed during "
                "the run, so from now on they are saved too. Earlier checkpoints lack them. Use frozen=True for a "
                "model whose frozen parameters change, such as a moving average."
            )
        return {each: now[key] for key, each in frozen.items() if key not in self._kept}

    def check(self, call: str, expected: LeftOut, source: object) -> None:
        """Raises unless these parameters have the numbers that the checkpoint `source` left out. All must call it."""
        names = {each: name for (_, name), each in self._named().items()}
        found = dict(zip(expected, fingerprint.take(self._backend, call, [*expected]), strict=True))
        if odd := [names[each] for each in expected if not expected[each].matches(found[each])]:
            raise AccelError(
                f"{source} was saved with frozen=False, so it lacks the frozen parameters, and this run's "
                f"{first_few(odd)} differ from those that it was trained with. Give them the same values first, as "
                "with load_weights()."
            )

    def note_load(self, left_out: LeftOut) -> None:
        """Goes on from a checkpoint: if it left out any, what it has will be in the next one too."""
        named = self._named()
        self._known = {key: left_out[each] for key, each in named.items() if each in left_out}
        self._kept = named.keys() - self._known.keys() if left_out else set()

    def _named(self) -> dict[tuple[int, str], Tensor]:
        """Each saved parameter once, under the first of its names."""
        keys: dict[Tensor, tuple[int, str]] = {}
        for number, model in enumerate(self._update_groups.models):
            for name, each in weights.own_entries(model).items():
                if isinstance(each, nn.Parameter):
                    keys.setdefault(each, (number, name))
        return {key: each for each, key in keys.items()}


def encode(entries: Mapping[str, Any], left_out: LeftOut) -> dict[str, dict[str, Any]]:
    """The fingerprints of those of a model's entries that are left out. A tied parameter is there under each key."""
    return {key: left_out[each].as_dict() for key, each in entries.items() if is_storable(each) and each in left_out}


def decode(content: Content) -> list[dict[str, Fingerprint]]:
    """For each of a checkpoint's models, the fingerprints of the parameters that it lacks."""
    saved = codec.outline(content.state.get("left_out"), {}) or [{}] * len(content.state["models"])
    return [{key: Fingerprint(**fields) for key, fields in of_model.items()} for of_model in saved]
