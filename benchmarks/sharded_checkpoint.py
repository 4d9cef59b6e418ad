"""Sharded saves and loads of 1 GB of weights with AdamW, beside torch.distributed.checkpoint's. Linux only, on the CPU.

Usage: python benchmarks/sharded_checkpoint.py [PROCESSES] [ROUNDS]. TMPDIR chooses the disk.
"""

import logging
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from checkpoint import measure
from torch import nn
from torch.distributed.tensor import DTensor

import accel

BLOCKS, WIDTH, HIDDEN = 16, 1536, 5376
BLOCK_BYTES = 2 * WIDTH * HIDDEN * 4
# Each row of the table, with the one that its time is compared with.
BASELINES = {
    "dcp.save": "dcp.save",
    "dcp.load": "dcp.load",
    "dcp.load, cached": "dcp.load, cached",
    "acc.save": "dcp.save",
    "acc.load": "dcp.load",
    "acc.load, cached": "dcp.load, cached",
    "a copy of the shards": "a copy of the shards",
    "acc.save, blocking=False": "a copy of the shards",
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN, bias=False), nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(self.up(x).relu())


def trained(model: nn.Module) -> tuple[accel.Accelerator, torch.optim.Optimizer]:
    logging.getLogger("accel").setLevel(logging.WARNING)
    acc = accel.get_accelerator("fsdp", device="cpu", seed=0)
    _, optimizer, _ = acc.set_up(model, torch.optim.AdamW(param for param in model.parameters() if param.requires_grad))
    acc.backward_step(model(torch.ones(1, WIDTH)).mean())
    acc.optimizer_step()
    return acc, optimizer


def evict(folder: Path) -> None:
    """Drops its files from the page cache, as they would be after a restart on another host."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_all(folder: Path, rounds: int) -> dict[str, list[tuple[float, int]]]:
    model = nn.Sequential(*(Block() for _ in range(BLOCKS)))
    acc, optimizer = trained(model)

    def state() -> dict[str, torch.Tensor]:
        """Plain DTensors on the run's own memory, which is what get_state_dict gives a script that uses fully_shard."""
        tensors = dict(model.named_parameters())
        tensors |= {f"{name}.{key}": value for name, p in tensors.items() for key, value in optimizer.state[p].items()}
        return {
            name: DTensor.from_local(value.to_local().detach(), value.device_mesh, value.placements)
            if isinstance(value, DTensor)
            else value
            for name, value in tensors.items()
        }

    results: dict[str, list[tuple[float, int]]] = {name: [] for name in BASELINES}

    def timed(name: str, action: Callable[[], object]) -> None:
        acc.barrier()
        results[name].append(measure(action))
        acc.barrier()

    def clear() -> None:
        acc.barrier()
        if acc.is_main:
            shutil.rmtree(folder)
            os.sync()
        acc.barrier()

    def with_dcp() -> None:
        timed("dcp.save", lambda: dcp.save(state(), storage_writer=dcp.FileSystemWriter(folder, sync_files=True)))
        evict(folder)
        for name in ("dcp.load", "dcp.load, cached"):
            timed(name, lambda: dcp.load(state(), checkpoint_id=folder))
        clear()

    def with_accel() -> None:
        timed("acc.save", lambda: acc.save(folder, sharded=True))
        evict(folder)
        for name in ("acc.load", "acc.load, cached"):
            timed(name, lambda: acc.load(folder))
        clear()

    copies: list[torch.Tensor] = []
    for number in range(rounds):
        for contender in (with_dcp, with_accel)[:: -1 if number % 2 else 1]:
            contender()
        timed("a copy of the shards", lambda: copies.extend(x.to_local().clone() for x in state().values() if x.ndim))
        copies.clear()
        timed("acc.save, blocking=False", lambda: acc.save(folder, sharded=True, blocking=False))
        acc.load(folder)  # which waits for it
        clear()
    return results


def lora_sizes(folder: Path) -> tuple[int, int, float]:
    """The bytes of the adapter with AdamW's state, those of its checkpoint, and the seconds of that save."""
    import peft

    base = nn.Sequential(*(Block() for _ in range(BLOCKS)))
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=["up", "down"]))
    acc, _ = trained(model)
    seconds, _ = measure(lambda: acc.save(folder, name="lora", sharded=True, frozen=False))
    adapter = sum(param.numel() * 4 for param in model.parameters() if param.requires_grad)
    return 3 * adapter, sum(file.stat().st_size for file in (folder / "lora").iterdir()), seconds


def main(nproc: int = 4, rounds: int = 3) -> None:
    with tempfile.TemporaryDirectory() as folder:
        by_rank = accel.launch(time_all, Path(folder, "run"), rounds, nproc=nproc)
        adapter, written, lora_seconds = accel.launch(lora_sizes, Path(folder), nproc=nproc)[0]
    seconds = {name: [max(figures[name][n][0] for figures in by_rank) for n in range(rounds)] for name in BASELINES}
    state_bytes = 3 * BLOCKS * BLOCK_BYTES
    print(f"{nproc} processes; state {state_bytes / 1e9:.2f} GB; a block {BLOCK_BYTES / 1e6:.0f} MB; {rounds} rounds")
    print(f"{'':26}seconds  ratio: median (range)  peak MB above the shards")
    for name, baseline in BASELINES.items():
        ratios = sorted(ours / theirs for ours, theirs in zip(seconds[name], seconds[baseline], strict=True))
        ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})"
        peak = max(extra for figures in by_rank for _, extra in figures[name])
        print(f"{name:26}{statistics.median(seconds[name]):7.2f}  {ratio:>21}  {peak / 1e6:24.0f}")
    print(f"LoRA: {written / 1e6:.2f} MB in {lora_seconds:.2f} s, for {adapter / 1e6:.2f} MB of adapter and its state")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
