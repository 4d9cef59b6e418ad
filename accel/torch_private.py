"""Every private name of torch's that accel relies on. tests/structure/test_torch_private.py holds torch to each."""

import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._functorch import pyfunctorch
from torch.nn.modules import _functions, batchnorm
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

BatchNorm = batchnorm._BatchNorm
RunningNorm = batchnorm._NormBase
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass
flatten_together = torch._C._nn.flatten_dense_tensors  # tensors of one dtype, end to end
GRAD_SCALER_UNSCALE = torch._amp_foreach_non_finite_check_and_unscale_.__name__
GROWTH_TRACKER = "_growth_tracker"  # the key in a GradScaler's state of its count of updates with no overflow
# A scheduler looks for this on `optimizer.step` when it is built, and wraps the method if it is missing.
SCHEDULER_MARK = "_wrapped_by_lr_sched"
AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
GROUP_BY_DEVICE = "_group_tensors_by_device_and_dtype"  # as torch.nn.utils.clip_grad knows it
CONVERT_MODULE = "_apply"  # the method behind a module's `to`, `half`, `cpu` and the like
OPEN_LOADER = "_get_iterator"  # the method with which a DataLoader starts its first pass
RESET_PARAMETERS = "_reset_parameters"  # what MultiheadAttention and Transformer have for `reset_parameters`
_ADAM_STATE = operator.itemgetter("step", "exp_avg", "exp_avg_sq")
_DEFAULT_BUCKETS: Any = types.SimpleNamespace(bucket_bytes_cap=25 * 2**20)
_ONE = torch.ones((), dtype=torch.float32, device="cpu")


class _ForeachOps:
    """torch's ops over lists, by their plain names. On a GPU each takes one launch, if its tensors have one dtype."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        op: Callable[..., Any] = getattr(torch, f"_foreach_{name}")
        vars(self)[name] = op
        return op


foreach = _ForeachOps()


def never_compile(*functions: Callable[..., Any]) -> None:
    """Makes `torch.compile` run these functions, and all that they call, as they are.

    Unlike `torch.compiler.disable`, it slows no call.
    """
    from torch._dynamo import eval_frame  # slow to import, until an optimizer has been made
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    for function in functions:
        eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def version(tensor: Tensor) -> int:
    """Counts the in-place writes to `tensor`."""
    return 0 if tensor.is_inference() else tensor._version


def saved_by(node: object, name: str) -> Any:
    """An argument or a result that a node of autograd's graph keeps for backward, or None if it keeps none such."""
    return getattr(node, f"_saved_{name}", None)


def next_node_number() -> int:
    """The number that the next node of autograd's graph gets, if this thread makes it."""
    number: int = torch._C._autograd._get_sequence_nr()
    return number


def free_saved_tensors(node: Any, *, since: int) -> None:
    """Makes a node let go of what it keeps for backward, as running it would, unless its number is below `since`."""
    for name in (name for name in dir(node) if name.startswith("_raw_saved_") and node._sequence_nr() >= since):
        with suppress(RuntimeError):  # they are freed already
            saved = getattr(node, name)
            for tensor in saved if isinstance(saved, tuple) else [saved]:
                with suppress(RuntimeError):  # it is None, or has hooks that keep it elsewhere
                    tensor.register_hooks(lambda _: None, lambda _: None)


def free_checkpointed_inputs(objects: Iterable[object]) -> None:
    """Has those of `objects` that keep an activation checkpoint's inputs let go of them. No graph's node has these."""
    for frame in objects:
        if type(frame) is torch.utils.checkpoint._CheckpointFrame:
            vars(frame).clear()


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    """The live dict of the hooks that run after a module's forward."""
    return module._forward_hooks


def get_buffer(module: nn.Module, name: str) -> Tensor | None:
    """A module's buffer, in a small part of the time that `getattr` takes."""
    return module._buffers.get(name)


@contextmanager
def compiling_for_ddp() -> Iterator[None]:
    """Has `torch.compile` cut its graph where DDP's buckets end, as it does inside DDP's own forward."""
    earlier = DistributedDataParallel._active_ddp_module
    DistributedDataParallel._active_ddp_module = _DEFAULT_BUCKETS
    try:
        yield
    finally:
        DistributedDataParallel._active_ddp_module = earlier


