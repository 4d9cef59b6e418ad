"""Draws training scripts from the lines that real ones have.

A script has a loop body for each global batch: the usual body, with lines added, removed and moved. Plain PyTorch runs
a body once. accel runs it for each micro-batch of that batch, on every process.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

BATCH_SIZE = 2


class Line(NamedTuple):
    name: str
    argument: object = None

    def __repr__(self):
        return self.name if self.argument is None else f"{self.name}({self.argument})"


@dataclass
class Script:
    processes: int
    accumulation: int
    samples: int
    optimizer: str
    loss: str
    backward: str  # what the usual backward line is: "loss.backward", "backward_step" or "GradScaler"
    norm: str | None  # "own" or "synced", for a BatchNorm
    clip: float | None
    has_late_scheduler: bool
    seeds_at: str | None  # where it first seeds, if it shuffles, augments and drops out
    renews_loader: bool  # each pass has a new one
    keep: int | None
    bodies: list

    def __str__(self):
        settings = {key: value for key, value in vars(self).items() if key != "bodies"}
        return "\n".join([str(settings), *(f"  {number}: {body}" for number, body in enumerate(self.bodies))])

    @property
    def global_batch_size(self):
        return self.processes * self.accumulation * BATCH_SIZE


USUAL_BODIES = [
    ["zero_grad", "forward", "backward", "step", "schedule"],
    ["forward", "backward", "step", "schedule", "zero_grad"],
    ["forward", "zero_grad", "backward", "schedule", "step"],
    ["forward", "backward", "optimizer_step", "schedule"],
    ["forward", "backward", "clip_grad_norm_", "step", "schedule", "model.zero_grad"],
    ["zero_grad", "forward", "backward", "read_gradients", "clip_grad_norm_", "step", "read_gradients", "schedule"],
]
LOSSES = ["mean", "mean", "tokens", "tokens", "classes", "sum", "declared sum"]
SEEDING_PLACES = ["the config", "the top", "before set_up", "after set_up", "after set_up_loader"]
CHANGES = [("lr", 0.01), ("lr", 0.03), ("weight_decay", 0.3), ("gamma", 0.9)]
LEAVE = {"break", "load", "restart", "rerun", "stop"}
# A script runs these once for a global batch, under a condition such as `if step:`.
ONCE = {"new_iter", "freeze", "unfreeze", "add_param_group", "cast", "layout", "save", "seed", "evaluate_once"}
ONCE |= LEAVE - {"stop"}
STEPS = {"step", "optimizer_step"}
BACKWARDS = {"backward", "failing_forward", "failing_backward", "skip_batch"}


def draw_script(random, processes):
    accumulation = random.choice([1, 1, 2, 3])
    size = processes * accumulation * BATCH_SIZE
    usual = [Line(name) for name in random.choice(USUAL_BODIES)]
    script = Script(
        processes,
        accumulation,
        samples=random.randint(2, 4) * size + random.choice([0, random.randrange(size)]),
        optimizer=random.choice(["sgd", "adamw"]),
        loss=random.choice(LOSSES),
        backward=random.choice(["loss.backward", "loss.backward", "backward_step", "GradScaler"]),
        norm=random.choice([None, None, None, "own", "own", "synced"]),
        clip=random.choice([None, None, 0.3]),
        has_late_scheduler=random.random() < 0.3,
        seeds_at=random.choice([None, random.choice(SEEDING_PLACES)]),
        renews_loader=random.random() < 0.3,
        keep=random.choice([None, 1, 2]),
        bodies=[],
    )
    if script.loss == "declared sum":
        script.backward = "backward_step"
    script.bodies += [_draw_body(random, usual, script) for _ in range(random.randint(4, 8))]
    has_rerun = any(Line("rerun") in body for body in script.bodies)
    script.bodies.append(usual + [Line("save"), Line("save", "best")] * has_rerun)
    return script


def _draw_body(random, usual, script):
    while True:
        body = list(usual)
        for _ in range(random.choice([0, 0, 1, 1, 2, 3])):
            change = random.random()
            if change < 0.15 and body:
                line = body.pop(random.randrange(len(body)))
                if change < 0.09:
                    body.insert(random.randint(0, len(body)), line)
            elif change < 0.27 and Line("backward") in body:
                body[body.index(Line("backward"))] = _draw_mishap(random, script.processes)
            elif change < 0.31 and Line("backward") in body:
                body.insert(body.index(Line("backward")) + 1, Line("halve_finished_gradients"))
            else:
                place = random.randint(0, len(body))
                body[place:place] = (_draw_lines if change < 0.7 else _draw_event)(random, script)
        if _has_plain_match(body, script):
            return body


def _has_plain_match(body, script):
    names = [line.name for line in body]
    # Only some processes would have one of a batch's two losses, or would go on to move statistics or to seed.
    if "'pass'" in repr(body) and sum(name in BACKWARDS for name in names) > 1:
        return False
    if any(line.name == "continue" and line.argument for line in body) and (script.norm or "seed" in names):
        return False
    if script.norm == "synced" and any(line.name.startswith("failing") and _is_on_some(line, script) for line in body):
        return False  # the others would wait in the layer until the timeout
    if script.accumulation == 1:
        return True
    work = [name for name in names if name in ("forward", *BACKWARDS)]
    # A forward with no backward would move statistics on either side of the update.
    return _is_one_update(body) and not (script.norm and work[-1:] == ["forward"])


def _is_on_some(line, script):
    """Whether a line happens on only some of the processes."""
    ranks = line.argument[0] if line.name.startswith("failing") else line.argument
    return line.name in ("continue", *BACKWARDS) and ranks is not None and len(ranks) < script.processes


def parts_ways(script):
    """Whether only some processes leave a body, or a synced layer's backward. One process has no such script."""
    on_some = [line for body in script.bodies for line in body if _is_on_some(line, script)]
    return any("continue" in repr(line) or script.norm == "synced" for line in on_some)


