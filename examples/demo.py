"""`make demo`: runs char_lm.py on two backends and compares the results. Other arguments are passed on to it.

With --resume, the second run starts on one process, stops half-way, and resumes on two.
"""

import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import torch

SCRIPT = Path(__file__).with_name("char_lm.py")


def train(backend: str, processes: int, *options: object) -> None:
    launcher = ["run", "--nproc", str(processes), "--set", f"backend={backend}"]
    print(f"\n$ accel {' '.join(launcher)} examples/{SCRIPT.name}", flush=True)
    passed_on = [argument for argument in sys.argv[1:] if argument != "--resume"]
    if status := subprocess.call([sys.executable, "-m", "accel", *launcher, SCRIPT, *map(str, options), *passed_on]):
        sys.exit(status)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "cpu.pt"), Path(folder, "ddp.pt")
        resume = ["--resume", Path(folder, "checkpoints")] if "--resume" in sys.argv else []
        train("cpu", 1, "--out", results[0])
        if resume:
            train("cpu", 1, *resume, "--stop-at", 0.5)
        train("ddp", 2, *resume, "--out", results[1])
        one, two = (torch.load(result, weights_only=True) for result in results)
    difference = max((one["model"][name] - weight).abs().max() for name, weight in two["model"].items())
    print(f"\nvalidation loss, cpu on 1 process:    {one['val_loss']:.6f}")
    print(f"validation loss, ddp on 2 processes:  {two['val_loss']:.6f}")
    print(f"largest weight difference:            {difference:.1e}")
    print(f"\nThe model writes:\n{textwrap.fill(two['sample'], 100, initial_indent='  ', subsequent_indent='  ')}")


if __name__ == "__main__":
    main()
