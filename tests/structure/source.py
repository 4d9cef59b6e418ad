"""The package's source, parsed."""

import ast

from tests.support.jobs import ROOT

PACKAGE = ROOT / "accel"
TREES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
