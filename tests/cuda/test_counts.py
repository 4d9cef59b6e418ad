"""What an update costs on the simulated device, where counts are exact."""

import pytest
import torch
from torch import nn

import accel
from tests.support.pool import CUDA_BACKENDS, on, simulated_only
from tests.support.simulated_cuda import meter

pytestmark = simulated_only

OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "AdamW with foreach": lambda parameters: torch.optim.AdamW(parameters, foreach=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "LAMB": accel.optim.LAMB,
}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16-true", "fp16-true"])
@on(1, 2, backends=CUDA_BACKENDS)
def test_one_wait_per_update_and_none_per_micro_batch(make, precision):
    for name, optimizer in OPTIMIZERS.items():
        with make(precision=precision, max_loss_scale=4, accumulation_steps=2, clip_grad_norm=1) as acc:
            model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
            acc.set_up(model, optimizer(model.parameters()))
            x, mask = acc.to_device((torch.ones(2, 4), torch.ones(2)))
            waits = []
            for _ in range(8):  # the first three updates settle the unit weight, check the replicas and build DDP
                with meter.measure() as reading:
                    acc.backward_step(model(x).square().mean(), weight=mask.sum())
                    acc.optimizer_step()
                waits.append(reading.waits)
        assert [len(each) for each in waits[-2:]] == [0, 1], (name, waits[-2:])
