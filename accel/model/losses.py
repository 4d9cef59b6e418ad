"""What autograd's graph states about a loss: that it is a sum, or what it is a mean over."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from accel import torch_private
from accel.torch_private import saved_by

# In the metadata of the node with which the script's GradScaler has multiplied a loss: that loss, detached.
UNSCALED = "accel: unscaled"
_MEAN, _SUM = 1, 2  # ATen's numbers for `reduction`
_NLL = ("NllLossBackward0", "NllLoss2DBackward0")
# On one number, these leave it as it is.
_IDENTITIES = {f"{op}Backward0" for op in ("ToCopy", "Clone", "Alias", "View", "UnsafeView", "Squeeze", "Unsqueeze")}
# torch builds these from smaller ops. Each is its nodes' names, from the result down.
_SUMMED_L1 = ("SumBackward0", "AbsBackward0", "SubBackward0")
_SUMMED_KL = ("SumBackward0", "SubBackward0", "MulBackward0")
_SUMMED_CTC = ("SumBackward0", "CtcLossBackward0")
_SMOOTHING = ("SumBackward0", "MaskedFillBackward0", "NegBackward0", "SumBackward1")


class Mean(NamedTuple):
    """A mean cross-entropy or NLL, or a sum that the script has divided by a tensor, such as a mask's count."""

    total: Tensor  # the divisor: for a cross-entropy, the targets that are not ignored, each times its class's weight
    target: Tensor | None = None
    ignore_index: int = 0
    class_weights: Tensor | None = None


class Sum(NamedTuple):
    """A loss with `reduction="sum"`, which the script may have multiplied by a number."""

    factor: float = 1.0


Stated = Mean | Sum | None


class Traced(NamedTuple):
    """A cross-entropy inside compiled code, whose graph autograd shows as a single node."""

    loss: Tensor
    stated: Stated


class _Term(NamedTuple):
    """One of the numbers that add up to a loss."""

    node: Any
    output: int
    factor: float = 1.0
    is_divided: bool = False


def read(loss: Tensor, traced: Traced | None) -> Stated:
    """What the graph states about this one number. Where that is not exact, as for two unlike means, it is None."""
    root = _Term(loss.grad_fn, loss.output_nr)
    if _name(root.node) in _NLL and isinstance(stated := _read_term(root, traced), Mean):  # the usual case, quickly
        return stated
    return _read(root, traced)


def _read(root: _Term, traced: Traced | None) -> Stated:
    terms = [(term, _read_term(term, traced)) for term in _terms(root)]
    if means := [stated for _, stated in terms if isinstance(stated, Mean)]:
        # A term that is no mean, such as a penalty on the weights or a router's loss, has no count to set against it.
        has_others = any(not isinstance(stated, Mean) and (stated or _is_a_mean(term)) for term, stated in terms)
        return None if has_others or not all(_has_same_total(means[0], other) for other in means[1:]) else means[0]
    # A sum that is divided is the script's own mean. Beside one that is not, `.sum()` is a further sum, as in a VAE.
    factors = [term.factor for term, stated in terms if stated and not term.is_divided]
    if factors and all(stated or _name(term.node) == "SumBackward0" for term, stated in terms):
        return Sum(1.0 if 1.0 in factors else factors[0])
    return None


def find_unscaled(loss: Tensor) -> Tensor | None:
    """The value of a loss without the scale of the script's GradScaler, or None if it has none."""
    node: Any = loss.grad_fn
    if _name(node) == "DivBackward0" and len(_inputs(node)) == 1 and _is_number(saved_by(node, "other")):
        inner = _inputs(node)[0][0].metadata.get(UNSCALED)
        return None if inner is None else inner / saved_by(node, "other")
    return node.metadata.get(UNSCALED) if _name(node) == "MulBackward0" else None


def targets_of(loss: object) -> list[Tensor]:
    """The tensors that torch's loss functions among the loss's terms have compared the model's output with."""
    if not isinstance(loss, Tensor):
        return []
    found = (saved_by(term.node, "target") for term in _terms(_Term(loss.grad_fn, loss.output_nr)))
    return [target for target in found if target is not None]


def _terms(root: _Term) -> Iterator[_Term]:
    """Takes a number apart at additions, and at products with a Python number."""
    waiting = [root] if root.node is not None else []
    while waiting:  # no recursion, as a loss that is added up over time steps has a long chain
        node, _, factor, is_divided = term = waiting.pop()
        name, inputs = _name(node), _inputs(node)
        is_reduction = name in ("MeanBackward0", "SumBackward0")
        is_loss_scale = name == "MulBackward0" and UNSCALED in node.metadata
        if name in _IDENTITIES or is_loss_scale or (is_reduction and not saved_by(node, "self_sym_sizes")):
            waiting.append(_Term(*inputs[0], factor, is_divided))
        elif is_reduction and len(saved_by(node, "self_sym_sizes")) == 1 and _name(inputs[0][0]) == "StackBackward0":
            waiting += [_Term(*edge, factor, is_divided or name == "MeanBackward0") for edge in _inputs(inputs[0][0])]
        elif name == "AddBackward0" and len(inputs) == 2 and _is_smoothing(inputs[1][0]):
            waiting.append(_Term(*_inputs(inputs[0][0])[0], factor, is_divided))
        elif name in ("AddBackward0", "SubBackward0"):
            edges = zip(node.next_functions, (1, saved_by(node, "alpha")), strict=True)
            waiting += [
                _Term(edge[0], edge[1], factor * alpha, is_divided) for edge, alpha in edges if edge[0] is not None
            ]
        elif name == "MulBackward0" and len(inputs) == 1 and _is_number(other := saved_by(node, "other")):
            waiting.append(_Term(*inputs[0], factor * float(other), is_divided))
        elif name == "DivBackward0" and len(inputs) == 1 and _is_number(saved_by(node, "other")):
            waiting.append(_Term(*inputs[0], factor, is_divided=True))
        else:
            yield term


