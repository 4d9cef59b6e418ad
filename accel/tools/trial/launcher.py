"""Starts a script's processes in the sandbox, shows how far they are, and ends every one."""

import dataclasses
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from accel.errors import AccelError
from accel.tools.job import JobSignalledError, job_folder, start_by_hand
from accel.tools.job.failures import explain
from accel.tools.trial import sandbox
from accel.tools.trial.probe import Facts, Plan, Probe
from accel.tools.trial.sandbox.overlay import Overlay

_MARKER = "TRIAL_OF_ACCEL"  # a variable by which its processes are found, also those whose parent has gone
_POLL_SECONDS, _REPORT_SECONDS, _AFTER_FAILURE_SECONDS = 0.05, 10, 1
_LOG_LINES = 15
_LONGEST_TEMPORARY = 60  # characters, which leave room for the name of a loader worker's socket
# What native code or the import system fills, which the runs of a trial share.
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "HF_MODULES_CACHE")
_HUB_ENTRIES = ("models--", "datasets--", ".locks/")  # how the Hub's client starts the names in its cache
_OWN_FRAME = re.compile(r'  File "[^"]*[/\\]tools[/\\](trial|verify|profile)[/\\].*\n(    .*\n)*')
_NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_START_ONLINE": "false",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
}


class Script(NamedTuple):
    """What the command line asks to run."""

    argv: Sequence[str]
    is_module: bool
    variables: Mapping[str, str]


@dataclass
class Run:
    """How one run of the script went."""

    folder: Path  # of what its probes have written
    files: Path  # of what the script has written
    facts: list[Facts]  # by rank
    failure: str | None

    @property
    def main(self) -> Facts:
        return self.facts[0]


class ScriptFailedError(AccelError):
    def __init__(self, message: str, facts: Facts | None = None) -> None:
        super().__init__(message)
        self.facts = facts


class Trial:
    """Runs a script, as often as is asked. Each run starts from the user's own files, unless it is given others."""

    def __init__(self, command: str, script: Script, folder: Path, threads: str, short_folder: Path | None) -> None:
        self._short_folder = short_folder
        self.notes: list[str] = []
        self._command, self._script, self._folder, self._threads = command, script, folder, threads
        self._hidden: list[str] = []

    def run_afresh(self, title: str, probe: type[Probe], plan: Plan, nproc: int) -> Run:
        """The first run. If it resumes from the user's checkpoints, those are hidden from it and from later ones."""
        while (run := self.run(title, probe, dataclasses.replace(plan, refuses_resume=True), nproc)).main.resumes_from:
            if set(run.main.resumes_from) <= set(self._hidden):
                break
            self._hidden += run.main.resumes_from
        if self._hidden and not run.main.updates:
            self._hidden = []
            self.notes.append("The script cannot start without its checkpoint, so each run went on from that.")
            run = self.run(title, probe, plan, nproc)
        elif self._hidden:
            self.notes.append("The script's checkpoints were hidden from it, so that it began at its first update.")
        if run.failure is not None:
            raise ScriptFailedError(f"The script has failed. {run.failure}", run.main)
        if not run.main.updates:
            advice = (
                "Give it the arguments that make it train." if run.main.has_accelerator else "Port it to accel first."
            )
            raise ScriptFailedError(f"The script ended with no update through accel. {advice}")
        return run

    def run(
        self,
        title: str,
        probe: type[Probe],
        plan: Plan,
        nproc: int,
        *,
        files: Path | None = None,
        more_arguments: Sequence[str] = (),
    ) -> Run:
        folder = Path(tempfile.mkdtemp(prefix="run", dir=self._folder))
        if files is None:
            overlay = Overlay(str(files := folder))
            for path in self._hidden:
                overlay.remove(overlay.resolve(path))
            (files / "tmp").mkdir()
            (files / "start").touch()
        job = {
            "kind": "module" if self._script.is_module else "script",
            "argv": [*self._script.argv, *more_arguments],
            "environment": self._script.variables,
            "prints_failure": False,
            "probe": [f"{probe.__module__}:{probe.__name__}", str(folder), str(files), dataclasses.asdict(plan)],
        }
        (report := self._folder / "failure-0").unlink(missing_ok=True)
        progress, variables = _Progress(f"accel {self._command}: {title}", folder / "progress"), self._variables(files)
        with ExitStack() as stack:
            workers: list[subprocess.Popen[bytes]] = []
            command, by_rank = stack.enter_context(start_by_hand(self._folder, nproc, job, self._threads))
            stack.callback(self._end, workers)
            for rank, own in enumerate(by_rank):
                log = stack.enter_context((folder / f"output-{rank}").open("wb"))
                pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                workers.append(subprocess.Popen(command, env=variables | own, start_new_session=True, **pipes))
            statuses = _wait(workers, progress)
        facts = [Facts.read(folder, rank) for rank in range(nproc)]
        failure = _describe_failure(statuses, report, folder) if statuses else None
        progress.end("failed" if failure and not facts[0].was_asked_to_stop else None, facts[0])
        return Run(folder, files, facts, failure)

    def _variables(self, files: Path) -> dict[str, str]:
        variables = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
        variables |= {name: str(self._folder / name.lower()) for name in _CACHES}
        real = [os.path.join(self._folder, ""), "/dev/", "/proc/"]
        if (hub := _find_hub_cache()).is_dir():  # so that a large model is downloaded once
            real += [os.path.join(hub.resolve(), start) for start in _HUB_ENTRIES]
        else:
            variables["HF_HUB_CACHE"] = str(self._folder / "hub")
        temporary = files / "tmp"
        if self._short_folder is not None:
            if not (link := self._short_folder / files.name).is_symlink():
                link.symlink_to(temporary)
            temporary = link
        boot = str(Path(__file__).with_name("boot"))
        return variables | {
            **_NO_TRACKERS,
            "MLFLOW_TRACKING_URI": (files / "tmp" / "mlruns").as_uri(),
            "TMPDIR": str(temporary),
            "HF_HUB_DISABLE_XET": "1",  # which writes in native code
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")])),
            sandbox.SETTINGS: json.dumps([str(files), real]),
            _MARKER: str(self._folder),
        }

    def _end(self, workers: Sequence["subprocess.Popen[bytes]"]) -> None:
        """A second Ctrl-C must not cut this short."""
        with _handling(signal.SIG_IGN):
            found = []
            for worker in workers:
                with suppress(psutil.Error):
                    found += psutil.Process(worker.pid).children(recursive=True) if worker.poll() is None else []
                if sys.platform != "win32":
                    with suppress(OSError):
                        os.killpg(worker.pid, signal.SIGKILL)
                worker.kill()
                worker.wait()
            while found := [*filter(_is_alive, found), *filter(self._has_started, psutil.process_iter())]:
                for process in found:
                    with suppress(psutil.Error):
                        process.kill()
                time.sleep(_POLL_SECONDS)

    def _has_started(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.environ().get(_MARKER) == str(self._folder)
        return False


@contextmanager
def trial(command: str, script: Script, threads: str) -> Iterator[Trial]:
    """Whatever ends the block, it leaves no process and no file."""

    def stop(number: int, _: object) -> None:
        raise JobSignalledError(number)

    with _handling(stop), job_folder() as given, ExitStack() as stack:
        folder, short = given.resolve(), None
        if len(str(folder / "run12345678" / "tmp")) > _LONGEST_TEMPORARY and os.path.isdir("/tmp"):
            short = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="accel-", dir="/tmp")))
        yield Trial(command, script, folder, threads, short)


