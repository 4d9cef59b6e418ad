"""An error on only one process ends in an error on all, or in a dropped update, and within seconds."""

import time

import pytest
import torch
from torch import nn

import accel
from tests.recovery import jobs
from tests.recovery.jobs import Run, accelerator, assert_same_bits, die
from tests.support.pool import on


def fail(*_):
    raise ValueError("on purpose")


@on(2)
def test_an_exception_in_one_process_s_step_is_an_error_on_all_until_a_load(make, tmp_path):
    run = Run(acc := make(seed=0))
    batches = iter(run.loader)
    run.update(*next(batches))
    acc.save(tmp_path)
    saved = acc.state_dict(run.model)
    if acc.rank == 1:
        with run.optimizer.register_step_pre_hook(fail), pytest.raises(ValueError, match="on purpose"):
            run.update(*next(batches))
    else:
        run.update(*next(batches))
    for call in (lambda: run.update(*next(batches)), lambda: acc.save(tmp_path)):
        with pytest.raises(accel.AccelError, match=r"step has failed on rank 1 .* ValueError: on purpose"):
            call()
    acc.load(tmp_path)
    assert_same_bits(acc.state_dict(run.model), saved)
    assert run.update(*next(batches)).index == 2


@pytest.mark.parametrize("micro_batch", [0, 1])
@pytest.mark.parametrize("how", ["zero_grad", "skip_batch", "exception"])
@on(2, backends=["fsdp", "ddp"])
def test_a_drop_on_one_process_with_bitwise(make, how, micro_batch):
    def train(ranks):
        acc = make(bitwise=True, batches_per_update=4, seed=0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        acc.set_up(model, optimizer)
        steps = []
        for turn, x in enumerate(acc.set_up_loader(list(torch.arange(96.0).sin().view(12, 2, 4)))):
            drops = turn == 2 + micro_batch and acc.rank in ranks
            hidden = model[0](x)
            if drops and how == "exception":
                hidden.register_hook(fail)
            try:
                model[2](model[1](hidden)).mean().backward()
            except ValueError:
                acc.skip_batch()
            if drops and how != "exception":
                optimizer.zero_grad() if how == "zero_grad" else acc.skip_batch()
            steps.append(acc.optimizer_step())
        assert [(step.updated, step.skipped) for step in steps[1::2]] == [(True, False), (False, True), (True, False)]
        return acc.state_dict(model)

    assert_same_bits(train([1]), train([0, 1]))


def die_in_a_background_save(folder):
    with accelerator(backend="fsdp", timeout=600) as acc:
        Run(acc)
        if acc.rank == 1:
            acc._checkpointer._writer.start = lambda _: die()
        acc.save(folder / "run", sharded=True, blocking=False)


def test_a_death_during_a_background_sharded_save(tmp_path):
    """Its timeout is longer than the test's."""
    assert (
        "a process has died, and rank 1 did not finish writing"
        in jobs.run(2, tmp_path, die_in_a_background_save).errors[0]
    )
    assert jobs.last_saved(tmp_path) is None


def fail_in_one_peer_s_backward(folder):
    with accelerator(backend="fsdp", tensor_parallel=2, tp_plan={"1": "colwise", "2": "rowwise"}, timeout=600) as acc:
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for turn, x in enumerate(acc.set_up_loader(torch.utils.data.DataLoader(torch.randn(64, 4), 4, num_workers=1))):
            output = model(x)
            if (turn, acc.rank) == (1, 1):
                output.register_hook(fail)
            try:
                output.mean().backward()
            except ValueError:
                time.sleep(0.1)
            acc.optimizer_step()


@pytest.mark.slow
def test_an_error_in_one_peer_s_backward(tmp_path):
    """Its timeout is longer than the test's."""
    for error in jobs.run(2, tmp_path, fail_in_one_peer_s_backward).errors:
        assert "backward has raised on rank 1 and not on all its peers" in error
