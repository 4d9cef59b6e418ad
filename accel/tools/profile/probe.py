"""Watches a script for `accel profile`: a few updates under torch's tools, and then those that are timed."""

import collections
import functools
import math
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import DataLoader

from accel import torch_private
from accel.accelerator import Accelerator
from accel.backends.fsdp.collectives import CollectiveScheduler
from accel.comm.gloo import GlooTransport
from accel.comm.process_group import ProcessGroupTransport
from accel.comm.shared_memory import SharedMemoryTransport
from accel.data import Loader
from accel.errors import AccelError
from accel.model import forward
from accel.tensors import leaves
from accel.tools.profile import tracing
from accel.tools.profile.timeline import BACKWARD, FORWARD, LOADING, OTHER, STEP, WAITING, Timeline
from accel.tools.trial.frames import frames_of_script
from accel.tools.trial.probe import Function, Probe, wrap
from accel.train import optimizer
from accel.train.update import Update

# The first update makes the optimizer's state and compiles. After each of these, a stage ends.
_WARMED_UP, _COUNTED, _TRACED, _SETTLED = 1, 2, 4, 5
_SAMPLE_SECONDS = 0.005
_COLLECTIVES = ("poll", "all_reduce", "broadcast", "all_to_all", "scatter", "send", "receive", "sum_attached")
_TRANSPORTS = GlooTransport, SharedMemoryTransport, ProcessGroupTransport, CollectiveScheduler
_KEYS_FOR_ADVICE = ("precision", "fused", "shard_optimizer", "gradient_compression", "global_batch_size", "bitwise")


