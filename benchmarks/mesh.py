"""Time per update of a Llama on each mesh of four processes, beside the same layout written by hand."""

import argparse
import logging
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from workloads import loss_of

import accel

LAYOUTS = {
    "hybrid": {"shard_size": 2},
    "tensor-sharded": {"tensor_parallel": 2},
    "tensor": {"tensor_parallel": 4},
}
VOCABULARY = 8192
Update = Callable[[Tensor], Tensor]


def llama(width: int) -> nn.Module:
    """1.1 GB at a width of 1536."""
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": width * 8 // 3, "num_attention_heads": 12}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=9, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def with_accel(acc: accel.Accelerator, model: nn.Module) -> Update:
    acc.set_up(model, torch.optim.SGD(model.parameters(), 0.1))

    def update(tokens: Tensor) -> Tensor:
        acc.backward_step(loss := loss_of(model(tokens).logits, tokens))
        acc.optimizer_step()
        return loss

    return update


def by_hand(layout: str, model: nn.Module, device: torch.device) -> Update:
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")  # no output is changed in place here
    mesh = init_device_mesh(device.type, (4,) if layout == "tensor" else (2, 2), mesh_dim_names=_axes(layout))
    model.to(device)
    if layout != "hybrid":
        styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
        plan = {name: styles[style]() for name, style in model.config.base_model_tp_plan.items()}
        parallelize_module(model.model, mesh["tensor"], plan)
    if layout != "tensor":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh if layout == "hybrid" else mesh["shard"])
    by_mesh: dict[object, list[Tensor]] = {}  # torch's clipping and foreach kernels take one mesh at a time
    for parameter in model.parameters():
        by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimizer = torch.optim.SGD([{"params": params} for params in by_mesh.values()], 0.1, foreach=True)

    def update(tokens: Tensor) -> Tensor:
        (loss := loss_of(model(tokens).logits, tokens)).backward()
        norms = [nn.utils.get_total_norm([p.grad for p in params], foreach=True) for params in by_mesh.values()]
        norm = torch.stack([getattr(part, "full_tensor", part.detach)() for part in norms]).norm()
        for parameters in by_mesh.values():
            nn.utils.clip_grads_with_norm_(parameters, 1, norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return update


def _axes(layout: str) -> tuple[str, ...]:
    return {"hybrid": ("replica", "shard"), "tensor-sharded": ("shard", "tensor"), "tensor": ("tensor",)}[layout]


def measure(layout: str, width: int, length: int, rounds: int) -> str:
    """Runs in each of the four processes. The contenders take turns, on the same batches."""
    logging.getLogger("accel").setLevel(logging.WARNING)
    acc = accel.get_accelerator("fsdp", clip_grad_norm=1, **LAYOUTS[layout])
    updates = {"accel": with_accel(acc, llama(width)), "by hand": by_hand(layout, llama(width), acc.device)}
    generator = torch.Generator().manual_seed(acc.data_rank)
    seconds: dict[str, list[float]] = {name: [] for name in updates}
    losses: dict[str, float] = {}
    for number in range(1 + rounds):
        tokens = acc.to_device(torch.randint(VOCABULARY, (1, length), generator=generator))
        for name in sorted(updates, reverse=number % 2 == 1):
            acc.barrier()
            start = time.perf_counter()
            losses[name] = updates[name](tokens).item()
            if acc.device.type != "cpu":
                torch.accelerator.synchronize()
            acc.barrier()
            seconds[name] += [time.perf_counter() - start] if number else []
    if abs(losses["accel"] - losses["by hand"]) > 1e-3:
        raise RuntimeError(f"The contenders' runs differ, so their times cannot be compared: {losses}")
    low, median, high = statistics.quantiles([ours / theirs for ours, theirs in zip(*seconds.values(), strict=True)])
    times = "".join(f"{statistics.median(taken):9.2f}" for taken in seconds.values())
    return f"{layout:15}{times}  {median:.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", nargs="+", default=list(LAYOUTS), choices=LAYOUTS)
    parser.add_argument("--width", type=int, default=1536, help="a multiple of 24")
    parser.add_argument("--tokens", type=int, default=64, help="in each batch")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print(f"{'s/update':15}{'accel':>9}{'by hand':>9}  accel's time over that")
    for layout in args.layout:
        print(accel.launch(measure, layout, args.width, args.tokens, args.rounds, nproc=4)[0], flush=True)


if __name__ == "__main__":
    main()
