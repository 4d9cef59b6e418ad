"""QLoRA with bitsandbytes, and fp8 with torchao, against the plain run on one process."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from accel import AccelError
from tests.backends.mesh.models import causal_lm
from tests.support.pool import on
from tests.support.toys import gap

BACKENDS = ["cpu", "ddp", "fsdp"]
TOKENS = torch.randint(32, (16, 8), generator=torch.Generator().manual_seed(1))


def base():
    return causal_lm(hidden_size=64, intermediate_size=64, vocab_size=32)


def qlora(folder):
    import bitsandbytes
    import peft
    import transformers

    quantisation = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantisation, device_map="cpu"
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(
        peft.prepare_model_for_kbit_training(model), peft.LoraConfig(r=64, target_modules="all-linear")
    )
    return model.train(), bitsandbytes.optim.AdamW8bit(
        [p for p in model.parameters() if p.requires_grad], 1e-3, eps=1e-4
    )


def fp8(folder):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = convert_to_float8_training(base(), config=Float8LinearConfig(emulate=True))
    return model, torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def trainable(model, weights):
    return {name: weights[name] for name, param in model.named_parameters() if param.requires_grad}


@pytest.mark.slow
@pytest.mark.parametrize("build", [qlora, fp8])
@on(2, backends=BACKENDS)
def test_it_runs_saves_and_resumes_as_the_plain_run(make, tmp_path, build):
    with make() as acc:
        if acc.is_main:
            base().save_pretrained(tmp_path / "base")
        acc.barrier()
    plain, optimizer = build(tmp_path / "base")
    start = {name: weight.clone() for name, weight in trainable(plain, plain.state_dict()).items()}
    for number, batch in enumerate(TOKENS.split(2)):
        (plain(batch, labels=batch).loss / 2).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    for options in ({}, {"sharded": True}, {"frozen": False}, {}):
        with make(batches_per_update=2) as acc:
            model, optimizer, _ = acc.set_up(*build(tmp_path / "base"))
            loader = acc.set_up_loader(DataLoader(TOKENS, 2))
            acc.load(tmp_path / "run")
            batch = next(batches := iter(loader))
            model(batch, labels=batch).loss.backward()
            acc.optimizer_step()
            acc.save(tmp_path / "run", **options)
            weights = trainable(model, model.state_dict())
            del batches
    wanted = trainable(plain, plain.state_dict())
    assert gap(weights, wanted) < 1e-3 * gap(start, wanted)


def four_bit(seed):
    from bitsandbytes.nn import Linear4bit

    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64), Linear4bit(64, 64, bias=False, compute_dtype=torch.float32))


@on(2, backends=["ddp", "fsdp"])
def test_scales_that_a_layer_cannot_take_are_never_paired_with_other_weights(make, tmp_path):
    with make() as acc:
        model = acc.set_up(four_bit(0))[0]
        torch.testing.assert_close(model(torch.ones(2, 64)), four_bit(0).to("cpu")(torch.ones(2, 64)))
        acc.save(tmp_path)
    with make() as acc:
        acc.set_up(four_bit(1))
        with pytest.raises(AccelError, match="Build it from the weights and the quantisation"):
            acc.load(tmp_path)
    with make() as acc, pytest.raises(AccelError, match=r"absmax.*Build the same"):
        acc.set_up(four_bit(acc.rank))
