"""Watches a script for `accel verify`. The record has its updates, and this adds what a record lacks."""

import random
import signal
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy
import torch
from torch import nn

from accel.data import BatchState, Loader
from accel.errors import AccelError, ConfigError
from accel.randomness import seed_python_and_numpy
from accel.tools.record import Recorder
from accel.tools.trial.probe import Function, Probe, wrap
from accel.tools.verify import turns, variables
from accel.train import recording
from accel.train.update import Update

AFTER_SAVE = 5  # updates that show whether a resume is right
_SEED = 1_234_567
_MOST_UPDATES, _SECONDS, _SECONDS_FOR_A_SAVE = 300, 3, 15
_LATER_STEPS = [factor * 10**power for power in range(7) for factor in (1, 3)]


class VerifyProbe(Probe):
    """Its plan's options are these.

    `may_go_on`: a lone process goes past the plan's updates for as long as that is cheap.
    `in_turns`: the batch sizes of one process's training loaders, for `turns`.
    `signal_at`: the update after which the script is asked to stop.
    """

    def install(self) -> None:
        super().install()
        self._started, self._has_whole_save = 0.0, False
        self._found = self.facts.found
        self._found.update(saves=[], saved_at={}, loaded=[], batch_sizes=[], variables=[], handled_signals=0)
        self._as_seeded = None
        if not self.rank:  # as if the system had drawn this seed, for a script that sets none
            torch.manual_seed(_SEED)
            seed_python_and_numpy(_SEED)
            self._as_seeded = random.getstate(), numpy.random.get_state()[1:3]  # type: ignore[index]
        wrap(torch, "manual_seed", self._seed_torch)
        wrap(BatchState, "do_weights_matter", lambda *_: True)  # so that one process rounds as several do
        wrap(Recorder, "load_state_dict", lambda *_: None)  # each run has a record of its own
        wrap(Loader, "__init__", self._set_up_loader)
        if "in_turns" in self.plan.options:
            turns.install(self.rank)

    def on_open(self) -> None:
        if "in_turns" in self.plan.options:
            turns.hide_process_count()

    def choose_keys(self, config: Mapping[str, Any]) -> dict[str, Any]:
        self._found["config"] = {key: config[key] for key in ("global_batch_size", "batches_per_update")}
        self._found["syncs_batchnorm"] = config["sync_batchnorm"]
        keys = super().choose_keys(config)
        return keys | {"record": str(self.folder / "record"), "sync_batchnorm": False}

    def on_update(self) -> None:
        self._started = self._started or time.monotonic()
        if not self.rank:
            self._found["variables"].append(variables.look(self.acc))
            if self.facts.updates == 2:  # by when even a scheduler that was not set up is known
                self._found["schedules"] = dict(self._describe_schedules())
            if self.facts.updates == 1:
                self._note_habits()
        self._found["handled_signals"] += signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, signal.SIG_IGN)
        if self.facts.updates == self.plan.options.get("signal_at"):
            self.facts.was_asked_to_stop = True
            signal.raise_signal(signal.SIGTERM)

    def on_save(self, path: str | None, *, is_whole: bool) -> None:
        if is_whole and not self._has_whole_save:
            self._has_whole_save, self._found["saves"], self._found["saved_at"] = True, [], {}
        if is_whole or not self._has_whole_save:
            self._found["saves"].append([self.facts.updates, self.windows])
            self._found["saved_at"][path] = self._found["saves"][-1]

    def on_load(self, path: str | None, *, has_found: bool) -> None:
        if not self.facts.updates:
            self._found["loaded"].append(path)
            self._found["has_loaded"] = has_found or self._found.get("has_loaded", False)

    def is_done(self) -> bool:
        updates, saves = self.facts.updates, [update for update, _ in self._found["saves"] if update]
        if updates < self.plan.updates or not self.plan.options.get("may_go_on"):
            return updates >= self.plan.updates
        seconds = time.monotonic() - self._started
        if saves and updates < saves[0] + AFTER_SAVE:
            return False
        if "has_loaded" in self._found and not self._has_whole_save and not self._found["handled_signals"]:
            return seconds > _SECONDS_FOR_A_SAVE
        return seconds > _SECONDS or updates >= _MOST_UPDATES

    def _seed_torch(self, original: Function, seed: int) -> Any:
        """A script that seeds torch means to repeat itself, so the generators that it forgets are left to chance."""
        self._found["is_seeded"] = True
        if self._as_seeded is not None:
            (python, (words, place)), self._as_seeded = self._as_seeded, None
            now: Any = numpy.random.get_state()
            if random.getstate() == python:
                random.seed()
            if now[2] == place and numpy.array_equal(now[1], words):
                numpy.random.seed()
        return original(seed)

    def _end_by_hand(self, original: Function, group: Update) -> None:
        """The record leaves out an update with no optimizer, and has here the weights that the one before has left."""
        recording.note_micro_batch(group)
        recording.note_gradients(group, group.totals)
        fingerprint = group.window.fingerprint
        assert fingerprint is not None
        fingerprint.update = self.facts.updates + 1
        recording.note_update(group, fingerprint, group.outcome())
        super()._end_by_hand(original, group)

    def _set_up_loader(self, original: Function, share: Loader[Any], loader: Any, *args: Any, **options: Any) -> None:
        sizes = self._found["batch_sizes"]
        if options["train"]:
            sizes.append(size := getattr(loader, "batch_size", None))
            wanted = self.plan.options.get("in_turns", [])[len(sizes) - 1 :]
            if size and wanted and wanted[0] not in (None, size):
                turns.set_batch_size(loader, wanted[0])
        try:
            original(share, loader, *args, **options)
        except AccelError as error:
            if not isinstance(error, ConfigError):
                self._found["refused_data"] = str(error)
            raise
        if options["train"] and share._source.sharded:
            self._found["is_sharded"] = True

    def _note_habits(self) -> None:
        self._found["accumulates"] = any(group.accumulates_by_itself for group in self.acc._update_groups.groups)
        self._found["has_shards"] = self.acc.is_sharded
        modules = [module for model in self.acc._update_groups.models for module in model.modules()]
        self._found["has_own_synced_batchnorm"] = any(isinstance(module, nn.SyncBatchNorm) for module in modules)

    def _describe_schedules(self) -> Iterator[tuple[str, float]]:
        """The numbers that decide rates which the first updates do not reach."""
        for group in self.acc._update_groups.groups:
            for scheduler in group.schedulers.alive():
                for name, value in _numbers_in(scheduler):
                    yield f"{type(scheduler).__name__}'s {name}", value


def _numbers_in(scheduler: Any) -> Iterator[tuple[str, float]]:
    for name, value in vars(scheduler).items():
        if name == "lr_lambdas":
            for step in _LATER_STEPS:
                with suppress(Exception):  # it need not be defined past the run's end
                    yield f"factor at step {step:,}", float(value[0](step))
        elif name == "milestones":
            yield from ((f"milestone {number}", step) for number, step in enumerate(sorted(value), 1))
        elif type(value) in (int, float) and name != "best" and not name.startswith("_"):
            yield name, value
