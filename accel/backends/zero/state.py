"""An optimizer's state while each process holds a part of it, and its way to and from the whole."""

import functools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.engine import optimizer_parameters, with_wrapped
from accel.backends.base.optimizer_step import is_elementwise
from accel.backends.base.partition import Partition, all_rows, take_rows
from accel.comm.communicator import Communicator
from accel.comm.transport import Transport
from accel.errors import AccelError
from accel.patching import MethodPatch, patches
from accel.tensors import leaves, map_tensors


class StateShard(Tensor):
    """Stands for a whole tensor of state on its way to or from a checkpoint. It has that one's shape, and no memory.

    Attributes:
        shares: By rank, the rows of each process that has any.
        own_rows: This process's numbers, if it has any.
    """

    __torch_function__: Any = torch_private.NO_TORCH_FUNCTION
    shares: Mapping[int, range]
    own_rows: Tensor | None

    @classmethod
    def of(
        cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, shares: Mapping[int, range], own_rows: Any
    ) -> Self:
        shard = torch.empty((), dtype=dtype, device=device).expand(shape).as_subclass(cls)
        shard.shares, shard.own_rows = shares, own_rows
        return shard

    def detach(self) -> Self:
        return self

    def assemble(self, transport: Transport, own_rank: int, call: str) -> Tensor:
        """Returns the whole tensor. Every process must call it."""
        whole = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        for rank, rows in self.shares.items():
            if rank == own_rank and self.own_rows is not None:
                take_rows(whole, rows).copy_(self.own_rows)
            transport.broadcast(call, [take_rows(whole, rows)], rank)
        return whole


class ShardedState:
    """One optimizer's state. A parameter that is not in the partition has its whole state on every process.

    An element-wise optimizer has an entry for every parameter on every process, with that process's rows, which may be
    none. Any other has a parameter's entry, whole, on one process.
    """

    def __init__(self, optimizer: Optimizer, partition: Partition, comm: Communicator) -> None:
        self.optimizer, self._partition, self._comm = optimizer, partition, comm
        self.is_by_rows = is_elementwise(optimizer)
        self._undo = ExitStack()
        for kind in (_RefuseStateDict, _RefuseCopy):
            self._undo.callback(patches.undo, patches.install(kind(optimizer)))
        for owner in with_wrapped([optimizer]):
            with suppress(AttributeError):  # a wrapper may skip Optimizer.__init__, and then runs no hooks
                self._undo.enter_context(owner.register_load_state_dict_pre_hook(self._keep_own, prepend=True))

    def state_dict(self, call: str) -> dict[str, Any]:
        """The whole `state_dict`, with a `StateShard` for each large tensor. Every process must call it."""
        with patches.suspended([self.optimizer], "state_dict"):
            saved = self.optimizer.state_dict()
        parameters = self._dealt_by_number(saved, self.optimizer)
        own = {number: entry for number, entry in saved["state"].items() if number in parameters}
        if self.is_by_rows:
            whole = {number: self._rows_as_shards(parameters[number], entry) for number, entry in own.items()}
        else:
            by_rank = enumerate(self._comm.all_gather_object(call, map_tensors(_outline, own)))
            whole = {
                number: self._outline_as_shards(rank, outline, own.get(number))
                for rank, outlines in by_rank
                for number, outline in outlines.items()
            }
        rest = {key: entry for key, entry in saved["state"].items() if key not in own}
        return saved | {"state": {number: whole[number] for number in sorted(whole)} | rest}

    def close(self) -> None:
        """Makes the optimizer ordinary again if it has no state yet. With only a part of one, it must not go on."""
        if not self.optimizer.state:
            self._undo.close()
        else:
            with suppress(AttributeError):
                self.optimizer.register_step_pre_hook(lambda *_: _refuse("optimizer.step() after close()"))

    def _rows_as_shards(self, parameter: Tensor, entry: dict[str, Any]) -> Any:
        shares = self._partition.shares(parameter)
        return map_tensors(
            lambda rows: (
                StateShard.of(parameter.shape, rows.dtype, parameter.device, shares, rows) if rows.ndim else rows
            ),
            entry,
        )

    def _outline_as_shards(self, owner: int, outline: dict[str, Any], own: dict[str, Any] | None) -> Any:
        own_tensors = (leaf for leaf in leaves(own) if isinstance(leaf, Tensor))

        def as_shard(tensor: Tensor) -> Tensor:
            mine, shares = next(own_tensors, None), {owner: all_rows(tensor)}
            return (
                StateShard.of(tensor.shape, tensor.dtype, self._comm.device, shares, mine) if tensor.is_meta else tensor
            )

        return map_tensors(as_shard, outline)

    def _keep_own(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        """Cuts a whole `state_dict` down to this process's part, before any of it goes to the device."""
        parameters, state = self._dealt_by_number(saved, optimizer), dict(saved["state"])
        for number, parameter in parameters.items():
            rows = self._partition.rows(parameter, self._comm.rank)
            if number in state and (rows or self.is_by_rows):
                state[number] = map_tensors(functools.partial(_own_rows, parameter, rows), state[number])
            else:
                state.pop(number, None)
        return saved | {"state": state}

    def _dealt_by_number(self, saved: dict[str, Any], optimizer: Optimizer) -> dict[int, Tensor]:
        numbers = (number for param_group in saved["param_groups"] for number in param_group["params"])
        pairs = zip(numbers, optimizer_parameters([optimizer]), strict=False)  # torch says so if they do not match
        return {number: parameter for number, parameter in pairs if parameter in self._partition}


def _outline(tensor: Tensor) -> Tensor:
    is_large = tensor.ndim and tensor.layout == torch.strided and not tensor.is_complex()
    return tensor.detach().to("meta" if is_large else "cpu")


def _own_rows(parameter: Tensor, rows: range, value: Tensor) -> Tensor | None:
    if isinstance(value, StateShard):
        return value.own_rows
    is_cut = value.shape == parameter.shape and rows != all_rows(parameter)
    return take_rows(value, rows).clone() if is_cut else value


def _refuse(what: str) -> NoReturn:
    raise AccelError(
        f"{what} would have only this process's part of the state, as shard_optimizer is set. Before close(), on every "
        "process, call acc.state_dict(optimizer) for the whole state, or acc.save(directory)."
    )


class _RefuseStateDict(MethodPatch):
    method = "state_dict"
    bypasses_setattr = True
    what = "optimizer.state_dict()"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_active:
            _refuse(self.what)
        return self.original(*args, **kwargs)


class _RefuseCopy(_RefuseStateDict):
    method = "__getstate__"
    what = "A copy or pickle of the optimizer"
