"""A small character-level transformer. The same script and weights on any backend and process count:

python examples/char_lm.py
accel run --nproc 2 --set backend=ddp examples/char_lm.py
"""

import argparse
import os
import signal
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import accel

CONTEXT, WIDTH = 32, 96


class CharLM(nn.Module):
    def __init__(self, alphabet_size: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet_size, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.dropout = nn.Dropout(0.05)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 3 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet_size))

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        hidden = self.dropout(self.characters(tokens) + self.positions.weight[:length])
        future = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        for block in self.blocks:
            hidden = block(hidden, future, is_causal=True)
        return self.head(hidden)


def losses(model: CharLM, passages: Tensor) -> Tensor:
    """Each passage's mean loss at predicting its next character."""
    logits = model(passages[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), passages[:, 1:].flatten(), reduction="none").view(-1, CONTEXT).mean(1)


@torch.no_grad()
def write(model: CharLM, start: Tensor, length: int) -> list[int]:
    tokens = start.tolist()
    for _ in range(length):
        logits = model(start.new_tensor([tokens[-CONTEXT:]]))[0, -1].cpu()
        tokens.append(int(torch.multinomial((logits / 0.6).softmax(0), 1)))
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a text file (default: Python's own help text)")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--resume", type=Path, metavar="FOLDER", help="keep checkpoints here, and go on from the last")
    parser.add_argument("--kill-at", type=float, metavar="SHARE", help="kill rank 0 this far in: 0.5, say")
    args = parser.parse_args()
    if args.data and not args.data.is_file():
        parser.error(f"there is no file at {args.data}")

    text = args.data.read_text("utf-8-sig", errors="replace") if args.data else " ".join(topics.values())
    text = " ".join(text.split())
    if len(text) < 100 * CONTEXT:
        parser.error(f"the text has {len(text)} characters, and needs {100 * CONTEXT} or more")
    alphabet = sorted(set(text))
    codes = {character: code for code, character in enumerate(alphabet)}
    passages = torch.tensor([codes[character] for character in text]).unfold(0, CONTEXT + 1, CONTEXT)
    held_out = torch.arange(len(passages)) % 20 == 0

    config = {"backend": "cpu", "seed": 0, "global_batch_size": 48, "clip_grad_norm": 1.0}
    acc = accel.get_accelerator(config)
    train_loader = acc.set_up_loader(DataLoader(passages[~held_out], batch_size=16, shuffle=True))
    val_loader = acc.set_up_loader(DataLoader(passages[held_out], batch_size=64), train=False)
    updates = args.epochs * train_loader.updates_per_epoch

    model = CharLM(len(alphabet))
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / 30, 1 - done / updates))
    acc.set_up(model, optimizer, scheduler)
    if args.resume:
        acc.load(args.resume)

    for _ in range(train_loader.epoch, args.epochs):
        for batch in train_loader:
            losses(model, batch).mean().backward()
            step = acc.optimizer_step()
            scheduler.step()
            if step and acc.is_main and (step.index % 100 == 0 or step.index == updates):
                print(f"update {step.index:4}/{updates}  loss {step.loss:.4f}", flush=True)
            if args.resume and (acc.should_stop or (step and (step.index % 100 == 0 or step.index == updates))):
                path = acc.save(args.resume, keep=2)
                if acc.should_stop:
                    return print(f"stopped, with {path.name} saved") if acc.is_main else None
            if step and args.kill_at and step.index == round(args.kill_at * updates) and acc.is_main:
                print(f"update {step.index:4}/{updates}  is done, and rank 0 now gets a SIGKILL", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)

    model.eval()
    with torch.no_grad():
        val_loss = val_loader.gather([losses(model, batch) for batch in val_loader]).mean().item()
    if acc.is_main:
        sample = "".join(alphabet[code] for code in write(model, passages[0, :4].to(acc.device), 180))
        print(f"validation loss {val_loss:.4f}, and the model writes:")
        print(textwrap.fill(sample, 100, initial_indent="  ", subsequent_indent="  "))


if __name__ == "__main__":
    main()
