"""A load goes a piece at a time to where each tensor belongs, and still means what `load_state_dict` does."""

import shutil
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

from accel import AccelError
from accel.checkpoint import format, transfer, weights
from accel.comm import stream
from tests.support.pool import on
from tests.support.toys import gap, mlp


class Blending(nn.Linear):
    """Its loading needs the weights that it had before."""

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "offset"] = (state[prefix + "offset"] + self.offset) / 2
        super()._load_from_state_dict(state, prefix, *rest)


def odd_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(3, 7, 3), nn.Linear(40, 5), nn.Linear(40, 5), Blending(2, 1), nn.BatchNorm1d(3))
    model[0].to(memory_format=torch.channels_last)
    model[2].weight = model[1].weight
    model[3].register_buffer("offset", torch.randn(3))
    for name, dtype in (("flags", torch.bool), ("wide", torch.complex128), ("half_", torch.bfloat16)):
        model.register_buffer(name, (torch.randn(3, 11) > 0).to(dtype))
    model.register_buffer("nothing", torch.empty(0, 2))
    model.scale = nn.Parameter(torch.randn(()))
    return model


@on(1, 3, backends=["cpu", "fsdp"])
def test_pieces_of_any_size_load_as_plain_pytorch_does(make, tmp_path):
    acc = make()
    saved = odd_model(1).state_dict() | {"unknown": torch.ones(9)}
    saved["2.weight"] = saved["1.weight"].t().contiguous().double().t()
    if acc.is_main:
        torch.save(saved, tmp_path / "weights.pt")
    for piece in (1, 100, 2**20):
        plain, model = odd_model(0), odd_model(acc.rank)
        plain.load_state_dict(saved, strict=False)
        with mock.patch.object(stream, "PIECE_BYTES", piece):
            acc.set_up(model)
            torch.testing.assert_close(acc.state_dict(model), dict(odd_model(0).state_dict()), atol=0, rtol=0)
            assert acc.load_weights(model, tmp_path / "weights.pt", strict=False).unexpected_keys == ["unknown"]
        torch.testing.assert_close(acc.state_dict(model), dict(plain.state_dict()), atol=0, rtol=0)


@on(2, backends=["ddp", "fsdp"])
def test_a_failure_on_one_process_during_a_load_is_raised_on_all(make, tmp_path):
    acc, model = make(), mlp()
    acc.set_up(model, torch.optim.AdamW(model.parameters()))
    path = acc.save(tmp_path)
    for rank, owner, name in [
        (0, format._OpenFile, "read_into"),
        (1, transfer.Receiver, "_home"),
        (1, stream.Destination, "fill_from"),
        (1, weights, "compare"),
        (1, weights, "assign"),
    ]:
        for load in (acc.load, lambda path: acc.load_weights(model, path)):
            with (
                mock.patch.object(owner, name, side_effect=MemoryError("no room"))
                if acc.rank == rank
                else nullcontext(),
                mock.patch.object(stream, "PIECE_BYTES", 64),
                pytest.raises(MemoryError if acc.rank == rank else AccelError, match="no room"),
            ):
                load(path)

    def remove_and_compare(*arguments, compare=weights.compare, **options):
        if acc.is_main:
            shutil.rmtree(path)  # as another job's save may
        return compare(*arguments, **options)

    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
    with mock.patch.object(weights, "compare", remove_and_compare):
        acc.load(path)
    assert gap(model, mlp()) == 0
