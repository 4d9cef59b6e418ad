"""What each launched process starts with: `python worker.py JOB_FOLDER`.

It is run by its path and imports neither accel nor torch, so a script can still set variables before torch loads.
"""

import contextlib
import json
import os
import pickle
import pkgutil
import runpy
import shutil
import signal
import sys
import threading
import time
import traceback
import types
from pathlib import Path
from typing import Any

import psutil

_GRACE_SECONDS = 5


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_bytes())
    os.environ.update(job["environment"])
    job |= {
        "rank": int(os.environ["RANK"]),
        "attempt": os.environ["TORCHELASTIC_RESTART_COUNT"],
    }  # before the script runs
    watch = _end_with_launcher if hasattr(os, "killpg") else _end_with_launcher_on_windows
    threading.Thread(target=watch, args=(job["launcher"], folder), daemon=True).start()
    try:
        _run(job, folder)
    except BaseException as error:
        sys.last_value = error  # exit handlers read this, so as not to wait for the other processes after a failure
        if isinstance(error, KeyboardInterrupt):
            sys.exit(128 + signal.SIGINT)
        if not isinstance(error, Exception):
            raise
        _report(error, folder, job)
        sys.exit(1)


def _run(job: dict[str, Any], folder: Path) -> None:
    sys.argv[:] = job["argv"]
    if "probe" in job:  # of a trial run, which does import them
        del sys.path[0]  # this folder, whose `profile` would hide Python's
        pkgutil.resolve_name(job["probe"][0])(*job["probe"][1:]).install()
        sys.path.insert(0, "")
    # A spawned child knows the script by this name. It would mean this file, if multiprocessing has loaded already.
    sys.modules["__mp_main__"] = alias = types.ModuleType("__mp_main__")
    vars(alias)["__getattr__"] = lambda name: getattr(sys.modules["__main__"], name)
    if job["kind"] == "function":
        sys.path[:] = job["path"]
        with open(folder / "function", "rb") as file:
            unpickler = pickle.Unpickler(file)
            function, arguments = unpickler.load()
            # Plain pickle, which loader workers and collectives use, looks a class up here by its name.
            sys.modules["__worker__"], sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
            definitions = {value.__qualname__: value for value in unpickler.load()}
            vars(sys.modules["__main__"]).update(definitions, __file__=str(folder / "main.py"))
        result = function(*arguments)
        import cloudpickle

        (folder / f"result-{job['rank']}").write_bytes(cloudpickle.dumps(result))
    elif job["kind"] == "module":
        sys.path[0] = os.getcwd()
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")


def _report(error: Exception, folder: Path, job: dict[str, Any]) -> None:
    """Reports the error if this is the first process to fail. The others' errors only follow from that one."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>", runpy.__file__):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    try:
        with open(folder / f"failure-{job['attempt']}", "x", encoding="utf-8") as file:
            json.dump({"rank": job["rank"], "traceback": text}, file)
    except FileExistsError:
        return
    if job["prints_failure"]:
        print(f"accel: rank {job['rank']} failed first:\n{text}", end="", file=sys.stderr, flush=True)


def _end_with_launcher(launcher: int, folder: Path) -> None:
    """Ends this process and its children once the launcher is gone, which cannot do so after its own SIGKILL."""
    while os.getppid() == launcher:
        time.sleep(0.25)
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(os.getpid(), signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os.killpg(os.getpid(), signal.SIGKILL)


def _end_with_launcher_on_windows(launcher: int, folder: Path) -> None:
    """There a process keeps its parent's id for good, and has neither a group nor a signal that asks it to stop."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(launcher)
        while process.is_running():
            time.sleep(0.25)
    shutil.rmtree(folder, ignore_errors=True)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
