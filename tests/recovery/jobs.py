"""Jobs whose processes a test may kill. They are forked from the pools' server, so each starts in a moment."""

import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import accel
from accel.comm.stores import serve_on_loopback
from tests.support import simulated_cuda

SECONDS = 90
UPDATES = 12  # 2 epochs of 24 batches, 4 to an update


@dataclass
class Ended:
    statuses: list
    errors: list  # by rank, the text of the exception that ended it
    results: list
    seconds: float
    output: str = field(repr=False)


def run(count, folder, function, *args, **kwargs):
    """Runs `function(folder, ...)` on new processes, until all have ended."""
    folder.mkdir(exist_ok=True)
    for path in folder.glob("ended-*"):
        path.unlink()
    store, context = serve_on_loopback(0, SECONDS), multiprocessing.get_context("forkserver")
    call = folder, function, args, kwargs
    workers = [context.Process(target=_main, args=(rank, count, store.port, *call)) for rank in range(count)]
    started = time.monotonic()
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(max(0, started + SECONDS - time.monotonic()))
        output = (folder / "output").read_text()
        statuses = [worker.exitcode for worker in workers]
        assert None not in statuses, output
    finally:
        for worker in workers:
            worker.kill()
    paths = [folder / f"ended-{rank}" for rank in range(count)]
    ends = [torch.load(path, weights_only=False) if path.exists() else (None, None) for path in paths]
    (folder / "output").unlink()
    return Ended(statuses, *map(list, zip(*ends, strict=True)), time.monotonic() - started, output)


def _main(rank, count, port, folder, function, args, kwargs):
    os.dup2(os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if count > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1")
        os.environ.update(MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    if kwargs.get("device") == "cuda" and not torch.cuda.is_available():
        simulated_cuda.install()
    try:
        ended = None, function(folder, *args, **kwargs)
    except SystemExit:
        ended = None, None
    except Exception as error:
        traceback.print_exc()
        ended = f"{type(error).__name__}: {error}", None
    torch.save(ended, folder / f"ended-{rank}")
    sys.exit(ended[0] is not None)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_after(calls):
    """Kills this process at a later call of any Python function, which may be anywhere inside accel or torch."""

    def count(_frame, event, _value):
        nonlocal calls
        calls -= event == "call"
        if calls <= 0:
            die()

    sys.setprofile(count)


class Data(TensorDataset):
    on_item = None

    def __getitem__(self, index):
        if self.on_item:
            self.on_item()
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn_like(x), y


class Run:
    """A model with dropout and BatchNorm, shuffled and augmented data, AdamW and a schedule, all set up."""

    def __init__(self, acc, width=16, workers=0):
        self.acc, self.data = acc, Data(torch.randn(96, 6), torch.arange(96) % 3)
        blocks = [nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.2)) for _ in range(2)]
        self.model = nn.Sequential(nn.Linear(6, width), *blocks, nn.Linear(width, 3))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        acc.set_up(self.model, self.optimizer, self.scheduler)
        self.loader = acc.set_up_loader(DataLoader(self.data, 4, shuffle=True, num_workers=workers))

    def update(self, x, y):
        F.cross_entropy(self.model(x), y).backward()
        step = self.acc.optimizer_step()
        self.scheduler.step()
        return step

    def arm(self, place):
        """Has this process die at the next such place, or so many calls on."""
        if isinstance(place, int):
            die_after(place)
        elif place == "loading":
            self.data.on_item = die
        elif place == "forward":
            self.model[1].register_forward_hook(lambda *_: die())
        elif place == "backward":
            self.model[1].register_forward_hook(lambda *call: call[-1].register_hook(lambda _: die()) and None)
        elif place == "reduction":
            self.acc._update_groups.groups[0].engine.reduce = lambda *_: die()
        elif place == "step":
            self.acc._update_groups.groups[0].engine.step = lambda *_: die()
        elif place == "save":
            self.acc._checkpointer._write_whole = lambda *_: die()
        else:
            assert place == "now"
            die()


def accelerator(**config):
    defaults = {"backend": "cpu", "device": "cpu", "seed": 0, "global_batch_size": 16, "timeout": 60}
    return accel.get_accelerator(defaults | config)


def train(folder, kill=None, *, width=16, workers=0, options=None, **config):
    """The script of docs/checkpoints.md. `kill` has a rank, the update after which it dies, and the place."""
    with accelerator(**config) as acc:
        run = Run(acc, width, workers)
        acc.load(folder / "run")
        for _ in range(run.loader.epoch, 2):
            for x, y in run.loader:
                step = run.update(x, y)
                if step:
                    note_update(folder, step.index)
                if step and kill and kill[:2] == (acc.rank, step.index):
                    run.arm(kill[2])
                if acc.should_stop or (step and step.index % 4 == 0):
                    acc.save(folder / "run", keep=2, extra={"note": "anything"}, **options or {})
                if acc.should_stop:
                    sys.exit()
        return acc.state_dict(run.model)


def note_update(folder, index):
    with open(folder / "updates", "a") as file:
        file.write(f"{index}\n")


def last_finished(folder):
    """The latest update that any process has finished."""
    return max(map(int, (folder / "updates").read_text().split()))


def last_saved(folder):
    return max((json.loads(path.read_text())["step"] for path in folder.glob("run/*/manifest.json")), default=None)


def assert_same_bits(first, second):
    assert first.keys() == second.keys()
    assert [key for key in first if not torch.equal(first[key], second[key])] == []
