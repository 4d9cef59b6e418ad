"""`accel profile` times a device by its events."""

import pytest
import torch

from accel.tools.profile.timeline import Timeline
from tests.support.pool import on, simulated_only
from tests.support.simulated_cuda import meter

pytestmark = simulated_only


@on(1, backends=["ddp-cuda"])
def test_the_phases_are_the_devices_and_add_no_wait_until_the_end(make):
    line = Timeline()
    line.device = make().device
    with meter.measure() as during:
        for _ in range(3):
            line.begin_update()
            for phase in ("forward", "backward"):
                with line.phase(phase):
                    torch.ones(64, 64, device=line.device).sum()
        line.begin_update()
    for number, mark in enumerate(line._marks):  # a device that lags behind the host, and takes a second for each part
        mark.on_device._at = number
    with meter.measure() as at_the_end:
        phases, _, _ = line.seconds(skipped=0)
    assert (len(during.waits), len(at_the_end.waits)) == (0, 1)
    assert (phases["forward"], phases["backward"], phases["other"]) == pytest.approx((1, 1, 3))
