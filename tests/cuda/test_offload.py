"""`offload`: the same weights, in less of the device's memory."""

import copy
import gc
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from accel import AccelError, ConfigError
from tests.support.pool import on, simulated_only
from tests.support.toys import gap

WIDTH, BLOCKS = 128, 32
MODEL_BYTES = 4 * WIDTH * WIDTH * BLOCKS
DATA = TensorDataset(torch.linspace(-1, 1, 13 * WIDTH).view(13, WIDTH).sin(), torch.arange(13))
LAYOUTS = [(1, "ddp", "optimizer"), (2, "ddp", "optimizer"), (1, "apex", "optimizer"), (2, "fsdp", "optimizer")]
LAYOUTS += [(1, "fsdp", "all"), (2, "fsdp", "all")]
# The first update is summed through a buffer, which must be as small beside this model as it is beside a real one.
SMALL_CHUNKS = mock.patch("accel.comm.transport._CHUNK_BYTES", MODEL_BYTES // BLOCKS)


class Deep(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.ones(()))  # which is never sharded
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(blocks))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x).tanh() / 8
        return x * self.gain


def train(acc, blocks=3, folder=None, epochs=2):
    model = Deep(blocks)
    acc.set_up(model, optimizer := torch.optim.AdamW(model.parameters(), eps=1e-4))
    model.to(acc.device)
    loader, norms = acc.set_up_loader(DataLoader(DATA, 2)), []
    if folder:
        acc.load(folder)
    for _ in range(loader.epoch, epochs):
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            optimizer.step()
            norms += [float(model.blocks[0].weight.grad.norm())] if model.gain.grad is not None else []
            optimizer.zero_grad()
            model.blocks[1].bias.data.mul_(0.5)
    if folder:
        acc.save(folder, sharded=epochs % 2 == 0)
    return model, optimizer, norms


def same_run(make, keys, folder):
    plain = {"clip_grad_norm": 0.5, "record": str(folder / "record")}, {"clip_grad_value": 0.01}
    for config in (*plain, {"precision": "bf16"}, {"precision": "fp16", "loss_scale": 8}):
        runs = []
        for offload in (None, keys["offload"]):
            with make(**keys | config | {"offload": offload, "batches_per_update": 4}) as acc:
                model, optimizer, norms = train(acc)
                runs.append((copy.deepcopy(model).cpu().state_dict(), acc.state_dict(optimizer)["state"], norms))
        torch.testing.assert_close(*runs, **({"atol": 1e-4, "rtol": 1e-2} if "precision" in config else {}))
    with make(**keys | {"offload": None}) as acc:
        wanted = acc.state_dict(train(acc, epochs=3)[0])
    for epochs, offload in enumerate((keys["offload"], None, keys["offload"]), 1):
        with make(**keys | {"offload": offload}) as acc:
            weights = acc.state_dict(train(acc, folder=folder / "run", epochs=epochs)[0])
    assert gap(weights, wanted) < 1e-6


def copies_at_the_peak(make, keys, folder):
    """In copies of this process's share of the model, through training, a save and a load."""
    found = []
    for offload in (None, keys["offload"]):
        for epochs in (1, 2):
            with make(**keys | {"offload": offload}) as acc, SMALL_CHUNKS:
                gc.collect()
                torch.cuda.reset_peak_memory_stats()
                before = acc.peak_memory()
                train(acc, BLOCKS, folder / str(offload), epochs)
                share = MODEL_BYTES / (acc.world_size if acc.backend == "fsdp" else 1)
                found.append((acc.peak_memory() - before) / share)
    return max(found[:2]), max(found[2:])


@pytest.mark.parametrize(("count", "backend", "offload"), LAYOUTS)
def test_the_run_and_its_checkpoints_stay_the_same(pools, tmp_path, count, backend, offload):
    pools.run(
        count, __name__, "same_run", "ddp-cuda", {"keys": {"backend": backend, "offload": offload}, "folder": tmp_path}
    )


@simulated_only
@pytest.mark.parametrize(("count", "backend", "offload"), LAYOUTS)
def test_the_devices_allocator_counts_fewer_copies(pools, tmp_path, count, backend, offload):
    arguments = {"keys": {"backend": backend, "offload": offload}, "folder": tmp_path}
    for without, with_it in pools.run(count, __name__, "copies_at_the_peak", "ddp-cuda", arguments):
        assert without >= 4
        assert with_it < (without - 1.9 if offload == "optimizer" else 8 * count / BLOCKS)


@on(2, backends=["ddp-cuda"])
def test_with_shard_optimizer_and_with_bitwise(make, tmp_path):
    for number, config in enumerate([{"shard_optimizer": True}, {"bitwise": True}]):
        with make(batches_per_update=4, **config) as acc:
            wanted = acc.state_dict(train(acc)[0])
        for epochs in (1, 2):
            with make(batches_per_update=4, offload="optimizer", **config) as acc:
                model, optimizer, _ = train(acc, folder=tmp_path / str(number), epochs=epochs)
                assert all(state["exp_avg"].is_cpu for state in optimizer.state.values())
        assert gap(model, wanted) < 1e-6


@on(1, backends=["ddp-cuda"])
def test_an_optimizer_that_runs_the_model_is_refused(make):
    with pytest.raises(ConfigError, match="offload cannot work with LBFGS"):
        make(offload="optimizer").set_up(model := Deep(1), torch.optim.LBFGS(model.parameters()))


@on(1, backends=["ddp-cuda"])
def test_a_step_hook_is_refused(make):
    model, optimizer, _ = train(acc := make(offload="optimizer"), epochs=1)
    optimizer.register_step_post_hook(print)
    model(torch.ones(WIDTH, device=acc.device)).sum().backward()
    with pytest.raises(ConfigError, match="a step hook would miss"):
        optimizer.step()


@on(2, backends=["ddp-cuda"])
def test_an_edit_of_an_exported_state_never_reaches_a_sharded_model_in_silence(make):
    model, _, _ = train(acc := make(backend="fsdp"), epochs=1)
    before = acc.state_dict(model)
    model.state_dict()["blocks.0.weight"].cpu().zero_()
    with pytest.raises(AccelError, match=r"clone\(\) it"):
        model(torch.ones(WIDTH, device=acc.device))
    assert gap(model, before) == 0
