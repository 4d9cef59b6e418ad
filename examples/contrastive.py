"""A two-tower contrastive model on scikit-learn's digits, whose loss sees 512 samples at once. Needs scikit-learn.

One tower gets a digit's upper half and the other its lower half, and they learn to find each other.

python examples/contrastive.py [--log FOLDER]
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import accel

GLOBAL_BATCH, MICRO_BATCH = 512, 32


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.upper, self.lower = (
            nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Dropout(0.2), nn.Linear(256, 32)) for _ in range(2)
        )
        self.log_scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, halves: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return F.normalize(self.upper(halves[0])), F.normalize(self.lower(halves[1]))

    def loss(self, upper: Tensor, lower: Tensor) -> Tensor:
        logits, labels = self.log_scale.exp() * upper @ lower.T, torch.arange(len(upper), device=upper.device)
        return (F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--log", help="a folder for TensorBoard's curves")
    args = parser.parse_args()

    acc = accel.get_accelerator(seed=0, global_batch_size=GLOBAL_BATCH, trackers=args.log and {"tensorboard": args.log})
    pixels = torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1
    train, test = random_split(TensorDataset(*pixels.chunk(2, dim=1)), [0.8, 0.2])
    model = TwoTowers()
    acc.set_up(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    loader = acc.set_up_loader(DataLoader(train, MICRO_BATCH, shuffle=True))

    for _ in range(args.epochs):
        for halves in loader:
            acc.backward_joint(model, halves, model.loss)
            if (step := acc.optimizer_step()) and args.log:
                acc.log({"loss": step.loss, "scale": model.log_scale.exp()})

    model.eval()
    test_loader = acc.set_up_loader(DataLoader(test, 128), train=False)
    with torch.no_grad():
        upper, lower = test_loader.gather([model(halves) for halves in test_loader])
    found = ((upper @ lower.T).topk(10).indices.cpu() == torch.arange(len(test))[:, None]).any(1).float().mean()
    acc.print(f"the right lower half is among the first 10 of {len(test)} for {found:.1%} of held-out digits")


if __name__ == "__main__":
    main()
