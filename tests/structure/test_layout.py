"""The rules of docs/architecture.md."""

import ast

import pytest

from tests.support.jobs import ROOT

LAYERS = [
    ["__init__", "__main__"],
    ["cli"],
    ["check"],
    ["launcher"],
    ["runner", "optim"],
    ["backends"],
    ["accelerator"],
    ["checkpoint"],
    ["step"],
    ["data"],
    ["randomness"],
    ["peers"],
    ["runtime", "signals"],
    ["config", "ranks", "tensors", "blocks", "stand_in"],
    ["errors", "torch_private"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
FILES = sorted(path.relative_to(ROOT / "accel") for path in (ROOT / "accel").rglob("*.py"))


def nodes(node):
    """Without the imports that are only for annotations."""
    if not (isinstance(node, ast.If) and getattr(node.test, "id", None) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from nodes(child)


@pytest.fixture(scope="module")
def trees():
    return {file: list(nodes(ast.parse((ROOT / "accel" / file).read_text()))) for file in FILES}


def test_imports_point_one_way(trees):
    for file, tree in trees.items():
        own = file.parts[0].removesuffix(".py")
        names = [
            f"{node.module}.{each.name}" for node in tree if isinstance(node, ast.ImportFrom) for each in node.names
        ]
        for part in {name.split(".")[1] for name in names if name.startswith("accel.")} - {own}:
            assert DEPTH[part] > DEPTH[own], f"{file} imports {part}"
            assert (own, part) != ("runner", "backends")


def test_no_code_outside_backends_compares_with_a_backends_name(trees):
    for file in (file for file in trees if file.parts[0] != "backends"):
        compared = (each for node in trees[file] if isinstance(node, ast.Compare) for each in ast.walk(node))
        assert not {each.value for each in compared if isinstance(each, ast.Constant)} & {"ddp", "apex", "xla", "fsdp"}
