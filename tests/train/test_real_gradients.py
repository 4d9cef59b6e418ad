"""The script's own loop, unchanged, gives what one plain process does on the global batch."""

import copy
import functools
import io
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import LBFGS, SGD, AdamW
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import accel
from accel import AccelError
from tests.support.pool import ALL_BACKENDS, REPLICATED, on
from tests.support.toys import Toy, forbid_warnings, gap, mlp, near, samples, toy

pytestmark = pytest.mark.torch_version
DATA, GLOBAL_BATCH = samples(19), 8  # the last update has a short batch, and on two processes a filler
PER_PROCESS = [backend for backend in ALL_BACKENDS if backend != "xla-spmd"]


def loss_of(run, x, y):
    return F.cross_entropy(run.model(x), y)


def with_gradients(model):
    return [param for param in model.parameters() if param.grad is not None]


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu().clone()


def usual(run, x, y):
    loss_of(run, x, y).backward()
    nn.utils.clip_grad_norm_(run.model.parameters(), 0.3)
    run.optimizer.step()
    run.model.zero_grad()


def clipping_by_value(run, x, y):
    run.optimizer.zero_grad()
    loss_of(run, x, y).backward()
    for param in with_gradients(run.model):
        param.grad.data.clamp_(-0.02, 0.02)
    run.optimizer.step()


def reading(run, x, y):
    run.optimizer.zero_grad()
    loss_of(run, x, y).backward()
    run.seen += [param.grad.norm().item() for param in with_gradients(run.model)]
    run.optimizer.step()
    run.seen += [whole(param.grad).sum().item() for param in with_gradients(run.model)]


def by_hand(run, x, y):
    loss_of(run, x, y).backward()
    for param in with_gradients(run.model):
        param.data -= 0.3 * param.grad
    run.model.zero_grad()


def by_hand_with_zeros(run, x, y):
    loss_of(run, x, y).backward()
    with torch.no_grad():
        for param in with_gradients(run.model):
            param -= 0.3 * param.grad
            param.grad.zero_()


def two_losses(run, x, y):
    run.optimizer.zero_grad()
    loss_of(run, x, y).backward()
    torch.autograd.backward([loss_of(run, -x, y) / 2])
    nn.utils.clip_grad_norm_(run.model.parameters(), 0.3)
    run.optimizer.step()


def two_steps(run, x, y):
    loss_of(run, x, y).backward()
    run.optimizer.step()
    run.optimizer.step()
    run.optimizer.zero_grad()


def zeros_for_an_unused_layer(run, x, y):
    run.optimizer.zero_grad(set_to_none=False)
    (run.model[:2](x).square().mean() if run.epoch else loss_of(run, x, y)).backward()
    run.optimizer.step()


def scaled(run, x, y):
    run.optimizer.zero_grad()
    overflows = run.epoch == 0 and bool((x[:, 0] == DATA.tensors[0][9, 0]).any())
    run.scaler.scale(loss_of(run, x, y) * (float("inf") if overflows else 1)).backward()
    run.scaler.unscale_(run.optimizer)
    nn.utils.clip_grad_norm_(run.model.parameters(), 0.3)
    run.scaler.step(run.optimizer)
    run.scaler.update()


def reentrant(run, x, y):
    logits = checkpoint(run.model, x.requires_grad_(), use_reentrant=True)
    F.cross_entropy(logits, y).backward()
    run.optimizer.step()
    run.optimizer.zero_grad()


def attacking(run, x, y):
    x = x.clone().requires_grad_()
    loss_of(run, x, y).backward(inputs=[x])
    usual(run, x.detach() + 0.1 * x.grad.sign(), y)


def attacking_with_an_optimizer(run, x, y):
    attacker = SGD([delta := torch.zeros_like(x, requires_grad=True)], 5)
    for _ in range(2):
        attacker.zero_grad()
        (-loss_of(run, x + delta, y)).backward()
        attacker.step()
    run.model.zero_grad()
    usual(run, x + delta.detach(), y)


