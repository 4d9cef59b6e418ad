"""Calls go down, and only the backends know which backend they are."""

import ast
import graphlib
import re

from tests.structure.source import TREES
from tests.support.jobs import ROOT


def layers():
    """The rows of the table in docs/architecture.md, from the top."""
    table = (ROOT / "docs" / "architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
    return [re.findall(r"`([\w/]+?)/?`", row.split("|")[1]) for row in table.splitlines() if row.startswith("| `")]


def module_of(file):
    return f"accel/{file}".removesuffix(".py").removesuffix("/__init__").replace("/", ".")


MODULES = {module_of(file): tree for file, tree in TREES.items()}


def imports_of(module):
    """Also those inside functions and under TYPE_CHECKING. Only a hook may name the Runner that calls it."""
    found = set()
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:  # the sandbox, which stands alone, has relative ones
            submodules = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {name if name in MODULES else node.module for name in submodules}
    return found - {"accel.runner.loop"} if module.startswith("accel.runner.") else found


def test_no_import_circle():
    graphlib.TopologicalSorter({module: imports_of(module) & MODULES.keys() for module in MODULES}).prepare()


DEPTH = {module_of(path): number for number, paths in enumerate([["__main__"], *layers()]) for path in paths}
PLACED = MODULES.keys() - {"accel"}


def part_of(module):
    """The path in the table that names it most closely."""
    parts = [part for part in DEPTH if f"{module}.".startswith(f"{part}.")]
    assert parts, f"{module} is in no row of docs/architecture.md"
    return max(parts, key=len)


def test_imports_point_down_the_table_in_the_docs():
    """Within a row, only the parts of one package may import each other."""
    for module in PLACED:
        for imported in imports_of(module) & PLACED:
            own, other = DEPTH[part_of(module)], DEPTH[part_of(imported)]
            is_same_package = module.split(".")[1] == imported.split(".")[1]
            assert other > own or (other == own and is_same_package), f"{module} imports {imported}"


def test_the_table_names_only_what_exists():
    assert DEPTH.keys() == set(map(part_of, PLACED))


def test_the_docs_name_only_source_files_that_exist():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "architecture.md").read_text())
    for page in (ROOT / "docs").glob("*.md"):
        named += re.findall(r"`(accel/[\w/]+\.py)`", page.read_text())
    assert [name for name in named if not any(f"/accel/{file}".endswith(f"/{name}") for file in TREES)] == []


def test_no_code_outside_backends_compares_with_a_backends_name():
    for file in (file for file in TREES if not file.startswith("backends/")):
        compared = (side for node in ast.walk(TREES[file]) if isinstance(node, ast.Compare) for side in ast.walk(node))
        assert not {side.value for side in compared if isinstance(side, ast.Constant)} & {"ddp", "apex", "xla", "fsdp"}


def test_only_their_own_parts_import_apex_and_torch_xla():
    users = {module for module in MODULES if any(re.match(r"(apex|torch_xla)\b", name) for name in imports_of(module))}
    assert users == {
        "accel.backends.apex.amp",
        "accel.backends.apex.runtime",
        "accel.backends.xla.runtime",
        "accel.backends.xla.replicas",
    }
