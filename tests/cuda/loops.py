"""One training loop with token weights, through accel and tuned by hand, and the meter's reading of each."""

import contextlib
import dataclasses
import gc
import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.support.simulated_cuda import meter

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LOSS_SCALE = 4.0


class Block(nn.Module):
    """A transformer block's 12 tensors, its norm declared first. Two products stand in for attention's kernel."""

    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.think = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        query, key, value = self.attend(x).chunk(3, -1)
        x = x + self.mix(query * key * value)
        return x + self.think(x)


def transformer(blocks, width):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(blocks)))


def token_losses(output, mask):
    return output.float().square().mean(-1) * mask


def with_accel(acc, model, optimizer):
    """Returns what makes one update from a window of (x, mask)."""
    acc.set_up(model, optimizer)

    def update(window):
        for x, mask in window:
            count = mask.sum()
            acc.backward_step(token_losses(model(x), mask).sum() / count, weight=count)
            assert not acc.optimizer_step().skipped

    return update


def by_hand(model, optimizer_for, precision, *, sharded, find_unused_parameters=False):
    """As `with_accel`, on torch's DDP or `fully_shard`. It looks for inf and NaN, as a GradScaler would."""
    dtype, casts_weights = DTYPES[precision[:4]], precision.endswith("-true")
    count = dist.get_world_size() if dist.is_initialized() else 1
    model.to("cuda", dtype if casts_weights else None)
    wrapped, no_sync = model, contextlib.nullcontext
    if sharded:
        mesh, policy = init_device_mesh("cuda", (count,)), MixedPrecisionPolicy(dtype, next(model.parameters()).dtype)
        for module in (*(module for module in model.modules() if isinstance(module, Block)), model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    elif count > 1:
        options = {"gradient_as_bucket_view": True, "find_unused_parameters": find_unused_parameters}
        wrapped = DistributedDataParallel(model, **options)
        no_sync = wrapped.no_sync

    parameters = list(model.parameters())
    weights = [_local(param).detach() for param in parameters]
    masters = [tensor.float() for tensor in weights] if precision == "fp16-true" else weights  # fp16 squares round to 0
    step = optimizer_for(masters, sharded)
    scale = LOSS_SCALE if dtype == torch.float16 else 1

    def update(window):
        tokens = 0
        for number, (x, mask) in enumerate(window, 1):
            with no_sync() if number < len(window) else contextlib.nullcontext():
                with torch.autocast("cuda", dtype, enabled=dtype != torch.float32 and not casts_weights):
                    output = wrapped(x.to(dtype) if casts_weights else x)
                (token_losses(output, mask).sum() * (scale / len(mask))).backward()
            tokens = tokens + mask.sum()
        if count > 1:
            dist.all_reduce(tokens)
        used = [number for number, value in enumerate(parameters) if value.grad is not None]
        gradients = [_local(parameters[number].grad) for number in used]
        model.zero_grad()
        if masters is not weights:
            torch._foreach_copy_(widened := [torch.empty_like(masters[number]) for number in used], gradients)
            gradients = widened
        factor = len(mask) * count / scale / tokens
        norm = _norms(gradients, sharded).norm() * factor
        torch._foreach_mul_(gradients, (factor / norm.clamp(min=1)).to(gradients[0].dtype))
        for number, gradient in zip(used, gradients, strict=True):
            masters[number].grad = gradient
        assert math.isfinite(norm.item())
        step()
        for master in masters:
            master.grad = None
        if masters is not weights:
            torch._foreach_copy_(weights, masters)

    return update


def usual_lines(model, acc=None):
    """The plain loop with its own clipping: set up with `acc`, or else on DDP's bucket views with a fused step."""
    if acc:
        wrapped, optimizer, _ = acc.set_up(model, torch.optim.AdamW(model.parameters()))
    else:
        optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)
        is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        wrapped = model if is_alone else DistributedDataParallel(model, gradient_as_bucket_view=True)

    def update(window):
        [(x, mask)] = window
        token_losses(wrapped(x), mask).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    return update


def fused(kind, decay=0.0, **options):
    def optimizer_for(weights, sharded):
        optimizer = kind(weights, fused=True, **options)
        return lambda: (decay and torch._foreach_mul_(weights, 1 - decay), optimizer.step())

    return optimizer_for


def lamb(weights, sharded):
    """torch has no kernel that scales each tensor of a list by a number of its own on the device."""
    means, squares = ([torch.zeros_like(tensor) for tensor in weights] for _ in range(2))

    def step():
        gradients = [tensor.grad for tensor in weights]
        torch._foreach_lerp_(means, gradients, 0.1)
        torch._foreach_mul_(squares, 0.999)
        torch._foreach_addcmul_(squares, gradients, gradients, 0.001)
        directions = torch._foreach_sqrt(squares)
        torch._foreach_add_(directions, 1e-6)
        torch._foreach_reciprocal_(directions)
        torch._foreach_mul_(directions, means)
        torch._foreach_add_(directions, weights, alpha=0.01)
        own, other = _norms([*weights, *directions], sharded).chunk(2)
        for direction, rate in zip(directions, torch.where(own * other > 0, own / other, 1) * 1e-3, strict=True):
            direction.mul_(rate)
        torch._foreach_sub_(weights, directions)

    return step


def _local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _norms(tensors, sharded):
    norms = torch.stack(torch._foreach_norm(tensors, dtype=torch.float32))
    if sharded:
        dist.all_reduce(norms.square_())
        norms.sqrt_()
    return norms


@dataclasses.dataclass
class Cost:
    reading: meter.Reading  # of the last update
    peak_bytes: int  # over all updates


def cost_of(build, window, updates):
    """`updates` is 3 or more, as accel's first update checks the replicas, and its second is DDP's first."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    update = build()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(updates):
        with meter.measure() as reading:
            update(window)
    return Cost(reading, torch.cuda.max_memory_allocated() - before)


def window_of(micro_batches, tokens, width):
    return [(torch.linspace(-1, 1, width).repeat(tokens, 1), torch.ones(tokens)) for _ in range(micro_batches)]
