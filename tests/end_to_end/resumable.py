"""A training script that can be paused, signalled or killed at one update, and then resumed."""

import sys
import textwrap
from unittest import mock

import torch

from tests.support.jobs import wait_until

TRAIN = """
    import os, pathlib, signal, sys, time, torch, accel
    from torch.utils.data import DataLoader

    out, mode = pathlib.Path(sys.argv[1]), sys.argv[2]
    signals = {} if mode == "signal" else {"handle_signals": False}
    acc = accel.get_accelerator("ddp", device="cpu", seed=0, global_batch_size=8, **signals)
    model = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    loader = acc.set_up_loader(DataLoader(torch.randn(78, 3), 2, shuffle=True, num_workers=mode == "signal"))
    acc.set_up(model, torch.optim.AdamW(model.parameters()))
    is_fresh = acc.load(out) is None
    for epoch in range(loader.epoch, 2):
        for x in loader:
            acc.backward_step(model(x).square().mean())
            step = acc.optimizer_step()
            if acc.should_stop or (step and mode == "kill"):
                acc.save(out, keep=1)
            if acc.should_stop:
                sys.exit()
            if step and step.index == 13 and is_fresh and mode != "unbroken":
                if mode in ("kill", "die") and acc.rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
                (out.parent / f"rank{acc.rank}-{os.getpid()}.ready").touch()
                deadline = time.monotonic() + 60
                while mode in ("signal", "pause") and not (out.parent / "go").exists() and time.monotonic() < deadline:
                    time.sleep(0.01)
    if acc.is_main:
        torch.save(model.state_dict(), out.parent / "weights.pt")
"""


def train_to_the_end(make, folder):
    """The script again, in a worker that has already started."""
    with mock.patch.object(sys, "argv", ["train.py", str(folder / "out"), "unbroken"]):
        exec(textwrap.dedent(TRAIN), names := {})
    names["acc"].close()


def final_weights(pools, folder):
    """Resumes from the checkpoint in `folder`, if it has one."""
    pools.run(2, __name__, "train_to_the_end", "ddp", {"folder": folder})
    return torch.load(folder / "weights.pt")


def paused_workers(folder):
    wait_until(lambda: len(list(folder.glob("*.ready"))) == 2)
    return [int(path.stem.partition("-")[2]) for path in sorted(folder.glob("*.ready"))]
