"""`bf16-true` and `fp16-true` leave a model as `from_pretrained(dtype=...)` does."""

import pytest
import torch
from torch import nn

import accel
from tests.support.pool import ALL_BACKENDS, on
from tests.weights.models import TOKENS, built_empty, causal_lm, config_of, train, with_lora

DTYPES = {"bf16-true": torch.bfloat16, "fp16-true": torch.float16}


def types_in(model):
    return {name: tensor.dtype for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def t5():
    import transformers

    return transformers.T5EncoderModel(config_of("T5", d_ff=8, d_kv=2))  # in fp16 alone, a layer stays fp32


def m2m():
    import transformers

    layers = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    return transformers.M2M100Model(transformers.M2M100Config(d_model=8, vocab_size=29, **layers))  # its buffer is cast


def llava():
    import transformers

    vision = config_of("CLIPVision", image_size=4, patch_size=2)
    config = transformers.LlavaConfig(vision_config=vision, text_config=config_of(), image_token_index=1)
    return transformers.AutoModel.from_config(config, dtype=torch.float32)  # which each part's config then names


def wan():
    import diffusers

    sizes = dict.fromkeys(("text_dim", "freq_dim", "ffn_dim", "attention_head_dim"), 12)
    return diffusers.WanTransformer3DModel(num_attention_heads=1, num_layers=1, rope_max_seq_len=4, **sizes)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("build", [causal_lm, t5, m2m, llava, wan])
def test_each_tensor_has_the_type_that_from_pretrained_gives_it(build, precision, tmp_path):
    (model := build()).save_pretrained(tmp_path)
    theirs = type(model).from_pretrained(tmp_path, **{"torch_dtype" if build is wan else "dtype": DTYPES[precision]})
    with accel.get_accelerator("cpu", precision=precision) as acc:
        acc.set_up(model)
    assert types_in(model) == types_in(theirs)
    assert all(map(torch.equal, model.buffers(), theirs.buffers()))


@on(1, 2, backends=[backend for backend in ALL_BACKENDS if "xla" not in backend])
def test_rotary_frequencies_are_not_rounded(make):
    exact = causal_lm(head_dim=8).model.rotary_emb.inv_freq
    assert not torch.equal(exact.half().float(), exact)
    for precision in DTYPES:
        with make(precision=precision, loss_scale=4) as acc:
            model, _ = built_empty(acc, lambda: with_lora(causal_lm(head_dim=8)))
            acc.init_weights(model)
            train(acc, model, 1)
            assert torch.equal(model.get_base_model().model.rotary_emb.inv_freq, exact)
            assert {param.dtype for param in model.parameters()} == {DTYPES[precision]}


@on(2)
def test_a_layer_that_stays_in_fp32_trains_inside_a_model_of_the_scripts_own(make):
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = t5(), nn.Linear(16, 1)

        def forward(self, tokens):
            return self.head(self.encoder(tokens).last_hidden_state)

    acc, model = make(precision="fp16-true", loss_scale=4), Outer()
    acc.set_up(model, torch.optim.SGD(model.parameters(), lr=0.01))
    before = {key: value for key, value in acc.state_dict(model).items() if ".wo." in key}
    acc.backward_step(model(TOKENS).square().mean())
    assert acc.optimizer_step()
    after = acc.state_dict(model)
    assert {key for key, dtype in types_in(model).items() if dtype == torch.float32} == before.keys() != set()
    assert not any(torch.equal(after[key], value) for key, value in before.items())
