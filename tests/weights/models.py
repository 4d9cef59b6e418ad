"""Small models with what makes building empty hard."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.toys import gap

TOKENS = torch.randint(29, (4, 7), generator=torch.Generator().manual_seed(1))


class Net(nn.Module):
    """It has a tied head, a buffer that no checkpoint holds, and a layer with fewer rows than there are processes."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(29, 10, padding_idx=3)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(10, 10), nn.LayerNorm(10)) for _ in range(2))
        self.gate, self.head = nn.Linear(10, 1), nn.Linear(10, 29, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.arange(70.0).view(7, 10).sin(), persistent=False)
        self.register_buffer("offset", torch.full((29,), 0.5))

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions
        for block in self.blocks:
            x = x + block(x)
        return self.head(x * self.gate(x).sigmoid()) / 10 + self.offset


def net(seed=0):
    torch.manual_seed(seed)
    return Net()


def config_of(family="Llama", **options):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 8, "num_key_value_heads": 4}
    sizes |= {"vocab_size": 29, "num_hidden_layers": 2, "initializer_range": 0.1}
    sizes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    return getattr(transformers, f"{family}Config")(**sizes | options)


def causal_lm(family="Llama", **options):
    import transformers

    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config_of(family, **options)).eval()


def with_lora(model, **options):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], **options))


def built_empty(acc, build, *arguments, **options):
    """A model from `init_empty` and its optimizer, which are set up."""
    with acc.init_empty():
        model = build(*arguments, **options)
    return acc.set_up(model, optimizer_for(model))[:2]


def optimizer_for(model):
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=0.1, momentum=0.9)


def logits_of(model, device="cpu"):
    output = model(TOKENS.to(device))
    return getattr(output, "logits", output)


def loss_of(model, device="cpu"):
    return F.cross_entropy(logits_of(model, device).flatten(0, 1), TOKENS.roll(-1, 1).flatten().to(device))


def train(acc, model, updates=2):
    """Every process has the same batch, so this is the plain run on any number of them."""
    for _ in acc.set_up_loader(range(updates * acc.world_size)) if acc.config.bitwise else range(updates):
        acc.backward_step(loss_of(model, acc.device))
        assert acc.optimizer_step()


def train_plainly(model, updates=2):
    optimizer = optimizer_for(model)
    for _ in range(updates):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def check_trains_like(acc, model, plain, tolerance=1e-5):
    assert gap(acc.state_dict(model), plain) == 0
    train(acc, model)
    train_plainly(plain)
    assert gap(acc.state_dict(model), plain) < tolerance