def _read_term(term: _Term, traced: Traced | None) -> Stated:
    node = term.node
    if traced is not None and traced.loss.grad_fn is node and traced.loss.output_nr == term.output:
        return traced.stated
    reduction = saved_by(node, "reduction")
    if reduction == _MEAN and _name(node) in _NLL:
        ignore_index = (saved_by(node, "ignore_index") + 2**63) % 2**64 - 2**63  # it comes without its sign
        return Mean(saved_by(node, "total_weight"), saved_by(node, "target"), ignore_index, saved_by(node, "weight"))
    if _name(node) == "DivBackward0" and node.next_functions[1][0] is None:
        parts = list(_terms(_Term(*node.next_functions[0])))
        are_sums = (_name(part.node) == "SumBackward0" or isinstance(_read_term(part, traced), Sum) for part in parts)
        return Mean(saved_by(node, "other")) if all(are_sums) and not any(part.is_divided for part in parts) else None
    is_kl = _starts_with(node, _SUMMED_KL) and _inputs(node)[0][0].next_functions[0][0] is None
    is_built = is_kl or _starts_with(node, _SUMMED_L1) or _starts_with(node, _SUMMED_CTC)
    return Sum() if reduction == _SUM or is_built else None


def _is_a_mean(term: _Term) -> bool:
    """Whether a term that states no count may still be a mean over something."""
    name = _name(term.node)
    is_opaque = isinstance(term.node, torch.autograd.function.BackwardCFunction)
    is_quotient = term.is_divided or name == "DivBackward0"
    return is_opaque or is_quotient or name.startswith("Mean") or saved_by(term.node, "reduction") is not None


def _has_same_total(first: Mean, other: Mean) -> bool:
    """Whether two means are sure to have the same total, with no look at their numbers."""
    if first.target is None or other.target is None:
        return other.total is first.total
    is_alike = other.ignore_index == first.ignore_index and other.class_weights is first.class_weights
    return is_alike and are_same_numbers(other.target, first.target)


def are_same_numbers(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are one, or views of the same stretch of one."""
    if first is second:
        return True
    if torch_private.base_of(first) is not torch_private.base_of(second) or first.numel() != second.numel():
        return False
    return first.is_contiguous() and second.is_contiguous() and first.storage_offset() == second.storage_offset()


def _is_smoothing(node: Any) -> bool:
    """Whether this is the term that `label_smoothing` adds to a cross-entropy, which is reduced in the same way."""
    if _name(node) != "MulBackward1":
        return False
    node = _inputs(node)[0][0]
    return _starts_with(_inputs(node)[0][0] if _name(node) == "DivBackward0" else node, _SMOOTHING)


def _is_number(factor: object) -> bool:
    """Whether autograd has made this tensor of a Python number. Any other may be the script's own weighting."""
    if not isinstance(factor, Tensor):
        return factor is not None
    narrow = torch.float16 if factor.is_floating_point() else torch.int8
    return factor.dtype != narrow and torch.result_type(factor, torch.empty((), dtype=narrow, device="cpu")) == narrow


def _starts_with(node: Any, names: tuple[str, ...]) -> bool:
    for name in names:
        if _name(node) != name:
            return False
        node = _inputs(node)[0][0]
    return True


def _inputs(node: Any) -> list[tuple[Any, int]]:
    return [edge for edge in node.next_functions if edge[0] is not None]


def _name(node: Any) -> str:
    return type(node).__name__


class TracingLosses(TorchFunctionMode):
    """Notes the last cross-entropy or NLL of a forward that is being compiled. Its count joins the compiled graph."""

    def __init__(self) -> None:
        super().__init__()
        self.found: Traced | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is F.cross_entropy or func is F.nll_loss:
            self.found = Traced(result, _state(*args, **kwargs or {}))
        return result


def _state(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Stated:
    """What the graph of such a call would state, were it not compiled."""
    if target.is_floating_point() or reduction == "none" or size_average is not None or reduce is not None:
        return None
    if reduction == "sum":
        return Sum()
    counts = target != ignore_index
    total = (counts if weight is None else weight[target * counts] * counts).sum(dtype=torch.float32)
    return Mean(total, target, ignore_index, weight)
