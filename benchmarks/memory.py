"""Resident memory per process on `fsdp`, beside `ddp` and hand-written `fully_shard`. Linux only, on the CPU."""

import importlib
import logging
import sys
import tempfile

import torch
from checkpoint import measure, memory
from contenders import Job, by_hand_sharded
from workloads import WORKLOADS, loss_of

import accel


def peaks(contender: str, directory: str) -> list[float]:
    """In MB above a process with no model: while training, saving and loading. Each needs a process of its own."""
    logging.getLogger("accel").setLevel(logging.WARNING)
    acc = accel.get_accelerator("fsdp" if contender == "by hand" else contender, device="cpu", clip_grad_norm=1)

    def trainer(size: int):
        model, _ = WORKLOADS["gpt"](size)
        if contender == "by hand":
            update = by_hand_sharded(model, Job("fsdp", acc.device, acc.world_size))
            return lambda: update([(tokens, tokens)])
        _, optimizer, _ = acc.set_up(model, torch.optim.AdamW(model.parameters()))
        return lambda: (acc.backward_step(loss_of(model(tokens), tokens), optimizer), acc.optimizer_step(optimizer))

    for name in ("torch._dynamo", "torch.distributed.fsdp"):  # these come later, and are no part of the model
        importlib.import_module(name)
    tokens, empty = torch.randint(4096, (1, 64)), memory("VmRSS")
    update = trainer(4)
    actions = [lambda: [update() for _ in range(4)], lambda: acc.save(directory), lambda: acc.load(directory)]
    found = []
    for action in actions[: 1 if contender == "by hand" else None]:
        found.append((memory("VmRSS") - empty + measure(action)[1]) / 1e6)
    return found


def main(nproc: int) -> None:
    weights = sum(param.nbytes for param in WORKLOADS["gpt"](4)[0].parameters())
    print(f"{nproc} processes; weights and AdamW's state are {3 * weights / 1e6:.0f} MB")
    print(f"{'peak MB':18}training  saving  loading")
    for contender in ("ddp", "fsdp", "by hand"):
        with tempfile.TemporaryDirectory() as directory:
            first, *rest = accel.launch(peaks, contender, directory, nproc=nproc)
        for who, row in (("rank 0", first), ("others", [*map(max, zip(*rest, strict=True))])):
            print(f"{contender + ', ' + who:18}" + "".join(f"{peak:8.0f}" for peak in row))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4)
