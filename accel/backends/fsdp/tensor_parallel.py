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
from accel.backends.fsdp.mesh import TENSOR, Mesh
from accel.backends.fsdp.plan import replaced
from accel.comm.communicator import Communicator
from accel.errors import OPTIMIZER_STEP, AccelError, first_few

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
        collectives.announce_to_peers(f"{name} on an input of shape {tuple(inputs[0].shape)}")


# LoRA's first factor has a gradient of 0 in the first update, and a warm-up may keep it so in the second.
FIRST_UPDATES_CHECKED = 3
_TOLERANCE, _NOISE = 1e-3, 1e-6


def check_peers(
    comm: Communicator, runtime: LocalRuntime, loss: Tensor | None, gradients: Mapping[str, Tensor]
) -> None:
    """Raises on all processes if any peers' losses differ, or the norms of these gradients. It waits for the device."""
    norms = [runtime.accel_norm([elements(grad.coalesce() if grad.is_sparse else grad)]) for grad in gradients.values()]
    own_loss, *own_norms = runtime.accel_read([math.nan if loss is None else loss, *norms])
    reports = comm.all_gather_object(OPTIMIZER_STEP, (own_loss, dict(zip(gradients, own_norms, strict=True))))
    peers = comm.topology.tensor_size
    for rank, (their_loss, their_norms) in enumerate(reports):
        first_loss, first_norms = reports[first := rank - rank % peers]
        who = f"Ranks {first} and {rank} split the same layers, but"
        if _differ(their_loss, first_loss, 0):
            raise AccelError(
                f"{who} have different losses. They must see the same batch and make the "
                "same draws: go by acc.data_rank and acc.data_size, not by the rank. And in tp_plan, a rowwise layer "
                "must follow each colwise one."
            )
        noise = _NOISE * math.hypot(*first_norms.values())
        if names := [name for name, norm in first_norms.items() if _differ(their_norms.get(name, 0), norm, noise)]:
            raise AccelError(
                f"{who} have different gradients for {first_few(names)}. A module between a colwise and a rowwise "
                f"layer gets only a part of its gradient: give it the style {tp_plan.SUMMED_GRADIENTS} in tp_plan."
            )


def _differ(first: float, second: float, noise: float) -> bool:
    return math.isfinite(first + second + noise) and not math.isclose(first, second, rel_tol=_TOLERANCE, abs_tol=noise)
