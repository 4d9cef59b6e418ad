"""What only the fsdp backend does. The rest of the suite runs on it too."""

import copy
import gc
import itertools
import os
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import accel
from accel import AccelError
from accel.model.blocks import find_blocks
from tests.support.pool import on
from tests.support.toys import gap, near, samples, train, train_plainly, weights_of

pytestmark = pytest.mark.torch_version

on_two, on_three = on(2, backends=["fsdp"]), on(3, backends=["fsdp"])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """Its sizes do not divide among the processes, two blocks share a weight, and it has parameters of its own."""

    def __init__(self, width=7, depth=3):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(6, width), nn.Linear(width, 3)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.blocks[1].up.weight = self.blocks[0].up.weight
        self.offset, self.temperature = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.ones(()))

    def forward(self, x, route=None):
        return self.head(self.features(x, route)) * self.temperature

    def features(self, x, route=None):
        x = self.first(x) + self.offset
        for number in range(len(self.blocks)) if route is None else route:
            x = self.blocks[number](x)
        return x


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def held(tensors):
    return sum(tensor.to_local().numel() if hasattr(tensor, "to_local") else tensor.numel() for tensor in tensors)


@pytest.mark.parametrize(
    "config",
    [
        {"activation_checkpointing": True},
        {"find_unused_parameters": False, "activation_checkpointing": True},
        {"fsdp_blocks": "Linear", "fused": False},
        {"compile": {"backend": "aot_eager", "fullgraph": True}, "activation_checkpointing": True},
    ],
    ids=str,
)
@on_two
def test_it_matches_a_plain_loop_and_holds_only_its_share(make, config):
    check_against_a_plain_loop(make, **config)


@on(2, 3, backends=["fsdp"])
def test_the_defaults_on_sizes_that_do_not_divide(make):
    check_against_a_plain_loop(make)


def check_against_a_plain_loop(make, **config):
    torch.compiler.reset()
    depth = 10 if "compile" in config else 3  # more blocks than torch would compile one by one
    plain, model = Net(depth=depth), Net(depth=depth)
    plain_optimizer, optimizer = adamw(plain), adamw(model)
    train_plainly(plain, plain_optimizer, samples(26), 12, epochs=3, clip=0.3)
    train_plainly(model, optimizer, samples(26), 12, epochs=1, clip=0.3)
    acc = make(global_batch_size=12, clip_grad_norm=0.3, **config)
    acc.set_up(model, optimizer)
    train(acc, model, acc.set_up_loader(DataLoader(samples(26), batch_size=2)))
    assert gap(acc.state_dict(model), plain) < 1e-5
    torch.testing.assert_close(acc.state_dict(optimizer), plain_optimizer.state_dict())
    assert (acc.is_sharded, type(model), model.blocks[1].up.weight is model.blocks[0].up.weight) == (True, Net, True)

    acc.backward_step(model(torch.ones(6)).sum())
    parameters = list(model.parameters())
    for tensors in (
        parameters,
        [acc._update_groups.groups[0].engine.hidden.get(param, param.grad) for param in parameters],
        [optimizer.state[p]["exp_avg"] for p in parameters],
    ):
        assert held(tensors) < (1 / acc.world_size + 0.1) * held(plain.parameters())


@pytest.mark.parametrize("optimizer_class", [accel.optim.LAMB, torch.optim.RMSprop], ids=str)
@on_three
def test_optimizers_that_look_at_whole_tensors(make, tmp_path, optimizer_class):
    plain = Net()
    train_plainly(plain, optimizer_class(plain.parameters(), lr=1e-3), samples(24), 12)
    for epochs in (1, 2):
        acc, model = make(global_batch_size=12), Net()
        acc.set_up(model, optimizer_class(model.parameters(), lr=1e-3))
        loader = acc.set_up_loader(DataLoader(samples(24), batch_size=4))
        acc.load(tmp_path)
        train(acc, model, loader, epochs)
        acc.save(tmp_path)
    assert gap(model, plain) < 1e-5


