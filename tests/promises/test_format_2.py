"""A sharded checkpoint that the release of format 2 wrote opens whole, and its run goes on on any layout."""

import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from accel.tools.cli import main
from tests.promises.released_runs import Noisy, network
from tests.promises.test_format_1 import DATA, structure, without_newer_keys
from tests.support.pool import on
from tests.support.toys import gap

pytestmark = pytest.mark.torch_version

FOLDER = DATA / "version-2"


def run(make, directory, stop_at=None, seed=7):
    """The release ran this on two processes of fsdp: to `stop_at=4` for the checkpoint, and whole for the weights.

    Changing it would cut it off from its checkpoint.
    """
    acc, model = make(seed=seed, global_batch_size=12), network()
    model[0].weight.requires_grad_(False).copy_(torch.arange(48.0).view(8, 6) % 7 / 8 - 0.375)  # exact on any CPU
    acc.set_up(model, torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4))
    loader = acc.set_up_loader(DataLoader(Noisy(), batch_size=2, shuffle=True))
    acc.load(directory)
    for _ in range(loader.epoch, 3):
        for x, y in loader:
            acc.backward_step(F.cross_entropy(model(x), y))
            if acc.optimizer_step().index == stop_at:
                return acc.save(directory, name="checkpoint", sharded=True, frozen=False)
    return acc.state_dict(model)


@on(1, 2, 3, backends=["cpu", "fsdp"])
def test_a_run_that_was_stopped_mid_epoch_goes_on_to_the_releases_weights(make):
    weights = run(make, FOLDER, seed=99)  # with another seed, only what the checkpoint holds can lead to these
    expected = safetensors.torch.load_file(FOLDER / "weights.safetensors")
    assert gap(weights, {key: expected.pop(key) for key in weights}) < 1e-5
    assert not expected


def test_today_writes_what_the_release_wrote(pools, tmp_path):
    def contents(checkpoint):
        state, index = (json.loads((checkpoint / name).read_text()) for name in ("state.json", "index.json"))
        return sorted(path.name for path in checkpoint.iterdir()), index, structure(without_newer_keys(state))

    pools.run(2, __name__, "run", "fsdp", {"directory": tmp_path, "stop_at": 4})
    assert contents(tmp_path / "checkpoint") == contents(FOLDER / "checkpoint")
    assert main(["diff", str(tmp_path), str(FOLDER)]) == 0
