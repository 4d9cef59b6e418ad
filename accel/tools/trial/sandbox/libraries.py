"""Changes other libraries as they are imported: their native code gets the overlay's paths, and nothing is sent off."""

import errno
import functools
import importlib.abc
import importlib.machinery
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from .files import Argument, Function, Use, redirected, use_of_mode
from .overlay import Overlay

Change = Callable[[Function], Function]
_UPLOAD = re.compile(r"/upload/|[?&](uploads|delete)\b|/commit/|/repos/(create|delete)")
_READS = ("GET", "HEAD", "OPTIONS", "CONNECT")


def _use_of_database(database: object, *_: object, **__: object) -> Use:
    return Use.READ if str(database).startswith((":memory:", "file:")) else Use.CHANGE


# By module, the functions that open a path in native code.
_NATIVE = {
    "torch.serialization": {"save": [Argument(1, "f", Use.OVERWRITE)], "load": [Argument(0, "f", Use.READ)]},
    "torch.jit": {
        "save": [Argument(1, "f", Use.OVERWRITE)],
        "load": [Argument(0, "f", Use.READ)],
        "RecursiveScriptModule.save": [Argument(1, "f", Use.OVERWRITE)],
    },
    "safetensors": {
        "serialize_file": [Argument(1, "filename", Use.OVERWRITE)],
        "safe_open": [Argument(0, "filename", Use.READ)],
    },
    "tokenizers": {
        "Tokenizer.save": [Argument(1, "path", Use.OVERWRITE)],
        "Tokenizer.from_file": [Argument(0, "path", Use.READ)],
    },
    "pyarrow": {
        "memory_map": [Argument(0, "path", use_of_mode)],
        "input_stream": [Argument(0, "source", Use.READ)],
    },
    "sqlite3.dbapi2": {"connect": [Argument(0, "database", _use_of_database)]},
    "h5py": {"File.__init__": [Argument(1, "name", lambda _, *args, **kwargs: use_of_mode(*args, **kwargs))]},
    "cv2": {"imwrite": [Argument(0, "filename", Use.OVERWRITE)], "imread": [Argument(0, "filename", Use.READ)]},
    "_winapi": {"CopyFile2": [Argument(0, "source", Use.READ), Argument(1, "target", Use.OVERWRITE)]},
}


def _without_uploads(original: Function) -> Function:
    def request(self: object, method: str, url: object, *args: Any, **kwargs: Any) -> Any:
        path = str(url).partition("?")[0]
        is_harmless = not _UPLOAD.search(str(url)) if method == "POST" else method in _READS
        if not (is_harmless or path.endswith("/api/token")):  # which is how a host on AWS gets to read
            cause = f"accel's trial run changes nothing on a server, so it refuses this {method} request"
            raise PermissionError(errno.EACCES, cause)
        return original(self, method, url, *args, **kwargs)

    return request


def _doing_nothing(_: Function) -> Function:
    return lambda *args, **kwargs: True


# The variables that the trial sets silence a tracker, unless the script overrides them with these.
_SILENCED: dict[str, dict[str, Change]] = {
    "wandb": {
        "init": lambda original: lambda *args, **kwargs: original(*args, **kwargs | {"mode": "disabled"}),
        "login": _doing_nothing,
    },
    "mlflow": {"set_tracking_uri": _doing_nothing, "set_registry_uri": _doing_nothing},
    "mlflow.tracking.client": {"MlflowClient.__init__": lambda original: lambda self, *_, **__: original(self)},
    "http.client": {"HTTPConnection.putrequest": _without_uploads},
    "httpx": {"Request.__init__": _without_uploads},
    "aiohttp": {"ClientRequest.__init__": _without_uploads},
}


class _OnImport(importlib.abc.MetaPathFinder):
    def __init__(self, changes: dict[str, dict[str, Change]]) -> None:
        self._changes = changes

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._changes:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None and not isinstance(spec.loader, type):
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                self.change(name)

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec

    def change(self, name: str) -> None:
        for path, change in self._changes.pop(name, {}).items():
            holder, _, attribute = path.rpartition(".")
            owner = getattr(sys.modules[name], holder, None) if holder else sys.modules[name]
            if (original := getattr(owner, attribute, None)) is not None:
                is_static = isinstance(inspect.getattr_static(owner, attribute, None), staticmethod)
                setattr(owner, attribute, staticmethod(change(original)) if is_static else change(original))


def redirect(overlay: Overlay) -> None:
    def through_overlay(arguments: list[Argument], original: Function) -> Function:
        return redirected(overlay, original, *arguments)

    native: dict[str, dict[str, Change]] = {
        module: {name: functools.partial(through_overlay, arguments) for name, arguments in functions.items()}
        for module, functions in _NATIVE.items()
    }
    finder = _OnImport(changes := native | _SILENCED)
    sys.meta_path.insert(0, finder)
    for name in changes.keys() & sys.modules.keys():
        finder.change(name)
