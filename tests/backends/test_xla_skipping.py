"""On xla, an update is skipped inside its own graph, and the host learns of it later. Run by `make test-xla`."""

import copy
import dataclasses
import importlib.util
import logging.handlers
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import optim

from accel import AccelError, Step
from accel.optim import LAMB, decouple_weight_decay
from tests.backends.test_xla import count
from tests.support.pool import on
from tests.support.toys import feed, gap, mlp, near, samples, toy

pytestmark = [
    pytest.mark.xla,
    pytest.mark.skipif(not importlib.util.find_spec("torch_xla"), reason="needs torch_xla: make test-xla"),
]

# A run has a letter for each update: good, NaN, inf, or with a weight of zero.
RUNS = ["ngg", "zgnggzg", "ggnngizng", "gggn", "ggzz"]


def adamw(parameters):
    return optim.AdamW(parameters, lr=0.01, weight_decay=0.1)


class Run:
    """One model under accel, and a twin in plain PyTorch that is stepped only on the good updates."""

    def __init__(
        self, make, build=adamw, *, has_scheduler=False, weight_on_device=True, accumulation_steps=1, **config
    ):
        self.acc = make(accumulation_steps=accumulation_steps, clip_grad_norm=0.3, **config)
        self.model, self.plain = mlp(), mlp()
        self.optimizer, self.plain_optimizer = build(self.model.parameters()), build(self.plain.parameters())
        self.scheduler, self.plain_scheduler = (
            optim.lr_scheduler.ExponentialLR(optimizer, 0.8) if has_scheduler else None
            for optimizer in (self.optimizer, self.plain_optimizer)
        )
        self.acc.set_up(self.model, self.optimizer, self.scheduler)
        self.weight_on_device = weight_on_device
        self.steps, self.expected, self.index = [], [], 0

    def train(self, letters, after_micro_batch=lambda step: None):
        acc, window = self.acc, self.acc.config.accumulation_steps
        for letter in letters:
            x, y = (tensor[-4 * window * acc.world_size :] for tensor in samples(16 + len(self.steps)).tensors)
            for number in range(window):
                own = slice(4 * (number * acc.world_size + acc.rank), None)
                is_spoilt = number == 0 and acc.rank == acc.world_size - 1
                scale = {"n": math.nan, "i": math.inf}.get(letter, 1.0) if is_spoilt else 1.0
                weight = 0.0 if letter == "z" else 4.0
                inputs, labels, numbers = acc.to_device((x[own][:4], y[own][:4], torch.full((4,), scale)))
                loss = (F.cross_entropy(self.model(inputs), labels, reduction="none") * numbers).mean()
                on_device = acc.to_device(torch.full((4,), weight)).mean()
                acc.backward_step(loss, weight=on_device if self.weight_on_device else weight)
                self.steps.append(acc.optimizer_step())
                if self.scheduler:
                    self.scheduler.step()
                is_last = number == window - 1
                if is_last and letter == "g":
                    self.step_plainly(x, y)
                self.expected.append((is_last and letter == "g", is_last and letter != "g", self.index, 1.0))
                assert self.optimizer.param_groups[0]["lr"] == self.plain_optimizer.param_groups[0]["lr"]
                after_micro_batch(self.steps[-1])
        return self

    def step_plainly(self, x, y):
        self.plain_optimizer.zero_grad()
        F.cross_entropy(self.plain(x), y).backward()
        torch.nn.utils.clip_grad_norm_(self.plain.parameters(), 0.3)
        self.plain_optimizer.step()
        if self.plain_scheduler:
            self.plain_scheduler.step()
        self.index += 1

    def check_state(self, state):
        expected = self.plain_optimizer.state_dict()["state"]
        torch.testing.assert_close(state["state"], expected, check_device=False, atol=1e-6, rtol=1e-5)

    def check(self):
        self.check_state(self.optimizer.state_dict())
        assert gap(self.model, self.plain) < 1e-5
        assert [(step.updated, step.skipped, step.index, step.loss_scale) for step in self.steps] == self.expected


@pytest.mark.parametrize("accumulation_steps", [1, 2])
@on(1, 2, backends=["xla", "xla-spmd"])
def test_the_run_is_plain_pytorchs_whoever_reads_the_step(make, accumulation_steps):
    for letters in RUNS:
        for has_scheduler, is_read in [(False, False), (False, True), (True, False)]:
            run = Run(make, has_scheduler=has_scheduler, accumulation_steps=accumulation_steps)
            run.train(letters, bool if is_read and run.acc.is_main else id).check()
            run.acc.close()
    Run(make, weight_on_device=False, accumulation_steps=accumulation_steps).train("ggnzgzn").check()


