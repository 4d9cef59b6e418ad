"""Which layers `tensor_parallel` splits, and how: by the `tp_plan` key, or else by a transformers model's own plan."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import nn

from accel import torch_private
from accel.backends.fsdp.plan import places_of
from accel.config import Config
from accel.config.values import TP_STYLES
from accel.errors import AccelError, first_few, warn

COLWISE, ROWWISE, GATHER_OUTPUT, SPLIT_INPUT, SUMMED_GRADIENTS = TP_STYLES
_OLDER_NAMES = {"colwise_rep": GATHER_OUTPUT, "rowwise_rep": SPLIT_INPUT}
_ON_WHOLE_TENSORS = {COLWISE: GATHER_OUTPUT, ROWWISE: SPLIT_INPUT}
# These take and give whole tensors, so their layers can stay whole.
_OPTIONAL_STYLES = ("embedding_rowwise", "embedding_colwise", "replicate")
_ADVICE = "Set tp_plan, such as {mlp.up: colwise, mlp.down: rowwise}."


class Layer(NamedTuple):
    """A module that the plan names."""

    name: str
    style: str
    parent: nn.Module


class Planner:
    """Plans one call of `set_up` after another. What matched an earlier model need not match a later one."""

    def __init__(self, config: Config) -> None:
        self._given, self._peers = config.tp_plan, config.tensor_parallel
        self._matched: set[str] = set()

    def plan(self, models: Sequence[nn.Module]) -> dict[nn.Module, Layer]:
        """The models' modules that are to be split. Raises, and changes nothing, if one cannot be."""
        layers: dict[nn.Module, Layer] = {}
        matched = set(self._matched)
        for root, plan in (pair for model in models for pair in self._plans(model)):
            for name, module in root.named_modules():
                plain = torch_private.plain_name(name)
                for pattern in (key for key in plan if name and _matches(plain, key)):
                    matched.add(pattern)
                    layers[module] = Layer(plain, plan[pattern], root.get_submodule(name.rpartition(".")[0]))
        if models and (unmatched := [key for key in self._given or () if key not in matched]):
            raise AccelError(
                f"tp_plan's {first_few([*map(repr, unmatched)])} matches no module. A pattern is the end of a "
                f"module's name, with * for one part of it. The linear layers are: {_linear_names(models)}."
            )
        if models and not matched:
            raise AccelError(
                f"tensor_parallel has no plan for this model. {_ADVICE} Its linear layers are: {_linear_names(models)}."
            )
        layers = {inner: layer for module, layer in layers.items() for inner in _inside_adapter(module, layer)}
        self._check(layers, models)
        self._matched = matched
        return layers if self._given is None else _gathering_fused(layers)

    def _plans(self, model: nn.Module) -> Iterator[tuple[nn.Module, Mapping[str, str]]]:
        """Each plan, with the module whose descendants it names."""
        if self._given is not None:
            yield model, self._given
            return
        for module in model.modules():
            own = getattr(vars(module).get("config"), "base_model_tp_plan", None)
            if own and getattr(module, "base_model", None) is module:
                plan = {
                    name: _OLDER_NAMES.get(style, style) for name, style in own.items() if style not in _OPTIONAL_STYLES
                }
                if unknown := sorted(set(plan.values()) - set(TP_STYLES)):
                    raise AccelError(
                        f"{type(module).__name__}'s own plan has styles that accel lacks ({first_few(unknown)}). "
                        "Set tp_plan to the linear layers that are to be split, such as those of its attention."
                    )
                yield module, plan

    def _check(self, layers: Mapping[nn.Module, Layer], models: Sequence[nn.Module]) -> None:
        places = places_of(models)
        split = {module: layer for module, layer in layers.items() if layer.style != SUMMED_GRADIENTS}
        for module, layer in split.items():
            if not _is_plain_linear(module, layer.parent):
                raise AccelError(
                    f"tensor_parallel cannot split {layer.name} ({type(module).__name__}): it takes an nn.Linear that "
                    "its model calls, with no hook or parametrization on its weight. Leave that out of tp_plan."
                )
            if any(len(places[param]) > 1 for param in module.parameters()):
                raise AccelError(f"tensor_parallel cannot split {layer.name}, a tied weight. Leave it out of tp_plan.")
            self._check_size(module, layer)

    def _check_size(self, module: Any, layer: Layer) -> None:
        is_by_outputs = layer.style in (COLWISE, GATHER_OUTPUT)
        count, things = (module.out_features, "outputs") if is_by_outputs else (module.in_features, "inputs")
        head_dim = getattr(layer.parent, "head_dim", None)
        if layer.style in (COLWISE, ROWWISE) and isinstance(head_dim, int) and count % head_dim == 0:
            count, things = count // head_dim, "attention heads"
        if count % self._peers:
            raise AccelError(
                f"tensor_parallel {self._peers} does not divide the {count} {things} of {layer.name}. "
                "Choose a number that does, or leave that part of the model out of tp_plan."
            )


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(wanted) <= len(parts) and all(map(fnmatch.fnmatchcase, parts[-len(wanted) :], wanted))


