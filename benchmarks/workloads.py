"""The models and batches. `size` widens them for hardware that the CPU's sizes would leave idle."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Workload = tuple[nn.Module, Callable[[], tuple[Tensor, Tensor]]]


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


def _linear(layers: int, width: int, batch: int) -> Workload:
    hidden = [part for _ in range(layers - 1) for part in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*hidden, nn.Linear(width, width)), lambda: (
        torch.randn(batch, width),
        torch.randint(width, (batch,)),
    )


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.mix = nn.Linear(width, width)
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attend(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.think(x)


def _gpt(size: int) -> Workload:
    width, shape = 256 * size, (4 * size, 128 * size)
    model = nn.Sequential(nn.Embedding(4096, width), *(_Block(width) for _ in range(4)), nn.Linear(width, 4096))
    return model, lambda: (torch.randint(4096, shape), torch.randint(4096, shape))


def _cnn(size: int) -> Workload:
    layers, channels = [], 3
    for number, width in enumerate(size * base for base in (32, 32, 64, 64, 128, 128)):
        stride = 2 if number in (2, 4) else 1
        layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.GELU()]
        channels = width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))
    return model, lambda: (torch.randn(32 * size, 3, 32, 32), torch.randint(10, (32 * size,)))


WORKLOADS: dict[str, Callable[[int], Workload]] = {
    "tiny": lambda size: _linear(3, 64, 32),
    "mlp": lambda size: _linear(8, 1024 * size, 64 * size),
    "gpt": _gpt,
    "cnn": _cnn,
}
