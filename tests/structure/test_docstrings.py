"""Every public name has a docstring that serves as its reference in an editor, and real types."""

import inspect
import operator
import re
import types

import pytest

import accel
from accel.data import Loader
from tests.promises.test_public_interface import RELEASED_NAMES

ROOTS = types.SimpleNamespace(accel=accel, loader=Loader)
PUBLIC = {path: operator.attrgetter(path)(ROOTS) for path in (line.partition("(")[0] for line in RELEASED_NAMES)}
FUNCTIONS = [path for path, member in PUBLIC.items() if inspect.isroutine(member)]
# What comes back has the structure of whatever went in, and a generator's state is whatever its device made it.
MAY_BE_ANY = {"accel.Accelerator.gather", "loader.gather", "accel.DistributedRuntime.set_rng_state"}


def described_arguments(docstring):
    sections = re.findall(r"^(?:Args|Attributes):\n((?: +.*\n?)+)", docstring, re.M)
    return {name for section in sections for name in re.findall(r"^    \**(\w+):", section, re.M)}


@pytest.mark.parametrize(
    "path", [path for path, member in PUBLIC.items() if callable(member) or isinstance(member, property)]
)
def test_it_says_what_it_takes_and_returns(path):
    public = PUBLIC[path]
    assert public.__doc__
    if isinstance(public, property) or path.endswith(("Error", ".Config")):
        return
    # A class that keeps its base's constructor has its arguments described there.
    owner = next(kind for kind in public.__mro__ if "__init__" in vars(kind)) if inspect.isclass(public) else public
    signature, docstring = inspect.signature(public), inspect.getdoc(owner)
    assert signature.parameters.keys() - {"self", "runner"} <= described_arguments(docstring)
    if path in FUNCTIONS and signature.return_annotation is not None and not path.endswith("main_first"):
        assert "Returns" in docstring


@pytest.mark.parametrize("path", [path for path in FUNCTIONS if path not in MAY_BE_ANY])
def test_nothing_is_just_any(path):
    assert "typing.Any" not in map(str, PUBLIC[path].__annotations__.values())