OPTIMIZERS = {
    "SGD": lambda parameters: optim.SGD(parameters, lr=0.1),
    "SGD with momentum": lambda parameters: optim.SGD(parameters, lr=0.1, momentum=0.9, nesterov=True),
    "SGD with accel's decay": lambda parameters: decouple_weight_decay(optim.SGD(parameters, 0.1, weight_decay=0.1)),
    "Adam": lambda parameters: optim.Adam(parameters, lr=0.01, betas=(0.4, 0.9), weight_decay=0.1),
    "AdamW, not fused": lambda parameters: optim.AdamW(parameters, lr=0.01, fused=False),
    "AMSGrad": lambda parameters: optim.AdamW(parameters, lr=0.01, amsgrad=True, maximize=True),
    "RMSprop": lambda parameters: optim.RMSprop(parameters, lr=0.001, eps=0.01, momentum=0.5, centered=True),
    "LAMB": LAMB,
    **{name: getattr(optim, name) for name in ("Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta")},
}


def graphs():
    return count("UncachedCompile") + count("CachedCompile")


def reads():
    return count("TransferFromDeviceTime")


@pytest.mark.parametrize("name", OPTIMIZERS)
@on(1, backends=["xla"])
def test_each_known_optimizer_skips_in_one_graph_and_to_the_bit(make, name):
    run = Run(make, OPTIMIZERS[name]).train("ggg")
    before = [run.acc.state_dict(value) for value in (run.model, run.optimizer)]
    graphs_before = graphs()
    run.train("nzi")
    assert graphs() - graphs_before == 3
    torch.testing.assert_close(run.acc.state_dict(run.model), before[0], rtol=0, atol=0)
    torch.testing.assert_close(run.acc.state_dict(run.optimizer)["state"], before[1]["state"], rtol=0, atol=0)
    run.train("gg").check()


@on(1, backends=["xla"])
def test_an_unknown_optimizer_or_hook_is_not_called_for_a_skipped_update(make):
    class Counting(optim.SGD):
        def step(self):
            calls.append(self)
            super().step()

    def hooked(parameters):
        optimizer = adamw(parameters)
        optimizer.register_step_post_hook(lambda *_: calls.append(optimizer))
        return optimizer

    def wrapped(parameters):
        optimizer = adamw(parameters)
        own = optimizer.step
        optimizer.step = lambda: (calls.append(optimizer), own())
        return optimizer

    for build in (Counting, hooked, wrapped):
        calls = []
        run = Run(make, build).train("ggnzg")
        assert calls.count(run.optimizer) == 3
        run.check()


@on(1, backends=["xla", "xla-spmd"])
def test_an_update_is_one_graph_whose_verdict_is_read_after_the_next_backward(make):
    acc, model = make(clip_grad_norm=0.3), mlp()
    optimizer = adamw(model.parameters())
    acc.set_up(model, optimizer)
    x, y = acc.to_device(samples(8).tensors)

    def counts():
        return torch.tensor([graphs(), reads(), count("UncachedCompile")])

    def update(rate, weight):
        """The graphs, reads and compiles of the backward pass, and of the step."""
        optimizer.param_groups[0]["lr"], start = rate, counts()
        acc.backward_step(F.cross_entropy(model(x), y), weight=weight)
        middle = counts()
        step = acc.optimizer_step()
        return step, [(middle - start).tolist(), (counts() - middle).tolist()]

    for _ in range(3):
        step, _ = update(0.01, 8)
    assert step
    assert update(0.02, 8)[1] == [[0, 0, 0], [1, 0, 0]]
    for rate, weight in [(0.0, 1), (1.0, 3), (0.5, 8)]:
        step, counted = update(rate, weight)
        assert counted == [[0, 0, 0], [1, 1, 0]]  # the read is of the update before

    loss, start = F.cross_entropy(model(x), y), counts()  # a late read must not cut the graph that is being recorded
    assert step.loss is not None
    assert (counts() - start).tolist() == [0, 0, 0]
    assert (step.index, (counts() - start).tolist()) == (7, [0, 1, 0])
    acc.backward_step(loss)


@on(1, backends=["xla"])
def test_a_step_that_has_not_been_read_is_the_released_dataclass(make):
    acc = make()
    model, _ = toy(acc)

    def unread():
        (step,) = feed(acc, model, math.nan)
        return step, Step(False, True, 1, step.loss, step.grad_norm, 1.0)

    feed(acc, model, 1)
    for use in (repr, hash, bool, vars, lambda step: dataclasses.replace(step, loss_scale=2.0), copy.copy):
        step, expected = unread()
        assert use(step) == use(expected)
        assert type(step) is Step
    for use in (dataclasses.astuple, lambda step: dataclasses.astuple(pickle.loads(pickle.dumps(step)))):
        assert use(unread()[0])[:3] == (False, True, 1)
    step, expected = unread()
    assert isinstance(step, Step)
    assert expected == step
    with pytest.raises(dataclasses.FrozenInstanceError):
        unread()[0].index = 5


