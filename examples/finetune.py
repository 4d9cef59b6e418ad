"""Fine-tunes distilgpt2 in a hand-written loop, with each batch weighted by its tokens. Needs transformers.

python examples/finetune.py [--model NAME_OR_FOLDER] [--data FILE] [--out FOLDER]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import accel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--data", type=Path, help="text with blank lines between paragraphs (default: Python's help)")
    parser.add_argument("--paragraphs", type=int, default=240, help="how many to train on")
    parser.add_argument("--out", type=Path, help="a folder for the model, as transformers saves it")
    args = parser.parse_args()

    acc = accel.get_accelerator({"seed": 0, "global_batch_size": 8, "clip_grad_norm": 1.0})
    with acc.main_first():  # one download for all
        tokenizer, model = AutoTokenizer.from_pretrained(args.model), AutoModelForCausalLM.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(texts: list[str]) -> dict[str, torch.Tensor]:
        batch = tokenizer(texts, truncation=True, max_length=48, padding=True, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    text = args.data.read_text("utf-8-sig", errors="replace") if args.data else "\n\n".join(topics.values())
    paragraphs = list(dict.fromkeys(" ".join(each.split()) for each in text.split("\n\n") if len(each.split()) > 8))
    if len(paragraphs) < 10:
        parser.error("the text needs ten or more paragraphs, with blank lines between them")
    held_out, rest = paragraphs[::10][:16], [each for number, each in enumerate(paragraphs) if number % 10]
    loader = acc.set_up_loader(DataLoader(rest[: args.paragraphs], batch_size=4, shuffle=True, collate_fn=collate))
    val_loader = acc.set_up_loader(DataLoader(held_out, batch_size=4, collate_fn=collate), train=False)

    optimizer = accel.optim.build_optimizer(model, lr=1e-4, weight_decay=0.01, exempt=["bias", "norm", "embedding"])
    scheduler = accel.optim.warmup_schedule(optimizer, loader.updates_per_epoch, "linear", warmup=0.1)
    model, optimizer, scheduler = acc.set_up(model, optimizer, scheduler)

    def loss_and_tokens(batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss is a mean over the predicted tokens, so their count is its weight."""
        return model(**batch).loss, (batch["labels"][:, 1:] != -100).sum()

    def report(when: str) -> None:
        model.eval()
        with torch.no_grad():
            losses, tokens = val_loader.gather([loss_and_tokens(batch) for batch in val_loader])
        if acc.is_main:
            print(f"perplexity {when}: {((losses * tokens).sum() / tokens.sum()).exp():.1f}", flush=True)
        model.train()

    report("before")
    for batch in loader:
        loss, tokens = loss_and_tokens(batch)
        acc.backward_step(loss, weight=tokens)
        step = acc.optimizer_step()
        scheduler.step()
        if step and acc.is_main and step.index % 5 == 0:
            print(f"update {step.index}/{loader.updates_per_epoch}  loss {step.loss:.3f}", flush=True)
    report("after")

    if args.out:
        weights = acc.state_dict(model)
        if acc.is_main:
            model.save_pretrained(args.out, state_dict=weights)
            tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
