"""Building empty, the errors until the weights are there, and their first values."""

import copy
import threading
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
from torch import nn

import accel
from accel import AccelError
from accel.runner import EMA, Checkpoint
from tests.support.pool import ALL_BACKENDS, layouts, on
from tests.support.toys import forbid_warnings, gap, told
from tests.weights.models import (
    TOKENS,
    Net,
    built_empty,
    check_trains_like,
    loss_of,
    net,
    optimizer_for,
    train,
    train_plainly,
)

pytestmark = pytest.mark.torch_version
STILL_EMPTY = r"still empty: .*acc\.init_weights"


@pytest.fixture
def acc():
    with accel.get_accelerator("cpu") as acc:
        yield acc


def initialised_alone(build=Net, fn=None, seed=5):
    """What `init_weights` gives with no `set_up`, and so with nothing sharded, cast or moved."""
    with accel.get_accelerator("cpu") as acc:
        with acc.init_empty():
            model = build()
        torch.manual_seed(seed)
        acc.init_weights(model, fn)
    return model


def as_net(weights):
    (plain := Net()).load_state_dict(weights)
    return plain


def reads_and_writes(module):
    """Ways of initialising that need a whole tensor, its old values, or another module's."""
    if isinstance(module, nn.Linear):
        nn.init.orthogonal_(module.weight)
    if isinstance(module, nn.Sequential):
        view = module[0].weight[2:5]
        module[1].weight.data = module[0].weight.sum(0) + module[0].bias
        view.mul_(3)


def test_parameters_take_no_memory_and_buffers_are_real(acc):
    real, elsewhere = nn.Linear(10, 29), []
    with acc.init_empty():
        model, huge = Net(), nn.Linear(2**15, 2**14)
        model.head.bias = real.bias
        (thread := threading.Thread(target=lambda: elsewhere.append(nn.Linear(1, 1)))).start()
        thread.join(60)
        with pytest.raises(AccelError, match=r"set_up\(\) was called inside"):
            acc.set_up(model)
    assert [name for name, param in model.named_parameters() if not param.is_meta] == ["head.bias"]
    assert huge.weight.is_meta
    assert model.head.weight is model.embedding.weight
    assert torch.equal(model.positions, Net().positions)
    assert not elsewhere[0].weight.is_meta
    with pytest.raises(KeyError), acc.init_empty():
        raise KeyError
    assert not nn.Linear(1, 1).weight.is_meta


def run_init_weights(make, fn, expected, config):
    forbid_warnings()
    acc = make(**config)
    model, _ = built_empty(acc, Net)
    torch.manual_seed(5 + acc.rank)
    acc.init_weights(model, reads_and_writes if fn else None)
    assert not any(module._forward_pre_hooks for module in model.modules())
    check_trains_like(acc, model, as_net(safetensors.torch.load(expected)))


def bytes_of(model):
    return safetensors.torch.save({key: tensor.clone() for key, tensor in model.state_dict().items()})


@pytest.mark.parametrize(("processes", "backend"), [*layouts([1, 2], ALL_BACKENDS), (3, "fsdp")])
def test_init_weights_gives_the_same_numbers_on_any_split(pools, processes, backend):
    for fn in (None, reads_and_writes):
        arguments = {"fn": bool(fn), "expected": bytes_of(initialised_alone(fn=fn)), "config": {}}
        pools.run(processes, __name__, "run_init_weights", backend, arguments)


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
@pytest.mark.parametrize("key", ["bitwise", "shard_optimizer", "activation_checkpointing"])
def test_with_other_keys(pools, backend, key):
    config = {key: True} | ({"batches_per_update": 2} if key == "bitwise" else {})
    arguments = {"fn": False, "expected": bytes_of(initialised_alone()), "config": config}
    pools.run(2, __name__, "run_init_weights", backend, arguments)


def test_the_numbers_are_those_of_the_models_own_initialisers():
    def build():
        layers = [nn.Linear(8, 256), nn.Conv1d(4, 256, 3), nn.LSTM(32, 64), nn.Embedding(64, 64, padding_idx=1)]
        transformer = nn.Transformer(256, 2, 1, 1, 256, batch_first=True)
        return nn.ModuleList([*layers, nn.BatchNorm1d(4), nn.MultiheadAttention(32, 2), transformer])

    torch.manual_seed(0)
    ours, plain = initialised_alone(build), build().state_dict()
    for key, tensor in ours.state_dict().items():
        assert torch.equal(tensor == 0, plain[key] == 0), key
        assert tensor.float().square().mean() == pytest.approx(plain[key].float().square().mean().item(), rel=0.5), key
    assert gap(ours, initialised_alone(build)) == 0
    assert gap(ours, initialised_alone(build, seed=6)) > 0.1
    assert not torch.equal(*(block[0].weight for block in initialised_alone().blocks))


