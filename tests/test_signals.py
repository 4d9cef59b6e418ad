"""Reading `should_stop` is enough for a signal to become a request to stop."""

import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import accel
from tests.support.pool import on
from tests.support.toys import feed, toy

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


def handlers():
    return [signal.getsignal(number) for number in SIGNALS]


class Signalling(Dataset):
    """The worker that loads item 20 signals itself and its parent, as a scheduler signals a whole job."""

    def __init__(self, number):
        self.number = number

    def __len__(self):
        return 40

    def __getitem__(self, index):
        for pid in (os.getppid(), os.getpid()) if index == 20 else ():
            os.kill(pid, self.number)
        return torch.tensor(1.0)


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@on(1, 2, backends=["cpu"])
def test_a_signal_to_the_whole_job_spares_workers_that_started_before_the_first_read(make, start):
    for number in SIGNALS if start == "fork" else SIGNALS[:1]:
        before, acc = handlers(), make()
        model, _ = toy(acc)
        loader = acc.set_up_loader(DataLoader(Signalling(number), num_workers=1, multiprocessing_context=start))
        assert handlers() == before
        stops = [
            (feed(acc, model, x), acc.should_stop)[1] for x in loader
        ]  # to the end, for which the worker must live
        assert (len(stops), stops[0], stops[-1]) == (40 // acc.world_size, False, True)
        assert len({*acc.gather([stops.index(True)])}) == 1
        acc.close()
        assert (acc.should_stop, handlers()) == (True, before)


def test_false_leaves_the_signals_alone_and_a_scripts_own_handler_still_runs():
    seen = []
    earlier = signal.signal(signal.SIGUSR1, lambda number, _: seen.append(number))
    try:
        for handle_signals, stops, calls in [(False, False, 1), (None, True, 1), (True, True, 0)]:
            with accel.get_accelerator("cpu", handle_signals=handle_signals) as acc:
                seen.clear()
                assert not acc.should_stop
                signal.raise_signal(signal.SIGUSR1)
                feed(acc, toy(acc)[0], 1)
                assert (acc.should_stop, len(seen)) == (stops, calls)
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_accelerators_may_close_in_any_order():
    before, both = handlers(), [accel.get_accelerator("cpu"), accel.get_accelerator("cpu")]
    assert [acc.should_stop for acc in both] == [False, False]
    for acc in both:
        assert handlers() != before
        acc.close()
    assert handlers() == before


class StartsAProgram(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        with subprocess.Popen(["sleep", "60"]) as program:
            program.terminate()
            return program.wait(30)


@pytest.mark.skipif(sys.platform != "linux", reason="forks its workers")
@pytest.mark.parametrize("listens", [False, True])
def test_workers_and_their_programs_still_end_when_they_are_told_to(listens):
    def job():
        acc = accel.get_accelerator("cpu", handle_signals=listens or None)
        loader = DataLoader(StartsAProgram(), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
        left_open.append(acc.set_up_loader(loader, train=False))
        assert [status.item() for status in left_open[0]] == [-signal.SIGTERM]

    left_open = []  # so that it falls to multiprocessing to end the worker, as the process exits
    process = multiprocessing.get_context("fork").Process(target=job)
    process.start()
    process.join(60)
    status = process.exitcode
    process.kill()
    assert status == 0


def test_a_deferred_signal_is_seen_in_the_block_and_ends_the_script_after_it():
    before, seen = handlers(), []

    def train(acc):
        model, _ = toy(acc)
        with acc.defer_signals():
            signal.raise_signal(signal.SIGINT)
            feed(acc, model, torch.tensor([1.0]))
            seen.append(acc.stop_requested)

    with accel.get_accelerator("cpu") as acc:
        assert (acc.stop_requested, handlers()) == (False, before)
        with pytest.raises(KeyboardInterrupt):
            train(acc)
        assert (seen, handlers()) == ([True], before)
