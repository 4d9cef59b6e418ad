"""QLoRA: adapters on a 4-bit language model, trained by an 8-bit AdamW. Needs transformers, peft and bitsandbytes.

python examples/qlora.py [--model NAME_OR_FOLDER] [--checkpoints PATH_OR_URL] [--out FOLDER]
accel run --nproc 2 --set backend=fsdp examples/qlora.py
"""

import argparse
from pydoc_data.topics import topics

import bitsandbytes
import peft
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import accel

TOKENS = 48


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--checkpoints", help="where to save the run now and then, and to resume it from")
    parser.add_argument("--out", help="a folder for the adapter, as peft saves it")
    args = parser.parse_args()

    acc = accel.get_accelerator({"seed": 0, "global_batch_size": 8, "clip_grad_norm": 1.0})
    with acc.main_first():  # one download for all
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        base = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=four_bits, device_map=acc.device)
    base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = bitsandbytes.optim.AdamW8bit([param for param in model.parameters() if param.requires_grad], lr=1e-3)
    acc.set_up(model, optimizer)

    text = " ".join(" ".join(topics.values()).split())  # Python's help
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // TOKENS * TOKENS].view(-1, TOKENS)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    val_loader = acc.set_up_loader(DataLoader(rows[:16], batch_size=4), train=False)
    loader = acc.set_up_loader(DataLoader(rows[16 : 16 + 8 * args.updates], batch_size=4))
    if args.checkpoints:
        acc.load(args.checkpoints)

    def report(when: str) -> None:
        model.eval()
        for layer in model.modules():  # on some CPUs, one in eval mode repacks itself for good, and cannot train on
            if isinstance(layer, bitsandbytes.nn.Linear4bit):
                layer.train()
        with torch.no_grad():
            losses = val_loader.gather([model(batch, labels=batch).loss for batch in val_loader])
        acc.print(f"perplexity {when}: {losses.mean().exp():.2f}", flush=True)
        model.train()

    report("before")
    for _ in range(loader.epoch, 1):
        for batch in loader:
            model(batch, labels=batch).loss.backward()
            step = acc.optimizer_step()
            if step and step.index % 5 == 0:
                acc.print(f"update {step.index}/{args.updates}  loss {step.loss:.3f}", flush=True)
                if args.checkpoints:
                    acc.save(args.checkpoints, keep=1, frozen=False)  # the adapters, without the base
    report("after")

    if args.out and acc.is_main:
        model.save_pretrained(args.out)


if __name__ == "__main__":
    main()
