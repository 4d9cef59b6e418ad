"""What `record` adds to an update on the simulated device."""

import functools
from unittest import mock

import torch

from tests.cuda import loops
from tests.support.pool import CHIP_BACKENDS, on, simulated_only
from tests.support.toys import feed, toy
from tests.tools.record.runs import FAULT_AT, finding, is_main, lines_of, run

pytestmark = simulated_only


@on(1, 2, backends=["ddp-cuda", "fsdp-cuda"])
def test_no_wait_no_collective_and_few_launches(make, tmp_path):
    def cost(record):
        with make(record=record, clip_grad_norm=1) as acc:
            model = loops.transformer(25, 128)
            build = functools.partial(loops.with_accel, acc, model, torch.optim.AdamW(model.parameters()))
            return loops.cost_of(build, acc.to_device(loops.window_of(1, 4, 128)), updates=3)

    plain, recorded = cost(None), cost(tmp_path / "record")
    assert len(recorded.reading.waits) == len(plain.reading.waits) == 1, recorded.reading.waits
    assert len(recorded.reading.collectives) == len(plain.reading.collectives)
    assert recorded.reading.launches.total() - plain.reading.launches.total() <= 100  # for 300 tensors
    assert recorded.peak_bytes <= 1.08 * plain.peak_bytes


@on(2, backends=["ddp-cuda"])
def test_a_device_that_lags_is_not_waited_for(make, tmp_path):
    with make(record=tmp_path / "record") as acc:
        model, _ = toy(acc)
        with mock.patch.object(torch.cuda.Event, "query", return_value=acc.is_main):
            feed(acc, model, 1, 2, 3)
            assert not lines_of(tmp_path / "record")
        acc.barrier()
        feed(acc, model, 4)
    assert not is_main() or [line["loss"] for line in lines_of(tmp_path / "record")] == [0, -2, -9, -24]


@on(2, backends=["fsdp-cuda", "apex-cuda", CHIP_BACKENDS[0]])
def test_the_devices_run_is_the_cpus_and_its_draws_count(make, tmp_path):
    run(functools.partial(make, device="cpu"), tmp_path / "cpu", dropout=0)
    for fault in (None, "draw"):
        run(make, tmp_path / str(fault), fault=fault, dropout=0)
    if is_main():
        assert finding(tmp_path / "cpu", tmp_path / "None")["same"]
        found = finding(tmp_path / "None", tmp_path / "draw")
        assert (found["update"], "the device's generator" in found["summary"]) == (FAULT_AT, True)
