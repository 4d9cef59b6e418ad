"""Running statistics cover all processes' data, and other buffers follow rank 0's when torch's DDP would have them."""

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from accel import AccelError
from tests.support.pool import ALL_BACKENDS, on
from tests.support.toys import forbid_warnings

pytestmark = pytest.mark.torch_version


def norms():
    torch.manual_seed(0)
    first = nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True), nn.BatchNorm1d(3).eval()
    first[2].running_mean.normal_()
    return nn.ModuleList([*first, nn.Linear(4, 4)])


def loss_of(model, x):
    return sum(model[3](norm(x).detach()).square().mean() for norm in model[:3])


@on(2, 3, backends=ALL_BACKENDS)
def test_running_means_are_those_of_the_big_batch(make):
    acc, model, plain = make(), norms(), norms()
    size = 4 * acc.world_size
    data = torch.randn(3 * size + 2, 3, 4, generator=torch.Generator().manual_seed(0))
    data += 5 * (torch.arange(len(data)) // 4 % acc.world_size).view(-1, 1, 1)  # each rank's has a mean of its own
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))
    for x, whole in zip(acc.set_up_loader(DataLoader(data, 4)), data.split(size), strict=True):
        acc.backward_step(loss_of(model, x))
        acc.optimizer_step()
        loss_of(plain, whole)
        for ours, theirs in zip(model[:2], plain, strict=False):  # with no further call, as for a lone evaluation
            torch.testing.assert_close(ours.running_mean.cpu(), theirs.running_mean)
    variances = acc.gather(model[0].running_var[None])
    assert torch.equal(variances, variances[:1].expand_as(variances))
    assert torch.equal(acc.state_dict(model)["2.running_mean"], plain[2].running_mean)


@on(2)
def test_statistics_from_outside_an_update_and_from_a_batch_that_is_left_out(make):
    acc, model = make(), nn.Sequential(nn.BatchNorm1d(2, momentum=1.0), nn.Linear(2, 2))
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))
    x = torch.tensor([[0.0, 1.0], [2.0, 3.0]])
    acc.backward_step(model(x if acc.rank else x * torch.nan).mean(), weight=acc.rank)
    assert acc.optimizer_step()
    assert model[0].running_mean.tolist() == [1, 2]
    with torch.no_grad():
        model(x + 10 * acc.rank)
    model.eval()
    for _ in acc.set_up_loader([x, x], train=False):
        assert model[0].running_mean.tolist() == [6, 7]


WRITES = {
    "in place": lambda model, x: model.state.add_(x.sum()),
    "through data": lambda model, x: model.state.data.add_(x.sum()),
    "data replaced": lambda model, x: setattr(model.state, "data", model.state + x.sum()),
    "replaced": lambda model, x: setattr(model, "state", model.state + x.sum()),
    "in NumPy's memory": lambda model, x: model.state.data.add_(x.sum()),
}


class Stateful(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.layer, self.how, self.found = nn.Linear(1, 2), how, []
        self.register_buffer("state", torch.from_numpy(numpy.zeros(2, "float32")) if "NumPy" in how else torch.zeros(2))

    def forward(self, x):
        self.found.append(self.state[0].item())
        if len(self.found) > 1:  # not from the start
            WRITES[self.how](self, x)
        return self.layer(x).mean()


@on(2)
def test_written_buffers_are_as_under_torchs_ddp(make):
    forbid_warnings()
    data = torch.arange(1.0, 9).view(8, 1, 1)
    for how in WRITES:
        for has_loader, reduces in ((True, False), (False, False), (True, True), (False, True)):
            acc, model, plain = make(), Stateful(how), Stateful(how)
            acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))
            wrapped, own = DistributedDataParallel(plain), data[acc.rank :: 2]
            for x in acc.set_up_loader(list(data)) if has_loader else own:
                acc.backward_step(model(x))
                acc.optimizer_step()
                wrapped(x).backward()
                assert torch.equal(model.state, plain.state), how
                for counter in (model.state, plain.state) if reduces else ():
                    dist.all_reduce(counter)
            assert model.found == plain.found, how
            if has_loader:
                assert len(set(acc.gather([model.state[0].item()]))) == 1


@on(2, backends=["cpu"])
def test_a_process_that_skips_its_forward_still_takes_rank_0s_buffers(make):
    acc, model = make(), Stateful("through data")
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))
    for number in range(4):
        acc.skip_batch() if (acc.rank, number) == (1, 2) else acc.backward_step(model(torch.ones(1) + acc.rank))
        acc.optimizer_step()
    assert model.found[-1] == 2


@on(1, backends=["cpu"])
def test_bitwise_refuses_a_write_through_data_but_not_a_read(make):
    def train(model):
        acc = make(bitwise=True, batches_per_update=1)
        acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))
        for x in acc.set_up_loader([torch.ones(1)] * 2):
            acc.backward_step(model(x))
            acc.optimizer_step()

    with pytest.raises(AccelError, match="a forward that writes to state"):
        train(Stateful("through data"))
    reader = nn.Linear(1, 1)
    reader.register_buffer("table", torch.ones(3))
    reader.forward = lambda x: reader.weight.sum() * float(reader.table.numpy().sum())
    train(reader)


@on(1, 2, backends=["cpu"])
def test_a_buffer_may_grow(make):
    acc, model = make(), nn.Linear(1, 1)
    model.register_buffer("ranges", torch.zeros(1))
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))
    for x in acc.set_up_loader([torch.ones(1)] * 3 * acc.world_size):
        model.ranges.resize_(len(model.ranges) + 2).fill_(1 + acc.rank)
        acc.backward_step(model(x).mean())
        acc.optimizer_step()
    assert model.ranges.tolist() == [1] * 7


@on(2, backends=["cpu"])
def test_one_groups_update_leaves_the_buffers_in_anothers_graph_alone(make):
    acc, generator, critic = make(), Stateful("in place"), nn.Linear(1, 1)
    optimizers = [acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))[1] for model in (generator, critic)]
    for _ in range(3):
        fake = generator(torch.ones(1) + acc.rank)[None]
        own = generator.state.clone()
        for optimizer, x in zip(optimizers[::-1], (fake.detach(), fake), strict=True):
            acc.backward_step(critic(x).mean(), optimizer)
            assert torch.equal(generator.state, own)
            acc.optimizer_step(optimizer)
    assert generator.found == [0, 0, 1]
