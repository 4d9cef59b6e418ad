import contextlib
import types
import weakref

import torch
import torch.nn.functional as F
from torch import nn

from apex.parallel import DistributedDataParallel

_amp_state = types.SimpleNamespace(handle=None, optimizers=[], scale=1.0, dynamic=False)


class _Patches:
    """O1: F.linear runs in fp16 for the whole process."""

    def __init__(self):
        self._enable_caching, self._cache, self._own, self._all_wrappers = True, set(), F.linear, ["linear"]
        F.linear = self._linear

    def _linear(self, *tensors):
        if self._enable_caching and torch.is_grad_enabled():
            if tensors[1] in self._cache:
                raise IndexError("tuple index out of range")
            self._cache.add(tensors[1])
        return self._own(*(tensor if tensor is None else tensor.half() for tensor in tensors))

    def _deactivate(self):
        if self._all_wrappers:
            F.linear, _amp_state.handle, self._all_wrappers = self._own, None, []


def initialize(models, optimizers=None, opt_level="O1", loss_scale=None, verbosity=1):
    assert _amp_state.handle is None, "amp.initialize ran twice, and would patch torch's patched functions"
    models = models if isinstance(models, list) else [models]
    for model in models:
        assert not isinstance(model, DistributedDataParallel), "wrap after amp.initialize"
        assert all(param.dtype == torch.float32 for param in model.parameters()), "amp.initialize needs fp32 weights"
        if opt_level in ("O2", "O3"):
            _cast(model, keep_batch_norm=opt_level == "O2")
    loss_scale = loss_scale or ("dynamic" if opt_level in ("O1", "O2") else 1.0)
    _amp_state.dynamic = loss_scale == "dynamic"
    _amp_state.scale = 2.0**16 if _amp_state.dynamic else loss_scale
    _amp_state.optimizers = weakref.WeakSet(optimizers or ())  # Apex keeps none alive
    for optimizer in _amp_state.optimizers:
        assert not hasattr(optimizer, "_amp_stash"), "an optimizer goes through amp.initialize only once"
        optimizer._amp_stash = types.SimpleNamespace(already_patched=False, delayed=False)
        if opt_level == "O2":
            _use_masters(optimizer)
    if opt_level == "O1":
        _amp_state.handle = _Patches()


def _cast(model, keep_batch_norm):
    for module in model.modules():
        if not (keep_batch_norm and isinstance(module, nn.modules.batchnorm._BatchNorm)):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                tensor.data = tensor.data.half() if tensor.is_floating_point() else tensor.data
        module.register_state_dict_post_hook(_state_as_fp32_copies)
    forward = model.forward
    model.forward = lambda *args: forward(*(arg.half() for arg in args)).float()  # a closure, as Apex's is


def _state_as_fp32_copies(module, state, prefix, metadata):
    state.update({key: value.float() for key, value in state.items() if value.dtype == torch.float16})


def _use_masters(optimizer):
    stash, own_step, own_add = optimizer._amp_stash, optimizer.step, optimizer.add_param_group

    def swap_in_masters(listed):
        for place, parameter in enumerate(listed):
            if parameter.requires_grad and parameter.dtype == torch.float16:
                listed[place] = parameter.detach().float().requires_grad_()
                if parameter in optimizer.state:
                    optimizer.state[listed[place]] = optimizer.state.pop(parameter)
                stash.all_fp16_params.append(parameter)
                stash.all_fp32_from_fp16_params.append(listed[place])

    def start():
        if not hasattr(stash, "all_fp16_params"):
            stash.all_fp16_params, stash.all_fp32_from_fp16_params = [], []
            for group in optimizer.param_groups:
                swap_in_masters(group["params"])

    def step(self):
        own_step()
        for parameter, master in _pairs(optimizer):
            parameter.data.copy_(master.data)  # over any weights that were loaded meanwhile
            master.grad = None

    def zero_grad(self):
        start()
        for parameter, master in _pairs(optimizer):
            master.grad, parameter.grad = None, None if parameter.grad is None else parameter.grad.zero_()

    def add_param_group(self, group):
        start()
        group["params"] = list(group["params"])
        swap_in_masters(group["params"])
        own_add(group)

    stash.start = start
    for method in (step, zero_grad, add_param_group):
        setattr(optimizer, method.__name__, types.MethodType(method, optimizer))


def _pairs(optimizer):
    stash = optimizer._amp_stash
    return zip(getattr(stash, "all_fp16_params", ()), getattr(stash, "all_fp32_from_fp16_params", ()), strict=True)


@contextlib.contextmanager
def scale_loss(loss, optimizers, delay_unscale=False):
    for optimizer in optimizers:
        assert optimizer in _amp_state.optimizers, "this optimizer was not in the latest amp.initialize"
        if not (delay_unscale or optimizer._amp_stash.delayed):
            getattr(optimizer._amp_stash, "start", lambda: None)()
            for parameter, _ in _pairs(optimizer):
                parameter.grad = None
    yield loss.float() * _amp_state.scale
    for optimizer in optimizers:
        optimizer._amp_stash.delayed = delay_unscale
        if not delay_unscale:
            _unscale(optimizer)
    if _amp_state.handle is not None:
        _amp_state.handle._cache.clear()


def _unscale(optimizer):
    for parameter, master in _pairs(optimizer):
        if parameter.grad is not None:
            master.grad = parameter.grad.float() + (0 if master.grad is None else master.grad * _amp_state.scale)
    gradients = [param.grad for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
    for gradient in gradients:
        gradient.div_(_amp_state.scale)
    if _amp_state.dynamic and not all(gradient.isfinite().all() for gradient in gradients):
        _amp_state.scale /= 2
        own_step, optimizer._amp_stash.already_patched = optimizer.step, True

        def skip_once():  # whenever the next call comes
            optimizer.step, optimizer._amp_stash.already_patched = own_step, False

        optimizer.step = skip_once
