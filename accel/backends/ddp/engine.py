"""Has DDP reduce a window's last backward pass, and sums what that missed."""

import functools
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from accel.backends.base.engine import DENSE, UNUSED, BackwardPass, Engine, EngineContext
from accel.backends.base.gradients import copies, nodes_behind, scale
from accel.backends.base.masking import MaskedPass, masked_one_by_one
from accel.backends.ddp.reducer import Reducer, Reduction
from accel.comm.by_rank import ByRank
from accel.errors import AccelError
from accel.model.batchnorm import has_synced_norms
from accel.tensors import Scalar


class _Metadata(NamedTuple):
    is_outdated: bool  # gradients came after DDP's reduction
    is_aborted: bool  # the pass with the reduction raised, so DDP must be built anew
    cannot_overlap: bool  # as when reentrant checkpoints give a parameter two gradients in one pass


class _Hooked(NamedTuple):
    parameter: Tensor
    node: Any  # of autograd, which adds to its gradient
    address: int
    shape: torch.Size
    dtype: torch.dtype


class DDPEngine(Engine):
    """Learns from each reduction which parameters to wrap for the next.

    From then on, every process makes exactly one DDP reduction before `reduce`, whatever its script does. What DDP
    did not have, and the whole first window, is all-reduced afterwards.
    """

    def __init__(self, context: EngineContext, *, reducer: Reducer) -> None:
        super().__init__(context)
        self.reducer = reducer
        # The plan. Parameters are keyed by id, here and below.
        self._to_wrap: dict[int, Tensor] = {}  # in the order in which their gradients come
        self._overlaps = False  # whether DDP is to make the next reduction
        self._dtypes: list[torch.dtype] = []  # of those
        self._must_wrap = False  # it is yet to be built for that
        self._keeps_ddp = True  # building it anew takes all processes, so they decide that together
        # On one process group, BatchNorm's collectives and DDP's could start in different orders.
        self._cannot_overlap = reducer.shares_process_group and has_synced_norms(self.models, self.config)
        # What this window has shown.
        self._used: set[int] = set()
        self._is_reopened = False  # so that the sums so far may lie in DDP's buckets
        self._last_reached: Collection[int] = ()  # by its latest pass, in order
        # What the running pass has shown: each parameter that it came to, and whether it brought a gradient.
        self._arrivals: list[tuple[int, bool]] = []
        self._hooked: dict[int, _Hooked] = {}
        self._hooked_late: list[Tensor] = []  # only now: after a cast, the pass's graph may end in an earlier node
        self._lookahead = Lookahead()

    def set_parameters(self, listed: list[Tensor]) -> None:
        earlier = self.parameters
        super().set_parameters(listed)
        if self.parameters is not earlier and earlier and not set(earlier) <= set(self.parameters):
            self._to_wrap, self._dtypes = {}, []  # those that have left are another group's now
            self._overlaps = self._must_wrap = False
            self.reducer.close()

    def keep_final_memory(self) -> None:
        self._overlaps = self._must_wrap = False

    def reveal(self) -> None:
        if [param.dtype for param in self._to_wrap.values()] != self._dtypes:
            # A cast, unlike a move to the CPU and back, is made on all processes, so all can go without DDP for once.
            self._hooked = {key: own for key, own in self._hooked.items() if own.dtype == own.parameter.dtype}
            self._overlaps = self._must_wrap = False
            self.reducer.close()
        if self._must_wrap:  # only now, when the memory of the last update's gradients is free
            self._must_wrap = False
            self.reducer.wrap(self._to_wrap, self.parameters)
        super().reveal()

    def begin_backward(self, loss: Tensor, backward_pass: BackwardPass, scope: ExitStack) -> Tensor:
        self._hook_parameters()
        if self._overlaps and backward_pass.is_last and not self.reducer.has_started():
            self._begin_reduction(loss, backward_pass, scope)
        else:
            self._isolate(self.parameters, backward_pass, scope)
        self._arrivals.clear()
        return loss

    def end_backward(self, backward_pass: BackwardPass) -> None:
        # Not the base's: DDP needs a weightless pass's zeros, and `_used` leaves them out instead.
        arrivals = self._arrivals.copy()
        self._last_reached = reached = dict(arrivals)
        if self.reducer.reduction is Reduction.RUNNING:
            self._lookahead.learn(reached, self.reducer.wrapped)
            self.reducer.end(reached)
        self._cannot_overlap = self._cannot_overlap or len(arrivals) != len(reached)
        if not backward_pass.is_weightless:
            # One that was frozen after the forward has an arrival, which autograd has thrown away.
            self._used.update(
                key for key, has_gradient in arrivals if has_gradient and self._hooked[key].parameter.requires_grad
            )
            self._used.update(id(param) for param in self._hooked_late if param.grad is not None)

    def abort_backward(self) -> None:
        if self.reducer.reduction is Reduction.RUNNING:
            self.reducer.abort(dict(self._arrivals))

    def finish_local(self) -> tuple[bytes, tuple[bool, ...]]:
        kinds = zip(self.parameters, super().finish_local()[0], strict=True)
        gradient_kinds = bytes(kind if id(parameter) in self._used else UNUSED for parameter, kind in kinds)
        self._keeps_ddp = False  # until all have said that theirs is sound
        if self._overlaps and not self.reducer.has_started():
            self.reducer.run_alone()
        is_outdated = self.reducer.reduction is Reduction.OUTDATED
        is_aborted = is_outdated and not self.reducer.wrapped
        return gradient_kinds, tuple(_Metadata(is_outdated, is_aborted, self._cannot_overlap))  # which pickles faster

    def reduce(self, kinds: bytes, metadata: ByRank[Any]) -> float:
        merged, on_any = self._with_kinds(kinds), _Metadata(*map(any, zip(*metadata.values, strict=True)))
        for parameter, kind in merged:
            if kind == UNUSED:
                parameter.grad = None
        if on_any.is_outdated and self.reducer.has_started():
            self.reducer.outdate()
        is_reduced = self.reducer.reduction is Reduction.DONE
        rest = [(param, kind) for param, kind in merged if not (is_reduced and id(param) in self.reducer.wrapped)]
        self._all_reduce(rest)
        self._plan(merged, on_any)
        terms = self.reducer.terms if is_reduced else 1
        scale([parameter.grad for parameter, _ in rest if parameter.grad is not None], 1 / terms)
        return terms

    def end_reduction(self) -> None:
        self._used, self._is_reopened, self.reducer.reduction = set(), False, Reduction.NOT_STARTED
        if not self._keeps_ddp:
            self.reducer.close()
        self._keeps_ddp, self._dtypes = True, [param.dtype for param in self._to_wrap.values()]
        self._must_wrap = self._overlaps and self._to_wrap.keys() != self.reducer.wrapped.keys()

    def expose_gradients(self) -> None:
        """Gives the script aliases of DDP's views: assigning to the `.data` of one would cut it off from its bucket."""
        for param in self.reducer.wrapped.values():
            if (grad := param.grad) is not None:
                param.grad = grad.detach()

    def reopen(self, undo: Scalar, apart: Sequence[Tensor]) -> None:
        super().reopen(undo, apart)
        self._used, self._is_reopened = set(map(id, self.hidden)), True

    def has_gradients(self) -> bool:
        return bool(self._used)

    def drop(self) -> None:
        super().drop()
        self._used = set()

    def state_dict(self) -> dict[str, Any]:
        places = {id(parameter): place for place, parameter in enumerate(self.parameters)}
        order = [places[key] for key in self._to_wrap if key in places]
        state: dict[str, Any] = {"ddp": [sorted(order), int(self._overlaps), self._cannot_overlap]}
        is_as_declared = list(self._to_wrap) == list(self._in_order(self._to_wrap, ()))
        return state if is_as_declared else state | {"ddp_order": order}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        wrapped, overlaps, cannot_overlap = state.get("ddp", ([], 0, False))
        self._cannot_overlap = self._cannot_overlap or cannot_overlap
        self._overlaps = bool(overlaps) and not self._cannot_overlap
        first = [id(self.parameters[place]) for place in state.get("ddp_order", ())]
        self._to_wrap = self._in_order({id(self.parameters[place]): self.parameters[place] for place in wrapped}, first)
        self._keeps_ddp = False
        self.end_reduction()

    def close(self) -> None:
        self.reducer.close()

    def _begin_reduction(self, loss: Tensor, backward_pass: BackwardPass, scope: ExitStack) -> None:
        reducer, mask = self.reducer, self._mask_for(backward_pass)
        reducer.begin(scope)
        self._isolate([param for param in self.parameters if id(param) not in reducer.wrapped], backward_pass, scope)
        if mask is not None:
            masked_pass = MaskedPass(mask, list(reducer.wrapped.values()))
            if self._is_reopened:
                earlier = masked_pass.earlier
                earlier |= dict(zip(earlier, copies(list(earlier.values())), strict=True))
            reducer.mask(masked_pass)
        elif backward_pass.has_weight is not True:
            scope.enter_context(masked_one_by_one(backward_pass.has_weight, list(reducer.wrapped.values())))
        if missed := self._lookahead.find_missed(loss, self._hooked, reducer.wrapped):
            reducer.fill(missed)

    def _plan(self, merged: Sequence[tuple[Tensor, int]], on_any: _Metadata) -> None:
        wanted: dict[int, Tensor] = {
            id(parameter): parameter
            for parameter, kind in merged
            if (kind == DENSE or id(parameter) in self._to_wrap) and isinstance(parameter, nn.Parameter)
        }
        if wanted.keys() != self._to_wrap.keys():
            self._to_wrap = self._in_order(wanted, [*self._last_reached, *self._to_wrap])
        self._keeps_ddp = not on_any.is_aborted
        self._overlaps = bool(self._to_wrap) and not on_any.cannot_overlap

    def _in_order(self, parameters: dict[int, Tensor], first: Sequence[int]) -> dict[int, Tensor]:
        """Sorts parameters as their gradients are expected: those in `first`, and then the last declared."""
        declared = dict.fromkeys([*(id(param) for model in self.models for param in model.parameters()), *parameters])
        return {key: parameters[key] for key in (*first, *reversed(declared)) if key in parameters}

    def _hook_parameters(self) -> None:
        """Hooks the same autograd nodes as DDP does, to know which parameters it has heard from."""
        self._hooked_late = []
        for parameter in self.parameters:
            _, known, address, shape, _ = self._hooked.get(id(parameter), (None, None, None, parameter.shape, None))
            if address == parameter.data_ptr() or not parameter.requires_grad:
                continue
            if parameter.shape != shape:
                raise AccelError(
                    f"A parameter of shape {tuple(shape)} was resized during training, which DDP cannot follow. "
                    "Resize it before set_up(), or start a new accelerator for the resized model."
                )
            node = get_gradient_edge(parameter).node
            if known is not None and node is not known:  # a move or cast makes a new one, which DDP is deaf to
                if self._overlaps:
                    raise AccelError(
                        "The model was moved or cast during training. Do that before set_up(); "
                        "for a copy on the CPU, use acc.state_dict(model)."
                    )
                self._cannot_overlap = True
            if node is not known:
                node.register_hook(functools.partial(_note_arrival, self._arrivals, id(parameter)))
                if parameter.grad is None and id(parameter) not in self.reducer.wrapped:
                    self._hooked_late.append(parameter)
            self._hooked[id(parameter)] = _Hooked(
                parameter, node, parameter.data_ptr(), parameter.shape, parameter.dtype
            )


