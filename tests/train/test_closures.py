"""L-BFGS, SAM and schedule-free optimizers against plain PyTorch."""

import functools

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel import AccelError
from accel.runner import Checkpoint, Progress
from tests.support.pool import ALL_BACKENDS, BACKENDS, on
from tests.support.toys import forbid_warnings, gap, mlp, samples, told, weights_of
from tests.tools.record.runs import finding
from tests.train.towers import PAIRS, Towers

pytestmark = pytest.mark.torch_version
DATA = samples(27)  # updates of 12, 12 and 3


class SAM(torch.optim.Optimizer):
    """Sharpness-aware minimisation, with the methods and the habits of its common implementations."""

    def __init__(self, parameters, radius=0.1):
        super().__init__(parameters, {})
        self.radius, self.inner = radius, torch.optim.SGD(self.param_groups, 0.2, momentum=0.9)
        self.param_groups = self.inner.param_groups

    def moved(self):
        return [param for group in self.param_groups for param in group["params"] if param.grad is not None]

    @torch.no_grad()
    def first_step(self, zero_grad=False):
        scale = self.radius / torch.stack([param.grad.norm() for param in self.moved()]).norm()
        for weight in self.moved():
            self.state[weight]["start"] = weight.data.clone()
            weight.add_(weight.grad * scale.to(weight))
        if zero_grad:
            self.zero_grad()

    @torch.no_grad()
    def second_step(self, zero_grad=False):
        for param in self.moved():
            param.data = self.state[param]["start"]
        self.inner.step()
        if zero_grad:
            self.zero_grad()

    def step(self, closure=None):
        self.first_step(zero_grad=True)
        closure()
        self.second_step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.inner.param_groups = self.param_groups


def with_closure(optimizer, backward):
    def closure():
        optimizer.zero_grad()
        return backward()

    return optimizer.step(closure)


def sam_as_closure(optimizer, backward):
    backward()
    optimizer.step(backward)
    optimizer.zero_grad()


def sam_in_two_passes(optimizer, backward):
    backward()
    optimizer.first_step(zero_grad=True)
    backward()
    optimizer.second_step(zero_grad=True)


