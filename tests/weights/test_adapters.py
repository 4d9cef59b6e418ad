"""Adapters that depend on their base, and bases that move under an adapter, against peft's own loading."""

import json

import pytest
import torch
from torch import nn

import accel
from accel import AccelError
from tests.support.pool import ALL_BACKENDS, on
from tests.support.toys import forbid_warnings, gap
from tests.weights.models import built_empty, causal_lm, logits_of, train, train_plainly, with_lora

DERIVED = {
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "mica": {"init_lora_weights": "mica"},
    "dora": {"use_dora": True},
    "pissa and dora": {"init_lora_weights": "pissa", "use_dora": True},
}


@pytest.fixture
def acc():
    with accel.get_accelerator("cpu") as acc:
        yield acc


def other_base():
    (model := causal_lm()).apply(lambda module: [param.data.normal_() for param in module.parameters(recurse=False)])
    return model


def check_same_logits(acc, model, plain):
    with torch.no_grad():
        torch.testing.assert_close(logits_of(model, acc.device).cpu(), logits_of(plain))


def check_derived(acc, folder, kind):
    import peft

    train_plainly(trained := with_lora(causal_lm(), **DERIVED[kind]))
    if acc.is_main:
        causal_lm().save_pretrained(folder / "base")
        trained.save_pretrained(folder / "adapter")
    model, _ = built_empty(acc, lambda: with_lora(causal_lm(), **DERIVED[kind]))
    acc.load_weights(model, folder / "base")
    check_same_logits(acc, model, causal_lm())
    acc.load_weights(model, folder / "adapter")
    check_same_logits(acc, model, trained)
    train(acc, model, 1)
    acc.save_weights(model, folder / "tuned")
    check_same_logits(acc, model, peft.PeftModel.from_pretrained(causal_lm(), folder / "tuned"))


@on(1, 2, backends=ALL_BACKENDS)
def test_the_untouched_base_and_then_a_pissa_adapter(make, tmp_path):
    check_derived(make(), tmp_path, "pissa")


@on(1, 2, backends=["fsdp"])
def test_its_kin(make, tmp_path):
    for kind in [*DERIVED][1:]:
        with make() as acc:
            check_derived(acc, tmp_path / kind, kind)


def test_a_base_is_not_loaded_under_an_adapter_that_has_changed_another(acc, tmp_path):
    import peft

    causal_lm().save_pretrained(tmp_path / "base")
    filled, before = (with_lora(other_base(), init_lora_weights="pissa") for _ in range(2))
    drawn, _ = built_empty(acc, lambda: with_lora(causal_lm(), init_lora_weights="pissa_niter_2"))
    factored = peft.get_peft_model(other_base(), peft.OSFConfig(target_modules=["q_proj"]))
    for model in (filled, drawn, factored):
        with pytest.raises(AccelError, match=r"Load the base model first, and then call get_peft_model\(\)"):
            acc.load_weights(model, tmp_path / "base")
    assert gap(filled, before) == 0

    filled.save_pretrained(tmp_path / "adapter")
    with pytest.raises(AccelError, match=r"init_lora_weights='pissa'.*different bases"):
        acc.load_weights(with_lora(causal_lm()), tmp_path / "adapter")


def test_dora_follows_a_new_base_unless_it_is_trained(acc, tmp_path):
    causal_lm().save_pretrained(tmp_path)
    acc.load_weights(model := with_lora(other_base(), use_dora=True), tmp_path)
    check_same_logits(acc, model, causal_lm())
    train_plainly(model)
    trained = {key: value.clone() for key, value in model.state_dict().items()}
    acc.load_weights(model, tmp_path)
    assert gap(model, trained) == 0


def test_a_change_to_the_base_that_peft_cannot_repeat_is_saved(acc, tmp_path):
    import peft

    train_plainly(model := with_lora(causal_lm(), init_lora_weights="pissa_niter_1"))
    acc.save_weights(model, tmp_path)
    assert gap(peft.PeftModel.from_pretrained(causal_lm(), tmp_path), model) == 0
    acc.load_weights(other := with_lora(causal_lm()), tmp_path)
    assert gap(other, model) == 0


@on(1, 2, backends=ALL_BACKENDS)
def test_an_adapters_folder_has_the_statistics_that_training_moved(make, tmp_path):
    import peft

    def base():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))

    def build():
        return peft.get_peft_model(base(), peft.LoraConfig(r=2, target_modules=["0"]))

    forbid_warnings()
    acc, model = make(), build()
    acc.set_up(model, torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.1))
    acc.backward_step(model(torch.randn(8, 4).to(acc.device) + 3).square().mean())
    acc.optimizer_step()
    acc.save_weights(model, tmp_path / "adapter")
    state = acc.state_dict(model)
    assert state["base_model.model.1.running_mean"].any()
    assert gap(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter"), state) == 0
    acc.load_weights(other := build(), tmp_path / "adapter")
    assert gap(other, state) == 0

    build().save_pretrained(own := tmp_path / f"peft-{acc.rank}")
    ours, theirs = (json.loads((folder / "adapter_config.json").read_text()) for folder in (tmp_path / "adapter", own))
    assert ours == theirs