def _note_arrival(arrivals: list[tuple[int, bool]], key: int, _: object, gradients: Sequence[Tensor | None]) -> None:
    arrivals.append((key, gradients[0] is not None))


class Lookahead:
    """Walks the graphs of the passes that DDP reduces, but only once one of them has missed a parameter.

    A graph may hide parameters, as a reentrant checkpoint's does. So it is believed only if an earlier one, with the
    same custom functions, has hidden none. Parameters are keyed by id.
    """

    def __init__(self) -> None:
        self._is_needed = False
        self._believed: set[str] | None = None  # the names of those functions
        self._functions: set[str] = set()  # of the running pass
        self._absent: set[int] | None = None  # from its graph, if that was walked

    def find_missed(self, loss: Tensor, nodes: Mapping[int, Any], wrapped: Collection[int]) -> set[int]:
        """Those of `wrapped` that a backward from `loss` is sure to miss. `nodes` add to their gradients."""
        self._absent = None
        if not self._is_needed:
            return set()
        graph = {get_gradient_edge(loss).node, *nodes_behind([loss])}
        self._functions = {type(node).__name__ for node in graph if isinstance(node, BackwardCFunction)}
        self._absent = {key for key in wrapped if key in nodes and nodes[key].node not in graph}
        return self._absent if self._believed is not None and self._functions <= self._believed else set()

    def learn(self, reached: Collection[int], wrapped: Collection[int]) -> None:
        """Takes in the parameters that the pass has really reached."""
        if self._absent is None:
            self._is_needed = any(key not in reached for key in wrapped)
        elif self._absent.isdisjoint(reached):
            self._believed = (self._believed or set()) | self._functions
