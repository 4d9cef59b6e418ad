"""The methods that accel replaces on a user's objects. `patches` installs, suspends and undoes every one.

| method                                      | its patch is in                     | it lasts          |
|---------------------------------------------|-------------------------------------|-------------------|
| a model's `forward`                         | `model/forward`                     | for good          |
| a BatchNorm layer's `forward`               | `model/batchnorm`                   | for good          |
| with `bitwise`, a module's `forward`        | `model/bitwise`, `running_stats`    | for good          |
| a block's `forward`                         | `model/activation_checkpointing`    | for good          |
| a patched module's `__reduce_ex__`          | `patching/registry`                 | for good          |
| a sharded module's `forward`                | `strategies/fsdp/forward`           | for good          |
| a sharded module's `__reduce_ex__`          | `strategies/fsdp/state_hooks`       | for good          |
| a sharded module's `_apply`                 | `strategies/fsdp/conversions`       | for good          |
| a sharded model's `resize_token_embeddings` | `strategies/fsdp/conversions`       | for good          |
| a sharded optimizer's `state_dict`          | `strategies/fsdp/state_hooks`       | for good          |
| the same with `shard_optimizer`, and copies | `strategies/zero/state`             | for good          |
| an optimizer's `step`, `zero_grad`          | `update/optimizer_patches`          | until `close()`   |
| SAM's `first_step`, `second_step`           | `update/optimizer_patches`          | until `close()`   |
| an optimizer's `add_param_group`            | `update/optimizer_patches`          | until `close()`   |
| on XLA, what saves or loads an optimizer    | `update/optimizer_patches`          | until `close()`   |
| a scheduler's `step`, `state_dict`          | `patching/pace`, `schedulers`       | until `close()`   |
| a sampler's or dataset's `set_epoch`        | `data/source`                       | for good          |
| a `DataLoader`'s `_get_iterator`            | `data/misuse`                       | until it is read  |

Apart from those, `model/empty` replaces `nn.Parameter.__new__` for the length of an `init_empty()` block.
"""

from accel.patching.registry import MethodPatch, patches

__all__ = ["MethodPatch", "patches"]
