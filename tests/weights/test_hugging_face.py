"""transformers and peft are the independent answer: their folders load, and they open what accel saves."""

import json
import warnings
from unittest import mock

import pytest
import safetensors.torch
import torch

import accel
from accel import AccelError
from accel.weights import saving
from tests.support.pool import ALL_BACKENDS, on
from tests.support.toys import forbid_warnings, gap
from tests.weights.models import (
    TOKENS,
    built_empty,
    causal_lm,
    check_trains_like,
    config_of,
    logits_of,
    with_lora,
)
from tests.weights.test_files import read_folder

FAMILIES = {
    "Llama": {"tie_word_embeddings": True},
    "GPT2": {},  # its initialiser reaches into child layers
    "GPTNeoX": {},  # its head has another name in files
    "Mixtral": {"num_local_experts": 11, "experts_implementation": "eager"},  # its files have a tensor for each expert
}


@pytest.fixture
def acc():
    with accel.get_accelerator("cpu") as acc:
        yield acc


def from_pretrained(folder, kind="AutoModelForCausalLM", **options):
    import transformers

    model, found = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(found.values()), found
    return model


def check_round_trip(acc, folder, family):
    """From `save_pretrained`, through training, to `from_pretrained`."""
    forbid_warnings()
    plain = causal_lm(family, **FAMILIES[family])
    if acc.is_main:
        plain.save_pretrained(folder / "base", max_shard_size="8KB")
    model, _ = built_empty(acc, causal_lm, family, **FAMILIES[family])
    assert acc.load_weights(model, folder / "base") == ([], [])
    check_trains_like(acc, model, plain)
    with mock.patch.object(saving, "FILE_BYTES", 9000):
        acc.save_weights(model, folder / "tuned")
    state = acc.state_dict(model)
    if acc.is_main:
        for name in ("config.json", "generation_config.json"):
            assert (folder / "tuned" / name).read_text() == (folder / "base" / name).read_text()
        model.config.save_pretrained(folder / "tuned")
        assert (folder / "tuned" / "config.json").read_text() == (folder / "base" / "config.json").read_text()
        assert gap(from_pretrained(folder / "tuned"), state) == 0
        assert read_folder(folder / "tuned").keys() == read_folder(folder / "base").keys()


@on(1, 2, backends=["cpu", "fsdp"])
def test_from_save_pretrained_to_from_pretrained(make, tmp_path):
    for family in FAMILIES:
        with make() as acc:
            check_round_trip(acc, tmp_path / family, family)


@pytest.mark.parametrize("family", [*FAMILIES, "Bert", "T5"])
def test_init_weights_draws_as_transformers_does(acc, family):
    import transformers

    def build():
        kind = {"Bert": "AutoModelForMaskedLM", "T5": "AutoModelForSeq2SeqLM"}.get(family, "AutoModelForCausalLM")
        options = {"hidden_size": 64, "intermediate_size": 64, "pad_token_id": 2, "d_ff": 64, "d_kv": 8}
        return getattr(transformers, kind).from_config(config_of(family, **FAMILIES.get(family, {}), **options))

    torch.manual_seed(0)
    plain, (model, _) = build(), built_empty(acc, build)
    with warnings.catch_warnings(action="error"):
        acc.init_weights(model)
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours == 0, theirs == 0), name
        assert ours.square().mean().item() == pytest.approx(theirs.square().mean().item(), rel=0.35), name
    assert all(map(torch.equal, model.buffers(), plain.buffers()))


def test_keys_are_matched_as_from_pretrained_does(acc, tmp_path):
    import transformers

    config = config_of("Bert")
    base = transformers.BertModel(config)
    old = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): tensor for key, tensor in base.state_dict().items()}
    old["embeddings.position_ids"] = torch.arange(512)[None]
    safetensors.torch.save_file(old, tmp_path / "model.safetensors")
    model, _ = built_empty(acc, transformers.BertForSequenceClassification, config)
    with pytest.raises(AccelError, match=r"\(missing: classifier\.weight, classifier\.bias\)"):
        acc.load_weights(model, tmp_path)
    acc.load_weights(model, tmp_path, strict=False)
    acc.init_weights(model)
    assert gap(model.bert, base) == 0
    assert model.classifier.weight.std().item() == pytest.approx(0.1, rel=0.4)

    acc.save_weights(model, tmp_path)
    found = acc.load_weights(other := transformers.BertModel(config), tmp_path, strict=False)
    assert found == ([], ["classifier.weight", "classifier.bias"])
    assert gap(other, base) == 0


