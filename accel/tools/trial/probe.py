"""Runs inside each process of a trial: counts the script's updates, and ends it after the last.

It replaces methods of accel's own for that process alone, so an ordinary run pays nothing.
"""

import atexit
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from accel.accelerator import Accelerator
from accel.checkpoint.storage import Url
from accel.config import read_settings
from accel.errors import AccelError
from accel.tools import launch
from accel.tracking import Trackers
from accel.train.update import Update

Function = Callable[..., Any]
_MOST_STEPS_WITHOUT_ACCEL = 100


@dataclass(frozen=True)
class Plan:
    """What the launcher asks of a probe."""

    updates: int
    keys: dict[str, Any] = field(default_factory=dict)  # of the config, whatever the script says
    refuses_resume: bool = False  # it ends the script if that loads a checkpoint before its first update
    options: dict[str, Any] = field(default_factory=dict)  # for that kind of probe


@dataclass
class Facts:
    """What a probe has seen."""

    has_accelerator: bool = False
    updates: int = 0
    was_cut_short: bool = False  # by the probe
    was_asked_to_stop: bool = False  # by a signal from the probe
    resumes_from: list[str] = field(default_factory=list)  # what has made it refuse
    found: dict[str, Any] = field(default_factory=dict)  # by that kind of probe

    @classmethod
    def read(cls, folder: Path, rank: int) -> Self:
        file = folder / f"facts-{rank}"
        return cls(**json.loads(file.read_bytes())) if file.exists() else cls()


def wrap(owner: object, name: str, wrapper: Function) -> None:
    """Has `wrapper` called in place of a function, method or property, with that as its first argument."""
    found = getattr(owner, name)
    original = found.__get__ if isinstance(found, property) else found

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, property(wrapped) if isinstance(found, property) else wrapped)


def has_optimizer_state(value: object, depth: int = 3) -> bool:
    """Whether a script's own file is one to resume from, and not just weights or data."""
    if isinstance(value, Mapping) and "param_groups" in value:
        return True
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return depth > 0 and len(parts) < 1000 and any(has_optimizer_state(part, depth - 1) for part in parts)


