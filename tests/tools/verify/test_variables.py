import copy

import pytest
import torch

from accel.tools.verify import variables
from accel.tools.verify.variables import AVERAGE, COUNTER, LIMIT, ScriptVariables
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
    assert variables._counters_in(script(tmp_path, LOOP)) == {
        "step": LIMIT,
        "self.bad": LIMIT,
        **dict.fromkeys(["tokens", "smoothed", "state['seen']"], COUNTER),
    }


class Holder:
    def __init__(self, shadow):
        self.shadow = shadow

    @property
    def trap(self):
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
        "gradients": [param.grad for param in model.parameters()],
    }
    found = eval(compile("look(acc)", "train.py", "eval"), {"look": ScriptVariables().look, "acc": acc, **held})
    assert {name: found[name][0] for name in held if name in found} == dict.fromkeys(
        ["module", "holder", "flat"], AVERAGE
    )
    assert found["module"][1][0] == pytest.approx(held["flat"].sum().item(), abs=1e-4)
