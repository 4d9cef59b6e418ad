"""Gives each CPU op of torch a device kernel, which checks devices, counts, and runs the CPU's on the same memory."""

import contextlib
import warnings

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.simulated_cuda import meter

generators = tuple(torch.Generator() for _ in range(8))
on_host = torch.ops.simulated_cuda.on_host

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = {
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "set_",
    "resize_",
    "is_set_to",
}
# CUDA has one kernel for each of these, where the CPU makes them of other ops.
_OWN_KERNELS = ("copy_", "_chunk_cat.out", "split_with_sizes_copy.out")
_READS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}  # the host needs their result
_libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "c10d")}


def register(dispatch_key, own_kernels):
    """`own_kernels` take CPU tensors, and run in place of the CPU's kernels or where it has none."""
    with warnings.catch_warnings(action="ignore"):  # of replacing c10d's kernels
        for full_name in torch._C._dispatch_get_all_op_names():
            space, _, overload_name = full_name.partition("::")
            if space in _libraries and (kernel := _kernel_for(full_name, dispatch_key, own_kernels)) is not None:
                _libraries[space].impl(overload_name, kernel, dispatch_key, allow_override=True)


def _kernel_for(full_name, dispatch_key, own_kernels):
    space, _, overload_name = full_name.partition("::")
    name, _, overload = overload_name.partition(".")
    has_cpu, has_own = (torch._C._dispatch_has_kernel_for_dispatch_key(full_name, key) for key in ("CPU", dispatch_key))
    is_simulated = has_cpu or name.startswith("_foreach") or overload_name in (*_OWN_KERNELS, *own_kernels)
    if not (has_cpu and has_own if space == "c10d" else is_simulated and not has_own):
        return None
    op = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
    if space == "c10d":
        return lambda *args, **kwargs: _run_collective(op, name, args, kwargs)
    if name in _VIEWS:
        return lambda *args, **kwargs: op.redispatch(_CPU, *args, **kwargs)
    compute, draws = own_kernels.get(overload_name, op), torch.Tag.nondeterministic_seeded in op.tags
    return lambda *args, **kwargs: _run(compute, name, draws, args, kwargs)


def _run(compute, name, draws, args, kwargs):
    tensors = _tensors((args, kwargs))
    if name == "copy_" and args[0].is_cpu != args[1].is_cpu and args[0].data_ptr() == args[1].data_ptr():
        return args[0]  # gloo hands back the host view that it was given
    _check_and_count(name, args, tensors)
    device = next((tensor.device for tensor in tensors if _is_simulated(tensor)), kwargs.get("device"))
    originals = {}  # by the id of a host view: the tensor that it stands for, and the view, to keep the id in use

    def to_host(tensor):
        host = on_host(tensor) if _is_simulated(tensor) else tensor
        originals[id(host)] = tensor, host
        return host

    def to_device(host):
        if id(host) not in originals:
            result = torch.empty_strided(host.shape, host.stride(), dtype=host.dtype, device=device)
            on_host(result).copy_(host)
            return result
        original = originals[id(host)][0]
        if original.shape != host.shape:  # an `out` that the op has resized
            on_host(original.resize_(host.shape)).copy_(host)
        return original

    args, kwargs = tree_map_only(Tensor, to_host, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch.autocast("cpu", enabled=False),
        _drawing_from(generators[device.index or 0]) if draws else contextlib.nullcontext(),
    ):
        return tree_map_only(Tensor, to_device, compute(*args, **kwargs))


def _check_and_count(name, args, tensors):
    devices = {tensor.device for tensor in tensors if _is_simulated(tensor)}
    # A 0-d tensor on the CPU passes for a number, except in the fused optimizers.
    on_cpu = [tensor for tensor in tensors if tensor.is_cpu and (tensor.ndim or name.startswith("_fused_"))]
    if name == "copy_":
        host, is_non_blocking = [arg for arg in args[:2] if arg.is_cpu], any(args[2:])
        if host and not (is_non_blocking and host[0].is_pinned()):
            meter.count_wait("a copy")
    elif name.startswith("index") and not any(tensor.is_floating_point() for tensor in on_cpu):
        if on_cpu or any(tensor.dtype == torch.bool for tensor in tensors[1:]):
            meter.count_wait(name)
    elif len(devices) > 1 or on_cpu:
        found = ", ".join(sorted({*map(str, devices), *["cpu"] * bool(on_cpu)}))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {found}")
    if name in _READS:
        meter.count_wait(name)
    else:
        meter.count_launches(name, _launches(name, args))


def _launches(name, args):
    """An op over lists takes one launch if its tensors have one dtype and are laid out alike, and else one each."""
    if not name.startswith(("_foreach", "_fused_")):
        return 1
    lists = [arg for arg in args if isinstance(arg, list) and arg and isinstance(arg[0], Tensor)]
    if name.startswith("_fused_"):  # its step counts are of another dtype and shape
        lists = lists[:1]
    operands = lists if name == "_foreach_copy_" else [_tensors(lists if name.startswith("_fused_") else args)]
    has_one_dtype = all(len({tensor.dtype for tensor in tensors}) == 1 for tensors in operands)
    are_alike = all(len({_layout(number) for number in row}) == 1 for row in zip(*lists, strict=True))
    return 1 if has_one_dtype and are_alike else len(args[0])


def _layout(tensor):
    return tensor.shape, tensor.is_contiguous() or tensor.stride()


@contextlib.contextmanager
def _drawing_from(generator):
    """The CPU's kernels draw from the CPU's generator, so that stands in for a device's inside the block."""
    own_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(own_state)


def _run_collective(op, name, args, kwargs):
    """Runs it over gloo, and waits, since the host views do not keep their memory alive."""
    group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
    for device in {tensor.device for tensor in _tensors(args)}:
        group._get_backend(device)  # which raises if the process group cannot carry that device's tensors
    meter.count_collective(name, max((tensor.numel() for tensor in _tensors(args)), default=0))
    result = op(*tree_map_only(Tensor, lambda arg: on_host(arg) if _is_simulated(arg) else arg, args), **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    dist.Work.unbox(work).wait()
    return (args[0], work) if isinstance(result, tuple) else work


def _is_simulated(tensor):
    return not (tensor.is_cpu or tensor.is_meta)


def _tensors(value):
    return [tensor for tensor in tree_leaves(value) if isinstance(tensor, Tensor)]