def _linear_names(models: Sequence[nn.Module]) -> str:
    names = (name for model in models for name, module in model.named_modules() if isinstance(module, nn.Linear))
    general = dict.fromkeys(".".join("*" if part.isdecimal() else part for part in name.split(".")) for name in names)
    return ", ".join([*general][:12]) or "none"


def _inside_adapter(module: Any, layer: Layer) -> list[nn.Module]:
    """For one of peft's LoRA layers, its base and the factor on the side that is split. Else the module itself."""
    if not all(hasattr(module, name) for name in ("base_layer", "lora_A", "lora_B")) or layer.style == SUMMED_GRADIENTS:
        return [module]
    if getattr(module, "lora_variant", None) or getattr(module, "lora_magnitude_vector", None):
        raise AccelError(f"tensor_parallel cannot split {layer.name}, a variant of LoRA such as DoRA. Use plain LoRA.")
    return [module.base_layer, *(module.lora_B if layer.style in (COLWISE, GATHER_OUTPUT) else module.lora_A).values()]


def _is_plain_linear(module: nn.Module, parent: nn.Module) -> bool:
    if type(module).forward is not nn.Linear.forward or isinstance(parent, nn.MultiheadAttention):
        return False
    parameters = dict(module.named_parameters())
    is_ordinary = (
        type(param) is nn.Parameter and not torch_private.has_gradient_hooks(param) for param in parameters.values()
    )
    return parameters.keys() - {"bias"} == {"weight"} and all(is_ordinary)


def _gathering_fused(layers: Mapping[nn.Module, Layer]) -> dict[nn.Module, Layer]:
    """Gives whole tensors to a module that may cut a layer's output into parts, such as queries, keys and values.

    With `colwise`, each peer would cut up its own share. That would still run, as another function.
    """
    planned = dict(layers)
    for parent in dict.fromkeys(layer.parent for layer in layers.values()):
        siblings: dict[Any, Layer] = {module: layer for module, layer in layers.items() if layer.parent is parent}
        outputs = {module.out_features: layer.name for module, layer in siblings.items() if layer.style == COLWISE}
        inputs = [module.in_features for module, layer in siblings.items() if layer.style == ROWWISE]
        if not (outputs and inputs) or (min(outputs) <= min(inputs) and max(outputs) <= max(inputs)):
            continue
        warn(
            f"{outputs[max(outputs)]} has more outputs than the rowwise layer beside it has inputs, so the model may "
            "cut them into parts. They are gathered for that, which costs time. To avoid it, use a layer for each part."
        )
        for module in planned.keys() & parent.modules():
            layer = planned.pop(module)
            if layer.style != SUMMED_GRADIENTS:
                planned[module] = layer._replace(style=_ON_WHOLE_TENSORS.get(layer.style, layer.style))
    return {module: planned[module] for module in layers if module in planned}
