"""An optimizer's state in tensor subclasses, such as torchao's quantised ones, as plain tensors and back."""

from typing import Any

import torch
from torch import Tensor

from accel.errors import AccelError
from accel.tensors import map_tensors

_KIND = "accel_tensor_subclass"


def flattened(state_dict: dict[str, Any]) -> dict[str, Any]:
    """`state_dict`, with a dict in place of each tensor that only wraps others. Shards stay."""
    return state_dict | {"state": map_tensors(_flatten, state_dict["state"])} if "state" in state_dict else state_dict


def _flatten(tensor: Any) -> Any:
    if not hasattr(tensor, "__tensor_flatten__") or hasattr(tensor, "device_mesh"):
        return tensor
    names, context = tensor.__tensor_flatten__()
    inner = {name: getattr(tensor, name) for name in names}
    return {_KIND: _name(type(tensor)), "tensors": inner, "context": context, "shape": [*tensor.shape]}


def unflattened(value: Any) -> Any:
    """The reverse. It imports nothing, and takes only the classes that `torch.load` has been told are safe."""
    if type(value) is not dict:
        return value
    if _KIND not in value:
        return {key: unflattened(item) for key, item in value.items()}
    safe = (kind for kind in torch.serialization.get_safe_globals() if isinstance(kind, type))
    kind: Any = next((kind for kind in safe if issubclass(kind, Tensor) and _name(kind) == value[_KIND]), None)
    if kind is None:
        raise AccelError(
            f"The optimizer's state has tensors of the class {value[_KIND]!r:.100}, which is not known to be safe. "
            "Import it, and pass it to torch.serialization.add_safe_globals."
        )
    strides = torch.empty(value["shape"], device="meta").stride()
    return kind.__tensor_unflatten__(value["tensors"], value["context"], torch.Size(value["shape"]), strides)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
