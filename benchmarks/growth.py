"""How accel's own time and memory grow with ten times the tensors or samples."""

import compileall
import functools
import logging
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable

import torch
from contenders import Builder, Job, by_hand, with_accel
from torch import nn
from torch.utils.data import DataLoader

import accel

ROUNDS = 7
IMPORT = "import time; {}; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def python_mb(action: Callable[[], object]) -> float:
    """The peak of Python's own allocations, which is where accel's bookkeeping is."""
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def with_tensors(backend: str, count: int) -> dict[str, float]:
    def set_up(build: Builder) -> Callable[[], None]:
        model = nn.Sequential(*(nn.LayerNorm(16) for _ in range(count // 2)))
        update = functools.partial(build(model, job), [(torch.randn(4, 16), torch.zeros(4, dtype=torch.long))])
        for _ in range(3):
            update()
        return update

    acc = accel.get_accelerator(backend)
    job = Job(backend, acc.device, acc.world_size)
    updates = [set_up(with_accel), set_up(functools.partial(by_hand, tuned=True))]
    ours, theirs = zip(*([seconds(update) for update in updates] for _ in range(5 * ROUNDS)), strict=True)
    return {
        "ms per update": 1e3 * statistics.median(ours),
        "ms per update, hand-tuned": 1e3 * statistics.median(theirs),
        "seconds for set_up and 3 updates": seconds(lambda: set_up(with_accel)),
        "MB": python_mb(lambda: set_up(with_accel)),
    }


def with_samples(count: int) -> dict[str, float]:
    plain = DataLoader(range(count), batch_size=1000, shuffle=True, collate_fn=len)

    def start(directory: str) -> accel.Accelerator:
        acc = accel.get_accelerator("cpu", seed=0)
        loader = acc.set_up_loader(plain)
        acc.load(directory)
        next(iter(loader))
        return acc

    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as late:
        acc = accel.get_accelerator("cpu", seed=0)
        loader = acc.set_up_loader(plain)
        epoch = seconds(lambda: [acc.save(late) for turn, _ in enumerate(loader) if turn == len(loader) - 2])
        return {
            "seconds per epoch": epoch,
            "seconds per epoch, plain DataLoader": seconds(lambda: list(plain)),
            "seconds to resume at an epoch's end": seconds(lambda: start(late)),
            "MB": python_mb(lambda: start(empty)),
            "MB, plain DataLoader": python_mb(lambda: next(iter(plain))),
        }


def compare(measure: Callable[[int], dict[str, float]], size: int) -> str:
    logging.getLogger("accel").setLevel(logging.WARNING)
    measure(size // 10)  # first calls import things
    small, large = measure(size), measure(10 * size)
    return "\n".join(f"  {key:40}{small[key]:9.3f}{large[key]:9.3f}{large[key] / small[key]:7.1f}x" for key in small)


def import_seconds(before: str, module: str) -> float:
    command = [sys.executable, "-c", IMPORT.format(before, module)]
    return statistics.median(float(subprocess.check_output(command, timeout=120)) for _ in range(ROUNDS))


def main() -> None:
    compileall.compile_dir(accel.__path__[0], quiet=1)  # as pip does when it installs a package
    own, torchs = import_seconds("import torch", "accel"), import_seconds("pass", "torch")
    print(f"import torch takes {torchs:.2f} s, and import accel {own:.2f} s more")
    for backend, nproc in (("cpu", 1), ("cpu", 2), ("ddp", 2)):
        print(f"200 and 2,000 parameter tensors, {backend} on {nproc}")
        print(accel.launch(compare, functools.partial(with_tensors, backend), 200, nproc=nproc)[0])
    print("1 and 10 million samples")
    print(compare(with_samples, 10**6))


if __name__ == "__main__":
    main()
