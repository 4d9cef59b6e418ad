"""An image classifier on scikit-learn's handwritten digits, through the runner. Needs scikit-learn.

python examples/digits.py [--out FOLDER]
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import accel
from accel.runner import Checkpoint, Metrics

CONFIG = {
    "accelerator": {"seed": 0, "global_batch_size": 64, "handle_signals": True},
    "optimizer": {"name": "AdamW", "lr": 0.01, "weight_decay": 0.05},
    "scheduler": {"name": "cosine", "warmup": 0.1},
}


def step(model: nn.Module, batch: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
    images, labels = batch
    logits = model(images)
    return {"loss": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--out", type=Path, help="a folder for checkpoints and TensorBoard's curves; a rerun resumes")
    args = parser.parse_args()

    acc = accel.get_accelerator(CONFIG)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16
    train, val, test = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.7, 0.1, 0.2])
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.GELU()),
        *(nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.GELU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 4 * 4, 10)),
    )

    loader = acc.set_up_loader(DataLoader(train, batch_size=32, shuffle=True))  # here, for the schedule's length
    optimizer = accel.optim.build_optimizer(model, CONFIG)
    scheduler = accel.optim.build_scheduler(optimizer, CONFIG, total_steps=args.epochs * loader.updates_per_epoch)
    hooks = []
    if args.out:
        hooks = [Metrics(10, tensorboard=args.out), Checkpoint(args.out, best="val_accuracy", mode="max")]

    runner = accel.Runner(acc, model, optimizer, scheduler, step=step, hooks=hooks)
    runner.fit(loader, DataLoader(val, batch_size=128), epochs=args.epochs)
    if not acc.should_stop:
        accuracy = runner.evaluate(DataLoader(test, batch_size=128))["accuracy"]
        if acc.is_main:
            print(f"accuracy on {len(test)} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
