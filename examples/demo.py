"""`make demo`: runs char_lm.py on two backends and compares the results. Arguments are passed on to it."""

import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import torch

SCRIPT = Path(__file__).with_name("char_lm.py")


def train(backend: str, processes: int, out: Path) -> dict:
    launcher = ["run", "--nproc", str(processes), "--set", f"backend={backend}"]
    print(f"\n$ accel {' '.join(launcher)} examples/{SCRIPT.name}", flush=True)
    status = subprocess.call([sys.executable, "-m", "accel", *launcher, SCRIPT, "--out", out, *sys.argv[1:]])
    if status:
        sys.exit(status)
    return torch.load(out, weights_only=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        one, two = train("cpu", 1, Path(folder, "cpu.pt")), train("ddp", 2, Path(folder, "ddp.pt"))
    difference = max((one["model"][name] - weight).abs().max() for name, weight in two["model"].items())
    print(f"\nvalidation loss, cpu on 1 process:    {one['val_loss']:.6f}")
    print(f"validation loss, ddp on 2 processes:  {two['val_loss']:.6f}")
    print(f"largest weight difference:            {difference:.1e}")
    print(f"\nThe model writes:\n{textwrap.fill(two['sample'], 100, initial_indent='  ', subsequent_indent='  ')}")


if __name__ == "__main__":
    main()