def is_compiled(module: nn.Module) -> bool:
    """Whether the module has been through `torch.compile(module)` or `module.compile()`."""
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile(module)` was given. Any other is returned as it is."""
    return dict(module.named_children()).get("_orig_mod", module)


def plain_name(name: str) -> str:
    """A parameter's name without the level that `torch.compile` adds, at any depth."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def has_own_loading(module: nn.Module) -> bool:
    """Whether `load_state_dict` runs code for this module, other than accel's, before it copies the weights."""
    hooks = (getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values())
    if not all(getattr(hook, "__module__", "").startswith("accel.") for hook in hooks):
        return True
    return getattr(module._load_from_state_dict, "__func__", None) is not nn.Module._load_from_state_dict


def backward_may_follow() -> bool:
    """Whether this forward can have a backward. In reentrant checkpointing it can, although grad is off."""
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def sync_batch_norm(*arguments: Any) -> Tensor:
    """The kernel behind `nn.SyncBatchNorm`."""
    output: Tensor = _functions.SyncBatchNorm.apply(*arguments)
    return output


def step_hooks(optimizer: Optimizer) -> list[Callable[..., Any]]:
    """The optimizer's own hooks that run around its `step`."""
    return [*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values()]


def has_own_step_hooks(optimizer: Optimizer) -> bool:
    """The same as `has_step_hooks`, but for those that all optimizers have."""
    return not all(hasattr(hook, "ignores_gradients") for hook in step_hooks(optimizer))


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether a hook runs around the optimizer's `step`. One that has `ignores_gradients` does not count."""
    hooks = (*step_hooks(optimizer), *_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values())
    return not all(map(hasattr, hooks, itertools.repeat("ignores_gradients")))


def fused_adam(
    param_group: dict[str, Any], parameters: list[Tensor], states: list[dict[str, Any]], grad_scale: Tensor | None
) -> None:
    """The kernel behind `Adam(fused=True)`, for parameters of one dtype and device whose state exists."""
    steps, means, squares = zip(*map(_ADAM_STATE, states), strict=True)
    first_beta, second_beta = param_group["betas"]
    with torch._C._AutoDispatchBelowAutograd():  # in a fraction of the time of no_grad
        if steps[0].is_cpu:  # where a plain 1 would be made a tensor anew for each
            torch._foreach_add_(steps, _ONE, alpha=1.0)
        else:
            torch._foreach_add_(steps, 1)
        (torch._fused_adamw_ if param_group["decoupled_weight_decay"] else torch._fused_adam_)(
            parameters,
            [parameter.grad for parameter in parameters],  # type: ignore[misc]
            means,
            squares,
            [state["max_exp_avg_sq"] for state in states] if param_group["amsgrad"] else [],
            steps,
            lr=param_group["lr"],
            beta1=float(first_beta),
            beta2=float(second_beta),
            weight_decay=param_group["weight_decay"],
            eps=param_group["eps"],
            amsgrad=param_group["amsgrad"],
            maximize=param_group["maximize"],
            grad_scale=grad_scale,
        )


def is_own_step(optimizer: Optimizer, step: Any) -> bool:
    """Whether `step` is torch's or accel's own method, bare or in the wrapper with which a scheduler notes its run."""
    is_schedulers = getattr(getattr(step, "__code__", None), "co_filename", None) == lr_scheduler.__file__
    function = getattr(step, "__wrapped__" if is_schedulers else "__func__", None)
    return function is type(optimizer).step and function.__module__.startswith(("torch.", "accel."))


def mark_as_stepped(optimizer: Optimizer) -> None:
    """Keeps a scheduler from warning that it was stepped before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def is_initialising(scheduler: object) -> bool:
    """Whether the scheduler is in the call to `step` that its `__init__` makes."""
    return bool(getattr(scheduler, "_is_initial", False))


def last_stage(scheduler: lr_scheduler.SequentialLR) -> tuple[int, lr_scheduler.LRScheduler]:
    """The step at which a SequentialLR's last scheduler takes over, and that scheduler."""
    return (0, *scheduler._milestones)[-1], scheduler._schedulers[-1]


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def put_parameter(module: nn.Module, name: str, value: Tensor) -> None:
    """Sets a module's parameter. Unlike `setattr`, it also takes a tensor that was computed."""
    module._parameters[name] = value  # type: ignore[assignment]


def replace_data(parameter: Tensor, data: Tensor) -> None:
    """`parameter.data = data`, also from the meta device. It stays the same object, with its attributes and hooks.

    `torch.utils.swap_tensors` would drop those, and refuses the weights of an RNN, which has weak references to them.
    """
    torch._C._swap_tensor_impl(parameter, data.detach().requires_grad_(parameter.requires_grad))
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(parameter, name)) is not None:
            setattr(parameter, name, hooks)  # which registers them with the new tensor


def put_buffer(module: nn.Module, name: str, value: Tensor | None) -> None:
    """Sets a module's buffer, in a small part of the time that `setattr` takes."""
    module._buffers[name] = value


def local_part(value: Any) -> Tensor:
    """A DTensor's `to_local()` without autograd, and so much faster. Anything else is returned as it is."""
    part: Tensor = getattr(value, "_local_tensor", value)
    return part


def as_dtensor(part: Tensor, shape: torch.Size, stride: tuple[int, ...], mesh: Any, placements: Any) -> Tensor:
    """`DTensor.from_local` with no autograd, which leaves a part in host memory though its mesh is of devices."""
    from torch.distributed.tensor import DTensor, _dtensor_spec

    spec = _dtensor_spec.DTensorSpec(mesh, tuple(placements), _dtensor_spec.TensorMeta(shape, stride, part.dtype))
    return DTensor(part, spec, requires_grad=False)


def count_users(storage: torch.UntypedStorage) -> int:
    """How many tensors hold this memory."""
    count: int = torch._C._storage_Use_Count(storage._cdata)
    return count - 1  # for `storage` itself


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def gradient_hooks(parameter: Tensor) -> tuple[Any, Any]:
    """The live dicts, or None, of the hooks that run on a parameter's gradient, and after that is in `.grad`."""
    return parameter._backward_hooks, parameter._post_accumulate_grad_hooks


def allow_foreach(kind: type[Tensor]) -> None:
    """Lets `clip_grad_norm_` and its kin treat a list of these tensors with one op."""
    torch.utils._foreach_utils._foreach_supported_types.append(kind)


def is_in_backward() -> bool:
    """Whether autograd's engine has called the caller, on whichever thread."""
    return torch._C._current_graph_task_id() != -1


@contextmanager
def unscaled_from_outside(optimizer: Optimizer) -> Iterator[None]:
    """Inside the block, a GradScaler treats a fused optimizer as any other, and does not step it on an overflow."""
    own = vars(optimizer).get("_step_supports_amp_scaling", False)
    vars(optimizer)["_step_supports_amp_scaling"] = False
    try:
        yield
    finally:
        vars(optimizer)["_step_supports_amp_scaling"] = own


def has_post_accumulate_hooks(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


def reset_fully_sharded(module: Any) -> None:
    """Takes one module of `fully_shard` out of a pass that raised. torch's `reset_iter_state` is newer than 2.9."""
    state = module._get_fsdp_state()
    state._training_state = idle = type(state._training_state).IDLE
    if (parameters := state._fsdp_param_group) is not None:
        parameters._training_state = idle
        parameters._to_sharded()
        parameters.finalize_backward()
    state._state_ctx.post_backward_final_callback_queued = False
    if state._state_ctx.iter_forward_root is state:
        state._state_ctx.iter_forward_root = None


def abort_process_groups() -> None:
    """Like `destroy_process_group`, but it ends the collectives that are running, and waits for no other process."""
    torch.distributed.distributed_c10d._abort_process_group()


def process_groups() -> list[Any]:
    """All of torch.distributed's that this process is in."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def forget_process_groups(mesh: Any) -> None:
    """Makes a mesh let go of its process groups and their threads, since DTensor's caches keep the mesh for good."""
    getattr(mesh, "_pg_registry", {}).clear()


def offer_generator(device_type: str, get_state: Callable[[], Any], set_state: Callable[[Any], None]) -> None:
    """Adds `torch.<device_type>` if it is missing: torch.utils.checkpoint rewinds a device's generator through it."""
    module = types.SimpleNamespace(
        _initialized=True,
        device=lambda index: nullcontext(),
        get_rng_state=lambda index=None: get_state(),
        set_rng_state=lambda state, index=None: set_state(state),
    )
    vars(torch).setdefault(device_type, module)


def is_in_transform() -> bool:
    """Whether the caller runs inside one of torch.func's transforms, such as `vmap` or `jvp`."""
    return torch._C._are_functorch_transforms_active()


def is_in_dual_level() -> bool:
    """Whether forward-mode AD is on."""
    return torch.autograd.forward_ad._current_level >= 0


def outside_transforms() -> AbstractContextManager[Any]:
    """Hides the block's ops from torch.func's transforms, to which their results are then constants."""
    return pyfunctorch.temporarily_clear_interpreter_stack()


def cpu_attention() -> tuple[Any, Any]:
    """The ops that `scaled_dot_product_attention` and its backward come to on the CPU."""
    aten = torch.ops.aten
    return aten._scaled_dot_product_flash_attention_for_cpu, aten._scaled_dot_product_flash_attention_for_cpu_backward


def has_kernel(op: str, device_type: str) -> bool:
    """Whether a type of device has its own kernel for an ATen op. A fallback to the CPU does not count."""
    key = torch._C._dispatch_key_for_device(device_type)
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", key)


FUSED_KERNELS = {torch.optim.Adam: "_fused_adam_", torch.optim.AdamW: "_fused_adamw_", torch.optim.SGD: "_fused_sgd_"}