class ProfileProbe(Probe):
    """Its plan has the option `counts_flops`."""

    def install(self) -> None:
        super().install()
        self._timeline, self._found = Timeline(), self.facts.found
        self._lines: collections.Counter[str] = collections.Counter()
        self._prefetched = 0  # the most batches that a loader's workers have ready
        self._gradient_bytes = 0
        methods: dict[str, list[tuple[object, str]]] = {
            FORWARD: [(forward._ForwardPatch, "__call__")],
            BACKWARD: [(Update, "backward"), (Update, "finish")],
            STEP: [
                *((Update, name) for name in ("step", "close_window")),
                *((patch, "__call__") for patch in (optimizer._ZeroGradPatch, optimizer.ModelZeroGradPatch)),
                *((torch.nn.utils, name) for name in ("clip_grad_norm_", "clip_grad_value_")),
            ],
            WAITING: [
                (dist.Work, "wait"),
                (SharedMemoryTransport, "_barrier"),
                *((kind, name) for kind in _TRANSPORTS for name in _COLLECTIVES if name in vars(kind)),
            ],
        }
        for phase, places in methods.items():
            for owner, name in places:
                wrap(owner, name, functools.partial(self._in_phase, phase))
        wrap(Loader, "__iter__", self._iterate)
        wrap(DataLoader, "__iter__", self._iterate)
        wrap(Update, "_apply", self._note_gradients)
        wrap(torch.profiler.profile, "start", self._start_profiler)

    def on_open(self) -> None:
        self._timeline.thread = threading.get_ident()
        if not self.acc._runtime.accel_compiles_every_step:  # such a device has no events, so the host's clock serves
            self._timeline.device = self.acc.device

    def on_update(self) -> None:
        update, timeline = self.facts.updates, self._timeline
        if update == _WARMED_UP and self.plan.options["counts_flops"]:
            self._found["is_counting"] = True
            self._counter = tracing.start_flop_counter()
        elif update == _COUNTED:
            if self._found.pop("is_counting", False):
                self._counter.__exit__(None, None, None)
                self._found["flops"] = self._counter.get_total_flops()
            self._found.update(self._describe_run())
            timeline.is_labelled = True
            self._profiler = tracing.start_profiler()
        elif update == _TRACED:
            self._profiler.stop()
            timeline.is_labelled = False
        elif update >= _SETTLED:
            timeline.begin_update()
            if update == _SETTLED:
                threading.Thread(target=self._sample_lines, daemon=True).start()

    def is_done(self) -> bool:
        return self.facts.updates >= _SETTLED + self._updates_to_drain() + self.plan.updates

    def write_facts(self) -> None:
        timed = self.facts.updates - _SETTLED
        if timed > 0 and os.getpid() == self._process and "phases" not in self._found:
            skipped = min(self._updates_to_drain(), max(timed // 2, timed - self.plan.updates))
            phases, wall, updates = self._timeline.seconds(skipped)
            on_device, trace = self._timeline.device.type != "cpu", self.folder / f"trace-{self.rank}.json"
            lines = self._lines.copy()
            self._profiler.export_chrome_trace(str(trace))
            elsewhere = tracing.forward_seconds_elsewhere(self._profiler, on_device=on_device) / (_TRACED - _COUNTED)
            moved = min(elsewhere, phases[OTHER])
            self._found.update(
                phases=phases | {FORWARD: phases[FORWARD] + moved, OTHER: phases[OTHER] - moved},
                seconds=wall,
                timed=updates,
                first=_SETTLED + skipped + 1,
                lines=[(line, count / lines.total()) for line, count in lines.most_common(3)],
            )
            self._found["memory"]["activations"] = tracing.activation_bytes(trace, on_device=on_device)
        super().write_facts()

    def _updates_to_drain(self) -> int:
        """Until the batches that were loaded during the slow stages have been used, a slow dataset does not show."""
        return math.ceil(self._prefetched / self.acc._batch_state.accumulation_steps)

    def _in_phase(self, phase: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (phase == FORWARD and not torch.is_grad_enabled()):  # as in evaluation
            return original(*args, **kwargs)
        with self._timeline.phase(phase):
            return original(*args, **kwargs)

    def _iterate(self, original: Function, loader: Any) -> Any:
        if not self.facts.updates and isinstance(loader, DataLoader) and loader.num_workers:
            self._prefetched = max(self._prefetched, loader.num_workers * (loader.prefetch_factor or 0))
            self._found["workers"] = loader.num_workers
        if self._timeline.current == LOADING:  # accel's loader, reading the script's
            return original(loader)
        with self._timeline.phase(LOADING):
            return _TimedBatches(original(loader), self._timeline)

    def _start_profiler(self, original: Function, profiler: object) -> None:
        if not self._timeline.is_labelled or hasattr(self, "_profiler"):
            raise AccelError("The script starts torch's profiler, and only one can run. Turn the script's off.")
        original(profiler)

    def _note_gradients(self, original: Function, group: Update, *args: Any) -> Any:
        if self.facts.updates == _WARMED_UP:
            self._gradient_bytes += _bytes_of(param.grad for param in group.engine.parameters)
        return original(group, *args)

    def _describe_run(self) -> dict[str, Any]:
        acc: Accelerator = self.acc
        groups, config, batch = acc._update_groups, acc.config, acc._batch_state.batch
        states = [leaves([*own.state.values()]) for group in groups.groups for own in group.optimizers]
        masters = [master for group in groups.groups for master in group.engine.master_weights().values()]
        return {
            "backend": acc.backend,
            "device": acc.device.type,
            "samples": None if batch is None else batch.samples,
            "is_sharded": acc.is_sharded,
            "overlaps": acc._runtime.accel_overlaps_reduction,
            "config": {key: getattr(config, key) for key in _KEYS_FOR_ADVICE} | {"compile": bool(config.compile)},
            "memory": {
                "weights": _bytes_of(
                    tensor for model in groups.models for tensor in (*model.parameters(), *model.buffers())
                ),
                "gradients": self._gradient_bytes,
                "optimizer": _bytes_of([*masters, *(tensor for state in states for tensor in state)]),
                "peak": acc.peak_memory(),
            },
        }

    def _sample_lines(self) -> None:
        """Counts the script's lines that are running outside all phases."""
        while True:
            time.sleep(_SAMPLE_SECONDS)
            if self._timeline.current == OTHER:
                frame = sys._current_frames().get(self._timeline.thread)
                if frame is not None and (own := frames_of_script(frame)):
                    self._lines[f"{os.path.basename(own[0].f_code.co_filename)}:{own[0].f_lineno}"] += 1


class _TimedBatches:
    """A loader's iterator, with its other attributes."""

    def __init__(self, batches: Iterator[Any], timeline: Timeline) -> None:
        self._batches, self._timeline = batches, timeline

    def __iter__(self) -> "_TimedBatches":
        return self

    def __next__(self) -> Any:
        with self._timeline.phase(LOADING) if torch.is_grad_enabled() else nullcontext():
            return next(self._batches)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batches, name)


def _bytes_of(values: Iterable[object]) -> int:
    """Of what this process holds. A tensor that is there twice counts once."""
    parts = (torch_private.local_part(value) for value in dict.fromkeys(v for v in values if isinstance(v, Tensor)))
    return sum(part.coalesce().values().nbytes if part.is_sparse else part.nbytes for part in parts)
