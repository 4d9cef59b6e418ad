"""Processes that go astray, and children that the script forks. None of them hangs the job."""

import gc
import multiprocessing
import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch

import accel
from accel import AccelError, torch_private
from tests.support.pool import on
from tests.support.toys import feed, toy


@on(2, backends=["cpu", "ddp", "fsdp"])  # apex waits as cpu does
def test_only_rank_0_saves(make, tmp_path):
    watcher, acc = make(), make(timeout=2)
    model, _ = toy(acc)
    if acc.is_main:
        with pytest.raises(
            AccelError, match=r"save\(\) on rank 0 gave up after 2\.\d s: rank 1 did not make this call"
        ):
            acc.save(tmp_path)
    watcher.barrier()

    acc = make(timeout=2)
    model, _ = toy(acc)
    feed(acc, model, 1, 1)
    with pytest.raises(AccelError, match=r"(?=.*save\(\))(?=.*backward(_step)?\(\))(?=.*rank 1)"):
        acc.save(tmp_path) if acc.is_main else feed(acc, model, 1)
    assert not list(tmp_path.iterdir())


def test_the_scripts_own_children_still_obey_sigterm():
    with accel.get_accelerator("cpu", handle_signals=True):
        child = multiprocessing.get_context("fork").Process(target=lambda: signal.raise_signal(signal.SIGTERM))
        child.start()
        child.join(60)
    assert child.exitcode == -signal.SIGTERM


@pytest.mark.parametrize("closes", [True, False])
@on(2)
def test_a_forked_worker_can_collect_an_earlier_accelerators_garbage(make, closes):
    """A gloo group's destructor waits for its threads, which a forked child does not have."""
    backend = make().backend
    gc.disable()
    try:
        acc = accel.get_accelerator(backend, device="cpu", timeout=60)
        feed(acc, toy(acc)[0], 1, 1, 1)
        if closes:
            acc.close()
        del acc
        child = multiprocessing.Process(target=gc.collect)
        child.start()
        child.join(15)
        child.kill()
    finally:
        gc.enable()
    assert child.exitcode == 0


@pytest.mark.torch_version
@pytest.mark.parametrize(("error", "aborts"), [(KeyError(), True), (SystemExit(1), True), (SystemExit(0), False)])
@on(2, backends=["ddp"])
def test_a_process_that_fails_does_not_wait_for_nccl_to_end(make, error, aborts):
    """gloo stands in for NCCL, so this shows only which end is chosen, and that another accelerator can follow."""
    acc = make()
    acc._runtime._accel_connections._dist_backend = "nccl"
    abort = mock.patch.object(torch_private, "abort_process_groups", wraps=torch_private.abort_process_groups)
    with abort as aborted, pytest.raises(type(error)), acc:
        raise error
    assert (aborted.called, torch.distributed.is_initialized()) == (aborts, False)
    assert make().reduce(1, "sum") == 2


@on(2, backends=["ddp"])
def test_a_process_that_leaves_alone_does_not_wait_for_nccl_to_end(make):
    """As after `sys.exit(1)`, which an exit handler cannot see. Rank 1 stays until rank 0 has gone."""
    store = torch.distributed.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=60))
    acc = make()
    key = acc.broadcast(f"gone-{time.time()}")
    acc._runtime._accel_connections._dist_backend = "nccl"
    abort = mock.patch.object(torch_private, "abort_process_groups", wraps=torch_private.abort_process_groups)
    with abort as aborted, mock.patch("accel.comm.process_group.CLOSING_SECONDS", 0.2):
        if not acc.is_main:
            store.wait([key])
        acc.close()
        store.set(key, "")
    assert aborted.called
