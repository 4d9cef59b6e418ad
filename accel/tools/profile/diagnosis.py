"""Names the bottleneck in the processes' measures, and what to try."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from accel.tools.profile.timeline import BACKWARD, FORWARD, LOADING, OTHER, STEP, WAITING

Measures = dict[str, Any]  # one process's, from its probe

# Anything but the model's own work is the bottleneck only if it takes this much of an update, and all such that much.
_LEAST_SHARE, _LEAST_OF_ALL = 0.2, 0.35
# With fewer FLOPs for each byte of so many gradients, as with 16 rows in fp32, moving the weights outlasts using them.
_LEAST_INTENSITY, _LARGE_MODEL = 24, 2**22
_WHERE = {
    LOADING: "loading",
    FORWARD: "forward",
    BACKWARD: "backward",
    STEP: "the optimizer's step",
    OTHER: "the script's other lines",
}


class Diagnosis(NamedTuple):
    bottleneck: str
    slowest_rank: int
    summary: str
    advice: str


def diagnose(ranks: Sequence[Measures], cores: int) -> Diagnosis:
    """What all processes spend counts for its phase, and what one spends beyond the others for a straggler."""
    phases = [own["phases"] for own in ranks]
    busy = [sum(own.values()) - own[WAITING] for own in phases]
    slowest = max(range(len(ranks)), key=busy.__getitem__)
    others = [own for rank, own in enumerate(phases) if rank != slowest] or phases
    usual = {phase: statistics.median(own[phase] for own in others) for phase in phases[0]}
    seconds = {
        "data": usual[LOADING],
        "script": usual[OTHER],
        "optimizer": usual[STEP],
        "communication": min(usual[WAITING], phases[slowest][WAITING]),
        "straggler": max(0.0, usual[WAITING] - phases[slowest][WAITING]),
    }
    shares = {name: time / sum(usual.values()) for name, time in seconds.items()}
    name, main = max(shares, key=shares.__getitem__), ranks[0]
    stands_out = shares[name] >= _LEAST_SHARE and sum(shares.values()) >= _LEAST_OF_ALL
    size = main["memory"]["gradients"]
    if not stands_out and size >= _LARGE_MODEL and 0 < main.get("flops", 0) < _LEAST_INTENSITY * size:
        name = max("optimizer", "communication", key=shares.__getitem__)
        summary = f"it takes {shares[name]:.0%} of an update, and the batch is so small for this model that forward "
        summary += "and backward too mostly move weights"
        advice = _advise(name, main, len(ranks), cores)
    elif not stands_out:
        summary = f"forward and backward take {1 - sum(shares.values()):.0%} of an update, and nothing else stands out"
        name, advice = "compute", _advise_on_compute(main)
    elif name == "straggler":
        phase = max(_WHERE, key=lambda phase: phases[slowest][phase] - usual[phase])
        summary = f"the others wait {shares[name]:.0%} of an update for rank {slowest}, which is slower in "
        summary += _WHERE[phase] + (_name_line(ranks[slowest]) if phase == OTHER else "")
        advice = _advise_on_straggler(phase, slowest)
    else:
        doing = {
            "data": "waiting for the next batch takes",
            "script": "the script's own lines take",
            "optimizer": "the optimizer's step takes",
            "communication": "exchanging gradients and messages takes",
        }
        summary = f"{doing[name]} {shares[name]:.0%} of an update" + (_name_line(main) if name == "script" else "")
        advice = _advise(name, main, len(ranks), cores)
    return Diagnosis(name, slowest, f"The bottleneck is {_NAMES[name]}: {summary}.", advice)


_NAMES = {
    "data": "the data",
    "script": "the script",
    "optimizer": "the optimizer",
    "communication": "communication",
    "straggler": "a straggler",
    "compute": "compute",
}


def _name_line(own: Measures) -> str:
    return "".join(f", mostly at {line}" for line, share in own["lines"][:1] if share > 0.4)


def _advise(name: str, main: Measures, nproc: int, cores: int) -> str:
    config = main["config"]
    if name == "data":
        workers = main.get("workers", 0)
        more = max(2 * workers, min(8, max(2, cores // nproc)))
        return (
            f"Give the DataLoader num_workers={more}"
            + (f", in place of {workers}," if workers else "")
            + " and persistent_workers=True, or prepare the samples once, ahead of the run."
        )
    if name == "script":
        on_device = " A .item(), .cpu() or print of a tensor also waits for the device." * (main["device"] != "cpu")
        return f"Run those lines less often, such as every 100 updates, or move them into the dataset.{on_device}"
    batch = f"the loader's batch_size from {main['samples']}" if main["samples"] else "the batch size"
    key = "global_batch_size" if config["global_batch_size"] else "accumulation_steps"
    advice = f"It costs the same for any batch, so raise {batch}, or the key {key}."
    if name == "communication" and main["is_sharded"]:
        return f"fsdp gathers the weights for each batch, so raise {batch}, or if the model fits, set backend: ddp."
    if name == "communication" and main["overlaps"] and not config["bitwise"]:
        if main["device"] == "cpu":
            return f"{advice} On one host's CPU, backend: cpu is faster."
        return advice if config["gradient_compression"] else f"{advice} gradient_compression: bf16 halves the bytes."
    if name == "optimizer" and not config["fused"]:
        return f"Set fused: true. {advice}"
    if name == "optimizer" and nproc > 1 and not main["is_sharded"] and not config["shard_optimizer"]:
        return f"{advice} shard_optimizer: true divides the step among the processes."
    return advice


def _advise_on_straggler(phase: str, rank: int) -> str:
    if phase == OTHER:
        return f"Run what only rank {rank} does, such as logging or evaluation, less often, or share it out."
    if phase == LOADING:
        return f"Look at rank {rank}'s disk and samples, and give the DataLoader more num_workers."
    return f"Give all processes batches of like size, and look for another job on rank {rank}'s device or cores."


def _advise_on_compute(main: Measures) -> str:
    config = main["config"]
    gains_from_bf16 = config["precision"] == "fp32" and main["device"] != "cpu"  # many CPUs only emulate it
    keys = ["precision: bf16"] * gains_from_bf16 + ["compile: true"] * (not config["compile"])
    where = "a GPU" if main["device"] == "cpu" else "more devices"
    return f"Try {' and '.join(keys)}, or {where}." if keys else f"It takes {where}, or a smaller model, to go faster."