def test_a_mixture_with_an_expert_missing_is_refused(acc, tmp_path):
    causal_lm("Mixtral").save_pretrained(tmp_path)
    whole = read_folder(tmp_path)
    for gone, message in [("0.block_sparse_moe.experts.7.w1", "cannot convert"), ("experts.7.", "shapes differ")]:
        safetensors.torch.save_file(
            {key: whole[key] for key in whole if gone not in key}, tmp_path / "model.safetensors"
        )
        with pytest.raises(AccelError, match=message):
            acc.load_weights(causal_lm("Mixtral"), tmp_path)


def lora_llama():
    return with_lora(causal_lm(), modules_to_save=["lm_head"])


def check_lora(acc, folder):
    import peft

    if acc.is_main:
        causal_lm().save_pretrained(folder / "base")
    model, _ = built_empty(acc, lora_llama)
    assert acc.load_weights(model, folder / "base") == ([], [])
    with torch.no_grad():  # a new adapter changes nothing
        torch.testing.assert_close(logits_of(model, acc.device).cpu(), logits_of(causal_lm()))
    (plain := lora_llama()).load_state_dict(state := acc.state_dict(model))
    assert all(0.1 < tensor.abs().max() <= 0.25 for key, tensor in state.items() if "lora_A" in key)
    check_trains_like(acc, model, plain)

    acc.save_weights(model, folder / "adapter")
    acc.save_weights(model, folder / "all.safetensors")
    state = acc.state_dict(model)
    if acc.is_main:
        assert gap(peft.PeftModel.from_pretrained(from_pretrained(folder / "base"), folder / "adapter"), state) == 0
    for names in (["base", "adapter"], ["all.safetensors"]):
        with acc.init_empty():
            other = lora_llama()
        acc.set_up(other)
        for name in names:
            assert acc.load_weights(other, folder / name) == ([], [])
        assert gap(acc.state_dict(other), state) == 0


@on(1, 2, backends=ALL_BACKENDS)
def test_a_lora_model(make, tmp_path):
    check_lora(make(), tmp_path)


