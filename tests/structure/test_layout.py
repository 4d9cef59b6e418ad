"""The rules of docs/architecture.md."""

import ast

from tests.structure.source import TREES


def test_no_code_outside_backends_compares_with_a_backends_name():
    for file in (file for file in TREES if not file.startswith("backends/")):
        compared = (each for node in ast.walk(TREES[file]) if isinstance(node, ast.Compare) for each in ast.walk(node))
        assert not {each.value for each in compared if isinstance(each, ast.Constant)} & {"ddp", "apex", "xla", "fsdp"}
