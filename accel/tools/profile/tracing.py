"""What torch's profiler and FLOP counter say of a few updates."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils import flop_counter

from accel import torch_private
from accel.tools.profile.timeline import BACKWARD, LABEL


def start_profiler() -> torch.profiler.profile:
    profiler = torch.profiler.profile(activities=torch.profiler.supported_activities(), profile_memory=True)
    profiler.start()
    return profiler


def forward_seconds_elsewhere(profiler: torch.profiler.profile, *, on_device: bool) -> float:
    """The time of the ops that build a graph outside any phase: a loss, or layers that the script calls by itself."""
    events = profiler.events() or []
    in_backward = {
        event.sequence_nr for event in events if event.name.startswith("autograd::engine::evaluate_function")
    }
    forwards = (
        event for event in events if event.cpu_parent is None and not event.name.startswith(("autograd::", LABEL))
    )
    own = [event for event in forwards if any(part.sequence_nr in in_backward - {-1} for part in _with_children(event))]
    return float(sum(event.device_time_total if on_device else event.cpu_time_total for event in own)) / 1e6


def _with_children(event: Any) -> Iterator[Any]:
    yield event
    for child in event.cpu_children:
        yield from _with_children(child)


def activation_bytes(trace: Path, *, on_device: bool) -> int:
    """The most that has been allocated since the last backward pass, and is still held as the next begins."""
    events = [event for event in json.loads(trace.read_bytes())["traceEvents"] if "ts" in event]
    passes = [
        event for event in events if event.get("name") == LABEL + BACKWARD and event.get("cat") == "user_annotation"
    ]
    steps = [(event["ts"], event["args"]) for event in events if event.get("name") == "[memory]"]
    steps = [(time, args) for time, args in steps if bool(args["Device Type"]) == on_device]
    steps += [(event["ts"], "begins") for event in passes] + [(event["ts"] + event["dur"], "ends") for event in passes]
    held: dict[int, int] = {}
    most = 0
    for _, step in sorted(steps, key=lambda pair: pair[0]):
        if step == "begins":
            most = max(most, sum(held.values()))
        elif step == "ends":
            held.clear()
        elif step["Bytes"] > 0:
            held[step["Addr"]] = step["Bytes"]
        else:
            held.pop(step["Addr"], None)
    return most


def start_flop_counter() -> flop_counter.FlopCounterMode:
    """torch has no formula for attention on the CPU, so that gets the one for other devices."""
    forward, backward = torch_private.cpu_attention()
    formulas = {
        forward: lambda query, key, value, *_, **__: flop_counter.sdpa_flop_count(query, key, value),
        backward: lambda grad, query, key, value, *_, **__: flop_counter.sdpa_backward_flop_count(
            grad, query, key, value
        ),
    }
    (counter := flop_counter.FlopCounterMode(display=False, custom_mapping=formulas)).__enter__()
    return counter


def merge_traces(traces: list[Path]) -> dict[str, Any]:
    """One timeline, with a track for each rank."""
    loaded = [json.loads(trace.read_bytes()) for trace in traces]
    start = min(own.get("baseTimeNanoseconds", 0) for own in loaded)
    events, numbers = [], {}  # type: ignore[var-annotated]
    for rank, own in enumerate(loaded):
        shift = (own.get("baseTimeNanoseconds", 0) - start) / 1e3
        for event in own["traceEvents"]:
            if (key := (rank, event.get("pid"))) not in numbers:
                numbers[key] = len(numbers) + 1
                events.append(
                    {"ph": "M", "name": "process_name", "pid": numbers[key], "args": {"name": f"rank {rank}"}}
                )
            if event.get("name") != "process_name":
                moved = {"ts": event["ts"] + shift} if "ts" in event else {}
                flow = {"id": f"{rank}-{event['id']}"} if "id" in event else {}
                events.append({**event, **moved, **flow, "pid": numbers[key]})
    return {"displayTimeUnit": "ms", "traceEvents": events}
