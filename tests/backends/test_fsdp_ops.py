"""A property: any chain of views of a shard, and an op on that, does what it does on the whole tensor, or raises."""

import random

import pytest
import torch

from accel import AccelError
from tests.backends.mesh.models import meshed, net
from tests.support.pool import on

pytestmark = pytest.mark.torch_version


@torch.library.custom_op("tests::raw_write", mutates_args=())
def raw_write(tensor: torch.Tensor) -> torch.Tensor:
    """As a library's kernel does, it leaves the count of writes alone."""
    tensor.data.add_(1)
    return torch.zeros(())


def through_data(tensor):
    if torch.overrides.has_torch_function((tensor,)):
        return torch.overrides.handle_torch_function(through_data, (tensor,), tensor)
    tensor.data.copy_(torch.arange(tensor.numel()).view(tensor.shape) + tensor)
    return None


def assign_data(tensor):
    tensor.data = tensor.data * 0.5


def like(tensor):
    return torch.linspace(-1, 1, tensor.numel()).view(tensor.shape)


VIEWS = """t; t.data; t.detach(); t.T; t.mT; t.transpose(0, -1); t[0]; t[1:]; t[..., ::2]; t[-1]; t.select(0, 1);
t.narrow(0, 1, 2); t.chunk(2)[1]; t.unbind()[0]; t.split(2, -1)[0]; t.view(-1); t.flatten(); t.reshape(-1, 3);
t.unsqueeze(0); t[None]; t.diagonal(); t.contiguous(); t.float(); t.to("cpu"); t.movedim(0, -1); t.expand_as(t);
t.view_as(t); t.squeeze(); next(iter(t)); t.unfold(0, 2, 2); t.as_strided((2, 2), (1, 2))"""
OPS = """t.sum(); t.mean(0); t.std(); t.norm(); t.norm(dim=-1); t.abs().max(); t.amin(0); t.argmax(); t.median();
t.prod(); t.logsumexp(0); t.softmax(0); t.cumsum(0); t.sort(0).values; t.topk(2, 0).values; t.tolist(); t.sum().item();
t.numpy().copy(); t.numpy().fill(3); t * like(t); t.where(like(t) > 0, 0); t[like(t) > 0]; t[[1, 0]]; t.tril();
torch.stack([t, t]); torch.cat([t, like(t)]); nn.functional.pad(t, (1, 1)); nn.functional.normalize(t, dim=0);
t.repeat(2, 1); t.isnan().any();
t.count_nonzero(); t.nonzero(); t.index_select(0, torch.tensor([1])); torch.var_mean(t);
torch.dist(t, like(t)); t.zero_(); t.fill_(2); t.mul_(like(t)); t.add_(t.mean()); t.clamp_(-0.1, 0.1); t.copy_(like(t));
t.masked_fill_(like(t) > 0, 0); t.__setitem__(0, 5); t.__setitem__(like(t) > 0, 1); t.tril_(); t.lerp_(like(t), 0.3);
t.index_fill_(0, torch.tensor([1]), 7); t.index_add_(0, torch.tensor([0]), like(t)[:1]); t.fill_diagonal_(1);
t.addcmul_(t, like(t)); t.div_(t.norm(dim=0) + 1); torch.mul(like(t), 2, out=t); torch._foreach_add_([t], [like(t)]);
nn.init.constant_(t, 1); nn.init.eye_(t); nn.functional.relu(t, inplace=True); t.cumsum_(0);
t.put_(torch.tensor([1]), torch.ones(1)); t.scatter_(0, torch.zeros_like(like(t), dtype=torch.long)[:1], 4.0);
raw_write(t); through_data(t); assign_data(t)"""
VIEWS, OPS = ([line.strip() for line in text.split(";")] for text in (VIEWS, OPS))


def run(lines, tensor):
    for line in lines:
        tensor = eval(line, globals(), {"t": tensor, "nn": torch.nn})
    return tensor


def in_full(value):
    if isinstance(value, list | tuple):
        return [*map(in_full, value)]
    value = value.full_tensor() if hasattr(value, "full_tensor") else value
    return value.clone() if isinstance(value, torch.Tensor) else value


def check_chains(acc, count):
    model, plain, draw, outcomes, faults = net(), net(), random.Random(0), [], []
    acc.set_up(model)
    pairs = [(ours, theirs) for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True)]
    for number in range(count):
        (ours, theirs), lines = draw.choice(pairs), [*draw.choices(VIEWS, k=draw.randrange(3)), OPS[number % len(OPS)]]
        lines.insert(0, "t" if lines[-1] == "assign_data(t)" else "t.detach()")
        ours.copy_(start := like(theirs).roll(number))
        theirs.copy_(start)
        try:
            wanted = in_full(run(lines, theirs))
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        try:
            found = in_full(run(lines, ours))
        except (AccelError, ValueError):  # the second is NumPy's, for an array that is read-only
            outcomes.append(False)
            continue
        outcomes.append(True)
        try:
            torch.testing.assert_close(
                [found, in_full(ours)], [wanted, theirs.detach()], rtol=1e-5, atol=1e-5, equal_nan=True
            )
        except AssertionError:
            faults.append((tuple(theirs.shape), lines))
    assert not faults, "\n".join(map(str, faults))
    assert sum(outcomes) > 0.9 * len(outcomes) > 0.5 * count


@on(2, backends=["fsdp"])
@torch.no_grad()
def test_on_shards_of_rows(make):
    check_chains(make(), 1500)


@pytest.mark.slow
@on(3, backends=["fsdp"])
@torch.no_grad()
def test_on_uneven_shards(make):
    check_chains(make(), 600)


@pytest.mark.slow
@on(4, backends=["fsdp"])
@torch.no_grad()
def test_on_a_mesh(make):
    check_chains(meshed(make, "tensor and sharded"), 500)
