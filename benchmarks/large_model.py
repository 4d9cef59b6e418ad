"""Each process's peak memory while a Llama of 1.1 GB is built empty, filled and saved. Linux only, on the CPU."""

import argparse
import importlib
import logging
import tempfile
from pathlib import Path

import torch
from checkpoint import measure, memory
from mesh import LAYOUTS, VOCABULARY, llama

import accel


def peaks(layout: str, fill: str, width: int, folder: Path) -> dict[str, tuple[float, float]]:
    """For each stage, its seconds and the MB by which it peaked above this process's shards."""
    logging.getLogger("accel").setLevel(logging.WARNING)
    acc = accel.get_accelerator("fsdp", device="cpu", **LAYOUTS.get(layout, {}))
    importlib.import_module("torch._dynamo")
    tokens = torch.arange(16).view(1, -1) % VOCABULARY
    small = llama(48)  # a first run loads the libraries' code, which is no part of the model
    acc.set_up(small)
    with torch.no_grad():
        small(tokens)
    acc.close()
    acc = accel.get_accelerator("fsdp", device="cpu", **LAYOUTS.get(layout, {}))
    models = []

    def start() -> None:
        with acc.init_empty():
            models.append(model := llama(width))
        acc.set_up(model, torch.optim.SGD(model.parameters()))
        acc.load_weights(model, folder / "base") if fill == "load_weights" else acc.init_weights(model)

    def forward() -> None:
        with torch.no_grad():
            models[0](tokens)

    stages = {f"build, {fill}": start}
    if fill == "load_weights":
        stages |= {
            "save_weights": lambda: acc.save_weights(models[0], folder / "tuned"),
            "save": lambda: acc.save(folder / "whole", keep=1),
            "load": lambda: acc.load(folder / "whole"),
            "save, sharded": lambda: acc.save(folder / "sharded", keep=1, sharded=True),
            "load, sharded": lambda: acc.load(folder / "sharded"),
            "first forward": forward,  # last, since the C library keeps much of what it frees
        }
    empty, found = memory("VmRSS"), {}
    for name, stage in stages.items():
        before = memory("VmRSS")
        seconds, extra = measure(stage)
        shards = sum(getattr(param, "to_local", param.detach)().nbytes for param in models[0].parameters())
        found[name] = seconds, (before + extra - empty - shards) / 1e6
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", nargs="+", default=["sharded", *LAYOUTS], choices=["sharded", *LAYOUTS])
    parser.add_argument("--width", type=int, default=1536, help="a multiple of 24")
    args = parser.parse_args()
    model = llama(args.width)
    total, block = (sum(param.nbytes for param in part.parameters()) / 1e6 for part in (model, model.model.layers[0]))
    print(f"4 processes; weights {total:.0f} MB; a block {block:.0f} MB; the rest {total - 9 * block:.0f} MB")
    with tempfile.TemporaryDirectory() as base:
        model.save_pretrained(Path(base, "base"), max_shard_size="300MB")
        del model
        for layout in args.layout:
            print(f"{layout:24}seconds  highest peak above the shards, MB")
            for fill in ("init_weights", "load_weights"):
                by_rank = accel.launch(peaks, layout, fill, args.width, Path(base), nproc=4)
                for stage in by_rank[0]:
                    seconds, peak = map(max, zip(*(stages[stage] for stages in by_rank), strict=True))
                    print(f"  {stage:22}{seconds:7.1f}  {peak:7.0f}", flush=True)


if __name__ == "__main__":
    main()
