"""Shards models, and keeps their modules and optimizers pointing at the shards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.optim import Optimizer

from accel import torch_private
from accel.comm.communicator import Communicator
from accel.errors import AccelError
from accel.model.blocks import find_blocks, has_forward
from accel.model.precision import Precision, choose_precision
from accel.strategies.container import force_requires_grad
from accel.strategies.fsdp import state_hooks as by_hand
from accel.strategies.fsdp.collectives import CollectiveScheduler
from accel.strategies.fsdp.forward import gather_for
from accel.strategies.fsdp.guarded import COMMUNICATORS, ShardProxy, guard_dtensor
from accel.strategies.fsdp.plan import Place, UnitKey, places_of, plan
from accel.strategies.fsdp.unit import Unit


class Sharder:
    def __init__(self, comm: Communicator, mesh: DeviceMesh, collectives: CollectiveScheduler) -> None:
        self.comm, self.collectives = comm, collectives
        self._runtime, self._mesh = comm.runtime, mesh
        COMMUNICATORS[mesh.mesh_dim_names] = comm
        self._shard_of: dict[Tensor, Tensor] = {}  # by the parameter that it replaced
        self._homes: dict[Tensor, tuple[Unit, list[Place]]] = {}  # by shard
        self._taken: set[nn.Module] = set()
        self._block_of: dict[Unit, nn.Module | None] = {}

    def shard(self, models: Sequence[nn.Module]) -> None:
        runtime = self._runtime
        places = {each: owners for each, owners in places_of(models).items() if not self._joins(each, owners)}
        blocks = dict.fromkeys(each for model in models for each in find_blocks(model, runtime.config.fsdp_blocks))
        precision = Precision(choose_precision(runtime), runtime.device)
        bundles = plan(places, blocks, None if precision.casts_weights else precision.dtype)
        units = [self._make_unit(bundle, {each: places[each] for each in held}) for bundle, held in bundles.items()]
        for parameter in places.keys() - self._shard_of.keys():
            runtime.place_parameter(parameter)
        for layer in (each for model in models for each in model.modules() if isinstance(each, nn.RNNBase)):
            layer.flatten_parameters()

        _prefetch_in_order([[unit for unit in units if self._block_of[unit] is block] for block in (None, *blocks)])
        root = Unit({})  # under one root, each unit's gather overlaps with the unit before
        root.add_module("units", nn.ModuleList(units))
        fully_shard(root, mesh=self._mesh, reshard_after_forward=True)
        # What a first forward makes is kept, so it must not be one in inference mode, or with frozen weights.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            force_requires_grad([each for unit in units for each in unit.shards]),
        ):
            for unit in (root, *units):
                unit.run(lambda: None)
        for model in models:
            self._take_over(model, root, blocks, is_outermost=True)

    def adopt(self, optimizer: Optimizer) -> None:
        """An optimizer that still held the parameters from before would train nothing."""
        for group in optimizer.param_groups:
            if any(parameter in self._shard_of for parameter in group["params"]):
                group["params"] = [self._shard_of.get(parameter, parameter) for parameter in group["params"]]

    def _joins(self, parameter: Tensor, owners: list[Place]) -> bool:
        """Whether it is sharded already, as part of an earlier model."""
        shard = self._shard_of.get(parameter, parameter)
        if shard not in self._homes:
            if self._runtime.is_shard(shard):
                raise AccelError("set_up() got a model that is sharded already. Build it anew, and pass the plain one.")
            return False
        _, places = self._homes[shard]
        for place in (place for place in owners if place not in places):
            places.append(place)
            torch_private.put_parameter(*place, shard)
        return True

    def _make_unit(self, bundle: UnitKey, places: dict[Tensor, list[Place]]) -> Unit:
        for parameter in places:
            parameter.data = parameter.data.contiguous()
        unit = Unit(places, bundle.gathered_as)
        policy = MixedPrecisionPolicy(bundle.gathered_as, bundle.dtype, cast_forward_inputs=False)
        fully_shard(unit, mesh=self._mesh, reshard_after_forward=True, mp_policy=policy)
        self.collectives.take_over(unit)
        self._block_of[unit] = bundle.block
        for parameter, shard in zip(places, unit.shards, strict=True):
            vars(shard).update({key: value for key, value in vars(parameter).items() if key not in vars(shard)})
            parameter.data = parameter.new_empty(0, device="cpu")  # whoever still holds it must not hold its memory
            parameter.__class__ = ShardProxy
            vars(parameter)["shard"] = shard
            self._shard_of[parameter], self._homes[shard] = shard, (unit, places[parameter])
            with force_requires_grad([shard]):
                shard.register_hook(by_hand.refuse_direct_use)  # such a gradient would not be summed
            guard_dtensor(shard)
        return unit

    def _take_over(self, module: nn.Module, root: Unit, blocks: dict[nn.Module, None], *, is_outermost: bool) -> None:
        beneath = dict.fromkeys(self._homes[each][0] for each in module.parameters() if each in self._homes)
        if not beneath or module in self._taken:
            return
        self._taken.add(module)
        by_hand.guard_module(module, self._runtime.shard_tensor)
        if has_forward(module):
            inside = set(module.modules()) - {module}
            units = [unit for unit in beneath if self._block_of[unit] not in inside]
            # The gathers would break a graph, so each block is compiled alone.
            compiles = module in blocks or (is_outermost and inside.isdisjoint(blocks))
            gather_for(
                module, [root, *units] if is_outermost else units, self.comm, self.collectives, compiles=compiles
            )
        for child in module.children():
            self._take_over(child, root, blocks, is_outermost=is_outermost and not has_forward(module))


def _prefetch_in_order(units_by_block: Sequence[list[Any]]) -> None:
    """torch's own guess in backward follows earlier forwards, which evaluation makes differ between processes."""
    stages = [units for units in units_by_block if units]
    for earlier, units in zip([stages[0], *stages], stages, strict=False) if stages else ():
        for unit in units:
            unit.set_modules_to_backward_prefetch(earlier)
