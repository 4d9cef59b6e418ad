"""The script of docs/checkpoints.md, under `accel run`, with a diary of its updates and saves for a test to read."""

import json
import os
import signal
import time

import psutil

from tests.support.jobs import wait_until

TRAIN = """
    import json, os, pathlib, sys, time, torch, accel
    import torch.nn.functional as F
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset

    folder, epochs = pathlib.Path(sys.argv[1]), int(sys.argv[2])

    def note(event, update):
        entry = {"event": event, "update": update, "time": time.time(), "rank": acc.rank, "of": acc.world_size}
        with open(folder / "diary", "a") as file:
            file.write(json.dumps(entry | {"pid": os.getpid()}) + "\\n")

    class Slow(TensorDataset):
        def __getitem__(self, index):
            time.sleep(0.0002)
            x, y = super().__getitem__(index)
            return x + 0.1 * torch.randn_like(x), y

    acc = accel.get_accelerator(device="cpu", seed=0, global_batch_size=96, bitwise=True)
    blocks = [nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256), nn.GELU(), nn.Dropout(0.1)) for _ in range(3)]
    model = nn.Sequential(nn.Linear(8, 256), *blocks, nn.Linear(256, 5))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    loader = DataLoader(Slow(torch.randn(960, 8), torch.arange(960) % 5), 16, shuffle=True)

    acc.set_up(model, optimizer, scheduler)
    loader = acc.set_up_loader(loader)
    extra = acc.load(folder / "run")

    for epoch in range(loader.epoch, epochs):
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
            step = acc.optimizer_step()
            scheduler.step()
            if step:
                note("update", step.index)
            if acc.should_stop or (step and step.index % 7 == 0):
                path = acc.save(folder / "run", keep=3, extra={"note": "anything"})
                note("rescue" if acc.should_stop else "save", int(path.name.rpartition("-")[2]))
            if acc.should_stop:
                sys.exit()
    if acc.is_main:
        torch.save(model.state_dict(), folder / "weights.pt")
"""


def read_diary(folder):
    text = (folder / "diary").read_text() if (folder / "diary").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def training_processes(folder, since):
    """Waits until every process of a start after `since` has made two updates. Returns their ids by rank."""

    def find():
        entries = [entry for entry in read_diary(folder) if entry["event"] == "update" and entry["time"] > since]
        latest = [entry for entry in entries if psutil.pid_exists(entry["pid"])]
        pids = {entry["rank"]: entry["pid"] for entry in latest if entry["update"] > latest[0]["update"]}
        return pids if latest and len(pids) == latest[-1]["of"] else None

    wait_until(find, 120)
    return find()


def kill(pid):
    """Returns the time of the kill."""
    os.kill(pid, signal.SIGKILL)
    return time.time()


def after_the_kill(folder, killed_at, pids):
    """Waits for the restart. Returns the seconds to the save and to the next update, and the updates made twice."""

    def later():
        return [entry for entry in read_diary(folder) if entry["time"] > killed_at and entry["pid"] not in pids]

    wait_until(later, 120)
    earlier = [entry for entry in read_diary(folder) if entry["pid"] in pids]
    saved_at = min(entry["time"] for entry in earlier if entry["event"] == "rescue" and entry["time"] > killed_at)
    finished, first = max(entry["update"] for entry in earlier if entry["event"] == "update"), later()[0]
    return saved_at - killed_at, first["time"] - killed_at, finished + 1 - first["update"]