def test_fn_sees_whole_tensors_as_in_plain_pytorch():
    def count(module):
        for param in module.parameters(recurse=False):
            param.copy_(torch.arange(param.numel()).view(param.shape).cos())
        if isinstance(module, nn.Sequential):
            reads_and_writes(module)

    with torch.no_grad():
        assert gap(initialised_alone(fn=count), Net().apply(count)) == 0


def test_what_cannot_be_repeated_is_named(acc):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.scale = nn.Linear(2, 2), nn.Parameter(torch.empty(2))

    model, _ = built_empty(acc, Scaled)
    with pytest.raises(AccelError, match=r"left 1 of the parameters empty.*: scale\..*reset_parameters"):
        acc.init_weights(model)
    before = model.layer.weight.clone()
    acc.init_weights(model, lambda module: [nn.init.ones_(param) for param in module.parameters()])
    assert (model.scale.tolist(), torch.equal(model.layer.weight, before)) == ([1, 1], True)

    forbid_warnings()
    acc.init_weights(model, pytest.fail)  # as after a resume
    with pytest.raises(AccelError, match="was not built empty"):
        acc.init_weights(Net(), print)
    for arguments, message in [(("model",), "takes a torch.nn.Module"), ((model, 1), "as fn")]:
        with pytest.raises(AccelError, match=message):
            acc.init_weights(*arguments)


@on(2, backends=["ddp", "fsdp"])
def test_a_failing_fn_raises_on_all_and_may_be_tried_again(make):
    acc = make()
    model, _ = built_empty(acc, Net)

    def fail(module):
        if acc.rank == 1 and module is model.blocks[1]:
            raise KeyError("no such layer")
        reads_and_writes(module)

    def replace(module):
        if module is model.gate:
            module.bias = nn.Parameter(torch.zeros(1))

    for fn, kind, message in [(fail, KeyError if acc.rank else AccelError, "no such"), (replace, AccelError, "copy_")]:
        with pytest.raises(kind, match=message):
            acc.init_weights(model, fn)
        with pytest.raises(AccelError, match=STILL_EMPTY):
            model(TOKENS)
    acc.init_weights(model)
    check_trains_like(acc, model, as_net(acc.state_dict(model)))


@on(1, 2, backends=ALL_BACKENDS)
def test_using_empty_weights_is_an_error_and_a_checkpoint_fills_them(make, tmp_path):
    with make() as acc:
        model, _ = built_empty(acc, Net)
        tokens = TOKENS.to(acc.device)
        uses = [lambda: model(tokens), lambda: model.embedding(tokens), lambda: acc.state_dict(model)]
        uses += [lambda: acc.save(tmp_path), lambda: acc.save_weights(model, tmp_path)]
        uses += [] if acc.is_sharded else [model.state_dict]  # which is refused there even once it is filled
        assert acc.load(tmp_path) is None
        for use in uses:
            with pytest.raises(AccelError, match=STILL_EMPTY):
                use()
        model.load_state_dict({key: tensor for key, tensor in net().state_dict().items() if key != "gate.bias"}, False)
        with pytest.raises(AccelError, match=r"1 of the parameters are still empty: gate\.bias"):
            model(tokens)
        model.load_state_dict(net().state_dict())
        train(acc, model, 1)
        acc.save(tmp_path)
    acc = make()
    model, _ = built_empty(acc, Net)
    acc.load(tmp_path)
    assert not any(module._forward_pre_hooks for module in model.modules())
    train(acc, model, 1)
    train_plainly(plain := net())
    assert gap(acc.state_dict(model), plain) < 1e-5


@on(1, 2, backends=["cpu", "fsdp"])
def test_a_script_may_fill_them_by_itself(make):
    acc = make()
    model, _ = built_empty(acc, Net)
    plain = Net()
    for param in (*model.parameters(), *plain.parameters()):
        nn.init.constant_(param, 0.1)
    check_trains_like(acc, model, plain)


@on(2, backends=["cpu", "fsdp"])
def test_set_up_with_unlike_or_unfillable_models(make):
    acc = make()
    with acc.init_empty() if acc.rank else nullcontext():  # rank 0's weights count, as ever
        model = net()
    acc.set_up(model)
    assert gap(acc.state_dict(model), net()) == 0
    with nullcontext() if acc.rank else acc.init_empty():
        model = net()
    with pytest.raises(AccelError, match="empty there, and not on all the others"):
        acc.set_up(model)
    with torch.device("meta"):
        model = Net()
    with pytest.raises(AccelError, match=r"positions, offset on the meta device.*init_empty"):
        acc.set_up(model)


@on(1, 2, backends=["cpu", "fsdp"])
def test_an_optimizer_that_makes_its_state_at_once(make):
    acc, plain = make(), net()
    with acc.init_empty():
        model = Net()
    optimizers = [torch.optim.Adagrad(module.parameters(), initial_accumulator_value=0.3) for module in (model, plain)]
    acc.set_up(model, optimizers[0])
    model.load_state_dict(plain.state_dict())
    train(acc, model, 1)
    loss_of(plain).backward()
    optimizers[1].step()
    assert gap(acc.state_dict(model), plain) < 1e-6


