"""Splits layers among tensor-parallel peers, and checks that they compute the same wherever a model is not split."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Placement, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from accel.backends.base.device import LocalRuntime
from accel.backends.base.gradients import OwnHook, elements, force_requires_grad
from accel.backends.fsdp import tp_plan
from accel.backends.fsdp.collectives import CollectiveScheduler
from accel.backends.fsdp.mesh import TENSOR, Mesh, local
from accel.backends.fsdp.plan import replaced
from accel.comm.communicator import Communicator
from accel.errors import OPTIMIZER_STEP, AccelError, first_few
from accel.tensors import Scalar

_STYLES: dict[str, Any] = {
    tp_plan.COLWISE: ColwiseParallel,
    tp_plan.ROWWISE: RowwiseParallel,
    tp_plan.GATHER_OUTPUT: functools.partial(ColwiseParallel, output_layouts=Replicate()),
    tp_plan.SPLIT_INPUT: functools.partial(RowwiseParallel, input_layouts=Replicate()),
}


def parallelize(
    layers: Mapping[nn.Module, tp_plan.Layer], mesh: Mesh, collectives: CollectiveScheduler
) -> dict[Tensor, tuple[Placement, ...]]:
    """Makes the layers run on parts of their weights. Returns how each parameter is to be split, which it is not yet.

    torch sees only their outlines, or each process would hold its part of the whole model until that is sharded.
    """
    placements: dict[Tensor, tuple[Placement, ...]] = {}
    for module, layer in layers.items():
        if layer.style == tp_plan.SUMMED_GRADIENTS:
            with force_requires_grad(list(module.parameters())):
                for parameter in module.parameters():
                    parameter.register_hook(OwnHook(_sum_over_peers, mesh))
            continue
        if layer.style != tp_plan.COLWISE:  # the others' forwards end in a collective
            module.register_forward_pre_hook(functools.partial(_announce, collectives, layer.name))
        own = dict(module.named_parameters())
        with replaced({(module, name): nn.Parameter(param.detach().to("meta")) for name, param in own.items()}):
            parallelize_module(module, mesh.along(TENSOR), _STYLES[layer.style](), src_data_rank=None)
            placements |= {param: getattr(module, name).placements for name, param in own.items()}
    return placements


def _sum_over_peers(mesh: Mesh, gradient: Tensor) -> Tensor:
    mesh.all_reduce(TENSOR, [total := gradient.clone()])
    return total


def _announce(collectives: CollectiveScheduler, name: str, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if not torch.compiler.is_compiling():
        collectives.announce_to_peers(name, f" on an input of shape {tuple(inputs[0].shape)}")


# LoRA's first factor has a gradient of 0 in the first update, and a warm-up may keep it so in the second.
FIRST_UPDATES_CHECKED = 3
_TOLERANCE, _NOISE = 1e-3, 1e-6


def check_peers(
    comm: Communicator, runtime: LocalRuntime, mesh: Mesh, loss: Tensor | None, gradients: Mapping[str, Tensor | None]
) -> None:
    """Raises on all processes if any peers' losses differ, or the norms of these gradients. It waits for the device."""
    topology = comm.topology
    own = [math.nan if loss is None else loss, *(_norm(runtime, grad) for grad in gradients.values())]
    table = torch.zeros(topology.tensor_size, len(own), dtype=torch.float32, device=runtime.device)
    table[topology.tensor_rank] = torch.stack([runtime.accel_as_tensor(value).float() for value in own])
    with comm.transport.watch(OPTIMIZER_STEP):
        mesh.all_reduce(TENSOR, [table])
    rows = table.tolist()
    fault = _compare(rows[0], rows[topology.tensor_rank], [*gradients])
    for ranks, found in comm.poll(OPTIMIZER_STEP, fault).spans():
        if found is not None:
            first = ranks.start - ranks.start % topology.tensor_size
            raise AccelError(f"Ranks {first} and {ranks.start} split the same layers, but {found}")


def _norm(runtime: LocalRuntime, gradient: Tensor | None) -> Scalar:
    if gradient is None or not (part := local(gradient)).numel():
        return 0.0
    return runtime.accel_norm([elements(part.coalesce() if part.is_sparse else part)])


def _compare(first: list[float], own: list[float], names: list[str]) -> str | None:
    """What differs between two peers' losses, and after those their gradients' norms."""
    if _differ(own[0], first[0], 0):
        return (
            "have different losses. They must see the same batch and make the same draws: go by acc.data_rank and "
            "acc.data_size, not by the rank. And in tp_plan, a rowwise layer must follow each colwise one."
        )
    noise = _NOISE * math.hypot(*first[1:])
    if odd := [name for name, a, b in zip(names, own[1:], first[1:], strict=True) if _differ(a, b, noise)]:
        return (
            f"have different gradients for {first_few(odd)}. A module between a colwise and a rowwise layer gets only "
            f"a part of its gradient: give it the style {tp_plan.SUMMED_GRADIENTS} in tp_plan."
        )
    return None


def _differ(first: float, second: float, noise: float) -> bool:
    return math.isfinite(first + second + noise) and not math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=noise)