@on(1, backends=["xla"])
def test_whatever_takes_the_optimizers_state_sees_it_settled(make):
    run = Run(make).train("ggn")
    run.check_state(run.acc.state_dict(run.optimizer))
    run.check_state(copy.deepcopy(run.train("gn").optimizer).state_dict())
    run.train("gz").acc.close()
    assert [entry["step"] for entry in run.optimizer.state.values()] == [4] * 4
    assert not {"state_dict", "load_state_dict", "__getstate__"} & vars(run.optimizer).keys()


@on(1, backends=["xla"])
def test_state_that_the_script_sets_after_a_skipped_update_stays(make):
    run = Run(make).train("ggn")
    for optimizer in (run.optimizer, run.plain_optimizer):
        for state in optimizer.state.values():
            state["step"].zero_()
    run.train("gg").check()
    saved = copy.deepcopy(run.plain_optimizer.state_dict())
    run.train("gn")
    for optimizer in (run.optimizer, run.plain_optimizer):
        optimizer.load_state_dict(copy.deepcopy(saved))
    run.train("g").check()


@pytest.mark.parametrize("has_scheduler", [False, True])
@on(1, 2, backends=["xla"])
def test_a_save_right_after_a_skipped_update_resumes(make, has_scheduler, tmp_path):
    first = Run(make, has_scheduler=has_scheduler, max_skipped_steps=3).train("gggn")
    first.acc.save(tmp_path)
    first.acc.close()
    second = Run(make, has_scheduler=has_scheduler, max_skipped_steps=3).train("gn")  # whose verdict is unread
    second.acc.load(tmp_path)
    for name in ("plain", "plain_optimizer", "plain_scheduler", "steps", "expected", "index"):
        setattr(second, name, getattr(first, name))
    second.train("n")
    with pytest.raises(AccelError, match="3 updates in a row"):
        second.train("n")
    second.train("gg").check()


@on(1, 2, backends=["xla"])
def test_errors_come_from_the_update_that_causes_them(make):
    for config, letters, message in [
        ({"on_nonfinite": "raise"}, "ggzg", "Update 4 has an inf or NaN"),
        ({"max_skipped_steps": 3}, "ggnngnzn", "3 updates in a row"),
    ]:
        run = Run(make, **config).train(letters)
        with pytest.raises(AccelError, match=message):
            run.train("n")
        run.train("g").check()
        run.acc.close()


@on(1, backends=["xla"])
def test_each_skipped_update_is_logged_once_and_the_last_by_close(make):
    log = logging.handlers.BufferingHandler(100)
    log.setLevel(logging.WARNING)
    logging.getLogger("accel").addHandler(log)
    try:
        Run(make).train("ggngz").acc.close()
    finally:
        logging.getLogger("accel").removeHandler(log)
    assert [record.getMessage() for record in log.buffer] == [
        "accel: update 3 is skipped: its gradient has an inf or NaN, and the schedule waits",
        "accel: update 4 is skipped: its weight is 0, and the schedule waits",
    ]


@pytest.mark.parametrize("place", ["before backward", "before the step", "after the step", "every fourth"])
@on(1, backends=["xla"])
def test_a_scheduler_anywhere_in_the_loop_and_dropped_updates_go_as_on_cpu(make, place):
    def run(**config):
        acc, rates, steps = make(accumulation_steps=2, **config), [], []
        model, optimizer = toy(acc, momentum=0.5)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

        def reach(here):
            if here == place:
                scheduler.step()
                rates.append(scheduler.get_last_lr())

        nan = math.nan
        for number, x in enumerate([1, 2, 3, 4, nan, 5, 6, 7, 8, nan, None, 9, 1, nan, 2, "again", 3, 4, 5, 6, nan, 7]):
            reach("before backward")
            acc.backward_step(model(1 if x in (None, "again") else x))
            if x in (None, "again"):
                optimizer.zero_grad()
            if x == "again":
                feed(acc, model, 2)
                acc.backward_step(model(3))
            reach("before the step")
            steps.append(acc.optimizer_step())
            reach("after the step")
            reach("every fourth" if number % 4 == 3 else None)
        return model.w.item(), rates, [(step.updated, step.skipped, step.index) for step in steps]

    (weight, *rest), (expected_weight, *expected_rest) = run(), run(backend="cpu")
    assert (weight, rest) == (near(expected_weight), expected_rest)


@on(1, backends=["xla"])
def test_fused_adam_follows_parameter_groups_and_parameters_that_miss_a_step(make):
    def run(**config):
        acc, model = make(**config), mlp()
        groups = [{"params": model[0].parameters(), "lr": 0.03, "eps": 1e-3}, {"params": model[3].parameters()}]
        acc.set_up(model, adamw(groups))
        x, y = acc.to_device(samples(8).tensors)
        for number in range(6):
            model[0].bias.requires_grad_(number not in (0, 3))
            acc.backward_step(F.cross_entropy(model(x), y) * (math.nan if number == 4 else 2))
            acc.optimizer_step()
        return model

    assert gap(run(), run(backend="cpu", fused=False)) < 1e-6
