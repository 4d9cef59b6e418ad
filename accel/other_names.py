"""Errors for a script that uses Hugging Face Accelerate's names on accel's own accelerator."""

from accel.errors import AccelError

_DROP_IN = "Or leave the script as it was, and change only its import: `from accel.accelerate import Accelerator`."
_ATTRIBUTES = {
    "prepare": "acc.set_up(model, optimizer, scheduler) and acc.set_up_loader(loader)",
    "prepare_model": "acc.set_up(model)",
    "prepare_optimizer": "acc.set_up(model, optimizer)",
    "prepare_scheduler": "acc.set_up(model, optimizer, scheduler)",
    "prepare_data_loader": "acc.set_up_loader(loader)",
    "backward": "loss.backward(), or acc.backward_step(loss)",
    "accumulate": "the key accumulation_steps, with no `with` block",
    "gradient_accumulation_steps": "acc.accumulation_steps",
    "sync_gradients": "acc.finish_gradients(), or after the step `if acc.optimizer_step():`",
    "optimizer_step_was_skipped": "acc.optimizer_step().skipped",
    "clip_grad_norm_": "torch.nn.utils.clip_grad_norm_, or the key clip_grad_norm",
    "clip_grad_value_": "torch.nn.utils.clip_grad_value_, or the key clip_grad_value",
    "unscale_gradients": "nothing, as .grad is never scaled",
    "unwrap_model": "the model itself, which is never wrapped",
    "is_main_process": "acc.is_main",
    "on_main_process": "`if acc.is_main:`",
    "is_local_main_process": "acc.local_rank == 0",
    "is_last_process": "acc.rank == acc.world_size - 1",
    "num_processes": "acc.world_size",
    "process_index": "acc.rank",
    "local_process_index": "acc.local_rank",
    "use_distributed": "acc.world_size > 1",
    "distributed_type": "acc.backend",
    "state": "acc.config",
    "mixed_precision": "acc.precision",
    "wait_for_everyone": "acc.barrier()",
    "main_process_first": "acc.main_first()",
    "local_main_process_first": "acc.main_first()",
    "gather_for_metrics": "loader.gather(results), after the loop",
    "pad_across_processes": "loader.gather(results), with sequences as lists",
    "split_between_processes": "acc.set_up_loader(items, train=False)",
    "set_trigger": "acc.reduce(flag, 'max')",
    "check_trigger": "acc.reduce(flag, 'max')",
    "save_state": "acc.save(directory), on every process",
    "load_state": "acc.load(directory)",
    "skip_first_batches": "nothing, as acc.load() puts the loader back in its place",
    "register_for_checkpointing": "acc.register(name, obj)",
    "register_save_state_pre_hook": "acc.register(name, obj)",
    "register_load_state_pre_hook": "acc.register(name, obj)",
    "save_model": "acc.save_weights(model, path)",
    "get_state_dict": "acc.state_dict(model)",
    "init_trackers": "the key trackers, and acc.log(accel.Hyperparameters(config))",
    "trackers": "acc.get_tracker(name)",
    "end_training": "acc.close()",
    "free_memory": "acc.close()",
}
_KEYWORDS = {
    "log_with": "the key trackers",
    "project_dir": "the key trackers, and the directory that acc.save() gets",
    "project_config": "the key trackers, and the directory that acc.save() gets",
    "cpu": "device: cpu",
    "kwargs_handlers": "the keys timeout, find_unused_parameters and gradient_compression",
    "dynamo_backend": "the key compile",
    "fsdp_plugin": "backend: fsdp",
    "split_batches": "the key global_batch_size",
    "dataloader_config": "the arguments of acc.set_up_loader()",
    "device_placement": "nothing, as it always places the model and the batches",
    "step_scheduler_with_optimizer": "acc.set_up(..., pace_schedulers=False)",
}


class _AttributeError(AccelError, AttributeError):
    """So that `hasattr` works."""


class _TypeError(AccelError, TypeError):
    """As for any abstract class."""


def check_attribute(name: str) -> None:
    if name in _ATTRIBUTES:
        raise _AttributeError(f"`{name}` is Accelerate's name. accel has {_ATTRIBUTES[name]}. {_DROP_IN}")


def for_keyword(key: str) -> str | None:
    return f"That is Accelerate's name. accel has {_KEYWORDS[key]}. {_DROP_IN}" if key in _KEYWORDS else None


def for_constructor() -> AccelError:
    return _TypeError(f"accel.Accelerator is only the backends' base. Call accel.get_accelerator(cfg). {_DROP_IN}")