class Probe:
    """A subclass overrides the methods that begin with `on_`, and adds to `install`."""

    acc: Accelerator

    def __init__(self, folder: str, files: str, plan: dict[str, Any]) -> None:
        self.folder, self.plan, self.facts = Path(folder), Plan(**plan), Facts()
        self.rank, self._process = int(os.environ["RANK"]), os.getpid()
        self.windows = 0  # of all update groups
        self._urls = Path(files) / "tmp" / "urls"
        self._leader: object = None  # the update group whose windows are counted as updates
        self._since_leader: set[object] = set()
        self._steps_without_accel = 0
        self._has_numbered = False
        self._start = (Path(files) / "start").stat().st_mtime_ns  # of the first run on these files
        self._loaded: list[str] = []  # the user's files that may be checkpoints, though they have no optimizer's state
        self._progress = None if self.rank else (self.folder / "progress").open("wb", buffering=0)

    def install(self) -> None:
        if not getattr(sys.modules.get("accel_sandbox"), "is_entered", False):
            raise AccelError("The sandbox that keeps the script's writes apart did not start, so it is not run.")
        wrap(Accelerator, "__init__", self._open)
        wrap(Accelerator, "save", self._save)
        wrap(Accelerator, "load", self._load)
        wrap(Accelerator, "list_checkpoints", lambda original, acc, directory: original(acc, self._local(directory)))
        wrap(Accelerator, "save_weights", lambda original, acc, model, path: original(acc, model, self._local(path)))
        wrap(Accelerator, "load_weights", self._load_weights)
        wrap(Trackers, "__init__", lambda original, trackers, _, *more: original(trackers, {}, *more))
        wrap(Update, "close_window", self._close_window)
        wrap(Update, "_end_by_hand", self._end_by_hand)
        wrap(torch, "save", self._save_own)
        wrap(torch, "load", self._load_own)
        wrap(launch, "run_job", _refuse_launch)
        self._watch = register_optimizer_step_post_hook(self._note_step_without_accel)
        atexit.register(self._end)

    def on_open(self) -> None:
        """Once the script has its accelerator."""

    def on_update(self) -> None:
        """As an update ends, before the script's next line."""

    def on_save(self, path: str | None, *, is_whole: bool) -> None:
        """Once the script has written something that it may resume from. If it `is_whole`, that has an optimizer."""

    def on_load(self, path: str | None, *, has_found: bool) -> None:
        """Once it has looked for that. Only what this trial has written counts as found."""

    def is_done(self) -> bool:
        """It must say the same on all processes."""
        return self.facts.updates >= self.plan.updates

    def write_facts(self) -> None:
        if os.getpid() == self._process:
            (draft := self.folder / f"draft-{self.rank}").write_text(json.dumps(asdict(self.facts)))
            draft.replace(self.folder / f"facts-{self.rank}")

    def end_script(self) -> NoReturn:
        """Like a kill, since an exception would run the script's handlers, or be caught."""
        self.facts.was_cut_short = True
        self.write_facts()
        os._exit(0)

    def _end_together(self) -> NoReturn:
        acc, call = self.acc, "the end of a trial run"
        acc._checkpointer.wait()
        if acc._recorder is not None:
            acc._recorder.flush(call)
        try:
            acc._comm.barrier(call)
        finally:
            self.end_script()

    def _open(self, original: Function, acc: Accelerator, cfg: Any = None, *args: Any, **kwargs: Any) -> None:
        if self.facts.updates:  # another run begins, as for the next fold
            self.acc.close()
            self.end_script()
        settings = read_settings(cfg)
        keys = self.choose_keys(dict(settings.config))
        original(acc, settings._replace(config=settings.config.model_copy(update=keys)), *args, **kwargs)
        self.acc, self.facts.has_accelerator = acc, True
        self.on_open()

    def choose_keys(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """What to override in the script's config."""
        return {key: value for key, value in self.plan.keys.items() if value != config[key]}

    def _close_window(self, original: Function, group: Update, *args: Any) -> Any:
        result = original(group, *args)
        self._watch.remove()
        self.windows += 1
        if self._leader in (None, group) or group in self._since_leader:
            self._leader, self._since_leader = group, set()
            self.facts.updates += 1
            if self._progress is not None:
                self._progress.seek(0)
                self._progress.write(b"%d" % self.facts.updates)
            self.on_update()
            if self.is_done():
                self._end_together()
        else:
            self._since_leader.add(group)
        return result

    def _end_by_hand(self, original: Function, group: Update) -> None:
        self._close_window(original, group)

    def _note_step_without_accel(self, *_: object) -> None:
        self._steps_without_accel += 1
        if self._steps_without_accel > _MOST_STEPS_WITHOUT_ACCEL:
            self.end_script()

    vars(_note_step_without_accel)["ignores_gradients"] = True  # the fused step stays on

    # Checkpoints

    def _local(self, given: Any) -> Any:
        """A folder of the trial's in place of a URL."""
        url = given if isinstance(given, Url) else Url.parse(str(given))
        if url is None or url.scheme in ("file", "local"):
            return given
        return self._urls.joinpath(*(name.replace(":", "-").replace("..", "-") for name in (url.host, *url.parts)))

    def _save(self, original: Function, acc: Accelerator, directory: Any, **options: Any) -> Any:
        path = original(acc, self._local(directory), **options)
        self._has_numbered |= options.get("name") is None
        if options.get("name") is None or not self._has_numbered:  # a load prefers a numbered checkpoint
            self.on_save(_absolute(path), is_whole=True)
        return path

    def _load(self, original: Function, acc: Accelerator, directory_or_checkpoint: Any) -> Any:
        place = self._local(directory_or_checkpoint)
        found = [] if self.facts.updates else acc.list_checkpoints(place)
        if self.plan.refuses_resume and found:
            folder, paths = str(found[0].parent), [*map(str, found)]
            is_all = {name for name in os.listdir(folder) if name[0] != "."} <= {path.name for path in found}
            self._refuse([folder] if is_all and not Path.cwd().is_relative_to(folder) else paths)
        extra = original(acc, place)
        self.on_load(_absolute(place), has_found=any(map(self._is_new, found)))
        return extra

    def _load_weights(self, original: Function, acc: Accelerator, model: Any, path: Any, *args: Any, **kw: Any) -> Any:
        local = self._local(path)
        return original(acc, model, local if isinstance(local, Path) and local.exists() else path, *args, **kw)

    def _save_own(self, original: Function, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        original(obj, f, *args, **kwargs)
        if isinstance(obj, Mapping | torch.nn.Module) or has_optimizer_state(obj):
            self.on_save(_absolute(f), is_whole=has_optimizer_state(obj))

    def _load_own(self, original: Function, f: Any, *args: Any, **kwargs: Any) -> Any:
        loaded, path = original(f, *args, **kwargs), _absolute(f)
        is_state = isinstance(loaded, Mapping | torch.nn.Module) or has_optimizer_state(loaded)
        if self.facts.updates or not (is_state and path is not None and os.path.exists(path)):
            return loaded
        if self._is_new(path):
            self.on_load(path, has_found=True)
        elif self.plan.refuses_resume:
            folder, name = os.path.split(path)
            series = re.compile(re.sub(r"\d+", r"\\d+", re.escape(name)))  # or the script would take the one before
            self._loaded = [os.path.join(folder, other) for other in os.listdir(folder) if series.fullmatch(other)]
            if has_optimizer_state(loaded):
                self._refuse(self._loaded)
        return loaded

    def _is_new(self, path: Any) -> bool:
        return os.stat(path).st_mtime_ns > self._start

    def _end(self) -> None:
        if not self.facts.updates and not hasattr(sys, "last_value"):  # so it may have resumed a run that had ended
            self.facts.resumes_from = self._loaded
        self.write_facts()

    def _refuse(self, paths: list[str]) -> NoReturn:
        self.facts.resumes_from = paths
        self.end_script()


def _absolute(file: object) -> str | None:
    """The path of a file that is named or open, if it has one."""
    path = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    return os.path.abspath(path) if isinstance(path, str | os.PathLike) else None


def _refuse_launch(*_: object) -> NoReturn:
    raise AccelError("This command starts the processes itself. Have the script call its function, not accel.launch.")
