"""What accel itself sends and computes as the process count grows: counted on 2, 4 and 8, and modelled for many.

The real processes take the paths of a job on many hosts: no shared memory, and the tree. Gradients are not counted.
"""

import collections
import logging
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import fsspec
import torch
import torch.distributed as dist
from fsspec.implementations.local import LocalFileSystem
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel.checkpoint.connection import Connection
from accel.comm import gloo, gloo_ops
from accel.comm.by_rank import NO_TERMS, ByRank, Terms
from accel.comm.topology import Topology
from accel.comm.transport import SingleProcessTransport, Transport, in_chunks

COUNTS, MODELLED = (2, 4, 8), (1024, 16384)
LAYOUTS: dict[str, dict[str, Any]] = {
    "ddp": {"backend": "ddp"},
    "fsdp": {"backend": "fsdp", "shard_size": 2, "find_unused_parameters": False},
}
WIRE_SECONDS = 50e-6  # for one message between two hosts, which is assumed
UPDATES, BATCH = 20, 8
Counts = dict[tuple[str, str, str], float]  # by layout, action and unit


class Samples(torch.utils.data.Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return (UPDATES + 4) * BATCH * MODELLED[-1]

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.full((16,), index % 97.0)


def updates(acc: accel.Accelerator | None) -> Iterator[None]:
    """A step for each update of a model with 202 tensors and a BatchNorm. With no accelerator, of plain PyTorch."""
    model = nn.Sequential(nn.BatchNorm1d(16), *(nn.Sequential(*map(nn.LayerNorm, [16] * 25)) for _ in range(4)))
    optimizer, loader = torch.optim.AdamW(model.parameters(), fused=True), DataLoader(Samples(), BATCH, shuffle=True)
    if acc is not None:
        acc.set_up(model, optimizer)
    for batch in loader if acc is None else acc.set_up_loader(loader):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield


def seconds(action: Callable[[], object], rounds: int = UPDATES) -> float:
    def once() -> float:
        started = time.perf_counter()
        action()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(rounds))


# Counted on real processes


def register_store() -> None:
    class Store(LocalFileSystem):
        """A folder that accel takes for an object store."""

        protocol, async_impl, cachable = "store", True, False

        def __init__(self) -> None:
            super().__init__(auto_mkdir=True)

        @classmethod
        def _strip_protocol(cls, path: Any) -> Any:
            return LocalFileSystem._strip_protocol(path.removeprefix("store://") if isinstance(path, str) else path)

    fsspec.register_implementation("store", Store)


def count(directory: str) -> tuple[Counts, float]:
    """This process's counts, and the seconds that it takes two processes to swap a message."""
    now: collections.Counter[str] = collections.Counter()
    found: Counts = {}

    def move(peers: Any, peer: int, outgoing: Any, incoming: Any, own: Any = gloo_ops.GlooPeers.move) -> None:
        now.update(messages=incoming is not None, kB=0 if incoming is None else incoming.nbytes / 1e3)
        own(peers, peer, outgoing, incoming)

    def request(connection: Connection, action: Any, waits: int = 1, own: Any = Connection.request) -> Any:
        now.update(requests=getattr(action, "func", action).__name__ != "write")  # which only fills a buffer
        return own(connection, action, waits)

    register_store()
    logging.getLogger("accel").setLevel(logging.WARNING)
    with (
        mock.patch("os.posix_fallocate", side_effect=OSError, create=True),
        mock.patch.object(gloo, "FEW", 1),
        mock.patch.object(gloo, "_SMALL_SUM", 0),
        mock.patch.object(gloo_ops.GlooPeers, "move", move),
        mock.patch.object(Connection, "request", request),
    ):
        for layout, config in LAYOUTS.items():
            acc, url = accel.get_accelerator(config, device="cpu"), f"store://{directory}/{layout}"
            steps = updates(acc)
            actions: dict[str, Callable[[], object]] = {
                "update": steps.__next__,
                "replica check": lambda acc=acc: acc._update_groups.check_weights("a check"),
                "sharded save": lambda acc=acc, url=url: acc.save(url, keep=1, sharded=True),
                "load": lambda acc=acc, url=url: acc.load(url),
            }
            for name, action in actions.items():
                for _ in range(4 if name == "update" else 2):  # the last counts, whose save removes the first
                    now.clear()
                    action()
                found |= {(layout, name, unit): now[unit] for unit in ("messages", "kB", "requests")}
            acc.close()
    return found, time_swap()


