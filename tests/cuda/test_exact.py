"""`bitwise` and `shard_optimizer` on the device, where weights, losses and norms stay there."""

import functools

import pytest
import torch

from tests.backends.exact import runs
from tests.cuda import loops
from tests.support.pool import marks_for, on, simulated_only
from tests.support.toys import gap

SPLITS = [(2, "ddp-cuda", {}), (2, "ddp-cuda", {"shard_optimizer": True}), (2, "fsdp-cuda", {})]
WIDTH = 64


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(precision, marks=marks_for("ddp-cuda", 2))
        for precision in ("fp32", "bf16", "fp16", "BatchNorm", "GAN")
    ],
)
def test_every_split_has_the_bits_of_one_process(pools, name):
    runs.assert_same_on(pools, SPLITS, name, reference="ddp-cuda")


@on(2, backends=["ddp-cuda"])
def test_shard_optimizer_alone_gives_the_same_run(make, tmp_path):
    def train(**config):
        with make(clip_grad_norm=0.1, **config) as acc:
            model = loops.transformer(2, 24)
            update = loops.with_accel(acc, model, torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3))
            for _ in range(3):
                update(acc.to_device(loops.window_of(1, 2 + acc.rank, 24)))
                acc.load(acc.save(tmp_path))
            return acc.state_dict(model)

    assert gap(train(shard_optimizer=True), train()) < 1e-5


def cost(make, **config):
    """Of an update of two micro-batches on 300 tensors. Also returns the weights' bytes."""
    with make(batches_per_update=4, clip_grad_norm=1, **config) as acc:
        window, ticks = acc.to_device(loops.window_of(2, 4, WIDTH)), iter(acc.set_up_loader(range(100)))

        def build():
            update = loops.with_accel(acc, model := loops.transformer(25, WIDTH), torch.optim.AdamW(model.parameters()))
            return lambda window: update(batch for batch, _ in zip(window, ticks, strict=False))

        return loops.cost_of(build, window, 3)


@functools.cache
def weight_bytes():
    return sum(param.nbytes for param in loops.transformer(25, WIDTH).parameters())


@simulated_only
@on(2, backends=["ddp-cuda", "fsdp-cuda"])
def test_what_bitwise_costs(make):
    ours, default = cost(make, bitwise=True), cost(make)
    assert len(ours.reading.waits) == 1, ours.reading.waits
    assert ours.reading.launches.total() <= 1.1 * default.reading.launches.total(), ours.reading.launches
    assert ours.peak_bytes <= default.peak_bytes + weight_bytes()


@simulated_only
@on(2, backends=["ddp-cuda"])
def test_what_shard_optimizer_costs(make):
    ours, default = cost(make, shard_optimizer=True), cost(make)
    assert len(ours.reading.waits) == 1, ours.reading.waits
    assert ours.reading.launches.total() <= 1.1 * default.reading.launches.total(), ours.reading.launches
    assert ours.peak_bytes <= default.peak_bytes - 0.7 * weight_bytes()  # half of AdamW's two moments, less buffers