LBFGS = functools.partial(torch.optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")
RECIPES = {
    "L-BFGS": (LBFGS, with_closure),
    "Adam": (functools.partial(torch.optim.Adam, lr=0.05, eps=1e-3), with_closure),
    "SAM as a closure": (SAM, sam_as_closure),
    "SAM in two passes": (SAM, sam_in_two_passes),
}


def run(name, acc=None, *, clip=None, overflows_at=None, left_out=None, dtype=torch.float32, folder=None, epochs=1):
    """Returns the weights, and what `step` returned. `overflows_at` is an update and one of its passes."""
    build, update = RECIPES[name]
    model = mlp().to(dtype)
    optimizer, loader = build(model.parameters()), DataLoader(DATA, 12 // (acc.world_size if acc else 1))
    scheduler, returned = torch.optim.lr_scheduler.ExponentialLR(getattr(optimizer, "inner", optimizer), 0.5), []
    if acc:
        acc.set_up(model, optimizer, scheduler)
        loader = acc.set_up_loader(loader)
    if folder:
        acc.load(folder)

    def backward():
        passes.append(None)
        loss = F.cross_entropy(model(x.to(dtype)), y) * (torch.inf if (number, len(passes)) == overflows_at else 1)
        acc.backward_step(loss) if acc else loss.backward()
        if clip and not acc:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        return loss

    for _ in range(loader.epoch if acc else 0, epochs):
        for number, (x, y) in enumerate(loader):  # noqa: B007
            if number != left_out:
                passes = []
                returned.append(update(optimizer, backward))
                scheduler.step()
    if folder:
        acc.save(folder)
    return acc.state_dict(model) if acc else weights_of(model), [
        result.item() for result in returned if result is not None
    ]


@pytest.mark.parametrize("name", RECIPES)
@on(1, 2, 3, backends=[backend for backend in ALL_BACKENDS if backend != "xla-spmd"])
def test_the_plain_run(make, name):
    dtype = torch.float64 if name == "L-BFGS" else torch.float32  # a line search amplifies rounding
    expected = run(name, dtype=dtype)
    forbid_warnings()
    torch.testing.assert_close(run(name, make(), dtype=dtype), expected, atol=1e-5, rtol=0)
    assert gap(expected[0], mlp()) > 0.05


@pytest.mark.parametrize("name", ["SAM as a closure", "SAM in two passes"])
@on(2)
def test_clipping_a_loss_scale_and_the_record(make, name, tmp_path):
    with make(clip_grad_norm=0.2, record=tmp_path / "split") as acc:
        assert gap(run(name, acc)[0], run(name, clip=0.2)[0]) < 1e-6
    with make(precision="fp16", max_loss_scale=256) as half:
        assert gap(run(name, half)[0], run(name)[0]) < 2e-3
    if acc.is_main:
        with accel.get_accelerator("cpu", rank=0, world_size=1, clip_grad_norm=0.2, record=tmp_path / "alone") as lone:
            run(name, lone)
        found = finding(tmp_path / "split", tmp_path / "alone")
        assert (found["same"], found["updates_compared"]) == (True, 3), found


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RECIPES if name != "Adam"])
@on(2)
def test_an_overflow_in_any_pass_skips_the_update_and_a_resume_is_exact(make, name, tmp_path):
    for at in (1, 2):
        with make() as acc:
            got = run(name, acc, overflows_at=(1, at), dtype=torch.float64)
        assert gap(got[0], run(name, left_out=1, dtype=torch.float64)[0]) < 1e-9
    weights = {}
    for epochs, folder in [(2, "unbroken"), (1, "resumed"), (2, "resumed")]:
        with make() as acc:
            weights[folder] = run(name, acc, folder=tmp_path / folder, epochs=epochs)[0]
    assert gap(weights["resumed"], weights["unbroken"]) == 0


@on(2, backends=["cpu", "fsdp"])
def test_a_closure_that_clears_by_the_model_only_measures_or_raises(make):
    class Probing(torch.optim.SGD):
        def step(self, closure):
            losses.extend([closure(), closure(with_backward=False), closure()])
            super().step()
            return closure(with_backward=False)

    acc, model, losses = make(), mlp(), []
    _, optimizer, _ = acc.set_up(model, Probing(model.parameters(), 1))
    x, y = DATA[acc.rank : 4 : 2]

    def closure(with_backward=True):
        if len(losses) == 6 and not with_backward:
            raise KeyError
        loss = F.cross_entropy(model(x), y)
        if with_backward:
            model.zero_grad(set_to_none=False)
            acc.backward_step(loss)
        return loss.item()

    after, plain = optimizer.step(closure), mlp()
    (expected := F.cross_entropy(plain(DATA[:4][0]), DATA[:4][1])).backward()
    torch.optim.SGD(plain.parameters(), 1).step()
    assert losses == pytest.approx([expected.item()] * 3)
    assert after == pytest.approx(F.cross_entropy(plain(DATA[:4][0]), DATA[:4][1]).item())
    with pytest.raises(KeyError):  # once the weights have moved
        optimizer.step(closure)
    assert gap(acc.state_dict(model), plain) < 1e-6


@on(2, backends=["cpu"])
def test_what_cannot_work(make):
    for name, config, message in [
        ("L-BFGS", {"accumulation_steps": 2}, "cannot work with gradient accumulation"),
        ("Adam", {"global_batch_size": 24}, "until global_batch_size needs no accumulation"),
        ("SAM in two passes", {"accumulation_steps": 2}, r"first_step\(\) cannot work with gradient acc"),
        ("SAM as a closure", {"bitwise": True, "batches_per_update": 2}, "bitwise cannot work with SAM"),
        ("L-BFGS", {"shard_optimizer": True}, "shard_optimizer cannot work with LBFGS"),
    ]:
        with make(**config) as acc, pytest.raises(AccelError, match=message):
            run(name, acc)
    for action, message in [
        (lambda acc, optimizer, backward: (backward(), acc.optimizer_step()), "LBFGS needs a closure"),
        (lambda acc, optimizer, backward: optimizer.step(lambda: 1.0), r"Call loss\.backward"),
    ]:
        with make() as acc:
            model, optimizer, _ = acc.set_up(model := mlp(), LBFGS(model.parameters()))

            def backward(acc=acc, model=model):
                acc.backward_step(loss := model(DATA[:4][0]).square().mean())
                return loss

            with pytest.raises(AccelError, match=message):
                action(acc, optimizer, backward)
            assert gap(model, mlp()) == 0