def time_swap() -> float:
    acc = accel.get_accelerator(backend="ddp", device="cpu")
    peers = gloo_ops.GlooPeers(dist.group.WORLD, gloo_ops.DIRECT, timeout=60)
    taken = seconds(lambda: peers.swap(acc.rank ^ 1, bytes(500), expects=True), 500)
    acc.close()
    return taken


def extended(values: list[float], ranks: int, *, is_linear: bool) -> float:
    """Goes on from the last two counts, in step with the processes or with their logarithm."""
    steps = ranks / COUNTS[-2] - 2 if is_linear else math.log2(ranks / COUNTS[-1])
    return values[-1] + max(0.0, values[-1] - values[-2]) * steps


# Modelled for many


class Echo(SingleProcessTransport):
    """Rank 0 of many, whose every peer answers what it has just been sent. That leaves one process's real work."""

    def __init__(self, count: int) -> None:
        self.rank, self.count, self.swaps, self.swaps_for_batchnorm = 0, count, 0, 0

    def swap(self, peer: int, outgoing: bytes | None, *, expects: bool) -> bytes:
        self.swaps += 1
        return outgoing or b""

    def poll(
        self, call: str, message: bytes, timeout: float, terms: Terms = NO_TERMS, for_main: bytes | None = None
    ) -> ByRank[Any]:
        return gloo.poll_by_tree(self, message, terms, for_main)

    def all_reduce(self, call: str, tensors: Sequence[torch.Tensor]) -> None:
        if len(tensors) == 1:  # BatchNorm's statistics, and not the gradients
            for_sum = Echo(self.count)
            in_chunks(tensors, lambda flat: gloo.sum_by_tree(for_sum, flat))
            self.swaps_for_batchnorm += for_sum.swaps


def among(ranks: int) -> tuple[accel.Accelerator, Echo]:
    class Runtime(accel.DistributedRuntime):
        def _accel_connect(self) -> Transport:
            return echo

    class OneOfMany(accel.CPUAccelerator):
        def open_runtime(self, config: accel.Config, _: Topology) -> accel.DistributedRuntime:
            return Runtime(config, Topology(world_size=ranks, source="a model"))

    echo = Echo(ranks)
    return OneOfMany(), echo


def model_update(swap_seconds: float) -> None:
    torch.set_num_threads(1)
    logging.getLogger("accel").setLevel(logging.WARNING)
    print(f"\naccel's own cost in an update. A swap takes {1e6 * swap_seconds:.0f} us here, and the wire 50 more")
    for ranks in (COUNTS[-1], *MODELLED):
        acc, echo = among(ranks)
        ours, plain = updates(acc), updates(None)
        for _ in zip(range(3), ours, plain, strict=False):
            pass
        echo.swaps = echo.swaps_for_batchnorm = 0
        times = [(seconds(ours.__next__, 1), seconds(plain.__next__, 1)) for _ in range(UPDATES)]
        work, swaps = statistics.median(own - theirs for own, theirs in times), echo.swaps / UPDATES
        total = work + swaps * (swap_seconds + WIRE_SECONDS)
        on_host = total + echo.swaps_for_batchnorm / UPDATES * (swap_seconds + WIRE_SECONDS)
        print(
            f"{ranks:7,}: {1e3 * work:4.1f} ms of work, {swaps:3.0f} swaps, {1e3 * total:4.1f} ms, {total:.2%} of 1 s; "
            f"{on_host:.2%} if BatchNorm's statistics are summed on the host too"
        )
        acc.close()


def main(counts: tuple[int, ...] = COUNTS) -> None:
    runs = []
    for nproc in counts:
        with tempfile.TemporaryDirectory() as directory:
            runs.append(accel.launch(count, directory, nproc=nproc))
    print(f"{'received or requested':52}", *(f"{ranks:>9,}" for ranks in (*counts, *MODELLED)))
    for key in runs[0][0][0]:
        on_main = [run[0][0][key] for run in runs]
        on_others = [statistics.mean(found[key] for found, _ in run[1:]) for run in runs]
        for who, values in (("others", on_others), ("rank 0", on_main)) if on_main != on_others else [("all", on_main)]:
            is_linear = who == "rank 0" and key[2] != "messages"
            more = [extended(values, ranks, is_linear=is_linear) for ranks in MODELLED if len(values) > 1]
            if any(values):
                print(f"{', '.join([*key, who]):52}", *(f"{value:9,.0f}" for value in (*values, *more)))
    model_update(runs[0][0][1])


if __name__ == "__main__":
    main(COUNTS[:1] if "--quick" in sys.argv else COUNTS)
