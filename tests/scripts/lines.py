"""Draws training scripts from the lines that real ones have.

A script has a loop body for each global batch: the usual body, with lines added, removed and moved. Plain PyTorch runs
a body once. accel runs it for each micro-batch of that batch, on every process.
"""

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
    reduction: str
    clip: float | None
    has_late_scheduler: bool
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
]
# A script runs these once for a global batch, under a condition such as `if step:`.
ONCE = {"break", "new_iter", "freeze", "unfreeze", "add_param_group", "cast", "layout", "save", "load", "restart"}
STEPS = {"step", "optimizer_step"}
BACKWARDS = {"backward", "loss.backward", "failing_forward", "failing_backward", "skip_batch"}
LEAVE = {"break", "load", "restart"}


def draw_script(random, processes):
    accumulation = random.choice([1, 1, 2, 3])
    size = processes * accumulation * BATCH_SIZE
    usual = [Line(name) for name in random.choice(USUAL_BODIES)]
    return Script(
        processes,
        accumulation,
        samples=random.randint(2, 4) * size + random.choice([0, random.randrange(size)]),
        optimizer=random.choice(["sgd", "adamw"]),
        reduction=random.choice(["mean", "mean", "mean", "sum"]),
        clip=random.choice([None, None, 0.3]),
        has_late_scheduler=random.random() < 0.3,
        bodies=[_draw_body(random, usual, processes, accumulation) for _ in range(random.randint(4, 8))] + [usual],
    )


def _draw_body(random, usual, processes, accumulation):
    while True:
        body = list(usual)
        for _ in range(random.choice([0, 0, 1, 1, 2, 3])):
            change = random.random()
            if change < 0.2 and body:
                line = body.pop(random.randrange(len(body)))
                if change < 0.12:
                    body.insert(random.randint(0, len(body)), line)
            elif change < 0.35 and Line("backward") in body:
                body[body.index(Line("backward"))] = _draw_mishap(random, processes)
            elif change < 0.4 and Line("backward") in body:
                body.insert(body.index(Line("backward")) + 1, Line("halve_finished_gradients"))
            else:
                place = random.randint(0, len(body))
                body[place:place] = _draw_lines(random, processes)
        # If only some processes had one of a batch's two losses, no plain script would be its match.
        has_uneven_losses = "'pass'" in repr(body) and sum(line.name in BACKWARDS for line in body) > 1
        if not has_uneven_losses and (accumulation == 1 or _is_one_update(body)):
            return body


def _some_ranks(random, processes):
    return tuple(sorted(random.sample(range(processes), random.choice([processes, random.randint(1, processes)]))))


def _draw_mishap(random, processes):
    """What takes the place of a backward. On the other ranks it is one."""
    ranks, layer = _some_ranks(random, processes), random.randrange(4)
    handler = random.choice(["skip_batch", "skip_batch", "continue", "pass"])
    return random.choice(
        [
            Line("skip_batch", ranks),
            Line("failing_backward", (ranks, layer, handler)),
            Line("failing_forward", (ranks, layer, handler)),
        ]
    )


def _draw_lines(random, processes):
    layer = random.randrange(3)
    return random.choice(
        [
            *([Line(name)] for name in ("forward", "backward", "zero_grad", "step", "schedule", "evaluate")),
            *([Line(name)] for name in ("continue", "break", "new_iter", "add_param_group", "save", "load")),
            [Line("forward", "without the middle layer")],
            [Line("forward"), Line("backward")],
            [Line("zero_grad"), Line("continue")],
            [Line("zero_grad"), Line("forward"), Line("backward")],
            [Line("continue", _some_ranks(random, processes))],
            [Line("freeze", layer)],
            [Line("unfreeze", layer)],
            [Line("cast", random.choice(["float32", "float64"]))],
            [Line("layout", random.choice(["channels_last", "contiguous_format"]))],
            [Line("save"), Line("restart")],
            [Line("save")],
            [Line(random.choice(["model.zero_grad", "clip_grad_norm_", "update_by_hand", "loss.backward"]))],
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
    if "break" in names[work[-1] : min(steps, default=len(names))]:
        return False  # it would leave a part of a global batch in the window
    if "new_iter" in names[: max(work + steps) + 1]:
        return False
    # With no step in a micro-batch, each of its calls of scheduler.step() counts, as in PyTorch.
    leaves = [place for place, line in enumerate(body) if "continue" in repr(line) or line.name in LEAVE]
    return "schedule" not in names[: min(leaves, default=len(names))] or any(
        all(each < leave for leave in leaves) for each in steps
    )
