"""Registered objects come back: to each process its own, and whenever they are registered."""

import json

import pytest
import safetensors.torch
import torch

import accel
from accel import AccelError
from accel.tensors import map_tensors
from tests.support.pool import on
from tests.support.toys import feed, forbid_warnings, told, toy


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def states_of(rank):
    large = torch.arange(2.0**15)
    states = {
        "same": {"table": large, "words": set("abcdefgh")},
        "small": {"seen": [torch.tensor(rank)] * (rank + 1)},
        "large": {"buffer": large.roll(min(rank, 1)), "count": 3},  # the same on ranks 1 and 2
    }
    return states | ({"second only": "here"} if rank == 1 else {})


def plain(states):
    return map_tensors(torch.Tensor.tolist, states)


@pytest.mark.parametrize("sharded", [False, True])
@on(2, 3, backends=["ddp", "fsdp"])
def test_each_process_gets_its_own_state_also_if_it_registers_late(make, tmp_path, sharded):
    forbid_warnings()
    acc = make()
    model, _ = toy(acc)
    for name, state in states_of(acc.rank).items():
        acc.register(name, Box(state))
    acc.register("shards", Box({"average": model.rows.detach() + 5, "rank": acc.rank}))
    path = acc.save(tmp_path, sharded=sharded)
    if sharded:
        names = json.loads((path / "index.json").read_text())["state.safetensors"]
    else:
        names = safetensors.torch.load_file(path / "state.safetensors")
    large = sorted(name for name in names if name.endswith(("table", "buffer")))
    assert large == ["rank-1/registered/large/buffer", "registered/large/buffer", "registered/same/table"]

    for order in ("register, load", "load, register", "load, save, load, register"):
        acc = make()
        model, _ = toy(acc)
        boxes = {name: Box() for name in states_of(acc.rank)} | {"shards": Box({"average": model.rows.detach() * 0})}
        for action in order.split(", "):
            if action == "register":
                for name, box in boxes.items():
                    acc.register(name, box)
            elif action == "load":
                acc.load(tmp_path)
            elif acc.is_main:
                with told("'large' is in the checkpoint that was loaded, and nothing is registered as that"):
                    acc.save(tmp_path, keep=1, sharded=sharded)
            else:
                acc.save(tmp_path, keep=1, sharded=sharded)
        shards = boxes.pop("shards").state
        assert plain({name: box.state for name, box in boxes.items()}) == plain(states_of(acc.rank))
        assert (shards["rank"], hasattr(shards["average"], "full_tensor")) == (acc.rank, acc.is_sharded)
        assert (shards["average"].full_tensor() if acc.is_sharded else shards["average"]).tolist() == [[5.0]] * 4


@pytest.mark.slow
@on(2, backends=["ddp-cuda"])
def test_states_on_the_device_are_told_apart(make, tmp_path):
    acc, rows = make(), torch.arange(2.0**15).view(2, -1)
    acc.register("own", own := Box(rows.roll(acc.rank, 0).to(acc.device)))
    acc.register("same", Box([rows.to(acc.device), torch.tensor(1.5).to(acc.device)]))
    state = json.loads((acc.save(tmp_path) / "state.json").read_text())
    acc.load(tmp_path)
    assert [name for name, *_ in state["registered_by_rank"]] == ["own"]
    assert torch.equal(own.state.cpu(), rows.roll(acc.rank, 0))


def save_differing(make, directory):
    acc = make()
    feed(acc, toy(acc)[0], 1)
    norm = torch.nn.BatchNorm1d(1)
    norm.running_mean += 1 + acc.rank
    acc.register("norm", norm)
    acc.register("buffer", Box([acc.rank]))
    acc.register("clock", Box([acc.rank]), per_process=False)
    acc.save(directory)


def test_states_that_differ_stop_a_resume_on_another_count(pools, tmp_path):
    pools.run(2, __name__, "save_differing", "cpu", {"directory": tmp_path})
    message = "'buffer' had a different state on each of the 2 processes .* per_process=False"
    with accel.get_accelerator("cpu") as acc:
        model, _ = toy(acc)
        acc.register("buffer", Box())
        with pytest.raises(AccelError, match=message):
            acc.load(tmp_path)
        assert model.w.item() == 0
    with accel.get_accelerator("cpu") as acc:
        toy(acc)
        acc.register("norm", norm := torch.nn.BatchNorm1d(1))
        acc.register("clock", clock := Box())
        acc.load(tmp_path)
        with pytest.raises(AccelError, match=message):
            acc.register("buffer", Box())
        acc.register("buffer", buffer := Box(), per_process=False)
    assert (norm.running_mean.item(), clock.state, buffer.state) == (1, [0], [0])
