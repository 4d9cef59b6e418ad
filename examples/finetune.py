"""Fine-tunes a language model, built empty, with each batch weighted by its tokens. Needs transformers.

python examples/finetune.py [--model NAME_OR_FOLDER] [--data FILE] [--checkpoints PATH_OR_URL] [--out FOLDER]
accel run --nproc 8 --set backend=fsdp --set tensor_parallel=2 examples/finetune.py --model Llama-3-8B
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import accel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--data", type=Path, help="text with blank lines between paragraphs (default: Python's help)")
    parser.add_argument("--paragraphs", type=int, default=240, help="how many to train on")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--checkpoints", help="where to save the run now and then, and to resume it from")
    parser.add_argument("--out", type=Path, help="a folder for the model, as transformers saves it")
    args = parser.parse_args()

    acc = accel.get_accelerator({"seed": 0, "global_batch_size": 8, "clip_grad_norm": 1.0})
    folder = args.model
    if not Path(folder).is_dir():
        with acc.main_first():  # one download for all
            wanted = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
            folder = snapshot_download(args.model, allow_patterns=wanted)
    tokenizer, config = AutoTokenizer.from_pretrained(folder), AutoConfig.from_pretrained(folder)
    with acc.init_empty():  # so that no process ever holds more than its shards
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(texts: list[str]) -> dict[str, torch.Tensor]:
        batch = tokenizer(texts, truncation=True, max_length=48, padding=True, return_tensors="pt")
        return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}

    text = args.data.read_text("utf-8-sig", errors="replace") if args.data else "\n\n".join(topics.values())
    paragraphs = list(dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n") if len(part.split()) > 8))
    if len(paragraphs) < 10:
        parser.error("the text needs ten or more paragraphs, with blank lines between them")
    held_out, rest = paragraphs[::10][:16], [part for number, part in enumerate(paragraphs) if number % 10]
    loader = acc.set_up_loader(DataLoader(rest[: args.paragraphs], batch_size=4, shuffle=True, collate_fn=collate))
    val_loader = acc.set_up_loader(DataLoader(held_out, batch_size=4, collate_fn=collate), train=False)

    optimizer = accel.optim.build_optimizer(model, lr=1e-4, weight_decay=0.01, exempt=["bias", "norm", "embedding"])
    updates = args.epochs * loader.updates_per_epoch
    scheduler = accel.optim.warmup_schedule(optimizer, updates, "linear", warmup=0.1)
    acc.set_up(model, optimizer, scheduler)
    if not args.checkpoints or acc.load(args.checkpoints) is None:
        acc.load_weights(model, folder)

    def loss_and_tokens(batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss is a mean over the predicted tokens, so a mean over batches goes by their counts."""
        return model(**batch).loss, (batch["labels"][:, 1:] != -100).sum()

    def report(when: str) -> None:
        model.eval()
        with torch.no_grad():
            losses, tokens = val_loader.gather([loss_and_tokens(batch) for batch in val_loader])
        acc.print(f"perplexity {when}: {((losses * tokens).sum() / tokens.sum()).exp():.2f}", flush=True)
        model.train()

    report("before")
    for _ in range(loader.epoch, args.epochs):
        for batch in loader:
            model(**batch).loss.backward()
            step = acc.optimizer_step()
            scheduler.step()
            if step and step.index % 5 == 0:
                acc.print(f"update {step.index}/{updates}  loss {step.loss:.3f}", flush=True)
                if args.checkpoints:
                    acc.save(args.checkpoints, keep=1, sharded=True, blocking=False)
    report("after")

    if args.out:
        acc.save_weights(model, args.out)
        if acc.is_main:
            tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
