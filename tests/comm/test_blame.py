"""A process that is slow or stopped is not taken for a dead one."""

import contextlib
import math
import os
import signal
import sys
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.elastic.multiprocessing.api import PContext

import accel
from accel import AccelError
from accel.checkpoint import format, shard_writer, store
from accel.comm import heartbeat
from accel.tools.job import elastic
from tests.comm.test_one_host import OBSTACLES
from tests.support.pool import on

PATHS = ["none", "short of memory"] if sys.platform == "linux" else ["none"]


def slow_once(function, seconds):
    def slow(*arguments, **options):
        result = function(*arguments, **options)
        time.sleep(delays.pop() if delays else 0)
        return result

    delays = [seconds]
    return slow


@on(2, backends=["fsdp"])
def test_a_healthy_save_or_load_may_outlast_the_timeout(make, tmp_path):
    for obstacle, slow_rank, sharded in [("none", 0, False), ("short of memory", 1, True)]:
        with OBSTACLES[obstacle](int(os.environ["RANK"])):
            acc = make()
        model, _, _ = acc.set_up(nn.Linear(4, 4))
        expected, seconds = acc.state_dict(model), 2.4 * (acc.rank == slow_rank)
        with impatient(acc, 2), mock.patch.object(format, "add_file", slow_once(format.add_file, seconds)):
            acc.save(tmp_path, sharded=sharded)
            with mock.patch.object(format, "verified_copy", slow_once(format.verified_copy, seconds * sharded)):
                assert acc.load(tmp_path)
        torch.testing.assert_close(acc.state_dict(model), expected, atol=0, rtol=0)


@contextlib.contextmanager
def impatient(acc, seconds):
    """A short timeout for messages alone, as starting may take longer on a busy machine."""
    acc.barrier()
    host = acc._runtime._accel_connections.inner
    with mock.patch.object(host, "_timeout", seconds), mock.patch.object(acc._comm, "_timeout", seconds):
        yield


@on(2, backends=["fsdp"])
def test_a_shard_that_is_slow_to_write_in_the_background_is_waited_for(make, tmp_path):
    def slow_parts(*arguments, serialise=shard_writer.serialise):
        for part in serialise(*arguments):
            time.sleep(0.25 * acc.rank)
            yield part

    acc = make(timeout=3)
    acc.set_up(nn.Sequential(*(nn.Linear(4, 4) for _ in range(7))))
    with mock.patch.object(shard_writer, "serialise", slow_parts):
        path = acc.save(tmp_path, sharded=True, blocking=False)
        assert acc.load(tmp_path)
    assert not [file for file in path.iterdir() if file.name.startswith(".")]


@pytest.mark.parametrize("obstacle", PATHS)
@on(2, backends=["cpu"])
def test_a_save_that_is_stuck_ends_the_job_and_is_not_taken_for_a_death(make, tmp_path, obstacle):
    watcher = make()
    with OBSTACLES[obstacle](watcher.rank):
        acc = make(timeout=2)
    finding = "rank 0 came late, and rank 1 had timed out" if acc.is_main else "rank 0 did not make this call"
    with (
        mock.patch.object(heartbeat, "STUCK_AFTER_TIMEOUTS", 0.3),
        mock.patch.object(store, "commit", side_effect=lambda *_: watcher.barrier()),  # until rank 1 has given up
        pytest.raises(AccelError, match=f"{finding}.*raise the config key timeout") as caught,
    ):
        acc.save(tmp_path)
    if not acc.is_main:
        watcher.barrier()
    assert "died" not in str(caught.value)


@pytest.mark.parametrize("obstacle", PATHS)
@on(2, backends=["cpu", "fsdp"])
def test_a_wait_may_be_as_long_as_it_takes(make, obstacle):
    with OBSTACLES[obstacle](int(os.environ["RANK"])):
        acc = make()
    for timeout in (2**32 / 1000 + 0.002, 1e10, math.inf):  # the first is 2 ms in 32 bits
        with acc.main_first(timeout=timeout):
            time.sleep(0.02)
        acc.barrier(timeout=timeout)


def test_a_process_that_the_launcher_has_to_kill_is_not_blamed(tmp_path):
    def work():
        if os.environ["RANK"] == "1":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as deaf to it as a stopped one
            (tmp_path / "deaf").touch()
            time.sleep(60)
        deadline = time.monotonic() + 60
        while not (tmp_path / "deaf").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        raise ValueError("the cause")

    assert PContext.close.__defaults__ == (None, elastic.GRACE_SECONDS)
    with (
        mock.patch.object(PContext.close, "__defaults__", (None, 2)),
        mock.patch.object(elastic, "GRACE_SECONDS", 2),
        pytest.raises(AccelError, match=r"(?s)Rank 0 failed first.*the cause") as caught,
    ):
        accel.launch(work, nproc=2)
    assert "memory" not in str(caught.value).replace(str(tmp_path), "")
    assert "Rank 1 was stopped, stuck or busy" in str(caught.value)