def test_other_ways_to_an_adapter(acc, tmp_path):
    import peft

    causal_lm().save_pretrained(tmp_path)
    with acc.init_empty():
        base = causal_lm()
    acc.init_weights(model := with_lora(base))  # wrapped outside the block
    assert all(param.any() != ("lora_B" in name) for name, param in model.named_parameters())

    with acc.init_empty():
        model = peft.get_peft_model(causal_lm(), peft.IA3Config(task_type="CAUSAL_LM"))
    acc.load_weights(model, tmp_path)
    with pytest.raises(AccelError, match=r"still empty: .*ia3"):
        model(TOKENS)
    with pytest.raises(AccelError, match="add any other kind once the base model is filled"):
        acc.init_weights(model)

    acc.save_weights(model := with_lora(causal_lm(), init_lora_weights=False), tmp_path)  # beside its base
    other, _ = built_empty(acc, lambda: with_lora(causal_lm()))
    assert acc.load_weights(other, tmp_path) == ([], [])
    torch.testing.assert_close(logits_of(other), logits_of(model), rtol=0, atol=0)
    with pytest.raises(AccelError, match="no place for the adapter"):
        acc.load_weights(causal_lm(), tmp_path)
    assert acc.load_weights(causal_lm(), tmp_path / "model.safetensors") == ([], [])
    model.add_adapter("second", peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(AccelError, match="only of one adapter"):
        acc.save_weights(model, tmp_path)


@on(1, 2, backends=["cpu", "fsdp"])
def test_a_tied_weight_with_two_values_in_the_file(make, tmp_path):
    acc, untied = make(), causal_lm()
    if acc.is_main:
        untied.save_pretrained(tmp_path)
    model, _ = built_empty(acc, causal_lm, tie_word_embeddings=True)
    for path in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(AccelError, match=r"embed_tokens\.weight and lm_head\.weight are one tied weight"):
            acc.load_weights(model, path)


def test_what_no_file_holds_is_initialised_as_by_transformers(acc, tmp_path):
    import transformers

    sizes = {
        "d_model": 8,
        "vocab_size": 29,
        "pad_token_id": 0,
        "decoder_start_token_id": 0,
        "max_position_embeddings": 9,
    }
    layers = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    (plain := transformers.MarianMTModel(config := transformers.MarianConfig(**sizes, **layers))).save_pretrained(
        tmp_path
    )
    acc.load_weights(model := built_empty(acc, transformers.MarianMTModel, config)[0], tmp_path)
    assert gap(model, plain) == 0

    model, _ = built_empty(acc, causal_lm, initializer_range=0.9)
    acc.init_weights(model.lm_head)
    assert model.lm_head.weight.std().item() == pytest.approx(0.9, rel=0.2)
    assert model.model.norm.weight.isnan().all()


def test_adapters_that_would_be_wrong_in_silence(acc, tmp_path):
    import peft

    (base := causal_lm(tie_word_embeddings=True)).save_pretrained(tmp_path / "base")

    def build(**options):
        return with_lora(causal_lm(tie_word_embeddings=True), modules_to_save=["lm_head"], **options)

    build(lora_alpha=64).save_pretrained(tmp_path / "adapter")
    model, _ = built_empty(acc, build)
    with pytest.raises(AccelError, match="Load the base first"):
        acc.load_weights(model, tmp_path / "adapter")
    acc.load_weights(model, tmp_path / "base")
    torch.testing.assert_close(logits_of(model), logits_of(base))
    with pytest.raises(AccelError, match=r"another lora_alpha \(64, not 8\)"):
        acc.load_weights(model, tmp_path / "adapter")
    with pytest.raises(AccelError, match="holds an adapter, which from_pretrained"):
        acc.save_weights(base, tmp_path / "adapter")
    assert not (tmp_path / "adapter" / "model.safetensors").exists()
    base.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(AccelError, match=r"has had add_adapter\(\)"):
        acc.save_weights(base, tmp_path / "injected")


def test_new_tokens_and_a_new_head_are_saved_with_an_adapter(tmp_path):
    import peft
    import transformers

    causal_lm().save_pretrained(tmp_path / "base")

    def resized(seed):
        torch.manual_seed(seed)
        base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
        base.resize_token_embeddings(33, mean_resizing=False)
        return base

    with accel.get_accelerator("cpu") as acc:
        acc.set_up(model := with_lora(resized(0), task_type="SEQ_CLS"))
        acc.save(tmp_path / "run", frozen=False)
        acc.save_weights(model, tmp_path / "adapter")
        model.peft_config["default"].save_pretrained(tmp_path / "adapter")
    opened = peft.PeftModel.from_pretrained(resized(1), tmp_path / "adapter")
    assert gap(opened.get_input_embeddings(), model.get_input_embeddings()) == 0
    with accel.get_accelerator("cpu") as acc:
        acc.set_up(resumed := with_lora(resized(2), task_type="SEQ_CLS"))
        acc.load(tmp_path / "run")
    assert gap(resumed, model) == 0


def test_a_config_that_cannot_be_read_is_not_taken_for_one_that_fits(acc, tmp_path):
    causal_lm().save_pretrained(tmp_path / "base")
    acc.set_up(model := with_lora(from_pretrained(tmp_path / "base")))
    (tmp_path / "base").rename(tmp_path / "moved")
    forbid_warnings()
    acc.save_weights(model, tmp_path / "adapter")
    embeddings = "base_model.model.model.embed_tokens.weight"  # which may have been resized
    assert embeddings in safetensors.torch.load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert embeddings in read_folder(acc.save(tmp_path / "run", frozen=False))
    for damaged in ('{"lora_alpha": 6', "8"):
        (tmp_path / "adapter" / "adapter_config.json").write_text(damaged)
        with pytest.raises(AccelError, match=r"adapter_config\.json is damaged"):
            acc.load_weights(model, tmp_path / "adapter")
    (tmp_path / "adapter" / "adapter_config.json").unlink()
    assert acc.load_weights(model, tmp_path / "adapter") == ([], [])


@on(1, 2, backends=["cpu", "fsdp"])
def test_a_tuned_model_generates_as_its_base_does(make, tmp_path):
    import transformers

    def build():
        config = transformers.AutoConfig.from_pretrained(tmp_path / "base")
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def settings(name):
        saved = json.loads((tmp_path / name / "generation_config.json").read_text())
        return saved["eos_token_id"], saved["temperature"], saved.get("max_new_tokens")

    acc, base = make(), causal_lm().bfloat16()
    base.generation_config.update(eos_token_id=[3, 4], do_sample=True, temperature=0.6)
    if acc.is_main:
        base.save_pretrained(tmp_path / "base")
    acc.barrier()
    model, _ = built_empty(acc, build)
    model.generation_config.max_new_tokens = 5
    acc.load_weights(model, tmp_path / "base")
    assert (model.generation_config.eos_token_id, model.generation_config.max_new_tokens) == ([3, 4], 5)
    acc.save_weights(model, tmp_path / "tuned")
    assert settings("tuned") == ([3, 4], 0.6, 5)
    model.generation_config.do_sample = False  # save_pretrained refuses that beside a temperature
    acc.save_weights(model, tmp_path / "greedy")
    assert from_pretrained(tmp_path / "greedy").generation_config.do_sample is False
    acc.save_weights(build(), tmp_path / "resumed")
    assert settings("resumed") == ([3, 4], 0.6, None)

    acc.save_weights(from_pretrained(tmp_path / "base").float(), tmp_path / "widened")
    assert from_pretrained(tmp_path / "widened").dtype == torch.float32