def clipping_by_value_with_torch(run, x, y):
    loss_of(run, x, y).backward()
    nn.utils.clip_grad_value_(run.model.parameters(), 0.02)
    run.optimizer.step()
    run.optimizer.zero_grad()


def replacing(run, x, y):
    loss_of(run, x, y).backward()
    for param in with_gradients(run.model):
        param.grad = param.grad / 2
    run.optimizer.step()
    for param in with_gradients(run.model):
        param.grad = torch.zeros_like(param)


def in_two_parts(run, x, y):
    hidden = run.model[:2](x)
    cut = hidden.detach().requires_grad_()
    F.cross_entropy(run.model[2:](cut), y).backward()
    hidden.backward(cut.grad)
    run.optimizer.step()
    run.optimizer.zero_grad()


def under_a_default_device(run, x, y):
    with torch.device(x.device):
        torch.autograd.backward(loss_of(run, x, y))
    run.optimizer.step()
    run.optimizer.zero_grad()


def combining_two_tasks(run, x, y):
    kept = []
    for sign in (1, -1):
        loss_of(run, sign * x, y).backward()
        kept.append([param.grad for param in run.model.parameters()])
        run.optimizer.zero_grad()
    for param, first, second in zip(run.model.parameters(), *kept, strict=True):
        param.grad = first - second / 2
    run.optimizer.step()
    run.optimizer.zero_grad()


def stepping_in_hooks(run, x, y):
    if not hasattr(run, "hooks"):
        optimizers = {param: SGD([param], 0.2) for param in run.model.parameters()}

        def step(param):
            optimizers[param].step()
            optimizers[param].zero_grad()

        run.hooks = [param.register_post_accumulate_grad_hook(step) for param in optimizers]
    loss_of(run, x, y).backward()


def two_passes(run, x, y):
    loss_of(run, x, y).backward()
    with torch.no_grad():
        moves = {param: 0.5 * param.grad for param in run.model.parameters()}
        for param, move in moves.items():
            param += move
    run.optimizer.zero_grad()
    loss_of(run, x, y).backward()
    with torch.no_grad():
        for param, move in moves.items():
            param -= move
    run.optimizer.step()
    run.optimizer.zero_grad()


def train(body, acc=None, batch_size=GLOBAL_BATCH, *, optimizer=None, is_set_up=True, model=None):
    model = model or mlp()
    optimizer = (optimizer or functools.partial(SGD, lr=0.2, momentum=0.5, weight_decay=0.1))(model.parameters())
    run = SimpleNamespace(model=model, optimizer=optimizer, seen=[], scaler=torch.amp.GradScaler("cpu"), acc=acc)
    loader = DataLoader(DATA, batch_size)
    if acc:
        acc.set_up(model, optimizer if is_set_up else None)
        loader = acc.set_up_loader(loader)
    for run.epoch in range(2):
        for x, y in loader:
            body(run, x, y)
    return run


