"""Times the contenders in turn within one job, so that the machine's noise falls on all alike."""

import copy
import itertools
import logging
import os
import random
import statistics
import sys
import time
import types
from collections.abc import Callable

import torch
from contenders import Job, contenders_for
from torch import nn
from workloads import WORKLOADS

import accel
from accel.comm.shared_memory import SharedMemoryTransport

WARM_UP_UPDATES = 3
TURN_SECONDS = 0.08


def measure(backend: str, variant: dict, workloads: list[str], size: int, rounds: int, exact: bool) -> list[dict]:
    """Runs in every process of the job."""
    if os.environ["WORLD_SIZE"] == "1":  # as `python train.py`, or the others would wrap the model in DDP for nothing
        for name in [
            name for name in os.environ if name.startswith(("TORCHELASTIC", "MASTER", "LOCAL_", "RANK", "WORLD"))
        ]:
            del os.environ[name]
    logging.disable(logging.INFO)
    logging.getLogger("accel").setLevel(logging.WARNING)
    acc = accel.get_accelerator(backend)
    job = Job(backend, acc.device, acc.world_size, **variant)
    return [_one_workload(acc, job, contenders_for(job, exact=exact), name, size, rounds) for name in workloads]


def _one_workload(acc: accel.Accelerator, job: Job, contenders: dict, name: str, size: int, rounds: int) -> dict:
    torch.manual_seed(0)
    start, draw = WORKLOADS[name](size)
    torch.manual_seed(1 + acc.rank)
    windows = [[acc.to_device(draw()) for _ in range(job.accumulation_steps)] for _ in range(4)]

    models, runs, results = {}, {}, {}
    for label, build in contenders.items():
        models[label], compiles = copy.deepcopy(start), _xla_compiles(job)
        with torch.profiler.profile(profile_memory=True) as profile:
            runs[label] = _repeater(build(models[label], job), itertools.cycle(windows), job)
            runs[label](WARM_UP_UPDATES)
        results[label] = {"peak_mb": peak_mb(profile, job.device), "collectives": _collectives(runs[label])}
        results[label]["xla_compiles"] = _xla_compiles(job) - compiles

    # Judged now: over a long run, AdamW at its defaults blows rounding up on some workloads.
    early_gaps = {label: _gap(models[label], models["hand-tuned"], start) for label in runs}
    pace = {label: run(2) for label, run in runs.items()}  # on all, so that they make equally many updates
    updates = acc.broadcast(max(1, round(TURN_SECONDS / pace["hand-tuned"])))
    seconds, order = {label: [] for label in runs}, random.Random(0)
    for _ in range(rounds):
        for label in order.sample(list(runs), len(runs)):
            acc.barrier()
            seconds[label].append(acc.reduce(runs[label](updates), "max"))

    rivals = [label for label in ("Accelerate", "Fabric") if label in runs] or ["hand-tuned"]
    baseline = min(rivals, key=lambda label: statistics.median(seconds[label]))
    for label, result in results.items():
        result["ms"] = 1e3 * statistics.median(seconds[label])
        result["speed_up"] = _paired(seconds[baseline], seconds[label])
        result["against_hand_tuned"] = _paired(seconds["hand-tuned"], seconds[label])
        result["against_plain"] = _paired(seconds["plain"], seconds[label]) if "plain" in seconds else None
        result["against_accel"] = _paired(seconds["accel"], seconds[label])
        result["against_floor"] = _paired(seconds["floor"], seconds[label]) if "floor" in seconds else None
        if label != "floor":
            result["early_weight_gap"] = early_gaps[label]
            result["weight_gap"] = _gap(models[label], models["hand-tuned"], start)
    return {"workload": name, "baseline": baseline, "contenders": results}


def _repeater(update: Callable, windows: itertools.cycle, job: Job) -> Callable[[int], float]:
    def repeat(count: int) -> float:
        """Seconds per update."""
        started = time.perf_counter()
        for window in itertools.islice(windows, count):
            update(window)
        if job.device.type == "xla":
            import torch_xla.core.xla_model as xm

            xm.wait_device_ops()
        elif job.device.type != "cpu":
            torch.accelerator.synchronize()
        return (time.perf_counter() - started) / count

    return repeat


def _paired(baseline: list[float], other: list[float]) -> list[float]:
    """The quartiles of the ratios within each round."""
    return statistics.quantiles([first / second for first, second in zip(baseline, other, strict=True)], n=4)


def _gap(model: nn.Module, reference: nn.Module, start: nn.Module) -> float:
    """The distance between two runs' weights, as a share of the distance that they have trained."""
    gathered = (
        [getattr(p, "full_tensor", p.detach)() for p in module.parameters()] for module in (model, reference, start)
    )
    ours, theirs, first = (torch.cat([full.detach().cpu().flatten() for full in tensors]) for tensors in gathered)
    return ((ours - theirs).norm() / (theirs - first).norm()).item()


def peak_mb(profile: torch.profiler.profile, device: torch.device) -> float | None:
    """Of the tensors that were made since the weights were: gradients, buckets, state and activations."""
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    on_device = (
        event for event in events if event.name() == "[memory]" and event.device_type().name.lower() == device.type
    )
    peak = max(itertools.accumulate(event.nbytes() for event in on_device), default=None)
    return None if peak is None else peak / 1e6  # XLA's allocations do not pass through the profiler


def _collectives(run: Callable[[int], float]) -> int:
    """torch's, and accel's own messages and sums on one host."""

    def count(frame: types.FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code in (
            SharedMemoryTransport.poll.__code__,
            SharedMemoryTransport.all_reduce.__code__,
            SharedMemoryTransport.all_to_all.__code__,
        ):
            on_one_host.append(frame.f_locals["self"].is_shared and frame.f_locals.get("tensors") != [])

    on_one_host: list[bool] = []
    with torch.profiler.profile() as profile:
        sys.setprofile(count)
        run(1)
        sys.setprofile(None)
    return sum(on_one_host) + sum(event.name.startswith(("gloo:", "nccl:")) for event in profile.events())


def _xla_compiles(job: Job) -> int:
    if job.device.type != "xla":
        return 0
    import torch_xla.debug.metrics as metrics

    return metrics.counter_value("UncachedCompile") or 0