def _find_hub_cache() -> Path:
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(os.environ.get("HF_HUB_CACHE") or os.path.join(home, "hub")).expanduser()


@contextmanager
def _handling(handler: Any) -> Iterator[None]:
    names = ("SIGINT", "SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    earlier = {number: signal.getsignal(number) for number in numbers}
    try:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN if earlier[number] is signal.SIG_IGN else handler)
        yield
    finally:
        for number in numbers:
            signal.signal(number, earlier[number])


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class _Progress:
    """One line on a terminal, and elsewhere a line now and then."""

    def __init__(self, title: str, file: Path) -> None:
        self._title, self._file, self._started = title, file, time.monotonic()
        self._shown_at = -float("inf")

    def show(self) -> None:
        if time.monotonic() - self._shown_at >= (4 * _POLL_SECONDS if sys.stderr.isatty() else _REPORT_SECONDS):
            self._shown_at = time.monotonic()
            update = self._file.read_text().strip() if self._file.exists() else ""
            self._print(f"update {update}" if update else "starting", end="" if sys.stderr.isatty() else "\n")

    def end(self, failure: str | None, facts: Facts) -> None:
        found = "found a checkpoint" if facts.resumes_from else None
        self._print(failure or found or f"{facts.updates} update{'s' * (facts.updates != 1)}", end="\n")

    def _print(self, state: str, end: str) -> None:
        line = f"{self._title}: {state}, {time.monotonic() - self._started:.0f} s"
        print(f"\r{line:79}" if sys.stderr.isatty() else line, end=end, file=sys.stderr, flush=True)


def _wait(workers: Sequence["subprocess.Popen[bytes]"], progress: _Progress) -> dict[int, int]:
    """Returns the exit status of each rank that failed first."""
    while None in (statuses := [worker.poll() for worker in workers]) and not any(statuses):
        progress.show()
        time.sleep(_POLL_SECONDS)
    for worker in workers:  # so that they can say what they have seen
        with suppress(subprocess.TimeoutExpired):
            worker.wait(_AFTER_FAILURE_SECONDS)
    return {rank: status for rank, status in enumerate(statuses) if status}


def _describe_failure(statuses: Mapping[int, int], report: Path, folder: Path) -> str:
    output = (folder / f"output-{min(statuses)}").read_bytes()[-(2**14) :].decode(errors="replace")
    last_lines = "".join(f"\n  {line}" for line in output.splitlines()[-_LOG_LINES:])
    text = _OWN_FRAME.sub("", str(explain(statuses, [], report, printed=False)))
    text = f"Its output ended with:{last_lines}\n{text}" if last_lines else text
    if re.search("Permission denied|PermissionError", text):
        text += (
            "\nA trial run may change no file, and it refuses the writes that it cannot keep apart, such as another "
            "program's. Have the script leave those out, or write below tempfile.gettempdir()."
        )
    return text