@on_two
def test_an_optimizer_that_cannot_step_shards_is_named(make):
    class Unusual(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][-1].grad.share_memory_()

    acc, model = make(), Net()
    acc.set_up(model, Unusual(model.parameters()))
    acc.backward_step(model(torch.ones(6)).sum())
    with pytest.raises(AccelError, match="Unusual cannot step sharded parameters"):
        acc.optimizer_step()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@on_two
def test_mixed_precision_is_that_of_the_other_backends(make, precision):
    def trained(backend):
        acc, model = make(backend=backend, precision=precision, loss_scale=256), Net()
        acc.set_up(model, adamw(model))
        train(acc, model, acc.set_up_loader(DataLoader(samples(24), batch_size=4)), epochs=1)
        return model

    sharded, replicated = trained("fsdp"), trained("cpu")
    assert gap(sharded, replicated) < 1e-5
    x = torch.ones(6)
    torch.testing.assert_close(sharded.features(x), replicated.features(x), atol=0.02, rtol=0)  # with no autocast


@pytest.mark.parametrize("activation_checkpointing", [False, True])
@on_three
def test_processes_that_run_different_layers(make, activation_checkpointing):
    """Block 3 is never used, one loss has no graph, and zero_grad comes between forward and backward."""
    routes = [[0, 1, 2], [2], None, [1, 1, 0], [], [0, 2], [2, 1], None, None, [0], [0], [0]]
    x, y = samples(len(routes)).tensors
    plain, model = Net(depth=4), Net(depth=4)
    optimizer = adamw(plain)
    for start in (0, 6):
        optimizer.zero_grad()
        numbers = [number for number in range(start, start + 6) if routes[number] is not None]
        torch.stack([F.cross_entropy(plain(x[n], routes[n]), y[n]) for n in numbers]).mean().backward()
        optimizer.step()

    acc = make(accumulation_steps=2, activation_checkpointing=activation_checkpointing)
    _, optimizer, _ = acc.set_up(model, adamw(model))
    for n in range(acc.rank, len(routes), 3):
        loss = torch.zeros(()) if routes[n] is None else F.cross_entropy(model(x[n], routes[n]), y[n])
        optimizer.zero_grad()
        acc.backward_step(loss, weight=routes[n] is not None)
        acc.optimizer_step()
    assert gap(model, plain) < 1e-5
    assert model.blocks[3].gain not in optimizer.state


@on_two
def test_different_layers_are_an_error_without_find_unused_parameters(make):
    acc, model = make(find_unused_parameters=False), Net(depth=4)
    acc.set_up(model, adamw(model))
    with pytest.raises(AccelError, match=r"run different layers.*find_unused_parameters: true"):
        acc.backward_step(model(torch.ones(6), [2 + acc.rank]).sum())


@pytest.mark.parametrize("find_unused_parameters", [True, False])
@on_three
def test_evaluation_with_unequal_batch_counts_and_on_rank_0_alone(make, find_unused_parameters):
    acc, plain, model = make(find_unused_parameters=find_unused_parameters), Net(), Net()
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0))
    for count, mode in itertools.product((1, 4, 5), (torch.inference_mode, torch.enable_grad)):
        loader = acc.set_up_loader(DataLoader(samples(count)), train=False)
        with mode():
            results = [model(x) for x, _ in loader]
        torch.testing.assert_close(loader.gather(results), plain(samples(count).tensors[0]))
        if acc.is_main:
            with torch.no_grad():
                torch.testing.assert_close(model.features(torch.ones(6), [2]), plain.features(torch.ones(6), [2]))
        acc.backward_step(model(torch.ones(6)).sum())
        assert acc.optimizer_step()


