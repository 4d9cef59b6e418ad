"""state_dict, deepcopy, pickles and save_pretrained, where each process holds only a part."""

import copy
import io
import weakref

import pytest
import torch
from torch import nn

from accel import AccelError
from tests.backends.mesh.models import LAYOUTS, causal_lm, meshed, net, on_four, sentences, token_loss
from tests.backends.test_fsdp import on_two
from tests.backends.test_fsdp_whole import X, fit
from tests.support.pool import on
from tests.support.toys import gap

pytestmark = pytest.mark.torch_version


def trained(acc, kind=torch.optim.AdamW):
    model = nn.Sequential(net(), nn.BatchNorm1d(3, affine=False))
    optimizer = kind(model.parameters(), lr=0.01, eps=1e-3) if kind is torch.optim.AdamW else kind(model.parameters())
    if acc:
        acc.set_up(model, optimizer)
    fit(acc, model, optimizer, 2)
    return model, optimizer


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    assert b"accel.backends" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def check_whole_state(acc):
    """All ask, and then one alone while the others train on, and while they close."""
    (model, optimizer), (plain, plain_optimizer) = trained(acc), trained(None)
    for asking in (range(acc.world_size), [acc.world_size - 1], [0]):
        if acc.rank in asking:
            weights, state = model.state_dict(), optimizer.state_dict()
            assert {(type(tensor), tensor.device.type) for tensor in weights.values()} == {(torch.Tensor, "cpu")}
            torch.testing.assert_close(weights, plain.state_dict())
            torch.testing.assert_close(state["state"], plain_optimizer.state_dict()["state"])
            for duplicate in (copy.deepcopy, through_a_file):
                pair, wanted = duplicate((model, optimizer)), copy.deepcopy((plain, plain_optimizer))
                if acc.is_sharded:  # or else they are the script's to move, and a plain backward would need all
                    fit(None, *pair, 1), fit(None, *wanted, 1)
                    assert gap(pair[0], wanted[0]) < 1e-5
                assert len(pair[1].state) == len(wanted[1].state)
        if asking != [0]:
            fit(acc, model, optimizer, 1), fit(None, plain, plain_optimizer, 1)


@on(2, 3, backends=["fsdp"])
def test_on_fsdp(make):
    for config in ({}, {"find_unused_parameters": False, "activation_checkpointing": True}):
        with make(**config) as acc:
            check_whole_state(acc)


@pytest.mark.parametrize("layout", LAYOUTS)
@on_four
def test_on_a_mesh(make, layout):
    check_whole_state(meshed(make, layout))


@on(2, backends=["cpu", "ddp"])
def test_with_shard_optimizer(make):
    with make(shard_optimizer=True) as acc:
        check_whole_state(acc)
    acc = make(shard_optimizer=True)
    (_, optimizer), (_, plain) = (trained(own, torch.optim.Adafactor) for own in (acc, None))
    if acc.is_main:
        torch.testing.assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"], rtol=1e-3, atol=1e-6)


@on_two
def test_save_pretrained_on_the_main_process_alone(make, tmp_path):
    import peft
    import transformers

    acc, tokens = make(), sentences(4).tensors
    for name in ("tied", "adapter"):
        model = causal_lm(tie_word_embeddings=True)
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)) if name == "adapter" else model
        acc.set_up(model, optimizer := torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1))
        token_loss(model, *tokens).backward()
        optimizer.step()
        if acc.is_main:
            model.save_pretrained(tmp_path / name)
        acc.barrier()
        if name == "adapter":
            opened = peft.PeftModel.from_pretrained(causal_lm(tie_word_embeddings=True), tmp_path / name)
        else:
            opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        with torch.no_grad():
            torch.testing.assert_close(opened(tokens[0]).logits, model(tokens[0]).logits)


WRITES = [
    lambda model: model.state_dict()["0.0.weight"].mul_(2),
    lambda model: model.state_dict()["0.0.weight"][0].data.fill_(1),
    lambda model: model.state_dict()["1.running_mean"].add_(1),
    lambda model: [tensor.data.copy_(tensor.flip(0)) for tensor in model[0].state_dict().values()],
    lambda model: model.state_dict()["0.0.bias"].copy_(model.state_dict()["0.0.bias"] + 1),
    lambda model: model.state_dict()["0.0.bias"].data.copy_(model[0][0].bias.data * 0.5),
    lambda model: model.state_dict()["0.0.bias"].numpy().fill(1),
]


@on_two
def test_a_write_to_a_state_dicts_tensor_reaches_the_model_as_in_pytorch(make):
    acc = make()
    (model, optimizer), (plain, _) = trained(acc), trained(None)
    for own in (model, plain):
        own.eval()
    for write in WRITES:
        write(model), write(plain)
        torch.testing.assert_close(model(X), plain(X), atol=1e-4, rtol=1e-4)
    kept = [{key: value.detach() for key, value in own.state_dict().items()} for own in (model, plain)]
    for _ in range(2):
        for state in kept:
            state["0.3.bias"].data.add_(1)
        torch.testing.assert_close(model[0][3].bias.sum(), plain[0][3].bias.sum())
    fit(acc, model, optimizer, 1)
    kept[0]["0.3.bias"].add_(1)
    with pytest.raises(AccelError, match=r"an earlier model\.state_dict"):
        model(X)


