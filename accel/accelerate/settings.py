"""Turns the arguments of Accelerate's `Accelerator`, and what `accelerate launch` exports, into accel's config."""

import os
from collections.abc import Mapping
from typing import Any

from accelerate import DistributedType, utils
from accelerate.state import AcceleratorState, PartialState, is_initialized

from accel.accelerator import Accelerator
from accel.errors import ConfigError

_REFUSED = {
    "deepspeed_plugin": ("ACCELERATE_USE_DEEPSPEED", "Set ACCEL_BACKEND=fsdp, or ACCEL_SHARD_OPTIMIZER=true"),
    "deepspeed_plugins": ("", "Set ACCEL_BACKEND=fsdp, or ACCEL_SHARD_OPTIMIZER=true"),
    "megatron_lm_plugin": ("ACCELERATE_USE_MEGATRON_LM", "Set ACCEL_BACKEND=fsdp, and ACCEL_TENSOR_PARALLEL"),
    "parallelism_config": ("ACCELERATE_USE_PARALLELISM_CONFIG", "Set the keys shard_size and tensor_parallel"),
    "torch_tp_plugin": ("", "Set ACCEL_BACKEND=fsdp, and ACCEL_TENSOR_PARALLEL"),
}


def refusal(what: str, fix: str) -> ConfigError:
    return ConfigError(f"accel.accelerate cannot do {what}. {fix}, or import Accelerator from accelerate.")


def translate(given: Mapping[str, Any]) -> dict[str, Any]:
    """The config for these arguments, but for the size of an update. `ACCEL_*` variables override it."""
    for name, (variable, fix) in _REFUSED.items():
        if given.get(name) is not None or utils.parse_flag_from_env(variable):
            raise refusal(name if given.get(name) is not None else variable, f"{fix} in its place")
    plugin = given.get("gradient_accumulation_plugin")
    if plugin is not None and plugin.num_steps != 1 and not plugin.sync_with_dataloader:
        raise refusal("sync_with_dataloader=False", "Let the loader's last batch end the window")

    earlier = AcceleratorState() if is_initialized() else None  # all of a script's accelerators share one state
    default = earlier.mixed_precision if earlier else os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    precision = str(given.get("mixed_precision") or default).lower()
    if precision == "fp8":
        raise refusal("mixed_precision='fp8'", "Use bf16, and torchao's convert_to_float8_training(model)")
    config: dict[str, Any] = {} if precision == "no" else {"precision": precision}
    if (
        given.get("cpu")
        or utils.parse_flag_from_env("ACCELERATE_USE_CPU")
        or (earlier and earlier.device.type == "cpu")
    ):
        config["device"] = "cpu"
    dynamo = given.get("dynamo_plugin") or utils.TorchDynamoPlugin(backend=given.get("dynamo_backend"))
    if dynamo.backend != utils.DynamoBackend.NO:
        config["compile"] = {key: value for key, value in dynamo.to_kwargs().items() if value is not None}
    if given.get("fsdp_plugin") is not None or utils.parse_flag_from_env("ACCELERATE_USE_FSDP"):
        config |= _of_fsdp(given.get("fsdp_plugin"))
    for handler in given.get("kwargs_handlers") or ():
        config |= _of_handler(handler)
    return config


def _of_fsdp(plugin: Any) -> dict[str, Any]:
    def option(name: str, variable: str) -> Any:
        return os.environ.get(variable, "") if plugin is None else getattr(plugin, name)

    blocks = option("transformer_cls_names_to_wrap", "FSDP_TRANSFORMER_CLS_TO_WRAP")
    recomputes = option("activation_checkpointing", "FSDP_ACTIVATION_CHECKPOINTING")
    offload = option("cpu_offload", "FSDP_OFFLOAD_PARAMS")
    is_offloaded = getattr(offload, "offload_params", hasattr(offload, "pin_memory")) or str(offload).lower() == "true"
    config = {"backend": "fsdp", "fsdp_blocks": blocks, "activation_checkpointing": recomputes}
    return config | ({"offload": "all"} if is_offloaded else {})


def _of_handler(handler: Any) -> dict[str, Any]:
    if isinstance(handler, utils.InitProcessGroupKwargs) and handler.timeout is not None:
        return {"timeout": handler.timeout.total_seconds()}
    if isinstance(handler, utils.GradScalerKwargs):
        return {"loss_scale_growth_interval": handler.growth_interval} if handler.enabled else {"loss_scale": 1}
    if isinstance(handler, utils.AutocastKwargs) and not handler.enabled:
        return {"precision": "fp32"}
    if isinstance(handler, utils.DistributedDataParallelKwargs) and (hook := handler.comm_hook.value) != "no":
        if hook not in ("fp16", "bf16"):
            raise refusal(f"comm_hook={hook}", "Use the hook FP16 or BF16")
        return {"backend": "ddp", "gradient_compression": hook}
    return {}


def publish(acc: Accelerator) -> None:
    """Makes Accelerate's global state, which its logger and utilities read, say what is true of this job."""
    kinds = {"cuda": "MULTI_GPU", "xla": "XLA"}
    kind = kinds.get(acc.device.type, f"MULTI_{acc.device.type.upper()}")
    facts = {
        "device": acc.device,
        "num_processes": acc.world_size,
        "process_index": acc.rank,
        "local_process_index": acc.local_rank,
        "distributed_type": DistributedType(kind if acc.world_size > 1 or kind == "XLA" else "NO"),
    }
    for state in (PartialState(), AcceleratorState()):
        vars(state).update(facts)
