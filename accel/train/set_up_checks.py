"""The checks on what `set_up` is given."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from accel.backends.base.engine import optimizer_parameters
from accel.comm.communicator import Communicator
from accel.config import Config
from accel.config.values import suggest
from accel.errors import AccelError, warn
from accel.introspection import has_modes
from accel.train.group import UpdateGroup
from accel.train.optimizer_state import with_inner


def check_set_up(
    comm: Communicator,
    groups: Sequence[UpdateGroup],
    models: Sequence[Any],
    optimizers: Sequence[Any],
    schedulers: Sequence[Any],
) -> None:
    if not models or not all(isinstance(model, nn.Module) for model in models):
        raise AccelError("set_up() takes a torch.nn.Module, or a list of them, as its first argument.")
    for module in (module for model in models for module in model.modules()):
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            raise AccelError(f"set_up() got a model inside {type(module).__name__}. Pass the plain model.")
        if isinstance(module, _imported("torch.distributed.fsdp", "FSDPModule", "FullyShardedDataParallel")):
            raise AccelError(
                f"set_up() got a model that torch's FSDP has sharded already ({type(module).__name__}). "
                "Pass the plain model, and set backend: fsdp to shard it."
            )
        if any(map(torch.nn.parameter.is_lazy, [*module.parameters(recurse=False), *module.buffers(recurse=False)])):
            raise AccelError("set_up() got a model with lazy layers. Run one forward first, to give them shapes.")
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise AccelError(f"set_up() got a {type(optimizer).__name__} where the optimizer goes.")
        if any(optimizer in group.optimizers for group in groups):
            raise AccelError("This optimizer is already set up. Call set_up() once for each optimizer.")
    if dtensor := _imported("torch.distributed.tensor", "DTensor"):
        held = [each for model in models for each in (*model.parameters(), *model.buffers())]
        for tensor in (*held, *optimizer_parameters(optimizers)):
            # accel's own shards are of a subclass, and a later set_up may see them again.
            if isinstance(tensor, dtensor) and (type(tensor) in dtensor or not comm.is_shard(tensor)):
                raise AccelError(
                    "set_up() got a model or optimizer that is sharded already: it holds DTensors. "
                    "Build it anew, pass the plain one, and set backend: fsdp to shard it."
                )
    for scheduler in schedulers:
        if not callable(getattr(scheduler, "step", None)):
            raise AccelError(f"set_up() got a {type(scheduler).__name__} where the scheduler goes.")
        if not optimizers or getattr(scheduler, "optimizer", optimizers[0]) not in with_inner(optimizers):
            raise AccelError("set_up() got a scheduler without its optimizer. Pass both in the same call.")


def check_modes(config: Config, comm: Communicator, optimizers: Sequence[Optimizer]) -> None:
    """Objects where a schedule-free optimizer's `train()` and `eval()` could not change the weights."""
    for optimizer in filter(has_modes, optimizers):
        name = type(optimizer).__name__
        if config.shard_optimizer and comm.world_size > 1 and not comm.topology.is_sharded:
            raise AccelError(
                f"shard_optimizer cannot work with {name}, whose train() and eval() change the weights, as each "
                "process would change only its own part. Turn it off, or use backend: fsdp."
            )
        if config.precision == "fp16-true" and "eps" in optimizer.defaults:
            warn(f"With fp16-true, {name} has fp32 state, on which its eval() may fail. Use precision: fp16.")


def _imported(module: str, *names: str) -> tuple[type, ...]:
    """Classes of a module that is slow to import. Until the script has imported it, nothing is an instance of them."""
    return tuple(getattr(sys.modules[module], name) for name in names) if module in sys.modules else ()


def check_block_names(models: Sequence[nn.Module], names: Sequence[str]) -> None:
    classes = sorted({type(module).__name__ for model in models for module in model.modules()}) if names else []
    if classes and set(names).isdisjoint(classes):  # no error, since the names may be meant for another model
        warn(
            f"fsdp_blocks names no class in {type(models[0]).__name__}, so accel picks that model's blocks itself. "
            + suggest(names[0], classes)
        )