def _some_ranks(random, processes):
    return tuple(sorted(random.sample(range(processes), random.choice([processes, random.randint(1, processes)]))))


def _draw_mishap(random, processes):
    """What takes the place of a backward. On the other ranks it is one."""
    ranks, layer = _some_ranks(random, processes), random.randrange(4)
    handler = random.choice(["skip_batch", "skip_batch", "continue", "pass"])
    if len(ranks) == processes and random.random() < 0.3:
        handler = "stop"
    return random.choice(
        [
            Line("skip_batch", ranks),
            Line("failing_backward", (ranks, layer, handler)),
            Line("failing_forward", (ranks, layer, handler)),
        ]
    )


def _draw_lines(random, script):
    layer = random.randrange(3)
    # Between two micro-batches, it would pool statistics or bring a seed in, where a global batch has no such place.
    evaluate = "evaluate_once" if script.norm or script.seeds_at else "evaluate"
    return random.choice(
        [
            *([Line(name)] for name in ("forward", "backward", "zero_grad", "step", "schedule", evaluate)),
            *([Line(name)] for name in ("continue", "break", "new_iter", "add_param_group", "save", "load")),
            [Line("forward", "without the middle layer")],
            [Line("forward"), Line("backward")],
            [Line("zero_grad"), Line("continue")],
            [Line("zero_grad"), Line("forward"), Line("backward")],
            [Line("continue", _some_ranks(random, script.processes))],
            [Line("freeze", layer)],
            [Line("unfreeze", layer)],
            [Line("cast", random.choice(["float32", "float64"]))],
            [Line("layout", random.choice(["channels_last", "contiguous_format"]))],
            [Line("save")],
            *([Line(name)] for name in ("model.zero_grad", "clip_grad_norm_", "update_by_hand", "read_gradients")),
            [Line("zero_grad", "leaving zeros")],
        ]
    )


def _draw_event(random, script):
    """What befalls a run from outside its loop's usual work."""
    return random.choice(
        [
            *[[Line("seed", random.randrange(100, 10_000))]] * (4 if script.seeds_at else 0),
            *[[Line("save"), Line("restart", random.choice([None, *CHANGES]))]] * 2,
            [Line("stop", random.randrange(script.accumulation))],  # it saves in that micro-batch, and restarts
            [Line("save"), Line("save", "best"), Line("rerun")],
            [Line("save")],
            [Line("load")],
        ]
    )


def _is_one_update(body):
    """Whether running a body for each micro-batch stands for running it once for their global batch."""
    names = [line.name for line in body]
    steps = [place for place, name in enumerate(names) if name in STEPS]
    work = [place for place, name in enumerate(names) if name in ("forward", *BACKWARDS)] or [0]
    if steps and "schedule" in names[work[-1] : steps[0]]:
        work.append(steps[0])
    if steps and not BACKWARDS.isdisjoint(names[steps[0] :]):
        return False
    if len(steps) > 1 or any(name in ONCE for name in names[work[0] : work[-1]]):
        return False
    # What uses the gradients does so once for a global batch only if that batch's last backward has come before it.
    backwards = [place for place, name in enumerate(names) if name in BACKWARDS]
    if not {"update_by_hand", "read_gradients"}.isdisjoint(names[: max(backwards, default=len(names))]):
        return False
    if "update_by_hand" in names[: work[-1]]:
        return False
    if "break" in names[work[-1] : min(steps, default=len(names))]:
        return False  # it would leave a part of a global batch in the window
    if "stop" in names[min(steps, default=0) :] or names.count("stop") > 1:
        return False  # only the last micro-batch's step is the update
    if "stop" in names and "read_gradients" in names:
        return False  # the gradients are not final in the micro-batch that stops
    if "stop" in names and any("zero_grad" in name for name in names[work[0] : names.index("stop")]):
        return False  # one process has no place inside a global batch that it has dropped
    if "stop" in names and not ONCE.isdisjoint(names):
        return False  # which of the two came first would depend on the micro-batch
    if names.count("seed") > 1:
        return False  # each runs once for the global batch, and so they may fall into different micro-batches
    if "new_iter" in names[: max(work + steps) + 1]:
        return False
    # With no step in a micro-batch, each of its calls of scheduler.step() counts, as in PyTorch.
    leaves = [place for place, line in enumerate(body) if "continue" in repr(line) or line.name in LEAVE]
    return "schedule" not in names[: min(leaves, default=len(names))] or any(
        all(step < leave for leave in leaves) for step in steps
    )


def order_of_steps(body):
    """A body's calls of the optimizer and the scheduler."""
    reached = itertools.takewhile(lambda line: "continue" not in repr(line), body)
    return tuple(line.name for line in reached if line.name in ("schedule", *STEPS))


def schedules_after_step(body):
    """Whether a body is sure to step its optimizer, and then its scheduler before it trains or leaves again."""
    names = ["continue" if "continue" in repr(line) or "stop" in repr(line) else line.name for line in body]
    names = [name for name in names if name in ("schedule", "continue", *STEPS, *BACKWARDS, *LEAVE)]
    rest = list(itertools.dropwhile(BACKWARDS.__contains__, names))
    return rest[:1] != [] and rest[0] in STEPS and rest[1:2] == ["schedule"]