@pytest.mark.parametrize("config", [{"precision": "bf16-true"}, {"opt_level": "O2"}], ids=str)
@on(2, backends=["apex", "fsdp"])
def test_16_bit_weights_are_those_of_a_model_that_was_built_whole(make, config):
    results = []
    for is_empty in (True, False):
        with make(**config, loss_scale=4) as acc:
            with acc.init_empty() if is_empty else nullcontext():
                model = net(1)
            acc.set_up(model, optimizer_for(model))
            with acc.autocast():  # Apex makes its master weights here
                model.load_state_dict(net().state_dict())
            train(acc, model)
            results.append(acc.state_dict(model))
    assert gap(*results) < 1e-3


@on(1, 2, backends=["cpu", "fsdp"])
def test_the_runners_average_starts_from_the_filled_weights(make):
    histories = []
    for is_empty in (True, False):
        with make() as acc:
            with acc.init_empty() if is_empty else nullcontext():
                model = net()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            runner = accel.Runner(acc, model, optimizer, step=lambda model, _: loss_of(model), hooks=[EMA(0.5)])
            model.load_state_dict(net().state_dict())
            batches = [torch.ones(1)] * 4
            histories.append((runner.evaluate(batches), runner.fit(batches, batches, epochs=1)[-1]["val_loss"]))
    assert histories[0] == histories[1]


@on(2, backends=["cpu", "fsdp"])
def test_a_runner_with_an_average_resumes_into_an_empty_model(make, tmp_path):
    losses = {}
    for folder, epochs, is_empty in [("unbroken", 2, False), ("resumed", 1, False), ("resumed", 2, True)]:
        with make() as acc:
            with acc.init_empty() if is_empty else nullcontext():
                model = net()
            hooks, batches = [EMA(0.5), Checkpoint(tmp_path / folder)], [torch.ones(1)] * 4
            runner = accel.Runner(acc, model, optimizer_for(model), step=lambda model, _: loss_of(model), hooks=hooks)
            losses[folder] = runner.fit(batches, batches, epochs=epochs)[-1]["val_loss"]
    assert losses["resumed"] == losses["unbroken"]


def test_a_copy_of_an_empty_model_is_empty_and_a_compiled_one_is_whole(acc):
    model, _ = built_empty(acc, Net)
    teacher = copy.deepcopy(model)
    acc.init_weights(model)
    with pytest.raises(AccelError, match=STILL_EMPTY):
        teacher(TOKENS)
    teacher.load_state_dict(model.state_dict())
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(TOKENS), teacher(TOKENS))


@on(2, backends=["fsdp"])
def test_filling_before_set_up_works_and_says_what_it_costs(make):
    acc = make()
    with acc.init_empty():
        model = Net()
    with told("every process will hold the whole model"):
        acc.init_weights(model)
    plain = as_net(model.state_dict())
    acc.set_up(model, optimizer_for(model))
    check_trains_like(acc, model, plain)


def test_a_cast_or_a_copy_loses_no_numbers(acc):
    with acc.init_empty():
        model = nn.Sequential(
            nn.Conv2d(2, 2, 2), nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 2), 2, None, False)
        )
        model.float().double().to(memory_format=torch.channels_last)
    forbid_warnings()
    for module in (copy.deepcopy(model), model):
        acc.init_weights(module)
        assert module[0].weight.isfinite().all()


def test_a_reset_may_write_through_data(acc):
    class Layer(nn.Linear):
        def reset_parameters(self):
            self.weight.data.fill_(2)
            self.bias.data = torch.ones(1)

    forbid_warnings()
    acc.init_weights(model := built_empty(acc, Layer, 1, 1)[0])
    assert model(torch.ones(1)).item() == 3


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("maker", [0, 1])
def test_a_tied_weight_is_drawn_by_the_layer_that_made_it(maker, bias):
    def build():
        layers = nn.ModuleList([nn.Embedding(50, 100), nn.Linear(100, 50, bias)])
        layers[1 - maker].weight = layers[maker].weight
        return layers

    assert initialised_alone(build)[0].weight.std().item() == pytest.approx([1, 0.1 / 3**0.5][maker], rel=0.1)


def test_moving_an_empty_model(acc):
    with pytest.raises(NotImplementedError, match=r"set_up\(\) moves it"), acc.init_empty():
        Net().to("cpu")
    with acc.init_empty():
        model = nn.Sequential(nn.Linear(2, 2), nn.GRU(2, 2))
    with pytest.raises(AccelError, match=r"Remove its \.to\(device\)"):
        model.to("cpu")
    with pytest.raises(AccelError, match="6 of the parameters are still empty"):
        model.double().to_empty(device="cpu")(torch.ones(1, 2))
    acc.init_weights(model)
    assert model(torch.ones(1, 2).double())[0].isfinite().all()
    assert not any("_apply" in vars(module) for module in model.modules())
