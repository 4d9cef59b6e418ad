"""Another library's private names are used in one file each, where tests hold that library to them."""

import ast
import re

import pytest
import torch

from tests.structure.source import TREES

# By file, the libraries whose private names it may use.
HOMES = {
    "torch_private.py": "torch",
    "backends/apex/amp.py": "apex",
    "backends/xla/replicas.py": "torch_xla",
    "model/hugging_face.py": "transformers",
    "accelerate/trainer.py": "Trainer",
}
OTHER_LIBRARIES = {
    "transformers": {
        *("_init_weights", "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_load_unexpected"),
        *("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict", "_fix_state_dict_keys_on_load"),
    },
    "Trainer": {"_load_rng_state"},
    "apex": {"_amp_state", "_amp_stash", "_deactivate", "_enable_caching", "_all_wrappers"},
    "torch_xla": {"_internal", "_XLAC", "_xla_runtime_is_initialized"},
}
STANDARD_LIBRARY = {
    "_asdict",
    "_fields",
    "_make",
    "_replace",
    "_exit",
    "_register_atexit",
    "_current_frames",
    "_winapi",
}


def is_private(name):
    return isinstance(name, str) and re.fullmatch(r"_(?!accel_)[A-Za-z]\w*", name) is not None


def used_in(tree):
    """Private names in attributes, imports, keywords and text, as for getattr."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            names.update(part for path in paths for part in path.split("."))
        elif isinstance(node, ast.Attribute | ast.keyword | ast.Constant):
            names.add(getattr(node, {ast.Attribute: "attr", ast.keyword: "arg", ast.Constant: "value"}[type(node)]))
    return set(filter(is_private, names))


def defined_in(tree):
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            is_own = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self"
            names.add(node.attr if is_own else getattr(node, "id", None))
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            names.add(node.value.value)  # a name for an attribute of accel's own
    return names


def foreign_names(tree, own):
    """A subclass of torch's could reach these through `self`, so accel does not use them for its own attributes."""
    objects = [torch.nn.Module(), torch.optim.SGD([torch.ones(1)]), torch.ones(1)]
    has_torch_base = any(
        re.search("Module|Optimizer|Tensor|Parameter", ast.unparse(base))
        for node in ast.walk(tree)
        for base in getattr(node, "bases", ())
    )
    inherited = {name for member in objects for name in dir(member)} if has_torch_base else set()
    return used_in(tree) - (own - inherited) - STANDARD_LIBRARY


def test_private_names_stay_in_their_one_file():
    outside = {file: tree for file, tree in TREES.items() if HOMES.get(file) != "torch"}
    own = set().union(*map(defined_in, outside.values()))
    found = {
        file: foreign_names(tree, own) - OTHER_LIBRARIES.get(HOMES.get(file), set()) for file, tree in outside.items()
    }
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "torch._foreach_add_(tensors, 1)",
        "from torch._dynamo import reset",
        "from torch.nn.modules.batchnorm import _BatchNorm",
        "getattr(model, '_orig_mod', model)",
        "optimizer._opt_called = True",
        "class Mine(nn.Module):\n def f(self): self._parameters = {}",
    ],
)
def test_each_way_of_using_one_is_seen(line):
    tree = ast.parse(line)
    assert len(foreign_names(tree, defined_in(tree))) == 1