@on(2, backends=BACKENDS)
def test_the_runner_switches_a_schedule_free_optimizer(make, tmp_path):
    schedulefree = pytest.importorskip("schedulefree")

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def build():
        return (model := mlp()), schedulefree.AdamWScheduleFree(model.parameters(), 0.05, eps=1e-3)

    (plain, optimizer), expected = build(), []
    for _ in range(2):
        optimizer.train()
        for batch in DataLoader(DATA, 12):
            optimizer.zero_grad()
            loss(plain, batch).backward()
            optimizer.step()
        optimizer.eval()
        expected.append(loss(plain, DATA[:]).item())
    for epochs in (1, 2):
        with make(global_batch_size=12) as acc:
            hooks = [Checkpoint(tmp_path, best="val_loss"), Progress(enabled=False)]
            runner = accel.Runner(acc, *build(), step=loss, hooks=hooks)
            history = runner.fit(DataLoader(DATA, 3), DataLoader(DATA, 5), epochs=epochs)
            weights = acc.state_dict(runner.model)
    assert [row["val_loss"] for row in history] == pytest.approx(expected, rel=1e-5)
    assert gap(weights, plain) < 1e-5
    best = safetensors.torch.load_file(tmp_path / "best" / "model.safetensors")
    assert gap({name: best[name] for name in weights}, weights) == 0
    with make(backend="cpu", shard_optimizer=True) as acc, pytest.raises(AccelError, match="only its own part"):
        acc.set_up(*build())
    with make(precision="fp16-true") as acc, told("eval"):
        acc.set_up(*build())


@pytest.mark.parametrize("name", ["L-BFGS", "SAM in two passes"])
@on(2)
def test_one_process_may_skip_its_batch_in_every_pass(make, name):
    (build, update), acc, model, plain = RECIPES[name], make(), mlp().double(), mlp().double()
    _, optimizer, _ = acc.set_up(model, build(model.parameters()))
    x, y = DATA[:6][0].double(), DATA[:6][1]

    def plain_backward():
        (loss := F.cross_entropy(plain(x), y)).backward()
        return loss

    update(optimizer, lambda: acc.skip_batch() if acc.rank else acc.backward_step(F.cross_entropy(model(x), y)))
    update(build(plain.parameters()), plain_backward)
    assert gap(acc.state_dict(model), plain) < 1e-6 < gap(mlp(), plain)


@on(1, 2, backends=["cpu", "fsdp"])
def test_a_closure_with_a_joint_loss(make):
    acc, model, plain = make(), Towers().double(), Towers().double()
    _, optimizer, _ = acc.set_up(model, LBFGS(model.parameters()))
    pair = [batch.double() for batch in PAIRS[:12]]

    def plain_backward():
        (loss := plain.loss(*plain(*pair))).backward()
        return loss

    own = [module.chunk(acc.world_size)[acc.rank] for module in pair]
    with_closure(optimizer, lambda: acc.backward_joint(model.embed, own, model.loss))
    with_closure(LBFGS(plain.parameters()), plain_backward)
    assert gap(acc.state_dict(model), plain) < 1e-5 < gap(Towers(), plain)


def test_an_optimizer_that_the_runner_cannot_step_is_named():
    with accel.get_accelerator("cpu") as acc:
        model = mlp()
        with pytest.raises(AccelError, match="one pass for each batch, and SAM needs two"):
            accel.Runner(acc, model, SAM(model.parameters()), step=print)
