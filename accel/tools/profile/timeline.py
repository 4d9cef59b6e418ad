"""Divides a process's time among the phases of an update, with no wait for its device."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

LOADING, FORWARD, BACKWARD, WAITING, STEP, OTHER = PHASES = "loading", "forward", "backward", "waiting", "step", "other"
LABEL = "accel: "  # before a phase's name, in the profiler's ranges


class _Mark(NamedTuple):
    phase: str  # that begins here
    update: int
    on_host: float
    on_device: Any  # an event


class Timeline:
    """Only the thread that trains counts. Time belongs to the innermost phase, so that the phases add up."""

    def __init__(self) -> None:
        self.device = torch.device("cpu")
        self.is_labelled = False  # for the profiler
        self.thread = threading.get_ident()
        self._stack, self._update = [OTHER], 0
        self._marks: list[_Mark] = []

    @property
    def current(self) -> str:
        return self._stack[-1]

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        is_again = name == self.current or (name == FORWARD and self.current == BACKWARD)  # as a checkpoint's forward
        if is_again or threading.get_ident() != self.thread:
            yield
            return
        self._stack.append(name)
        self._mark()
        try:
            with torch.profiler.record_function(LABEL + name) if self.is_labelled else nullcontext():
                yield
        finally:
            self._stack.pop()
            self._mark()

    def begin_update(self) -> None:
        """The first call starts the clock."""
        self._update += 1
        self._mark()

    def seconds(self, skipped: int) -> tuple[dict[str, float], float, int]:
        """Each phase's time in an update, the host's wall time for one, and their number, after `skipped` of them.

        On a device the times are those between its events, so work that the host does while that is busy counts for
        nothing. This waits for the last.
        """
        marks = [mark for mark in self._marks if skipped < mark.update < self._update]
        marks += [mark for mark in self._marks if mark.update == self._update][:1]
        updates, totals = self._update - 1 - skipped, dict.fromkeys(PHASES, 0.0)
        if marks[-1].on_device is not None:
            marks[-1].on_device.synchronize()
        for start, end in itertools.pairwise(marks):
            on_host = start.on_device is None
            totals[start.phase] += (
                end.on_host - start.on_host if on_host else start.on_device.elapsed_time(end.on_device) / 1e3
            )
        wall = marks[-1].on_host - marks[0].on_host
        return {phase: total / updates for phase, total in totals.items()}, wall / updates, updates

    def _mark(self) -> None:
        if self._update:
            event = None
            if self.device.type != "cpu":
                (event := torch.get_device_module(self.device).Event(enable_timing=True)).record()
            self._marks.append(_Mark(self.current, self._update, time.perf_counter(), event))
