"""Makes several processes run one process's updates, for a script whose update would grow with their number.

All get the same batch, and it counts on one of them, in turn. So the loop's body runs as often as on one process, and
the script's own counters stay right, while a line that goes by the rank or the process count still shows.
"""

import dataclasses
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from accel.comm.topology import Topology
from accel.data import BatchState, Loader, batch_state
from accel.data.sharding import BatchSharding
from accel.data.source import Dealt, as_filler
from accel.tools.trial.probe import Function, wrap


def install(rank: int) -> None:
    data_ranks = Topology()  # the job's own, once it is known

    def start(original: Function, state: BatchState, config: Any, data_size: int, *more: Any) -> None:
        nonlocal data_ranks
        original(state, config, data_size, *more)
        data_ranks = Topology(rank=rank // config.tensor_parallel, world_size=data_size)

    def deal(original: Function, loader: Loader[Any], *args: Any) -> Iterator[Dealt]:
        if not loader.for_training:
            return original(loader, *args)  # type: ignore[no-any-return]
        loader._source.topology = Topology()
        return (in_turn(batch, drives=loader._drives or loader._is_standby) for batch in original(loader, *args))

    def in_turn(batch: Dealt, *, drives: bool) -> Dealt:
        """The last rank begins, as it is the least like a lone process."""
        batch = dataclasses.replace(batch, real=data_ranks.world_size)  # so the script need not ask about fillers
        is_own = (batch.number + data_ranks.rank + 1) % data_ranks.world_size == 0
        return batch if is_own or not drives else as_filler(batch)

    def sharding_of(original: Function, loader: Loader[Any]) -> BatchSharding:
        sharding: BatchSharding = original(loader)
        return sharding if sharding.data_size == 1 or not loader.for_training else BatchSharding(1, 1)

    def weight_of_loss(original: Function, state: BatchState, given: object) -> object:
        return 0 if state.batch is None and data_ranks.rank else original(state, given)

    def samples(original: Function, state: BatchState) -> int:
        """With no loader, each process draws its own batch, and only rank 0 draws a lone process's."""
        return 0 if state.batch is None and data_ranks.rank else int(original(state))

    wrap(BatchState, "__init__", start)
    wrap(batch_state, "sharding_for", lambda original, config, _, batch_size: original(config, 1, batch_size))
    wrap(BatchState, "weight_of_loss", weight_of_loss)
    wrap(Loader, "_batches", deal)
    wrap(Loader, "_sharding", sharding_of)
    wrap(BatchState, "samples", samples)


def hide_process_count() -> None:
    """A script for Accelerate rightly sizes its schedule by the batches in a turn, of which there is now one."""
    if (layer := sys.modules.get("accel.accelerate")) is not None:
        wrap(layer.Accelerator, "_count_processes", lambda *_: 1)


def set_batch_size(loader: Any, size: int) -> None:
    """For a script that divides its batch size by the process count."""
    if isinstance(loader, DataLoader) and loader.batch_sampler is not None:
        vars(loader)["batch_size"] = vars(loader.batch_sampler)["batch_size"] = size
