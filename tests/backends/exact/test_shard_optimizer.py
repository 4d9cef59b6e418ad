"""`shard_optimizer`: the same run and the same checkpoints, with a part of the optimizer's state on each process."""

import copy
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel import AccelError, ConfigError
from tests.backends.exact.recipes import differences, outcome
from tests.support.pool import on
from tests.support.toys import forbid_warnings, gap, mlp, samples, told, train, train_plainly

SHARDED = {"shard_optimizer": True, "global_batch_size": 12, "clip_grad_norm": 0.5}
OPTIMIZERS = {
    "AdamW": lambda params: torch.optim.AdamW(params, 0.01, eps=1e-3, amsgrad=True),
    "Adagrad, whose state exists before set_up": lambda params: torch.optim.Adagrad(params, 0.05, eps=1e-2),
    "NAdam": lambda params: torch.optim.NAdam(params, 0.01, eps=1e-3),
    "decoupled SGD": lambda params: accel.optim.decouple_weight_decay(
        torch.optim.SGD(params, 0.1, 0.9, weight_decay=0.1)
    ),
    "LAMB": lambda params: accel.optim.LAMB(params, 0.01, eps=1e-3),
    "Adafactor": lambda params: torch.optim.Adafactor(params, 0.01),
}


class Network(nn.Module):
    """With a scalar, a transposed and a channels_last weight, and a layer that gets no gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.unused, self.last = nn.Linear(6, 160), nn.Linear(3, 3), nn.Linear(80, 3)
        self.convolution = nn.Conv2d(40, 80, 2).to(memory_format=torch.channels_last)
        self.gain, self.mix = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.randn(3, 3).T)

    def forward(self, x):
        hidden = self.convolution(self.first(x).tanh().view(-1, 40, 2, 2)).flatten(1)
        return self.last(hidden.tanh()) @ self.mix * self.gain


def plain_outcome(model, optimizer):
    return outcome(mock.Mock(state_dict=lambda owner: owner.state_dict()), model, optimizer)


@on(2, 3, backends=["cpu", "ddp"])
def test_the_run_and_the_whole_state_are_plain_pytorchs(make):
    forbid_warnings()
    for name, optimizer_for in OPTIMIZERS.items():
        acc, model, plain = make(**SHARDED), Network(), Network()
        optimizer, plain_optimizer = optimizer_for(model.parameters()), optimizer_for(plain.parameters())
        acc.set_up(model, optimizer)
        steps = train(acc, model, acc.set_up_loader(DataLoader(samples(31), 3)))
        history = train_plainly(plain, plain_optimizer, samples(31), 12, clip=0.5)
        assert gap(outcome(acc, model, optimizer), plain_outcome(plain, plain_optimizer)) < 1e-5, name
        assert [step.grad_norm.item() for step in steps if step] == pytest.approx([n for _, n in history], rel=1e-5)


@pytest.mark.parametrize("name", ["AdamW", "LAMB"])
@on(2, 3, backends=["cpu"])
def test_each_process_keeps_its_share_of_the_state(make, name):
    acc = make(shard_optimizer=True)
    model = nn.Sequential(nn.Linear(96, 96).requires_grad_(False), *(nn.Linear(96, 96) for _ in range(6)))
    _, optimizer, _ = acc.set_up(model, OPTIMIZERS[name](model.parameters()))
    acc.backward_step(model(torch.ones(96)).sum())
    acc.optimizer_step()
    own = sum(entry["exp_avg"].untyped_storage().nbytes() for entry in optimizer.state.values())
    assert own == pytest.approx(6 * 97 * 96 * 4 / acc.world_size, rel=0.02)


def leg(make, directory, name, epochs, blocking=True, **config):
    """Trains up to `epochs`, from the checkpoint if there is one, with a parameter group that is added late."""
    with make(**SHARDED | config, seed=0) as acc:
        model = Network()
        late = [*model.first.parameters()]
        optimizer = OPTIMIZERS[name]([param for param in model.parameters() if all(param is not p for p in late)])
        acc.set_up(model, optimizer)
        optimizer.add_param_group({"params": late})
        loader = acc.set_up_loader(DataLoader(samples(31), 3, shuffle=True))
        acc.load(directory)
        train(acc, model, loader, epochs)
        path = acc.save(directory, blocking=blocking)
    return path


def tensors_in(checkpoint):
    files = sorted(checkpoint.glob("*.safetensors"))
    found = {key: value for file in files for key, value in safetensors.torch.load_file(file).items()}
    return {key: found[key] for key in sorted(found) if not key.startswith("processes")}


@pytest.mark.torch_version
@pytest.mark.parametrize("name", ["AdamW", "LAMB", "Adafactor"])
def test_checkpoints_are_those_of_a_run_without_it(pools, tmp_path, name):
    def run(folder, count, backend, epochs, **options):
        arguments = {"directory": tmp_path / folder, "name": name, "epochs": epochs, **options}
        return tensors_in(pools.run(count, __name__, "leg", backend, arguments)[0])

    whole = run("whole", 1, "cpu", 4, shard_optimizer=False)
    run("mixed", 2, "cpu", 1, shard_optimizer=False)
    run("mixed", 3, "ddp", 2)
    run("mixed", 2, "cpu", 3, blocking=False)
    assert gap(run("mixed", 1, "cpu", 4, shard_optimizer=False), whole) < 1e-5
    run("resumed", 2, "cpu", 1)
    assert not differences(run("resumed", 2, "cpu", 2), run("unbroken", 2, "cpu", 2))


@on(2, backends=["cpu"])
def test_two_optimizers_that_deal_one_parameter_differently(make, tmp_path):
    acc, model = make(shard_optimizer=True), Network()
    optimizers = [OPTIMIZERS["AdamW"](module.parameters()) for module in (model.convolution, model)]
    for optimizer in optimizers:
        acc.set_up(model, optimizer)
        acc.backward_step(model(torch.ones(6)).sum(), optimizer)
        acc.flush(optimizer)
    before = [outcome(acc, model, optimizer) for optimizer in optimizers]
    acc.load(acc.save(tmp_path))
    assert not any(
        differences(then, outcome(acc, model, optimizer)) for then, optimizer in zip(before, optimizers, strict=True)
    )


@on(2, backends=["cpu"])
def test_finished_gradients_are_whole_and_may_be_edited(make):
    acc, model, plain = make(shard_optimizer=True), Network(), Network()
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))
    x, y = samples(8).tensors
    acc.backward_step(F.cross_entropy(model(x[acc.rank :: 2]), y[acc.rank :: 2]))
    F.cross_entropy(plain(x), y).backward()
    assert acc.finish_gradients()
    for module in (model, plain):
        module.convolution.weight.grad = module.convolution.weight.grad.flip(0)
    assert (
        gap(
            *(
                {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
                for module in (model, plain)
            )
        )
        < 1e-6
    )
    acc.optimizer_step()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert gap(model, plain) < 1e-6


@on(2, backends=["cpu"])
def test_a_whole_state_loads_by_hand_and_a_part_is_never_given_out(make):
    acc, model, plain = make(**SHARDED), Network(), Network()
    optimizer, plain_optimizer = (OPTIMIZERS["AdamW"](module.parameters()) for module in (model, plain))
    train_plainly(plain, plain_optimizer, samples(12), 12)
    acc.set_up(model, optimizer)
    model.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(copy.deepcopy(plain_optimizer.state_dict()))
    assert not differences(outcome(acc, model, optimizer), plain_outcome(plain, plain_optimizer))
    acc.close()
    for line in (optimizer.state_dict, lambda: copy.deepcopy(optimizer), optimizer.step):
        with pytest.raises(AccelError, match=r"after close\(\)"):
            line()


@on(2, backends=["cpu"])
def test_what_may_need_all_parameters_has_them_or_is_stopped(make):
    class Normalised(torch.optim.SGD):
        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
            super().step()

    acc, model, plain = make(**SHARDED), mlp(), mlp()
    with told("leaves the state of Normalised whole"):
        acc.set_up(model, Normalised(model.parameters(), 1, 0.9))
    train(acc, model, acc.set_up_loader(DataLoader(samples(12), 3)))
    train_plainly(plain, Normalised(plain.parameters(), 1, 0.9), samples(12), 12)
    assert gap(model, plain) < 1e-6
    acc, model = make(**SHARDED), Network()
    _, optimizer, _ = acc.set_up(model, torch.optim.SGD(model.parameters()))
    optimizer.register_step_post_hook(lambda *_: None)
    with pytest.raises(AccelError, match="step hook would see only this process's part"):
        train(acc, model, acc.set_up_loader(DataLoader(samples(12), 3)), epochs=1)
    acc, model = make(**SHARDED), Network()
    model.first.requires_grad_(acc.is_main)
    acc.set_up(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(AccelError, match="frozen different parameters"):
        train(acc, model, acc.set_up_loader(DataLoader(samples(12), 3)))
    with pytest.raises(ConfigError, match="which shard_optimizer replaces"):
        make(**SHARDED, gradient_compression="bf16")
    with told("This backend has no shard_optimizer"):
        make(**SHARDED, backend="apex")


@pytest.mark.parametrize("bitwise", [False, True])
@on(3, backends=["cpu"])
def test_over_gloo_as_between_hosts(make, bitwise):
    def run():
        with make(**SHARDED, bitwise=bitwise, precision="bf16-true", seed=0) as acc:
            model = Network()
            _, optimizer, _ = acc.set_up(model, OPTIMIZERS["AdamW"](model.parameters()))
            train(acc, model, acc.set_up_loader(DataLoader(samples(31), 3)))
            return acc._runtime.describe()[-1], outcome(acc, model, optimizer)

    with (
        mock.patch("os.posix_fallocate", side_effect=OSError),
        mock.patch("accel.comm.gloo.share_of_chunk", return_value=2048),
    ):
        transport, over_gloo = run()
    assert transport == "over gloo"
    assert gap(over_gloo, run()[1]) <= (0 if bitwise else 1e-2)
