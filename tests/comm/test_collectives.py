"""broadcast, reduce, gather and barrier, and what a process that is missing or astray gets."""

import time

import pytest
import torch
import torch.distributed as dist

from accel import AccelError, ConfigError
from tests.support.pool import on
from tests.support.toys import feed, gap, mlp, toy


@on(1, 3)
def test_broadcast(make):
    acc = make()
    last = acc.world_size - 1
    for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.bool, torch.complex64):
        tensor = torch.full((2, 3), acc.rank == last).to(acc.device, dtype).t()
        assert acc.broadcast(tensor, last) is tensor
        assert tensor.cpu().ne(0).all()
    model = mlp(seed=acc.rank)
    assert acc.broadcast(model, src=last) is model
    assert gap(model, mlp(seed=last)) == 0
    assert acc.broadcast({"text": "é" * 70000 * (1 + acc.rank)}) == {"text": "é" * 70000}
    assert acc.broadcast(torch.arange(3) if acc.is_main else None).tolist() == [0, 1, 2]
    with pytest.raises(AccelError, match="ranks run from 0"):
        acc.broadcast(1, src=3)


@on(2)
def test_gather_joins_in_rank_order(make):
    acc = make()
    for rows in (1, 0):
        mine = torch.full(((rows, 4)[acc.rank], 3), acc.rank, device=acc.device)
        assert acc.gather(mine).tolist() == [[0] * 3] * rows + [[1] * 3] * 4
    assert acc.gather([["a", "b"], ["c"]][acc.rank]) == ["a", "b", "c"]
    assert acc.gather(torch.tensor(acc.rank)).tolist() == acc.gather(acc.rank) == [0, 1]
    with pytest.raises(AccelError, match="only the first axis may differ"):
        acc.gather(torch.ones(1, 1 + acc.rank))


@on(3)
def test_reduce(make):
    acc = make()
    value = {"number": acc.rank + 1, "nested": {"tensor": torch.tensor([acc.rank, -2.0 * acc.rank])}}
    for op, number, tensor in [("sum", 6, [3, -6]), ("mean", 2, [1, -2]), ("min", 1, [0, -4]), ("max", 3, [2, 0])]:
        result = acc.reduce(value, op)
        assert (result["number"], result["nested"]["tensor"].tolist()) == (number, tensor)
    assert acc.reduce((float("nan"), 1, 5)[acc.rank], "mean", weight=(0, 3, 1)[acc.rank]) == 2
    assert acc.reduce(2**60 + 1, "sum") == 3 * 2**60 + 3
    for value, op, message in [
        (1, "avg", "Choose from"),
        ({acc.rank: 1}, "sum", "different keys"),
        ("a", "sum", "gather"),
    ]:
        with pytest.raises(AccelError, match=message):
            acc.reduce(value, op)


@on(2, backends=["cpu", "fsdp"])  # fsdp serves gathers while it waits
def test_main_first_may_outlast_the_configs_timeout(make, tmp_path):
    make().barrier()
    acc = make(timeout=2)
    with acc.main_first(timeout=60):
        if acc.is_main:
            time.sleep(2.5)
            (tmp_path / "cache").touch()
        assert (tmp_path / "cache").exists()


@on(3)
def test_different_calls_are_named_at_once(make):
    acc = make()
    model, _ = toy(acc)
    feed(acc, model, 1)
    with pytest.raises(AccelError, match=r"different calls \(rank 0, 2: barrier\(\); rank 1: gather\(\)\)"):
        acc.gather([1]) if acc.rank == 1 else acc.barrier()
    acc.barrier()


@on(3, backends=["ddp", "apex", "fsdp"])  # test_one_host.py has cpu
def test_a_missing_process_is_named_within_the_timeout(make):
    watcher, acc = make(), make(timeout=2)
    model, _ = toy(acc)
    feed(acc, model, 1, 1)
    if acc.rank != 1:
        call = "forward" if acc.is_sharded else r"backward(_step)?\(\)"
        with pytest.raises(AccelError, match=f"{call} on rank . gave up after .*: rank 1 did not make this call"):
            feed(acc, model, 1)
        with pytest.raises(AccelError, match="lost contact earlier"):
            acc.barrier()
    watcher.barrier()


@on(2)
def test_configs_must_agree(make):
    rank = make().rank
    with pytest.raises(ConfigError, match=r"accumulation_steps differs between processes \(rank 0: 1; rank 1: 2\)"):
        make(accumulation_steps=1 + rank)
    make(seed=5 + rank)
    assert torch.initial_seed() == 5


@on(2)
def test_close_ends_only_a_process_group_that_it_started(make):
    first = make()
    with make() as second:
        assert (second.rank, second.world_size) == (dist.get_rank(), 2)
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == 2
    first.close()
    assert not dist.is_initialized()
