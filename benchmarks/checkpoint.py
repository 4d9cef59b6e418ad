"""Time and extra memory of saving and loading 100M parameters with AdamW, beside torch.save. Linux only."""

import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import accel

ROUNDS = 5


def memory(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(action: Callable[[], object]) -> tuple[float, int]:
    """Seconds, and the peak of resident memory above where it started. Mapped pages of files count too."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, started = memory("VmRSS"), time.perf_counter()
    action()
    return time.perf_counter() - started, memory("VmHWM") - before


def main() -> None:
    acc = accel.get_accelerator("cpu")
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(24)))
    _, optimizer, _ = acc.set_up(model, torch.optim.AdamW(model.parameters()))
    acc.backward_step(model(torch.ones(1, 2048)).mean())
    acc.optimizer_step()
    state_bytes = 3 * sum(parameter.nbytes for parameter in model.parameters())

    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "plain.pt")

        def load_plainly() -> None:
            state = torch.load(file)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])

        # Each with the row that its time is compared with. A load waits for the background save before it.
        actions = {
            "torch.save": (
                lambda: torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file),
                0,
            ),
            "torch.load": (load_plainly, 1),
            "acc.save": (lambda: acc.save(folder, keep=1), 0),
            "acc.load": (lambda: acc.load(folder), 1),
            "acc.save, blocking=False": (lambda: acc.save(folder, keep=1, blocking=False), 0),
        }
        rounds = []
        for _ in range(ROUNDS):
            rounds.append([measure(action) for action, _ in actions.values()])
            acc.load(folder)

    print(f"state: {state_bytes / 1e9:.2f} GB; medians of {ROUNDS} rounds")
    print(f"{'':26}seconds  against torch (range)  extra memory / state")
    for place, (name, (_, baseline)) in enumerate(actions.items()):
        seconds = statistics.median(figures[place][0] for figures in rounds)
        ratios = sorted(figures[place][0] / figures[baseline][0] for figures in rounds)
        extra = max(figures[place][1] for figures in rounds) / state_bytes
        spread = f"({ratios[0]:.2f}-{ratios[-1]:.2f})"
        print(f"{name:26}{seconds:7.2f}  {statistics.median(ratios):8.2f} {spread}  {extra:19.2f}")


if __name__ == "__main__":
    main()
