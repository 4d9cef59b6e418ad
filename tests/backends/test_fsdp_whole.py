"""Lines that need the whole of a sharded tensor: other optimizers, moving averages, and ops that DTensor lacks."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.optim import swa_utils

from accel import AccelError
from tests.backends.test_fsdp import Net, on_two
from tests.support.toys import gap, samples

pytestmark = pytest.mark.torch_version

X = samples(8).tensors[0]
PLAIN = torch.arange(21.0).view(3, 7)


def fit(acc, model, optimizer, updates=3, after=lambda: None):
    """Every process has the same batch, so the gradients are plain PyTorch's to the last bit. `acc` may be None."""
    for _ in range(updates):
        (acc.backward_step if acc else torch.Tensor.backward)(model(X).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        after()


def with_sgd(acc, model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    if acc:
        acc.set_up(model, optimizer)
    return model, optimizer


class Lookahead(torch.optim.Optimizer):
    """Like most wrappers, it skips Optimizer.__init__, and keeps its state in the optimizer that it wraps."""

    def __init__(self, parameters):
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}
        self.inner = torch.optim.SGD(parameters, lr=0.05, momentum=0.9)
        self.param_groups, self.defaults, self.state = self.inner.param_groups, self.inner.defaults, defaultdict(dict)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for param in self.param_groups[0]["params"]:
            param.copy_(self.inner.state[param].setdefault("slow", param.clone()).lerp_(param, 0.5))

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


OPTIMIZERS = {
    "Muon": lambda matrices: torch.optim.Muon(matrices, lr=0.02),
    "Muon on its bare momentum": lambda matrices: torch.optim.Muon(matrices, lr=0.02, nesterov=False),
    "Adafactor": torch.optim.Adafactor,
    "Rprop": torch.optim.Rprop,
    "Lookahead": Lookahead,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_two
def test_an_optimizer_gives_plain_pytorchs_weights_across_a_load(make, name):
    models = []
    for acc in (None, make()):
        torch.manual_seed(0)
        models.append(model := nn.Sequential(nn.Linear(6, 9, bias=False), nn.Tanh(), nn.Linear(9, 4, bias=False)))
        optimizer = OPTIMIZERS[name](model.parameters())
        if acc:
            acc.set_up(model, optimizer)
        fit(acc, model, optimizer, 2)
        if acc:
            optimizer.load_state_dict(acc.state_dict(optimizer))
        fit(acc, model, optimizer, 2)
    assert gap(*models) < 1e-6


@on_two
def test_averages_from_before_set_up(make):
    def averages(acc):
        model = nn.Sequential(Net(depth=2), nn.Linear(3, 1))
        twin, shadows = copy.deepcopy(model), [param.detach().clone() for param in model.parameters()]
        kept = list(model.parameters())
        swa = swa_utils.AveragedModel(model)
        ema = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))

        @torch.no_grad()
        def update():
            swa.update_parameters(model)
            ema.update_parameters(model)
            for own, shadow, weight in zip(twin.parameters(), shadows, kept, strict=True):
                own.data = 0.9 * own.data + 0.1 * weight.data
                shadow -= 0.1 * (shadow - weight)

        fit(acc, *with_sgd(acc, model), 2, update)
        for weight, shadow in zip(model.parameters(), shadows, strict=True):
            weight.data.copy_(shadow)
        return twin.state_dict(), swa.state_dict(), ema.state_dict(), shadows, model(X)

    torch.testing.assert_close(averages(make()), averages(None))


READS = [
    lambda w: w + PLAIN,
    lambda w: PLAIN @ w.T,
    lambda w: w.unique(),
    lambda w: w.data.mean(),
    lambda w: w.max(0).indices,
    lambda w: torch.cat([w.flatten(), w.T.flatten()]),
    lambda w: torch.add(w, PLAIN, out=PLAIN.clone()),
    lambda w: torch.equal(w, PLAIN),
    lambda w: w.bfloat16().norm(),
    lambda w: w.bfloat16().sum(0),
]
WRITES = [
    lambda w: w.mul_(PLAIN > 4),
    lambda w: w.sub_(w.mean(0)),
    lambda w: w.renorm_(2, 0, 0.1),
    lambda w: w.data.T.add_(PLAIN.T / 20),
    lambda w: w.__setitem__(2, 1.0),
    lambda w: torch.neg(PLAIN, out=w),
    nn.init.eye_,
]


@on_two
def test_ops_give_what_they_do_on_the_full_tensor(make):
    plain, model = Net(), Net()
    make().set_up(model)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            for read in READS:
                torch.testing.assert_close(read(model.head.weight), read(plain.head.weight), atol=1e-6, rtol=0)
            for write in WRITES:
                write(model.head.weight)
                write(plain.head.weight)
                assert gap(model.head, plain.head) < 1e-6


@on_two
def test_a_full_tensor_may_be_assigned_as_a_gradient(make):
    acc, plain = make(clip_grad_norm=1), Net()
    model, optimizer = with_sgd(acc, Net())
    acc.backward_step(model(X).sum())
    acc.finish_gradients()
    for param in model.parameters():
        param.grad = param.grad * 0
    model.head.weight.grad = model.head.weight.grad + PLAIN
    optimizer.step()
    plain.head.weight.data -= 0.05 * PLAIN / PLAIN.norm()
    assert gap(model, plain) < 1e-6


@on_two
def test_what_cannot_be_gathered_is_refused(make):
    acc, model = make(), Net()
    acc.set_up(model, optimizer := torch.optim.AdamW(model.parameters()))
    weight = model.head.weight.data
    kept = weight.view(-1)
    fit(acc, model, optimizer, 1)
    for action, message in [
        (kept.sum, "this view of a sharded tensor is a copy"),
        (lambda: PLAIN + weight if acc.is_main else acc.barrier(), "different calls.*needs every process"),
        (lambda: [weight + x for x in acc.set_up_loader([PLAIN] * 2, train=False)], "inside a loop over"),
        (lambda: acc.backward_step((PLAIN @ model.head.weight.T).sum()), "outside the forward"),
    ]:
        with pytest.raises(AccelError, match=message):
            action()
    acc.close()
    with pytest.raises(AccelError, match="after close"):
        weight + PLAIN
