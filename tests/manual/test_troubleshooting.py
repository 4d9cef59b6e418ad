"""Each message that docs/troubleshooting.md quotes is still one of accel's."""

import ast
import functools
import re

import pytest

from tests.support.jobs import ROOT

QUOTES = re.findall(r"^\| `([^`]+)` \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.M)


@functools.cache
def messages():
    """The package's strings, less its docstrings. An f-string has `...` for each of its values."""
    nodes = [node for file in (ROOT / "accel").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    plain = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    formatted = [node.values for node in nodes if isinstance(node, ast.JoinedStr)]
    return plain + ["".join(p.value if isinstance(p, ast.Constant) else "..." for p in parts) for parts in formatted]


@pytest.mark.parametrize("quote", QUOTES)
def test_the_source_has_it(quote):
    assert any(quote in message for message in messages())


def test_every_row_of_messages_is_checked():
    tables = (ROOT / "docs" / "troubleshooting.md").read_text().partition("| message |")[2]
    assert len(QUOTES) == len(re.findall(r"^\| (?!message \|)", tables, re.M)) > 0
