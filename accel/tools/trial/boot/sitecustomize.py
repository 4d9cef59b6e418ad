"""Puts every Python process of a trial in the sandbox, as this folder is first on their `PYTHONPATH`."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(__file__)


def _load(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    # Under a name of its own, since importing it from accel would load torch into every helper process.
    _load(importlib.util.spec_from_file_location("accel_sandbox", os.path.join(_HERE, "..", "sandbox", "__init__.py")))
    sys.modules["accel_sandbox"].enter()
    sys.path[:] = [folder for folder in sys.path if folder != _HERE]
    _load(importlib.machinery.PathFinder.find_spec("sitecustomize"))  # the one that this has hidden
