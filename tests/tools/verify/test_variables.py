import argparse
import copy

import pytest
import torch

from accel.tools.verify import counters
from accel.tools.verify.variables import AVERAGE, look
from tests.support.jobs import script
from tests.support.pool import on
from tests.support.toys import mlp

LOOP = """
    step = tokens = smoothed = 0
    while step < 10:
        total = 0
        for number, batch in enumerate(loader):
            total += loss
            number += 1
            step += 1
            tokens += len(batch)
            smoothed = 0.9 * smoothed + 0.1 * loss
            state["seen"] += 1
            self.bad += loss > best
            best = loss
            if self.bad > 3:
                sys.exit()
"""


def test_a_counter_is_what_no_loop_sets_back_and_a_limit_ends_one(tmp_path):
    found = counters.at(script(tmp_path, LOOP), 5)
    assert {name for name, counter in found.items() if counter.ends_loop} == {"step", "self.bad"}
    assert found.keys() == {"step", "self.bad", "tokens", "smoothed", "state['seen']"}
    assert counters.evaluate(found["step"].bound, {}) == 10
    assert counters.evaluate(found["state['seen']"].value, {"state": {"seen": torch.tensor(3)}}) == 3


@pytest.mark.parametrize(("test", "ends_loop"), [("acc.should_stop", True), ("step.index >= 9", False)])
def test_a_range_ends_its_loop_unless_a_count_does(tmp_path, test, ends_loop):
    file = script(tmp_path, f"for epoch in range(start, start + args.epochs):\n if {test}: break\nprint()")
    counter = counters.at(file, 2)["epoch"]
    assert counter.ends_loop == ends_loop
    assert counters.evaluate(counter.bound, {"start": 2, "args": argparse.Namespace(epochs=5)}) == 7
    assert counters.at(file, 3) == {}


class Holder:
    def __init__(self, shadow):
        self.shadow = shadow

    @property
    def trap(self):
        raise AssertionError("the script's code has run")


class Lazy(dict):
    def items(self):
        raise AssertionError("the script's code has run")


@on(1, backends=["cpu"])
def test_a_copy_of_the_weights_is_seen_in_any_container_and_the_runs_own_tensors_are_not(make):
    acc, model = make(), mlp()
    acc.set_up(model, optimizer := torch.optim.AdamW(model.parameters()))
    sum(param.sum() for param in model.parameters()).backward()
    optimizer.step()
    held = {
        "module": copy.deepcopy(model),
        "holder": Holder({name: param.detach().clone() for name, param in model.named_parameters()}),
        "flat": torch.nn.utils.parameters_to_vector(model.parameters()),
        "checkpoint": {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        "odd": [torch.eye(3).to_sparse_csr(), torch.nn.LazyLinear(2), torch.nested.nested_tensor([torch.ones(2)])],
        "table": Lazy(),
        "gradients": [param.grad for param in model.parameters()],
    }
    found = eval(compile("look(acc)", "train.py", "eval"), {"look": look, "acc": acc, **held})
    assert {name: found[name][0] for name in held if name in found} == dict.fromkeys(
        ["module", "holder", "flat"], AVERAGE
    )
    assert found["module"][1][0] == pytest.approx(held["flat"].sum().item(), abs=1e-4)
