"""Calls go down, and only the backends know which backend they are."""

import ast
import graphlib
import re

from tests.structure.source import TREES
from tests.support.jobs import ROOT


def layers():
    """The rows of the table in docs/architecture.md, from the top."""
    table = (ROOT / "docs" / "architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
    return [re.findall(r"`(\w+)/?`", row.split("|")[1]) for row in table.splitlines() if row.startswith("| `")]


def module_of(file):
    return f"accel/{file}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")


MODULES = {module_of(file): tree for file, tree in TREES.items()}


def imports_of(module):
    """Also those inside functions and under TYPE_CHECKING. Only a hook may name the Runner that calls it."""
    found = set()
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            found |= {each.name for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            submodules = (f"{node.module}.{each.name}" for each in node.names)
            found |= {each if each in MODULES else node.module for each in submodules}
    return found - {"accel.runner.loop"} if module.startswith("accel.runner.") else found


def test_no_import_circle():
    graphlib.TopologicalSorter({module: imports_of(module) & MODULES.keys() for module in MODULES}).prepare()


def test_imports_point_down_the_table_in_the_docs():
    depth = {part: number for number, parts in enumerate([["__main__"], *layers()]) for part in parts}
    for module in MODULES.keys() - {"accel"}:
        own = module.split(".")[1]
        for part in {each.split(".")[1] for each in imports_of(module) & MODULES.keys()} - {own}:
            assert depth[part] > depth[own], f"{module} imports {part}"
            assert own != "runner" or part not in ("backends", "backend", "strategies", "comm")
    assert depth.keys() == {module.split(".")[1] for module in MODULES.keys() - {"accel"}}


def test_no_code_outside_backends_compares_with_a_backends_name():
    for file in (file for file in TREES if not file.startswith("backends/")):
        compared = (each for node in ast.walk(TREES[file]) if isinstance(node, ast.Compare) for each in ast.walk(node))
        assert not {each.value for each in compared if isinstance(each, ast.Constant)} & {"ddp", "apex", "xla", "fsdp"}


def test_only_their_own_parts_import_apex_and_torch_xla():
    users = {module for module in MODULES if any(re.match(r"(apex|torch_xla)\b", each) for each in imports_of(module))}
    assert users == {
        "accel.backends.apex.amp",
        "accel.backends.apex.runtime",
        "accel.backends.xla.runtime",
        "accel.backends.xla.replicas",
    }