def assert_same(make, body, accumulations=(1, 2), config=None, tolerance=1e-6, **options):
    forbid_warnings()
    plain = train(body, **copy.deepcopy(options))
    for accumulation in accumulations:
        with make(global_batch_size=GLOBAL_BATCH, **config or {}) as acc:
            run = train(body, acc, GLOBAL_BATCH // acc.world_size // accumulation, **copy.deepcopy(options))
            assert gap(run.model, plain.model) < tolerance, (body.__name__, accumulation)
            assert run.seen == pytest.approx(plain.seen, abs=10 * tolerance), (body.__name__, accumulation)
            assert run.scaler.get_scale() == plain.scaler.get_scale()


@pytest.mark.parametrize(
    "body", [usual, clipping_by_value, reading, two_losses, two_steps, zeros_for_an_unused_layer, attacking]
)
@on(1, 2, backends=PER_PROCESS)
def test_a_loop(make, body):
    assert_same(make, body)


@on(2, backends=["cpu", "ddp"])
def test_a_cast_between_the_first_forward_and_its_backward(make):
    def body(run, x, y):
        loss = loss_of(run, x.to(run.model[0].weight.dtype), y)
        run.model.double()
        loss.backward()
        run.optimizer.step()
        run.optimizer.zero_grad()

    assert_same(make, body, accumulations=[1])


@on(1, 2)
def test_a_step_on_gradients_that_the_script_has_turned_into_zeros(make):
    def body(run, x, y):
        loss_of(run, x, y).backward()
        if run.epoch:
            run.optimizer.zero_grad(set_to_none=False)
        run.optimizer.step()
        run.optimizer.zero_grad()

    assert_same(make, body, accumulations=[1])


@pytest.mark.parametrize("config", [{"bitwise": True}, {"shard_optimizer": True}], ids=str)
@on(2, backends=["cpu", "ddp"])
def test_loops_with_other_engines(make, config):
    for body in (usual, reading, two_losses, scaled):
        assert_same(make, body, config=config)


@on(1, 2, backends=["cpu"])
def test_a_second_loss_that_begins_late_under_bitwise(make):
    def body(run, x, y):
        if run.epoch:
            with run.acc.no_sync() if run.acc and has_no_sync else nullcontext():
                loss_of(run, -x, y).backward()
        usual(run, x, y)

    has_no_sync = True
    assert_same(make, body, config={"bitwise": True})
    has_no_sync = False
    with pytest.raises(AccelError, match=r"under acc\.no_sync"):
        assert_same(make, body, config={"bitwise": True})


@on(2, backends=["fsdp"])
def test_a_loop_with_bitwise_on_shards(make):
    assert_same(make, usual, config={"bitwise": True})


@pytest.mark.parametrize("config", [{"precision": "fp16"}, {"precision": "fp16-true"}, {"opt_level": "O2"}], ids=str)
@on(1, 2, backends=["cpu", "apex", "fsdp"])
def test_loops_under_a_loss_scale(make, config):
    optimizer = functools.partial(AdamW, lr=0.01, eps=1e-2)
    for body in (usual, reading, two_losses):
        assert_same(make, body, config=config | {"loss_scale": 512}, tolerance=3e-3, optimizer=optimizer)


@pytest.mark.parametrize("body", [by_hand, by_hand_with_zeros])
@pytest.mark.parametrize("is_set_up", [False, True])
@on(1, 2)
def test_an_update_by_hand(make, body, is_set_up):
    assert_same(make, body, is_set_up=is_set_up)


@on(1, 2, backends=["cpu"])
def test_an_update_by_hand_outlives_overflows(make):
    acc, model = make(precision="fp16"), Toy()
    acc.set_up(model)
    for x in (1, float("inf"), 2):
        model(x / 100).backward()
        model.rows.data -= model.rows.grad
        model.zero_grad()
    assert model.w.item() == near(-0.03)


@pytest.mark.parametrize("fused", [None, True])
@on(1, 2)
def test_a_grad_scaler(make, fused):
    assert_same(make, scaled, optimizer=functools.partial(SGD, lr=0.2, fused=fused))


@on(1, 2, backends=["cpu"])
def test_a_grad_scaler_keeps_a_losss_weight_its_value_and_the_schedule(make):
    labels = torch.tensor([[0, -100], [1, 2], [-100, 1], [2, 0]])

    def run(acc, batch_size):
        model, scaler, x = mlp(), torch.amp.GradScaler("cpu"), DATA.tensors[0][:8].view(4, 2, 6)
        optimizer = SGD(model.parameters(), 1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        loader = DataLoader(list(zip(x, labels, strict=True)), batch_size)
        if acc:
            acc.set_up(model, optimizer, scheduler)
            loader = acc.set_up_loader(loader)
        for factor in (1, float("inf"), 1):
            for x, y in loader:
                with torch.autocast("cpu", torch.bfloat16):
                    logits = model(x).flatten(0, 1)
                scaler.scale(F.cross_entropy(logits.float(), y.flatten()) * factor).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                scheduler.step()
        return model, scheduler.get_last_lr()

    (model, rate), (plain, plain_rate) = run(make(global_batch_size=4), 1), run(None, 4)
    assert (gap(model, plain) < 5e-3, rate) == (True, plain_rate)


@on(1, 2, backends=REPLICATED)
def test_a_model_that_is_wholly_inside_a_reentrant_checkpoint(make):
    assert_same(make, reentrant)


@on(1, 2)
def test_rarer_loops(make):
    for body in (clipping_by_value_with_torch, replacing, in_two_parts, under_a_default_device):
        assert_same(make, body)
    assert_same(make, combining_two_tasks, accumulations=[1])


@on(1, 2, backends=REPLICATED)
def test_a_step_inside_a_hook(make):
    assert_same(make, stepping_in_hooks, is_set_up=False)


@on(2)
def test_a_parameter_that_joins_the_optimizer_later(make):
    def body(run, x, y):
        if run.epoch and len(run.optimizer.param_groups) == 1:
            run.optimizer.add_param_group({"params": run.model[0].parameters()})
        usual(run, x, y)

    assert_same(make, body, optimizer=lambda parameters: SGD(list(parameters)[2:], 0.2))


@on(1, 2)
def test_two_optimizers_under_a_scaler_and_the_configs_clipping(make):
    acc, first, second, scaler = make(clip_grad_norm=1), Toy(), Toy(), torch.amp.GradScaler("cpu")
    optimizers = [SGD(model.parameters(), 1) for model in (first, second)]
    acc.set_up([first, second], optimizers)
    scaler.scale(first(3) + second(4)).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    assert (first.w.item(), second.w.item()) == near((-0.6, -0.8))


@on(1, 2)
def test_an_optimizer_that_is_stepped_less_often_keeps_its_gradients(make):
    acc, first, second = make(), Toy(), Toy()
    optimizers = [SGD(model.parameters(), 1) for model in (first, second)]
    acc.set_up([first, second], optimizers)
    for x in (1, 2, 3, 4):
        (first(x) + second(x)).backward()
        for optimizer in optimizers[: 2 - x % 2]:
            optimizer.step()
            optimizer.zero_grad()
    assert (first.w.item(), second.w.item()) == near((-10, -10))


@on(1)
def test_a_resume_keeps_the_scripts_scale(make, tmp_path):
    scales = []
    for x in (float("inf"), 1):
        acc, scaler = make(), torch.amp.GradScaler("cpu")
        model, optimizer = toy(acc)
        acc.load(tmp_path)
        scaler.scale(model(x)).backward()
        scaler.step(optimizer)
        scaler.update()
        acc.save(tmp_path)
        scales.append(scaler.get_scale())
    assert (scales, model.w.item()) == ([2**15, 2**15], -1)


@on(1)
def test_lines_that_would_have_missed_the_gradients(make):
    def under_no_sync(acc, model, optimizer):
        with acc.no_sync():
            model(1).backward(), optimizer.step(), model(1).backward(), optimizer.step()

    def flushing_scaled_gradients(acc, model, optimizer):
        torch.amp.GradScaler("cpu").scale(model(1)).backward()
        acc.flush()

    def perturbing_between_passes(acc, model, optimizer):
        for _ in range(2):
            model(1).backward()
            for param in with_gradients(model):
                param.data += param.grad
            model(1).backward()
            model(1).backward()
            optimizer.step()

    def never_ending_a_micro_batch(acc, model, optimizer):
        for _ in range(20):
            model(1).backward()
            model.zero_grad()

    for script, message in [
        (under_no_sync, "outside that block"),
        (flushing_scaled_gradients, "GradScaler to unscale"),
        (perturbing_between_passes, "weights were edited between"),
        (never_ending_a_micro_batch, "this script has neither"),
        (lambda acc, model, _: (model.rows * 2).backward(torch.ones(4, 1)), "a sum or a mean"),
    ]:
        acc = make(accumulation_steps=2)
        with pytest.raises(AccelError, match=message):
            script(acc, *toy(acc))
    with pytest.raises(AccelError, match="Call set_up_loader"):
        F.cross_entropy(toy(make(global_batch_size=4))[0](1).expand(1, 2), torch.zeros(1).long()).backward()


@on(1, 2)
def test_optimizers_that_are_not_set_up(make):
    assert_same(make, usual, is_set_up=False)
    assert_same(make, two_passes, accumulations=[1], is_set_up=False)
    assert_same(make, two_passes, accumulations=[1])

    def with_another(run, x, y):
        if run.epoch and type(run.optimizer) is SGD:
            run.optimizer = AdamW(run.model.parameters(), 0.01, eps=1e-2)
        usual(run, x, y)

    assert_same(make, with_another)


@on(1, 2, backends=REPLICATED)
def test_an_attack_with_an_optimizer_of_its_own(make):
    assert_same(make, attacking_with_an_optimizer, accumulations=[1])


@on(1, 2, backends=["cpu"])
def test_closures(make):
    def body(run, x, y):
        def closure():
            if run.epoch:  # in the first, the gradients add up
                run.optimizer.zero_grad()
            (loss := loss_of(run, x, y)).backward()
            return loss

        run.optimizer.zero_grad()
        run.seen.append(run.optimizer.step(closure).item())

    lbfgs = functools.partial(LBFGS, lr=0.1, max_iter=3)
    assert_same(make, body, accumulations=[1], optimizer=lbfgs, tolerance=1e-4)

    def clearing(run, x, y):
        run.epoch = 1
        body(run, x, y)

    assert_same(make, clearing, accumulations=[1], optimizer=lbfgs, tolerance=1e-4, is_set_up=False)


@on(1)
def test_what_cannot_be_held_back_inside_a_window(make):
    acc, model = make(accumulation_steps=2), Toy()
    acc.set_up(model)
    optimizer = SGD(model.parameters(), 1)
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model(1).backward()
    with pytest.raises(AccelError, match=r"SGD has not been set up.*its scheduler"):
        optimizer.step()


@on(1, 2)
def test_parameters_that_no_optimizer_holds_have_their_gradients_too(make):
    def head_only(parameters):
        return SGD(list(parameters)[2:], 0.2)

    def body(run, x, y):
        run.model.zero_grad()
        loss_of(run, x, y).backward()
        nn.utils.clip_grad_norm_(run.model.parameters(), 0.3)
        run.optimizer.step()

    assert_same(make, body, optimizer=head_only)


@on(1, 2, backends=REPLICATED)
def test_hooks_see_the_final_gradient(make):
    def body(run, x, y):
        if not run.seen:
            run.seen.append(0)
            run.model[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01) / 2)
            run.model[3].bias.register_post_accumulate_grad_hook(lambda p: run.seen.append(p.grad.norm().item()))
        losses(run, x, y)

    losses = usual
    assert_same(make, body)
    assert_same(make, body, config={"precision": "fp16", "loss_scale": 512}, tolerance=3e-3)
    losses = two_losses
    assert_same(make, body, accumulations=[1])


@pytest.mark.parametrize("config", [{}, {"precision": "fp16", "loss_scale": 64}], ids=str)
@on(1, 2)
def test_an_inputs_gradient_is_that_of_the_global_loss(make, config):
    acc, model = make(**config), Toy(3)
    acc.set_up(model, SGD(model.parameters(), 0))
    for weight in (1, 5 + 2 * acc.rank):
        x = torch.ones(1, requires_grad=True)
        acc.backward_step(model(x), weight=weight)
        assert x.grad.item() == near(3 * weight / acc.reduce(weight, "sum"))
        acc.optimizer_step()


@pytest.mark.parametrize("has_no_sync", [False, True])
@on(1, 2, backends=PER_PROCESS)
def test_the_scripts_own_accumulation(make, has_no_sync):
    def body(run, x, y):
        run.calls = getattr(run, "calls", 0) + 1
        is_last = run.calls % 3 == 0
        if run.acc and has_no_sync and not is_last:
            with run.acc.no_sync():
                (loss_of(run, x, y) / 3).backward()
            assert not with_gradients(run.model)
        else:
            (loss_of(run, x, y) / 3).backward()
        if is_last or not has_no_sync:
            run.seen.append(run.model[0].weight.grad.norm().item())
        if is_last:
            run.optimizer.step()
            run.optimizer.zero_grad()

    acc, plain = make(), train(body)
    run = train(body, acc, GLOBAL_BATCH // acc.world_size)
    assert (gap(run.model, plain.model) < 1e-6, run.seen) == (True, near(plain.seen))


@on(2, backends=REPLICATED)
def test_no_sync_sends_nothing(make):
    acc = make()
    model, optimizer = toy(acc)
    for _ in range(3):
        model(1).backward()
        optimizer.step()
    with torch.profiler.profile() as profile, mock.patch.object(acc._comm, "transport") as transport, acc.no_sync():
        model(2 + 2 * acc.rank).backward()
    assert (transport.mock_calls, [event.name for event in profile.events() if "c10d" in event.name]) == ([], [])
    model(1).backward()
    assert model.grad == near(4)


def gan(acc, batch_size):
    generator, critic = mlp(), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizers = [SGD(model.parameters(), 0.3, 0.5) for model in (critic, generator)]
    loader = DataLoader(DATA, batch_size)
    if acc:
        acc.set_up(critic, optimizers[0]), acc.set_up(generator, optimizers[1])
        loader = acc.set_up_loader(loader)
    for x, _ in loader:
        critic.zero_grad()
        F.softplus(-critic(x[:, :3])).mean().backward()
        fake = generator(x)
        F.softplus(critic(fake.detach())).mean().backward()
        optimizers[0].step()
        generator.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        optimizers[1].step()
    return nn.ModuleList([generator, critic])


@on(1, 2)
def test_a_gan(make, tmp_path):
    forbid_warnings()
    acc = make(global_batch_size=8)
    models = gan(acc, 8 // acc.world_size)
    acc.flush()
    assert gap(models, gan(None, 8)) < 1e-6
    acc.save(tmp_path)  # though the critic has the generator's last gradients
    with pytest.raises(AccelError, match="would depend on the split"):
        gan(make(global_batch_size=8), 2)


@on(1, 2)
def test_one_loss_for_two_groups(make):
    acc = make(accumulation_steps=2)
    (first, first_optimizer), (second, second_optimizer) = toy(acc), toy(acc)
    for x in (1, 3, 5, 7):
        (first(x) + second(2 * x)).backward()
        for optimizer in (first_optimizer, second_optimizer):
            optimizer.step()
            optimizer.zero_grad()
    assert (first.w.item(), second.w.item()) == near((-8, -16))


@on(1, 2, backends=PER_PROCESS)
def test_only_the_optimizer_that_is_called_steps_and_gets_its_arguments(make):
    class Sized(SGD):
        def step(self, bs):
            self.param_groups[0]["lr"] = 1 / bs
            super().step()
            return bs

    acc, first, second = make(accumulation_steps=2), Toy(), Toy()
    optimizers = [Sized(first.parameters()), SGD(second.parameters(), 1)]
    acc.set_up([first, second], optimizers)
    for number, x in enumerate((1, 3, 5, 7)):
        (first(x) + second(x)).backward()
        assert optimizers[0].step(bs=2) == (2 if number % 2 else None)
        if number > 1:
            optimizers[1].step()
        second.zero_grad()
    assert (first.w.item(), second.w.item()) == near((-4, -6))


@on(1, 2, backends=REPLICATED)
def test_a_gradient_is_an_ordinary_tensor(make):
    acc = make(precision="fp16", loss_scale=4)
    model, optimizer = toy(acc)
    for _ in range(2):
        model(1 + 2 * acc.rank).backward()
        torch.save(model.rows.grad, file := io.BytesIO())
        optimizer.step()
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert (type(model.rows.grad), loaded.tolist()) == (torch.Tensor, [[acc.world_size / 2]] * 4)


@on(1, 2, backends=["cpu"])
def test_create_graph(make):
    acc, model = make(), Toy(3)
    acc.set_up(model, SGD(model.parameters()))
    if acc.world_size > 1:
        with pytest.raises(AccelError, match="create_graph=True needs one process"):
            acc.backward_step(model(1) ** 2, create_graph=True)
        return
    with pytest.warns(UserWarning, match="create_graph"):  # torch's own
        acc.backward_step(model(1) ** 2, create_graph=True, weight=7)
    [curvature] = torch.autograd.grad(model.rows.grad.sum(), model.rows)
    assert (model.grad, curvature.tolist()) == (near(6), [[2]] * 4)


@on(2)
def test_a_gradient_that_is_one_processs_own(make):
    acc, model = make(), Toy(3)
    _, optimizer, _ = acc.set_up(model, SGD(model.parameters(), 1))
    x = torch.ones(1, requires_grad=True)
    if acc.is_main:
        model(x).backward(inputs=[x])
    acc.barrier()
    for batch in acc.set_up_loader([torch.ones(1)], train=False):
        model(x * batch).backward()
    model.zero_grad()
    model(1).backward()
    optimizer.step()
    assert (model.w.item(), x.grad and x.grad.item()) == (near(2), 6 if acc.is_main else None)
    with pytest.raises(AccelError, match=r"backward\(inputs=\.\.\.\)"):
        model(x).backward() if acc.is_main else acc.barrier()


@on(1, 2, backends=["cpu"])
def test_gradients_that_the_script_assigns(make):
    acc = make()
    model, optimizer = toy(acc)
    [model.rows.grad] = torch.autograd.grad(model(2), model.rows)
    if acc.world_size > 1:
        with pytest.raises(AccelError, match="not summed over the processes"):
            optimizer.step()
    else:
        optimizer.step()
        assert model.w.item() == near(-2)


@on(2, backends=["cpu", "ddp"])
def test_edits_that_would_differ_between_processes_or_splits(make):
    acc = make()
    model, optimizer = toy(acc)
    for x in acc.set_up_loader(DataLoader(torch.ones(2))):
        if acc.is_main:
            model(x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        with pytest.raises(AccelError, match="edited on some processes before they were final"):
            optimizer.step()
    assert model.w.item() == 0

    acc = make(accumulation_steps=2)
    model, optimizer = toy(acc)
    model(1).backward(), optimizer.step(), model(1).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    with pytest.raises(AccelError, match="edited between two backward passes"):
        model(1).backward()


@on(2)
def test_a_process_that_skips_its_batch_clips_as_the_others_do(make):
    acc = make()
    model, optimizer = toy(acc)
    for turn in range(3):
        if turn and acc.rank:
            acc.skip_batch()
        else:
            model(1).backward(), model(3).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 2)
        optimizer.step()
    assert model.w.item() == pytest.approx(-6, rel=1e-5)


@on(2, backends=REPLICATED)
def test_rows_that_are_added_just_after_set_up_are_rank_0s(make):
    acc = make()
    model, optimizer = toy(acc)
    model.rows.data = torch.cat([model.rows.data, torch.full((2, 1), 5.0 + acc.rank)])
    model(1).backward()
    optimizer.step()
    assert model.rows.flatten().tolist() == [-0.5] * 4 + [5] * 2


def test_torch_is_left_as_it_was():
    def wrapped():
        return torch.autograd.backward, torch.amp.GradScaler.step

    with mock.patch("accel.train.wrappers._open", []), mock.patch("accel.train.wrappers._installed", ExitStack()):
        before = wrapped()
        with accel.get_accelerator("cpu", accumulation_steps=2) as acc:
            model, _ = toy(acc)
            (stranger := Toy())(2).backward()
            assert (wrapped() != before, stranger.grad) == (True, 2)
        model(3).backward()
        assert (wrapped(), model.grad, "zero_grad" in vars(model)) == (before, 3, False)