@on_two
def test_weights_that_another_process_has_already_changed_back_are_not_mixed_in(make):
    acc = make()
    model, _ = trained(acc)
    weight = model[0][0].weight.data
    with pytest.raises(AccelError, match=r"put acc\.barrier"):  # noqa: PT012
        weight.mul_(2)
        if acc.is_main:
            model.state_dict()
        weight.div_(2)
        acc.barrier()


@on_two
def test_a_forward_on_one_process_does_not_mix_its_changed_weights_with_the_others(make):
    """As a script that swaps its moving average in under `if acc.is_main:`, to draw samples."""
    acc = make()
    model, _ = trained(acc)
    with pytest.raises(AccelError, match="some processes have changed the weights"), torch.no_grad():  # noqa: PT012
        if acc.is_main:
            model[0][0].weight.mul_(2)
            model.eval()(X)
        acc.barrier()


@on_two
def test_a_forward_on_one_process_has_what_all_have_written_to_a_state_dict(make):
    acc = make()
    (model, _), (plain, _) = trained(acc), trained(None)
    for own in (model, plain):
        own.eval().state_dict()["0.0.weight"].mul_(2)
    with torch.no_grad():
        found = acc.broadcast(model(X) if acc.is_main else None)
        torch.testing.assert_close(found, plain(X))


@on_two
def test_assigning_a_shard_to_a_plain_tensors_data_gives_it_the_whole(make):
    (model, _), (plain, _) = trained(make()), trained(None)
    for average in (torch.zeros(6, 6), nn.Parameter(torch.zeros(1))):
        average.data = model[0][0].weight.data.clone()
        torch.testing.assert_close(average.detach(), plain[0][0].weight.detach())


@on_two
def test_a_saliency_map_leaves_no_nan(make):
    acc = make()
    (model, optimizer), (plain, plain_optimizer) = trained(acc), trained(None)
    for own in (model, plain):
        own.eval()
    for x in acc.set_up_loader([X, X], train=False):
        model(x.clone().requires_grad_()).sum().backward()
    assert all(param.grad is None for param in model.parameters())
    inputs = [X.clone().requires_grad_() for _ in range(2)]
    for own, x in zip((model, plain), inputs, strict=True):
        own(x).square().mean().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
    optimizer.step(), plain_optimizer.step()
    assert gap(model, plain) < 1e-5


class Forwarding(nn.Module):
    """As peft's models are."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return super().__getattr__(name) if name == "inner" else getattr(self.inner, name)


@on_two
def test_a_wrappers_copy_is_the_wrapper(make):
    acc, early, late = make(), Forwarding(net()), net()
    acc.set_up([early, late])
    for duplicate in map(copy.deepcopy, (early, Forwarding(late))):
        assert type(duplicate) is Forwarding
        torch.testing.assert_close(duplicate.inner.state_dict(), net().state_dict())


@on_two
def test_an_average_is_swapped_in_and_out_through_data(make):
    found = []
    for acc in (make(), None):
        model, optimizer = trained(acc)
        averages = [param.data * 0.5 for param in model.parameters()]
        for _ in range(2):
            for place, param in enumerate(model.parameters()):
                param.data, averages[place] = averages[place], param.data
            found.append(model(X))
        fit(acc, model, optimizer, 1)
        moment = optimizer.state[model[0][0].weight]["exp_avg"]
        moment[:4].zero_()
        found += [model(X), moment.norm(), averages[0].sum()]
    torch.testing.assert_close(found[:5], found[5:], atol=1e-4, rtol=1e-4)


@on(2, backends=["fsdp", "cpu"])
def test_a_write_to_the_optimizers_state_dict_is_loaded_or_stops_the_step(make):
    acc = make(shard_optimizer=True)
    (model, optimizer), (plain, plain_optimizer) = trained(acc), trained(None)
    for own in (optimizer, plain_optimizer):
        saved = own.state_dict()
        saved["state"][0]["exp_avg"].mul_(-3)
        own.load_state_dict(saved)
    fit(acc, model, optimizer, 1), fit(None, plain, plain_optimizer, 1)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    memory = weakref.ref(optimizer.state_dict()["state"][0]["exp_avg"][0].zero_().untyped_storage())
    assert memory() is None
    with pytest.raises(AccelError, match=r"Pass the dict to optimizer\.load_state_dict"):
        fit(acc, model, optimizer, 1)


@on(2, backends=["fsdp", "cpu"])
def test_a_state_that_another_process_has_already_rolled_back_is_not_mixed_in(make):
    _, optimizer = trained(acc := make(shard_optimizer=True))
    earlier = optimizer.state_dict()
    with pytest.raises(AccelError, match=r"put acc\.barrier"):  # noqa: PT012
        if acc.is_main:
            optimizer.state_dict()
        optimizer.load_state_dict(earlier)
        acc.barrier()
