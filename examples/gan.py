"""A small GAN that learns to draw points on a ring: two models, two optimizers and two losses in one runner.

python examples/gan.py
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import accel
from accel.runner import EMA

NOISE, RADIUS = 4, 2.0


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.LeakyReLU(0.2), nn.Linear(64, 64), nn.LeakyReLU(0.2), nn.Linear(64, outputs)
    )


def draw(generator: nn.Module, count: int, device: torch.device) -> Tensor:
    return generator(torch.randn(count, NOISE, device=device))


def critic_step(models: dict[str, nn.Module], real: Tensor) -> Tensor:
    fake = draw(models["generator"], len(real), real.device).detach()
    return F.softplus(-models["critic"](real)).mean() + F.softplus(models["critic"](fake)).mean()


def generator_step(models: dict[str, nn.Module], real: Tensor) -> Tensor:
    return F.softplus(-models["critic"](draw(models["generator"], len(real), real.device))).mean()


def main() -> None:
    acc = accel.get_accelerator({"seed": 0, "global_batch_size": 128})
    angles = 2 * math.pi * torch.rand(4096)
    ring = RADIUS * torch.stack([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(4096, 2)

    models = {"critic": network(2, 1), "generator": network(NOISE, 2)}
    optimizers = {key: torch.optim.Adam(model.parameters(), 2e-3, (0.5, 0.99)) for key, model in models.items()}
    average = EMA(0.98)
    steps = {"critic": critic_step, "generator": generator_step}
    runner = accel.Runner(acc, models, optimizers, step=steps, hooks=[average])
    # With no accumulation, the whole batch sees the same critic, on any number of processes.
    runner.fit(DataLoader(ring, batch_size=128 // acc.world_size, shuffle=True), max_steps=1000)

    if acc.is_main:
        points = draw(average.model["generator"], 2000, acc.device).cpu()
        on_ring = ((points.norm(dim=1) - RADIUS).abs() < 0.3).float().mean()
        sectors = torch.histc(torch.atan2(points[:, 1], points[:, 0]), 8, -math.pi, math.pi) / len(points)
        print(f"{on_ring:.0%} of the points lie on the ring, and its emptiest eighth has {sectors.min():.0%} of them")


if __name__ == "__main__":
    main()
