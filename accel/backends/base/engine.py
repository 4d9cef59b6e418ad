"""An engine's life cycle: what happens to one update group's gradients. `train/update.py` says when, and why."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from accel import torch_private
from accel.backends.base.device import LocalRuntime
from accel.backends.base.gradients import add_to, cloned_after, copies, copy_all, elements, scale
from accel.backends.base.masking import Mask, MaskedPass, masked_one_by_one
from accel.backends.base.offload import on_host
from accel.backends.base.optimizer_step import OptimizerStep, StepCall
from accel.backends.base.stand_ins import Fp32Step, needs_fp32
from accel.comm.by_rank import ByRank, Terms
from accel.comm.communicator import Communicator
from accel.config import Config
from accel.errors import OPTIMIZER_STEP, AccelError, by_rank, differ
from accel.tensors import Scalar

# What a parameter's gradient is on one process. They are bits, so that a byte can say what any process has.
UNUSED, SPARSE, DENSE = range(3)


class BackwardPass(NamedTuple):
    """What an engine may need to know about one backward pass."""

    is_last: bool
    has_weight: bool | Tensor  # if not, its gradients are zeros; a tensor where the weight is on the device

    @property
    def is_weightless(self) -> bool:
        """Whether the pass is known to have no weight, so that it does not count as using a parameter either."""
        return self.has_weight is False


class Rows(NamedTuple):
    """Consecutive rows of a tensor, or all of it."""

    values: Tensor
    first: int = 0


class EngineContext(NamedTuple):
    """What an engine works with: its accelerator's parts, and its update group's."""

    config: Config
    runtime: LocalRuntime
    comm: Communicator
    models: Sequence[nn.Module]
    optimizers: Sequence[Optimizer]


class Engine:
    """Takes gradients through an update. As it stands here, they pile up locally and are all-reduced at the end.

    The life cycle, of which a subclass overrides what its library does differently:

        reveal, hide                    the sums so far are in `.grad` only while accel works on them
        begin_backward, end_backward    around each backward pass
        abort_backward                  in place of `end_backward`, if the pass raised
        drop                            if the sums so far are thrown away, and the window stays open
        end_turn                        after each micro-batch but the window's last
        finish_local                    after each pass of the window's last micro-batch
        reduce, end_reduction           once the processes have exchanged what `finish_local` returned
        expose_gradients                once they are normalised: the script may now read or edit `.grad`
        reopen                          if another pass is to add to those final gradients
        adopt_edits, step               unless the update is skipped
        step_if                         in place of `step`, where the device is to decide on a skip
        end_window                      as the window closes, even if `reduce` or `step` raised

    An engine whose reduced gradients are not in its parameters' `.grad` overrides `gradients` too.
    """

    has_step_if = False  # whether `can_step_if` is ever true

    def __init__(self, context: EngineContext) -> None:
        self.config, self.runtime, self.comm, self.models, self.optimizers = context
        self.parameters: list[Tensor] = []  # those that backward gives gradients to, in the optimizers' order
        self.hidden: dict[Tensor, Tensor] = {}  # by parameter, this process's sum so far
        self.carried: dict[Tensor, Tensor] = {}  # final gradients, which the window's own are to be added to
        self._before_unscaling: list[Tensor] | None = None  # copies of `gradients`
        self._listed: list[Tensor] = []  # the same, with one that two optimizers hold listed twice
        self._unused_before_pass: list[Tensor] = []
        self._optimizer_steps = [self._create_optimizer_step(optimizer) for optimizer in self.optimizers]

    def refresh_parameters(self) -> None:
        """Follows the optimizers, which may gain parameters at any time. `parameters` is then a new list."""
        self.set_parameters(optimizer_parameters(self.optimizers))

    def set_parameters(self, listed: list[Tensor]) -> None:
        """Names the parameters, for an engine that has no optimizer to follow."""
        if len(listed) != len(self._listed) or not all(map(operator.is_, listed, self._listed)):
            self._listed, self.parameters = listed, list(dict.fromkeys(listed))

    # The life cycle

    def reveal(self) -> None:
        """Puts the sums so far into `.grad`, for autograd to add to or for the reduction."""
        if self.hidden:
            with torch_private.without_torch_function():
                for param, grad in self.hidden.items():
                    param.grad = grad if grad.dtype == param.dtype else grad.to(param.dtype)  # it may have been cast
            self.hidden = {}

    def hide(self) -> None:
        """Takes the sums so far out of `.grad`, and so out of the script's sight."""
        self.hidden = self._take(self.parameters)

    def begin_backward(self, loss: Tensor, backward_pass: BackwardPass, scope: ExitStack) -> Tensor:
        """Returns the tensor to run backward from. What it enters on `scope` ends after `end_backward`, or an error.

        Unless the pass `has_weight`, it must add nothing to the gradients, even if its own are NaN.
        """
        self._isolate(self.parameters, backward_pass, scope)
        is_weightless = backward_pass.is_weightless
        self._unused_before_pass = [param for param in self.parameters if param.grad is None] if is_weightless else []
        return loss

    def end_backward(self, backward_pass: BackwardPass) -> None:
        """Completes a backward pass that did not raise. A weightless one leaves no gradient where there was none."""
        for parameter in self._unused_before_pass:
            parameter.grad = None

    def abort_backward(self) -> None:
        """Leaves the library ready for another pass, and no other process waiting for this one. `drop` follows."""

    def drop(self) -> None:
        """Throws the window's gradients away. It sends nothing: other processes may do so later, or not at all."""
        self.hidden, self.carried = {}, {}
        self.zero_grad()

    def end_turn(self, call: str) -> None:
        """Does what must come between two micro-batches of a window. `call` is the name for any message."""

    def finish_local(self) -> tuple[bytes, Any]:
        """Ends this process's part of the window. Returns each gradient's kind, and any metadata for `reduce`.

        The metadata should be the same on most processes.
        """
        kinds = [UNUSED if (grad := p.grad) is None else SPARSE if grad.is_sparse else DENSE for p in self.parameters]
        return bytes(kinds), None

    def reduce(self, kinds: bytes, metadata: ByRank[Any]) -> float:
        """Combines the processes' gradients, given what `finish_local` returned: the kinds on any, and the metadata.

        Returns the factor that turns the result into their sum: 1, or for a mean the number of its terms.
        """
        self._all_reduce(self._with_kinds(kinds))
        return 1.0

    def end_reduction(self) -> None:
        """Forgets all that is known about the passes so far. Their gradients stay."""

    def keep_final_memory(self) -> None:
        """Has the next reduction leave the memory of these final gradients alone. Every process must call it."""

    def reopen(self, undo: Scalar, apart: Sequence[Tensor]) -> None:
        """Turns final gradients back into hidden sums, of which each process has an equal share.

        Times `undo`, they are as `reduce` left them. Those of the parameters in `apart` are carried instead.
        """
        self.carry(apart)
        self.adopt_edits()
        self._to_shares(undo)
        self.hide()

    def step(self, factor: Scalar, call: StepCall) -> Any:
        """Multiplies the gradients by `factor`, and steps the call's optimizers. Returns what the last one does."""
        if not self.runtime.accel_offloads:
            return self._step(factor, call, self.scale)
        with on_host(call.optimizers, self.runtime) as gradients:
            factor = float(factor)
            if call.leaves_gradients and factor != 1:
                scale([grad for grad in self.gradients() if not grad.is_cpu], factor)
            return self._step(factor, call, functools.partial(scale, gradients))

    def _step(self, factor: Scalar, call: StepCall, scale_gradients: Callable[[Scalar], None]) -> Any:
        chosen = [step for step in self._current_optimizer_steps() if step.optimizer in call.optimizers]
        can_scale = [step.prepare() for step in chosen]
        # A fused kernel writes the scaled gradient back, so a parameter in two optimizers would be scaled twice.
        is_each_stepped_once = len(chosen) == len(self.optimizers) and len(self._listed) == len(self.parameters)
        if not (chosen and all(can_scale) and is_each_stepped_once):
            scale_gradients(factor)
            factor = 1.0
        result = None
        for step, scales in zip(chosen, can_scale, strict=True):
            result = step.step_scaled(factor, call) if scales else step.step_plainly(*call.args, **call.kwargs)
            torch_private.mark_as_stepped(step.optimizer)
        return result

    def can_step_if(self) -> bool:
        """Whether `step_if` can make this update. The answer is the same on every process."""
        return False

    def step_if(self, condition: Tensor, factor: Scalar) -> list[Callable[[], None]]:
        """Steps as `step` does if `condition` holds on the device, and does not read it.

        What the optimizers count on the host advances anyway. Returns the calls that take that back.
        """
        raise NotImplementedError

    def end_window(self) -> None:
        """Lets go of all that is out of the script's sight. Final gradients stay."""
        self.hidden, self.carried, self._before_unscaling = {}, {}, None

    # The gradients, between `reduce` and `step`

    def gradients(self) -> list[Tensor]:
        """The reduced gradients that the optimizers will read."""
        return [gradient for parameter in self.parameters if (gradient := parameter.grad) is not None]

    def gradient_rows(self) -> dict[Tensor, Rows]:
        """By parameter, the rows of its reduced gradient that this process is to count. Each row is on one process."""
        masters = self.master_weights()
        return self._deal_rows({param: masters.get(param, param).grad for param in self.parameters})

    def compute_norm(self) -> Scalar:
        """Returns the 2-norm of the reduced gradients. Every process must call it."""
        return self.runtime.accel_norm([*map(elements, self.gradients())])

    def scale(self, factor: Scalar) -> None:
        if isinstance(factor, Tensor) or factor != 1:
            scale(self.gradients(), factor)

    def clamp(self, limit: float) -> None:
        for gradient in self.gradients():
            if limit < torch.finfo(gradient.dtype).max:
                elements(gradient).clamp_(-limit, limit)

    def keep_digits(self) -> None:
        """Copies fp16 gradients that are about to lose their loss scale, and with it their smallest numbers."""
        if any(isinstance(step, Fp32Step) for step in self._current_optimizer_steps()):
            gradients = self.gradients()
            self._before_unscaling = None if any(grad.is_sparse for grad in gradients) else copies(gradients)

    def has_kept_digits(self) -> bool:
        return self._before_unscaling is not None

    def restore_digits(self, *, is_wanted: bool) -> bool:
        """Puts back what `keep_digits` has copied, if anything, and says whether it did."""
        kept, self._before_unscaling = self._before_unscaling, None
        if kept is None or not is_wanted:
            return False
        copy_all(self.gradients(), kept)
        return True

    def zero_unless(self, condition: bool | Tensor) -> None:
        """Turns the gradients into zeros, NaNs too, unless `condition` holds. It may be on the device."""
        if isinstance(condition, Tensor) and self.runtime.accel_has_foreach_kernels:
            Mask(condition).apply(self.gradients())
        elif condition is not True:
            for grad in self.gradients():
                elements(grad).masked_fill_(~torch.as_tensor(condition, device=grad.device), 0)

    def carry(self, parameters: Sequence[Tensor]) -> None:
        """Sets these parameters' final gradients aside until `add_carried`. It copies them: DDP reuses their memory."""
        if taken := self._take(parameters):
            with torch.no_grad():
                self.carried |= zip(taken, copies(list(taken.values())), strict=True)

    def add_carried(self) -> None:
        if self.carried:
            add_to(self.carried)
            self.carried = {}

    def expose_gradients(self) -> None:
        """Puts the reduced gradients in the models' `.grad`, where the script may read or edit them."""

    def adopt_edits(self) -> None:
        """Takes over whatever the script has done to the gradients since `expose_gradients`."""

    # At any time

    def has_gradients(self) -> bool:
        """Whether a loss has reached any parameter in this window."""
        return bool(self.hidden) or any(parameter.grad is not None for parameter in self.parameters)

    def zero_grad(self) -> None:
        """Sets every `.grad` to None. Between windows, other processes may already be in the next."""
        with torch_private.without_torch_function():
            for parameter in self.parameters:
                parameter.grad = None

    def master_weights(self) -> dict[Tensor, Tensor]:
        """By parameter, the more exact copies, if any, that the optimizers step in its place."""
        return {}

    def weight_rows(self) -> dict[Tensor, Rows]:
        """As `gradient_rows`, for the weights that are being trained."""
        masters = self.master_weights()
        return self._deal_rows({param: masters.get(param, param) for param in self.parameters if param.requires_grad})

    def sync_master_weights(self) -> None:
        """Copies into the master weights any weight that the script has loaded or edited."""

    def state_dict(self) -> dict[str, Any]:
        """Whatever a resume on this layout needs, to round exactly as the unbroken run does."""
        return {}

    def prepare_to_load(self) -> None:
        """Gets ready for a checkpoint's weights, which are about to be assigned."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes a saved `state_dict`, once the weights are assigned. It may be empty, or another backend's."""

    def close(self) -> None:
        """Lets go of what the engine holds of its library."""

    # For subclasses

    def _take(self, parameters: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        with torch_private.without_torch_function():
            taken = {param: grad for param in parameters if (grad := param.grad) is not None}
            for param in taken:
                param.grad = None
        return taken

    def _to_shares(self, undo: Scalar) -> None:
        data_size = self.comm.topology.data_size
        self.scale(undo if data_size == 1 else undo / data_size)

    def _isolate(self, parameters: Sequence[Tensor], backward_pass: BackwardPass, scope: ExitStack) -> None:
        """Keeps these parameters' gradients safe from a pass of weight 0, and from the next replay of a CUDA graph."""
        if self.runtime.accel_replays_graphs:
            scope.enter_context(cloned_after(parameters))
        if (mask := self._mask_for(backward_pass)) is not None:
            scope.enter_context(MaskedPass(mask, parameters).merging())
        elif backward_pass.has_weight is not True:
            scope.enter_context(masked_one_by_one(backward_pass.has_weight, parameters))

    def _mask_for(self, backward_pass: BackwardPass) -> Mask | None:
        """The mask for many gradients at once, if the pass needs one and can have one."""
        if not (isinstance(backward_pass.has_weight, Tensor) and self.runtime.accel_has_foreach_kernels):
            return None
        # Such a hook would miss the earlier gradients, which are held aside.
        return (
            None
            if any(map(torch_private.has_post_accumulate_hooks, self.parameters))
            else Mask(backward_pass.has_weight)
        )

    def _norm_over_processes(self, own_parts: Sequence[Tensor]) -> Scalar:
        """The 2-norm of gradients of which each number is among the `own_parts` of exactly one process."""
        norm = self.runtime.accel_norm([elements(part) for part in own_parts if part.numel()])
        if self.runtime.device.type == "cpu" or self.comm.topology.is_offloaded:
            return math.sqrt(self.comm.poll(OPTIMIZER_STEP, None, Terms((float(norm * norm),))).total.sums[0])
        # Not the norm's own dtype, which goes by the parts that this process happens to have.
        with torch_private.without_torch_function():
            dtype = torch.float64 if any(param.dtype == torch.float64 for param in self.parameters) else torch.float32
        square = self.runtime.accel_as_tensor(norm).to(dtype).square()
        self.comm.transport.all_reduce(OPTIMIZER_STEP, [square])
        return square.sqrt()

    def _deal_rows(self, tensors: Mapping[Tensor, Tensor | None]) -> dict[Tensor, Rows]:
        """Of tensors that every process has, by parameter, those that fall to this one. All get about as much."""
        sizes = [parameter.numel() for parameter in tensors]
        total, rank, count = sum(sizes) + 1, self.comm.rank, self.comm.world_size
        return {
            parameter: Rows(tensor)
            for (parameter, tensor), size, end in zip(tensors.items(), sizes, itertools.accumulate(sizes), strict=True)
            if tensor is not None and (end - size // 2) * count // total == rank
        }

    def _create_optimizer_step(self, optimizer: Optimizer) -> OptimizerStep:
        return create_optimizer_step(optimizer, self.config, self.runtime)

    def _current_optimizer_steps(self) -> list[OptimizerStep]:
        return self._optimizer_steps

    def _with_kinds(self, kinds: bytes) -> list[tuple[Tensor, int]]:
        """Each parameter, with the kind that its gradient's sum has."""
        return [(param, min(kind, DENSE)) for param, kind in zip(self.parameters, kinds, strict=True)]

    def _all_reduce(self, parameters: Sequence[tuple[Tensor, int]]) -> None:
        """Sums these parameters' gradients, of these kinds, over the processes."""
        sparse = [parameter for parameter, kind in parameters if kind == SPARSE]
        if self.comm.topology.data_size > 1:
            self._all_reduce_dense({param: _densify_gradient(param) for param, kind in parameters if kind == DENSE})
            if sparse:
                by_rank = self.comm.all_gather_nested(OPTIMIZER_STEP, [parameter.grad for parameter in sparse])
                shares = self.comm.topology.per_data_rank(by_rank)
                for parameter, parts in zip(sparse, zip(*shares, strict=True), strict=True):
                    first, *rest = (part for part in parts if part is not None)
                    parameter.grad = sum(rest, first)
        for parameter in sparse:
            assert parameter.grad is not None
            parameter.grad = parameter.grad.coalesce()

    def _all_reduce_dense(self, gradients: dict[Tensor, Tensor]) -> None:
        """Sums gradients in place. They are keyed by parameter, with the same keys on every process."""
        self.comm.sum_over_data_ranks(OPTIMIZER_STEP, list(gradients.values()))


def optimizer_parameters(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """The optimizers' parameters in their order. One that two optimizers hold is listed twice."""
    return [
        param for optimizer in optimizers for param_group in optimizer.param_groups for param in param_group["params"]
    ]


def check_parameter_counts(counts: ByRank[int]) -> None:
    """Raises unless every process's `finish_local` has told of equally many parameters."""
    if differ(counts.values):
        raise AccelError(
            f"The optimizers hold different numbers of parameters ({by_rank(counts)}). "
            "Add parameter groups on every process at the same step."
        )


def with_wrapped(optimizers: Iterable[Optimizer]) -> Iterator[Optimizer]:
    """The optimizers, and those that they wrap, as Lookahead does."""
    found = list(optimizers)
    for optimizer in found:
        found += [value for value in vars(optimizer).values() if isinstance(value, Optimizer) and value not in found]
        yield optimizer


def create_optimizer_step(optimizer: Optimizer, config: Config, runtime: LocalRuntime) -> OptimizerStep:
    """Chooses how to run the optimizer's `step`, which must not be patched at this moment."""
    kind = Fp32Step if needs_fp32(optimizer) else OptimizerStep
    device = torch.device("cpu") if runtime.accel_offloads else runtime.device
    return kind(optimizer, optimizer.step, device, may_fuse=config.fused and runtime.fused_updates)


def _densify_gradient(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
    return parameter.grad


class AllReduceEngine(Engine):
    """Sends a small model's gradients with the update's message, where a second collective would take longer."""

    def finish_local(self) -> tuple[bytes, object]:
        kinds, _ = super().finish_local()
        if self.comm.world_size == 1 or SPARSE in kinds:
            return kinds, None
        gradients = self.gradients()
        is_alike = len({grad.dtype for grad in gradients}) == 1 and gradients[0].is_cpu
        has_graph = any(grad.requires_grad for grad in gradients)  # as one may that the script has assigned
        attached = self.comm.transport.attach(gradients) if is_alike and not has_graph else None
        return kinds, attached and (kinds, attached)

    def reduce(self, kinds: bytes, metadata: ByRank[Any]) -> float:
        if self.comm.world_size == 1 and SPARSE not in kinds:
            return 1.0
        are_attached = all(pair and pair[0] == kinds for pair in metadata.values)
        if are_attached and self.comm.transport.sum_attached([pair[1] for pair in metadata], self.gradients()):
            return 1.0
        return super().reduce(kinds, metadata)
