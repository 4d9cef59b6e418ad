"""A script's own torch.distributed calls, after forwards of which the processes had different numbers."""

import pytest
import torch
import torch.distributed as dist

from accel import AccelError
from tests.backends.test_fsdp import on_two
from tests.support.toys import Toy


def to_the_end(acc, model, loader):
    return sum(model(x) for x in loader)


def left_early_by_one(acc, model, loader):
    total = torch.zeros(())
    for x in loader:
        if not acc.is_main:
            break
        total += model(x)
    return total


def nested(acc, model, loader, inner):
    return sum(model(x) * to_the_end(acc, model, inner).sign() for x in loader)


def raised_in_by_one(acc, model, loader):
    try:
        for x in loader:
            assert acc.is_main
            model(x)
    except AssertionError:
        pass
    return torch.ones(())


@on_two
def test_a_raw_collective_may_follow_an_evaluation(make):
    acc, model = make(timeout=20), Toy(1.0)
    acc.set_up(model)
    loader, inner, single = (acc.set_up_loader(list(torch.arange(1.0, n + 1)), train=False) for n in (5, 3, 1))
    for loop, loaders, expected in [
        (to_the_end, [loader], 15),
        (to_the_end, [single], 1),
        (left_early_by_one, [loader], 9),
        (nested, [loader, inner], 15),
        (raised_in_by_one, [loader], 2),
    ]:
        with torch.no_grad():
            total = torch.as_tensor(loop(acc, model, *loaders), dtype=torch.float32)
        dist.all_reduce(total)
        assert total == expected


@on_two
def test_one_process_may_close_with_its_iterator_unfinished(make):
    acc, model = make(timeout=20), Toy(1.0)
    acc.set_up(model)
    batches = iter(acc.set_up_loader(list(torch.ones(4)), train=False))
    if acc.is_main:
        next(batches)
    else:
        assert to_the_end(acc, model, batches) + model(1.0) == 3
    acc.close()


@on_two
def test_a_forward_that_gets_no_help_names_the_fix(make):
    acc, model = make(), Toy()
    acc.set_up(model)
    if acc.is_main:
        acc._comm.transport._timeout = 0.1  # for this wait alone, as starting may take longer on a busy machine
        with pytest.raises(AccelError, match=r"gave up.*torch\.distributed call.*acc\.barrier\(\)"):
            model(1.0)
    dist.barrier()