class Awkward(nn.Module):
    """Outputs that fully_shard alone would lose track of, and layers that it cannot take."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.places, self.words = nn.Embedding(5, 6), nn.Embedding(3, 6, sparse=True)
        self.rnn, self.mix = nn.GRU(6, 6), nn.Linear(6, 6)
        self.stack = nn.Sequential(*(nn.utils.spectral_norm(nn.Linear(6, 6)) for _ in range(2)))

    def forward(self, x):
        return self.places.weight[1], self.stack(self.rnn(x + self.words(torch.tensor(1)))[0])

    def loss(self, x):
        place, hidden = self(x)
        return self.mix((place + hidden)[None]).relu_().square().mean()


class Policy(nn.Linear):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1)


@on_two
def test_awkward_models(make):
    def trained(set_up, backward):
        models = nn.ModuleList([Awkward(), nn.Sequential(Policy(6, 6), nn.Identity(), Policy(6, 6))])
        optimizer = torch.optim.SGD(models.parameters(), lr=0.1)
        set_up(models, optimizer)
        for x in samples(8).tensors[0].split(4):
            backward(models[0].loss(x) - models[1][0](x.requires_grad_()).log_prob(x).mean())
            optimizer.step()
            optimizer.zero_grad()
        return models

    acc = make()
    assert gap(trained(acc.set_up, acc.backward_step), trained(lambda *_: None, torch.Tensor.backward)) < 1e-5


@on_two
def test_a_failed_forward_and_a_later_set_up(make):
    acc, plain, model, twin = make(), Net(), Net(), nn.Sequential(nn.Linear(6, 7, bias=False))
    earlier_list, twin[0].weight = list(model.parameters()), model.first.weight
    acc.set_up(model.requires_grad_(False))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(5))
    acc.set_up([model.requires_grad_(True), twin], torch.optim.SGD(earlier_list, lr=0.1))
    train_plainly(plain, torch.optim.SGD(plain.parameters(), lr=0.1), samples(16), 8)
    train(acc, model, acc.set_up_loader(DataLoader(samples(16), batch_size=4)))
    assert gap(model, plain) < 1e-5
    torch.testing.assert_close(twin(torch.eye(6)), plain.first.weight.T)


@on_two
def test_loading_by_hand_works(make):
    acc, plain, model = make(), Net(), Net()
    _, optimizer, _ = acc.set_up(model, adamw(model))
    plain_optimizer = adamw(plain)
    train_plainly(plain, plain_optimizer, samples(16), 8)
    model.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(copy.deepcopy(plain_optimizer.state_dict()))
    train_plainly(plain, plain_optimizer, samples(16), 8)
    train(acc, model, acc.set_up_loader(DataLoader(samples(16), batch_size=4)))
    assert gap(model, plain) < 1e-5

    for penalty in (model.head.weight.sum(), model.head.weight.full_tensor().sum()):
        with pytest.raises(AccelError, match="outside the forward"):
            acc.backward_step(penalty)
    acc.close()
    with pytest.raises(AccelError, match="after close"):
        model(torch.ones(6))
    with pytest.raises(AccelError, match="sharded already"):
        make().set_up(model)


@on_two
def test_clipping_shards_takes_one_collective(make):
    acc, model = make(), Net()
    acc.set_up(model, adamw(model))
    plain = Net()
    for module in (model, plain):
        module(torch.ones(6)).sum().backward()
    with torch.profiler.profile() as profile:
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert norm.item() == pytest.approx(nn.utils.clip_grad_norm_(plain.parameters(), 0.1).item(), rel=1e-5)
    assert sum(event.name.startswith("c10d::") for event in profile.events()) == 1
    torch.testing.assert_close(model.head.weight.grad.full_tensor(), plain.head.weight.grad)


@on_two
def test_a_change_on_one_process_alone_is_reported(make):
    acc, model = make(), Net()
    acc.set_up(model, adamw(model))
    acc.broadcast(model)
    with pytest.raises(AccelError, match=r"reduce\(sum\) got a shard"):
        acc.reduce({"weight": model.head.weight}, "sum")
    if acc.is_main:
        model.head.load_state_dict(nn.Linear(7, 3).state_dict())
    for call in (acc.broadcast, acc.state_dict):
        with pytest.raises(AccelError, match=r"only some processes have changed head\.weight, head\.bias"):
            call(model)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
@on_two
def test_a_model_that_the_script_compiles(make, when):
    torch.compiler.reset()
    acc, plain, model = make(), Net(depth=2), Net(depth=2)
    train_plainly(plain, adamw(plain), samples(16), 8)
    compiled = torch.compile(model, backend="aot_eager") if when == "before" else model
    acc.set_up(compiled, adamw(model))
    compiled = compiled if when == "before" else torch.compile(model, backend="aot_eager")
    train(acc, compiled, acc.set_up_loader(DataLoader(samples(16), batch_size=4)))
    assert gap(model, plain) < 1e-5


@on_three
def test_no_process_makes_the_whole_state_to_save_or_load(make, tmp_path):
    def watched(own, pick):
        def call(*arguments):
            result = own(*arguments)
            alive.update(tensor.untyped_storage() for tensor in pick(arguments, result))
            peaks.append(sum(storage.nbytes() for storage in alive))
            return result

        return call

    acc, model, alive, peaks = make(), Net(width=60, depth=16), weakref.WeakSet(), []
    acc.set_up(model, adamw(model))
    acc.backward_step(model(torch.ones(6)).sum())
    acc.optimizer_step()
    sharding, comm = acc._runtime.accel_sharding, acc._comm
    sharding.full_tensor = watched(sharding.full_tensor, lambda arguments, full: [full] * comm.is_shard(arguments[1]))
    comm.transport.broadcast = watched(comm.transport.broadcast, lambda arguments, _: arguments[1])
    acc.save(tmp_path, blocking=False)
    acc.load(tmp_path)
    acc.load_weights(model, tmp_path)
    assert 0 < max(peaks) < 0.15 * sum(4 * param.numel() for param in model.parameters())


def run_with_an_average(make, directory, epochs):
    acc, model = make(global_batch_size=12), Net()
    hooks = [accel.runner.EMA(0.5), accel.runner.Checkpoint(directory)]
    runner = accel.Runner(
        acc, model, adamw(model), step=lambda net, xy: F.cross_entropy(net(xy[0]), xy[1]), hooks=hooks
    )
    history = runner.fit(DataLoader(samples(24), 2), DataLoader(samples(7), 2), epochs=epochs)
    return [row["val_loss"] for row in history] + weights_of(model)["head.bias"].tolist()


def test_the_runners_average_passes_between_backends(pools, tmp_path):
    def on_layout(processes, backend, name, epochs):
        arguments = {"directory": tmp_path / name, "epochs": epochs}
        return pools.run(processes, __name__, "run_with_an_average", backend, arguments)[0]

    for epochs, layout in enumerate([(2, "fsdp"), (1, "cpu"), (3, "fsdp"), (2, "fsdp")], 1):
        moved = on_layout(*layout, "moved", epochs)
    assert moved == near(on_layout(1, "cpu", "unbroken", 4))


def test_blocks_are_found_or_named():
    model = nn.Sequential(nn.LayerNorm(6), nn.LayerNorm(6), Net())
    assert find_blocks(model) == find_blocks(model, ["Missing"]) == list(model[2].blocks)
    assert find_blocks(model, ["Net", "Block"]) == [model[2]]
    for given in ("Net, Block", "[Block, 'models.Net']", [Net, "Block"]):
        assert accel.Config(fsdp_blocks=given).fsdp_blocks == ("Block", "Net")
    with pytest.raises(accel.ConfigError, match="list of class names"):
        accel.Config(fsdp_blocks=3)
    with accel.get_accelerator("fsdp", device="cpu", fsdp_blocks="Blok") as acc:
        with pytest.warns(UserWarning, match="Did you mean 'Block'"):
            acc.set_up(model)
        assert not acc.is_sharded


def test_closed_accelerators_leave_no_threads_behind(pools):
    def threads():
        return pools.run(2, __name__, "threads_after_a_run", "fsdp", {})[0]

    counts = [threads() for _ in range(5)]
    assert counts[-1] <= counts[1], counts


def threads_after_a_run(make):
    gc.collect()
    acc, model = make(), Net()
    acc.set_up(model, adamw(model))
    acc.backward_step(model(torch.ones(6)).sum())
    acc.optimizer_step()
    acc.state_dict(model)
    return len(os.listdir("/proc/self/task"))
