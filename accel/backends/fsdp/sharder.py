"""Shards models, and keeps their modules and optimizers pointing at the shards."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Placement
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from accel import torch_private
from accel.backends.base.device import LocalRuntime
from accel.backends.base.engine import with_wrapped
from accel.backends.base.gradients import force_requires_grad
from accel.backends.fsdp import by_hand, whole_model
from accel.backends.fsdp.collectives import CollectiveScheduler
from accel.backends.fsdp.forward import GatherPatch
from accel.backends.fsdp.guarded import COMMUNICATORS, ShardProxy, guard_data_assignment, guard_dtensor
from accel.backends.fsdp.mesh import SHARD, TENSOR, Mesh, local, split
from accel.backends.fsdp.plan import Place, UnitKey, homes_of, places_of, plan
from accel.backends.fsdp.tensor_parallel import parallelize
from accel.backends.fsdp.tp_plan import Planner
from accel.backends.fsdp.unit import AnyUnit, ResidentUnit, Unit
from accel.comm.communicator import Communicator
from accel.config import Config
from accel.errors import AccelError
from accel.model.blocks import find_blocks, has_forward
from accel.model.precision import Precision
from accel.patching import patches


class Sharder:
    """Knows every shard of a job: the parameter that it replaced, its unit, and the modules that hold it."""

    def __init__(
        self,
        config: Config,
        runtime: LocalRuntime,
        comm: Communicator,
        mesh: Mesh,
        collectives: CollectiveScheduler,
        whole_weights: whole_model.WholeWeights,
    ) -> None:
        self.collectives, self.mesh, self.whole_weights = collectives, mesh, whole_weights
        self._config, self._runtime, self._comm = config, runtime, comm
        collectives.count_writes = comm.count_writes
        guard_data_assignment()
        COMMUNICATORS.update(dict.fromkeys(mesh.names, comm))
        self._planner = Planner(config)
        self._placements: dict[Tensor, Sequence[Placement]] = {}  # of the parameters that are yet to be split
        self._shard_of: dict[Tensor, Tensor] = {}  # by the parameter that it replaced
        self._homes: dict[Tensor, tuple[AnyUnit, list[Place]]] = {}  # by shard
        self._patched: set[nn.Module] = set()
        self.calls = 0  # of `shard`
        self.roots: list[Unit] = []  # one for each of those calls, if the mesh has shards
        self.residents: list[ResidentUnit] = []
        self._block_of: dict[AnyUnit, nn.Module | None] = {}

    def shard(self, models: Sequence[nn.Module], precision: Precision) -> None:
        """Replaces the models' parameters with shards, and makes each forward gather those that it needs."""
        layers = self._planner.plan(models) if TENSOR in self.mesh.groups else {}
        places = places_of(models)
        for parameter in [param for param in places if self._shard_of.get(param, param) in self._homes]:
            self._tie_to_shard(parameter, places.pop(parameter))  # it is part of an earlier model too
        if any(map(self._comm.is_shard, places)):
            raise AccelError("set_up() got a model that is sharded already. Build it anew, and pass the plain one.")
        self.calls += 1
        first_hook, patched = RemovableHandle.next_id, set(self._patched)
        new_layers = {module: layer for module, layer in layers.items() if places.keys() & {*module.parameters()}}
        self._placements = {**parallelize(new_layers, self.mesh, self.collectives)}
        blocks = dict.fromkeys(block for model in models for block in find_blocks(model, self._config.fsdp_blocks))
        # A weight that is gathered in 16 bits would have the gradients of two forwards added in 16 bits too.
        lowers = not (precision.casts_weights or self._config.bitwise)
        planned = plan(places, blocks, precision.dtype if lowers else None) if SHARD in self.mesh.groups else {}
        units = [self._make_unit(key, {param: places[param] for param in held}) for key, held in planned.items()]
        self._make_residents({param: places[param] for param in self._placements}, blocks)
        rnns = [module for model in models for module in model.modules() if isinstance(module, nn.RNNBase)]
        for layer in rnns:
            if not any(map(self._comm.is_shard, layer.parameters())):
                self._runtime.accel_place_whole(layer)  # since its weak references keep a weight from being swapped
        for parameter in places.keys() - self._shard_of.keys():
            self._runtime.accel_place_parameter(parameter)
        for layer in rnns:
            layer.flatten_parameters()
        root = self._make_root(units, blocks) if SHARD in self.mesh.groups else ResidentUnit({})
        for model in models:
            self._patch_modules(model, root, blocks, is_outermost=True)
        for module in self._patched - patched:
            whole_model.patch_module(module, self.whole_weights, range(first_hook, RemovableHandle.next_id))

    def point_at_shards(self, optimizer: Optimizer) -> None:
        """Replaces the parameters from before sharding in an optimizer, which would otherwise train nothing."""
        for param_group in optimizer.param_groups:
            if any(parameter in self._shard_of for parameter in param_group["params"]):
                # In place, since L-BFGS keeps this list under another name.
                param_group["params"][:] = [self._shard_of.get(param, param) for param in param_group["params"]]
                for owner in with_wrapped([optimizer]):  # a wrapper may have noted the first weights
                    for parameter in [param for param in owner.state if param in self._shard_of]:
                        owner.state[self._shard_of[parameter]] = owner.state.pop(parameter)

    def _tie_to_shard(self, parameter: Tensor, owners: list[Place]) -> None:
        shard = self._shard_of.get(parameter, parameter)
        _, places = self._homes[shard]
        for place in (place for place in owners if place not in places):
            places.append(place)
            torch_private.put_parameter(*place, shard)

    def _make_unit(self, key: UnitKey, places: dict[Tensor, list[Place]]) -> Unit:
        moved = {self._move(param): owners for param, owners in places.items()}
        unit = Unit(moved, self._comm.topology, key.gathered_as)
        policy = MixedPrecisionPolicy(key.gathered_as, key.dtype, cast_forward_inputs=False)
        unit.keeps_for_backward = key.block is None
        mesh = self.mesh.along(SHARD)
        offload = (
            CPUOffloadPolicy(self._runtime.accel_pins_memory) if self._comm.topology.is_offloaded else OffloadPolicy()
        )
        reshards = not unit.keeps_for_backward
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshards, mp_policy=policy, offload_policy=offload)
        self.collectives.add_unit(unit, [local(shard).shape for shard in moved])
        self._adopt(unit, key.block, places)
        return unit

    def _make_residents(self, places: dict[Tensor, list[Place]], blocks: Collection[nn.Module]) -> None:
        by_home: dict[tuple[nn.Module | None, torch.dtype], dict[Tensor, list[Place]]] = {}
        for parameter, block in homes_of(places, blocks).items():
            by_home.setdefault((block, parameter.dtype), {})[parameter] = places[parameter]
        for (block, _), held in by_home.items():
            self.residents.append(ResidentUnit({self._move(param): held[param] for param in held}))
            self._adopt(self.residents[-1], block, held)

    def _make_root(self, units: list[Unit], blocks: Collection[nn.Module]) -> Unit:
        outer, *by_block = ([unit for unit in units if self._block_of[unit] is block] for block in (None, *blocks))
        _prefetch_in_order(outer, by_block)
        root = Unit({}, self._comm.topology)  # under one root, each unit's gather overlaps with the unit before
        root.add_module("units", nn.ModuleList(units))
        fully_shard(root, mesh=self.mesh.along(SHARD), reshard_after_forward=True)
        self.roots.append(root)
        # What a first forward makes is kept, so it must not be one in inference mode, or with frozen weights.
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            force_requires_grad([shard for unit in units for shard in unit.shards]),
        ):
            for unit in (root, *units):
                unit.run(lambda: None)
        return root

    def _move(self, parameter: Tensor) -> Tensor:
        """A new parameter on the device, split if its layer is. `fully_shard`'s own move, by `.data`, may not work."""
        device = self._runtime.device
        if (placements := self._placements.pop(parameter, None)) is not None:
            return nn.Parameter(split(parameter, self.mesh.along(TENSOR), placements, device), parameter.requires_grad)
        return nn.Parameter(parameter.detach().to(device).contiguous(), parameter.requires_grad)

    def _adopt(self, unit: AnyUnit, block: nn.Module | None, places: dict[Tensor, list[Place]]) -> None:
        """Puts a new unit's shards in the places of the parameters that they replace."""
        self._block_of[unit] = block
        for (parameter, owners), shard in zip(places.items(), unit.shards, strict=True):
            vars(shard).update({name: value for name, value in vars(parameter).items() if name not in vars(shard)})
            parameter.data = parameter.new_empty(0)  # whoever still holds it must not hold its memory
            parameter.__class__ = ShardProxy
            vars(parameter)["shard"] = shard
            self._shard_of[parameter], self._homes[shard] = shard, (unit, owners)
            for place in owners:
                torch_private.put_parameter(*place, shard)
            with force_requires_grad([shard]):
                shard.register_hook(by_hand.refuse_direct_use)  # such a gradient would not be summed
            guard_dtensor(shard)
            self.whole_weights.add(shard)

    def _patch_modules(
        self, module: nn.Module, root: AnyUnit, blocks: dict[nn.Module, None], *, is_outermost: bool
    ) -> None:
        beneath = dict.fromkeys(self._homes[param][0] for param in module.parameters() if param in self._homes)
        if not beneath or module in self._patched:
            return
        self._patched.add(module)
        by_hand.guard_module(module)
        if has_forward(module):
            inside = set(module.modules()) - {module}
            units = [unit for unit in beneath if self._block_of[unit] not in inside]
            units.sort(key=lambda unit: unit.number)  # the plan's order
            # The gathers would break a graph, so each block is compiled alone.
            compiles = module in blocks or (is_outermost and inside.isdisjoint(blocks))
            units, device_type = [root, *units] if is_outermost else units, self._runtime.device.type
            patches.install(
                GatherPatch(module, units, self._config, device_type, self._comm, self.collectives, compiles=compiles)
            )
        for child in module.children():
            self._patch_modules(child, root, blocks, is_outermost=is_outermost and not has_forward(module))


def _prefetch_in_order(outer: list[Any], units_by_block: Sequence[list[Any]]) -> None:
    """Fixes the order of backward's gathers. torch's own follows earlier forwards, which evaluation makes differ.

    Backward enters the `outer` units first, and then the blocks from the last to the first.
    """
    stages = [units for units in (outer, *reversed(units_by_block)) if units]
    for units, following in zip(stages, [*stages[1:], *stages[-1:]], strict=True):
        for unit in units:
            unit.set_modules_to_backward_prefetch(following)
