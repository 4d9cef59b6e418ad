"""The simulated device as `chip`: a type that another package has added to torch, with the gaps that real ones have.

- accel may not touch `torch.cuda`.
- As with TorchTPU, only torch may call the functions of `torch.chip` for which `torch.accelerator` has its own.
- Only its own process-group backend, `chip_dist`, carries its tensors.
- Its fused SGD takes `grad_scale` and ignores it, as Apple's fused Adam did.
- Its tensors cannot become the `.data` of a CPU tensor, so `model.to` makes new parameters.
- It has no kernels for SyncBatchNorm.
"""

import sys
import types

import pytest
import torch
import torch.distributed as dist

from tests.support.simulated_cuda import kernels, namespace

_ONLY_FOR_TORCH = {
    "current_device",
    "current_stream",
    "device",
    "device_count",
    "get_rng_state",
    "is_available",
    "set_device",
    "synchronize",
}
# What autocast lowers. Any other op runs as it is.
_LOWERED = ("linear", "matmul", "mm", "addmm", "bmm")
_libraries = []


def _caller():
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0]


class _ClosedToAccel(types.ModuleType):
    def __getattribute__(self, name):
        if _caller() == "accel":
            pytest.fail(f"accel used torch.cuda.{name}")  # no `except Exception` can swallow this
        return super().__getattribute__(name)


def _only_for_torch(name, function):
    def guarded(*args, **kwargs):
        if _caller() != "torch":
            pytest.fail(f"torch.chip.{name} is internal: use torch.accelerator")
        return function(*args, **kwargs)

    return guarded


def _fused_sgd(*args, grad_scale=None, **kwargs):
    torch._fused_sgd_(*args, **kwargs)


def _lowered(op):
    def run(*args):
        dtype = torch.get_autocast_dtype("chip")
        with torch.autocast("chip", enabled=False):
            return op(*(arg.to(dtype) if isinstance(arg, torch.Tensor) else arg for arg in args))

    return run


def register():
    torch.utils.rename_privateuse1_backend("chip")
    members = namespace.device_module("chip") | {
        "_is_in_bad_fork": lambda: False,
        "device": lambda device: torch.accelerator.device_index(torch.device(device).index),
        "is_initialized": lambda: True,
        "manual_seed_all": lambda seed: [generator.manual_seed(seed) for generator in kernels.generators],
        "get_amp_supported_dtype": lambda: [torch.bfloat16, torch.float16],
    }
    namespace.complete_torch(members["current_stream"])
    module = types.ModuleType("torch.chip")
    guarded = {name: _only_for_torch(name, members[name]) for name in _ONLY_FOR_TORCH}
    vars(module).update(members | guarded)
    torch._register_device_module("chip", module)
    torch.cuda.__class__ = _ClosedToAccel

    kernels.register("PrivateUse1", {"_fused_sgd_": _fused_sgd})
    _libraries.extend(torch.library.Library(space, "IMPL") for space in ("_", "aten"))
    _libraries[0].fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _LOWERED:
        _libraries[1].impl(name, _lowered(getattr(torch.ops.aten, name).default), "AutocastPrivateUse1")
    # The CPU is listed because the collectives run on host views.
    dist.Backend.register_backend("chip_dist", dist.ProcessGroupGloo, devices=["chip", "cpu"])
