"""The layouts of four processes, and small models to train on them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accel.tools.scenarios import TP_PLAN, GatedBlock
from tests.support.pool import on

LAYOUTS = {
    "hybrid": {"shard_size": 2},
    "tensor and sharded": {"tensor_parallel": 2},
    "tensor": {"tensor_parallel": 4},
    "tensor and replicas": {"tensor_parallel": 2, "shard_size": 1},
}
SPLIT_LAYOUTS = [name for name in LAYOUTS if name != "hybrid"]
on_four = on(4, backends=["fsdp"])


def on_each(names=LAYOUTS):
    return lambda test: pytest.mark.parametrize("layout", names)(on_four(test))


def meshed(make, layout, **config):
    """An accelerator for `net`."""
    return make(**LAYOUTS[layout] | {"tp_plan": TP_PLAN} | config)


def net(width=12):
    """No size of it divides into all the parts that a mesh makes."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 6), GatedBlock(width), GatedBlock(width), nn.Linear(6, 3))


def causal_lm(family="Llama", **options):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 8, "num_key_value_heads": 4}
    sizes |= {"vocab_size": 29, "num_hidden_layers": 2, "pad_token_id": None, "initializer_range": 0.1}
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{family}Config")(**sizes | options))


def sentences(count):
    """Tokens and labels, of which a different number counts in each row."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(29, (count, 7), generator=generator)
    is_left_out = torch.rand(count, 7, generator=generator) < 0.4
    return torch.utils.data.TensorDataset(tokens, tokens.roll(-1, 1).masked_fill(is_left_out, -100))


def token_loss(model, tokens, labels):
    return F.cross_entropy(model(tokens).logits.flatten(0, 1), labels.flatten())
