"""The transport between processes on one host, and its fall back on gloo."""

import mmap
import os
import socket
import stat
import sys
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from accel import AccelError
from accel.comm import gloo
from accel.comm.shared_memory import SLOT_BYTES, SMALL_BYTES
from accel.comm.sockets import Link
from accel.tensors import add_in_order
from tests.support.pool import on
from tests.support.toys import feed, toy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems use gloo")


def connect_over_tcp(connection, address, connect=socket.socket.connect):
    if connection.family == socket.AF_UNIX:
        raise OSError
    connect(connection, address)


OBSTACLES = {
    "none": lambda rank: nullcontext(),
    "short of memory": lambda rank: mock.patch("os.posix_fallocate", side_effect=OSError(28, "No space left")),
    "another host": lambda rank: mock.patch("socket.socket.connect", connect_over_tcp) if rank == 1 else nullcontext(),
    "another user": lambda rank: mock.patch("os.geteuid", return_value=os.geteuid() + 1),
    "one cannot map it": lambda rank: mock.patch("mmap.mmap", side_effect=OSError) if rank == 1 else nullcontext(),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
@on(2, 3, backends=["cpu"])
def test_sums_and_messages_on_either_path(make, obstacle):
    def tensors_of(rank):
        generator = torch.Generator().manual_seed(rank)
        shapes = [(), (0,), (SLOT_BYTES // 4 - 1,), (5, SLOT_BYTES // 8), (1,)]
        found = [torch.randint(50, shape, generator=generator).float() for shape in shapes]
        return [*found, found[3][:, :3].t().clone(), found[2][:7].double(), found[2][:3].bfloat16(), found[4] * 1j]

    with OBSTACLES[obstacle](int(os.environ["RANK"])):
        acc = make()
    transport = acc._comm.transport
    assert transport.describe(acc.device) == ("shared memory" if obstacle == "none" else "gloo")
    mine = tensors_of(acc.rank)
    transport.all_reduce("a test", mine)
    expected = [sum(parts) for parts in zip(*map(tensors_of, range(acc.world_size)), strict=True)]
    torch.testing.assert_close(mine, expected, atol=0, rtol=0)
    for length in (0, 600, 2**20):
        texts = acc.gather([os.urandom(length * acc.rank)])
        assert [len(text) for text in texts] == [length * rank for rank in range(acc.world_size)]


@on(2, 3, backends=["cpu"])
def test_a_slow_process_reads_each_small_sum_before_it_is_overwritten(make):
    def slowly(terms, out):
        time.sleep(0.005 * (acc.rank == 1))
        add_in_order(terms, out)

    acc = make()
    limit, ranks = SMALL_BYTES // 4 // acc.world_size, sum(range(acc.world_size))
    with mock.patch("accel.comm.shared_memory.add_in_order", slowly):
        for number, length in enumerate([5, 5, 5, limit, limit + 1, limit, 0, 5]):
            dtype = torch.int32 if number % 3 else torch.float32
            acc._comm.transport.all_reduce(
                "a test", [mine := torch.full([length], 10 * number + acc.rank, dtype=dtype)]
            )
            assert mine.tolist() == [10 * number * acc.world_size + ranks] * length


@on(2, 3, backends=["cpu"])
def test_a_slow_process_reads_each_attached_sum_before_it_is_overwritten(make):
    acc = make()
    comm, ranks = acc._comm, sum(range(acc.world_size))
    for number in range(4):
        mine = [torch.full([2, 3], 10.0 * number + acc.rank).t(), torch.tensor(float(acc.rank))]
        attached = comm.all_gather_object("a test", comm.transport.attach(mine))
        comm.transport.all_reduce("a test", [torch.ones(7)])  # as a weight's sum may come between
        time.sleep(0.01 * (acc.rank == 1))
        assert comm.transport.sum_attached(attached, mine)
        assert [term.unique().tolist() for term in mine] == [[10 * number * acc.world_size + ranks], [ranks]]
    unlike = [torch.ones(1 + acc.rank)]
    assert not comm.transport.sum_attached(comm.all_gather_object("a test", comm.transport.attach(unlike)), unlike)


@on(2, backends=["cpu"])
def test_over_gloo_only_the_long_one_of_an_updates_messages_has_a_long_slot(make):
    with mock.patch("os.posix_fallocate", side_effect=OSError):
        transport = make()._comm.transport
    with mock.patch.object(gloo, "all_gather", wraps=gloo.all_gather) as rounds:
        for _ in range(8):
            for length in (20_000, 10, 10):
                transport.poll("a test", bytes(length), 10)
    assert [len(call.args[1]) > 4096 for call in rounds.call_args_list[-6:]] == [True, False, False] * 2


@on(2, backends=["cpu"])
def test_the_memory_has_no_name_and_is_its_owners_alone(make):
    def look_and_map(descriptor, size, own=mmap.mmap):
        found.append((stat.S_IMODE(os.fstat(descriptor).st_mode), os.fstat(descriptor).st_nlink))
        return own(descriptor, size)

    found = []
    with mock.patch("mmap.mmap", look_and_map):
        make()
    assert found == [(0o600, 0)]


@pytest.mark.parametrize("obstacle", ["none", "short of memory"])
@on(3, backends=["cpu"])
def test_a_process_that_is_missing_or_gone_is_named(make, obstacle):
    watcher = make()
    for timeout, advice in [(2, "Every process must make the same calls"), (60, "The connection closed")]:
        with OBSTACLES[obstacle](watcher.rank):
            acc = make(timeout=timeout)
        model, _ = toy(acc)
        feed(acc, model, 1)
        if acc.rank != 2:
            with pytest.raises(AccelError, match=f"rank 2 did not make this call. {advice}"):
                feed(acc, model, 1)
        elif timeout == 60:
            acc.close()
        watcher.barrier()


@on(2, backends=["cpu"])
def test_sums_that_do_not_match_are_an_error(make):
    acc = make()
    with pytest.raises(AccelError, match="different sizes"):
        acc._comm.transport.all_reduce("a test", [torch.ones(1 + acc.rank)])


@on(2, backends=["cpu"])
def test_no_process_goes_on_alone_after_an_interrupted_call(make):
    acc = make()
    if acc.is_main:
        with (
            mock.patch.object(Link, "send", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            acc.barrier()
    with pytest.raises(AccelError, match="The connection closed"):
        acc.reduce(1, "sum")
