"""`accel.launch`: a function on several processes, from a program or a notebook."""

import io
import pickle
import signal
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from accel.backends.choice import registered
from accel.errors import AccelError
from accel.tools.job import JobSignalledError, Options, job_folder, run_job

T = TypeVar("T")
# A loader worker that is spawned runs its parent's main file to find the classes and functions that it is sent.
# This stands in for that file, which a notebook lacks, and which in a script would call `launch` again.
_MAIN = """
import os, pickle
with open(os.path.join(os.path.dirname(__file__), "definitions"), "rb") as file:
    globals().update({value.__qualname__: value for value in pickle.load(file)})
"""


def launch(fn: Callable[..., T], *args: object, nproc: int = 1) -> list[T]:
    """Runs a function on several new processes of this host, from a program or a notebook.

    Args:
        fn: Calls `get_accelerator` and trains. It is sent by value, with the globals that it uses.
        *args: Its arguments, the same for every process.
        nproc: The number of processes.

    Returns:
        What `fn` returned on each process, in rank order.

    Raises:
        AccelError: `fn` or an argument cannot be sent, or a process failed. The others are then stopped, and the
            message holds the first traceback.

    Example:
        >>> weights = accel.launch(train, 0.01, nproc=2)[0]
    """
    if not callable(fn):
        raise AccelError(f"launch() takes a function, not a {type(fn).__name__}. For a script, use `accel run`.")
    try:
        call, definitions = _pickle_by_value(fn, args)
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise AccelError(
            f"launch() cannot send the function, its arguments or a global that it uses: {error}. "
            "Make open files, accelerators and the like inside the function."
        ) from None
    job = {"kind": "function", "argv": sys.argv, "path": [*map(str, sys.path)], "prints_failure": False}
    try:
        with job_folder() as folder:
            (folder / "function").write_bytes(call)
            (folder / "definitions").write_bytes(definitions)
            (folder / "main.py").write_text(_MAIN, encoding="utf-8")
            run_job(folder, nproc, job, Options())
            return [_result(folder, rank) for rank in range(nproc)]
    except JobSignalledError as error:
        signal.raise_signal(error.number)  # the workers are gone: now it is the caller's, as Ctrl-C should be
        raise


def _with_backends(backends: dict[str, Any], fn: Callable[..., T], args: tuple[Any, ...]) -> T:
    registered.update(backends)
    return fn(*args)


def _pickle_by_value(fn: Callable[..., Any], args: tuple[Any, ...]) -> tuple[bytes, bytes]:
    """Pickles the call, followed by the classes and functions that it took along from a notebook or script.

    The second result holds only those, for loader workers, which have no use for the function and its arguments.
    """
    import cloudpickle

    from_main: dict[str, Any] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
                # A decorator, or a cell that has run twice, leaves two of one name.
                from_main.setdefault(name := value.__qualname__, value)
                if getattr(sys.modules["__main__"], name, None) is value:
                    from_main[name] = value
            return super().reducer_override(value)

    file = io.BytesIO()
    pickler = Pickler(file)
    pickler.dump((_with_backends, (registered, fn, args)) if registered else (fn, args))
    pickler.dump([*from_main.values()])
    return file.getvalue(), cloudpickle.dumps([value for value in from_main.values() if value is not fn])


def _result(folder: Path, rank: int) -> Any:
    try:
        return pickle.loads((folder / f"result-{rank}").read_bytes())
    except FileNotFoundError:
        raise AccelError(f"Rank {rank} exited before its function returned. Use return, not sys.exit().") from None
