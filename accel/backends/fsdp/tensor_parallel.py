"""Splits layers among tensor-parallel peers, with torch's `parallelize_module`."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Placement, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from accel.backends.base.container import force_requires_grad
from accel.backends.fsdp import tp_plan
from accel.backends.fsdp.collectives import CollectiveScheduler
from accel.backends.fsdp.copies import replaced
from accel.backends.fsdp.mesh import TENSOR, Mesh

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
                    parameter.register_hook(functools.partial(_sum_over_peers, mesh))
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
