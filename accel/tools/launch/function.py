"""`accel.launch`: a function on several processes, from a program or a notebook."""

import io
import pickle
import signal
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from accel.backends.registry import registered
from accel.errors import AccelError
from accel.tools.launch.elastic import JobSignalledError, run_job

T = TypeVar("T")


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
        payload = _pickle_by_value(*((_with_backends, (registered, fn, args)) if registered else (fn, args)))
    except (pickle.PicklingError, TypeError, RuntimeError) as error:
        raise AccelError(
            f"launch() cannot send the function, its arguments or a global that it uses: {error}. "
            "Make open files, accelerators and the like inside the function."
        ) from None
    job = {"kind": "function", "argv": sys.argv, "path": [*map(str, sys.path)], "prints_failure": False}
    try:
        with tempfile.TemporaryDirectory(prefix="accel-") as name:
            folder = Path(name)
            (folder / "function").write_bytes(payload)
            run_job(folder, nproc, job)
            return [_result(folder, rank) for rank in range(nproc)]
    except JobSignalledError as error:
        signal.raise_signal(error.number)  # the workers are gone: now it is the caller's, as Ctrl-C should be
        raise


def _with_backends(backends: dict[str, Any], fn: Callable[..., T], args: tuple[Any, ...]) -> T:
    registered.update(backends)
    return fn(*args)


def _pickle_by_value(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """Pickles the call, and then what it took along from a notebook or script, for the worker's own `__main__`."""
    import cloudpickle

    from_main: dict[str, Any] = {}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
                from_main[value.__qualname__] = value
            return super().reducer_override(value)

    file = io.BytesIO()
    pickler = Pickler(file)
    pickler.dump((fn, args))
    pickler.dump(dict(from_main))
    return file.getvalue()


def _result(folder: Path, rank: int) -> Any:
    try:
        return pickle.loads((folder / f"result-{rank}").read_bytes())
    except FileNotFoundError:
        raise AccelError(f"Rank {rank} exited before its function returned. Use return, not sys.exit().") from None
