"""What is built on accel stands on its public interface, and on plain helpers."""

import ast

import pytest

from accel import accelerator
from tests.structure.source import TREES
from tests.structure.test_private_names import HOMES, OTHER_LIBRARIES

# These know nothing of a backend, an update or a checkpoint.
HELPERS = {"errors", "introspection", "tensors", "torch_private"}
MAY_IMPORT = {
    "runner": {*HELPERS, "accelerator", "tracking"},
    "accelerate": {*HELPERS, "accelerator", "get_accelerator"},
    "optim": {*HELPERS, "config"},
    "tracking": {*HELPERS, "config"},
}


def nodes_of(package):
    return [node for file, tree in TREES.items() if file.startswith(f"{package}/") for node in ast.walk(tree)]


def imported_by(package):
    """The full name of all that it imports from accel."""
    names = set()
    for node in nodes_of(package):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
    return {name.removeprefix("accel.") for name in names if name.startswith("accel.")}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_it_imports_nothing_from_the_core(package):
    assert {name.partition(".")[0] for name in imported_by(package)} <= {package, *MAY_IMPORT[package]}


@pytest.mark.parametrize("package", ["runner", "accelerate"])
def test_it_takes_only_exported_names_from_the_interface(package):
    taken = {name.removeprefix("accelerator.") for name in imported_by(package) if name.startswith("accelerator.")}
    assert taken <= set(accelerator.__all__)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_it_reads_only_its_own_private_attributes(package):
    nodes = nodes_of(package)
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    private = [node for node in attributes if node.attr.startswith("_") and not node.attr.endswith("__")]
    of_the_core = [node for node in private if ast.unparse(node.value).endswith(("acc", "loader", "step"))]
    assert [ast.unparse(node) for node in of_the_core] == []
    listed = (OTHER_LIBRARIES[library] for file, library in HOMES.items() if file.startswith(f"{package}/"))
    assert {node.attr for node in private} - own <= {"_replace"}.union(*listed)
