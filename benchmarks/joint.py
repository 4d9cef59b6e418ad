"""Time and memory of `backward_joint`, beside a plain step on the same micro-batches and one on the whole batch."""

import argparse
import copy
import logging
import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from measure import peak_mb
from torch import Tensor, nn
from workloads import WORKLOADS

import accel


def contrastive_loss(rows: Tensor) -> Tensor:
    first, second = (F.normalize(half) for half in rows.chunk(2, dim=1))
    return F.cross_entropy(10 * first @ second.T, torch.arange(len(rows), device=rows.device))


def updater(kind: str, model: nn.Module, window: list[Tensor], backend: str) -> Callable[[], None]:
    batches = [torch.cat(window)] if kind == "whole batch" else window
    acc = accel.get_accelerator(backend, accumulation_steps=len(batches), clip_grad_norm=1)
    acc.set_up(model, torch.optim.AdamW(model.parameters()))

    def embed(x: Tensor) -> Tensor:
        output = model(x)
        return output.mean(1) if output.ndim == 3 else output

    def update() -> None:
        for x in acc.to_device(batches):
            if kind == "joint":
                acc.backward_joint(embed, x, contrastive_loss)
            else:
                acc.backward_step(contrastive_loss(acc.gather(embed(x), grad=True) if len(batches) == 1 else embed(x)))
            acc.optimizer_step()
        if acc.device.type != "cpu":
            torch.accelerator.synchronize()

    return update


def measure(backend: str, name: str, size: int, micro_batches: int, rounds: int) -> str:
    """Runs in every process of the job. The contenders take turns."""
    logging.getLogger("accel").setLevel(logging.WARNING)
    acc = accel.get_accelerator(backend)
    model, draw = WORKLOADS[name](size)
    window = [draw()[0] for _ in range(micro_batches)]
    updates, peaks = {}, []
    for kind in ("joint", "plain", "whole batch"):
        with torch.profiler.profile(profile_memory=True) as profile:
            updates[kind] = updater(kind, copy.deepcopy(model), window, backend)
            for _ in range(2):
                updates[kind]()
        peaks.append(peak_mb(profile, acc.device))
    del updates["whole batch"]
    seconds: dict[str, list[float]] = {kind: [] for kind in updates}
    for number in range(1 + rounds):
        for kind in sorted(updates, reverse=number % 2 == 1):
            acc.barrier()
            start = time.perf_counter()
            updates[kind]()
            seconds[kind] += [time.perf_counter() - start] if number else []
    low, median, high = statistics.quantiles([ours / theirs for ours, theirs in zip(*seconds.values(), strict=True)])
    return f"{name:9}{median:.2f} ({low:.2f} to {high:.2f})     " + ", ".join(f"{peak or 0:.0f}" for peak in peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="ddp")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--workload", nargs="+", default=["mlp", "gpt", "cnn"], choices=WORKLOADS)
    parser.add_argument("--size", type=int, default=1)
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop
    print(f"{'':9}time over the plain step  peak MB: joint, plain step, whole batch")
    for name in args.workload:
        options = args.backend, name, args.size, args.micro_batches, args.rounds
        print(accel.launch(measure, *options, nproc=args.nproc)[0], flush=True)


if __name__ == "__main__":
    main()
