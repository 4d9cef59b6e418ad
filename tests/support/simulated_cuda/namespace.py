"""What `torch.cuda` answers for the simulated devices. Streams and events only count the waits that they cause."""

import contextlib

import torch
import torch._dynamo  # it asks torch.cuda for much more as it loads, so that must come first
import torch.distributed as dist

from tests.support.simulated_cuda import meter
from tests.support.simulated_cuda.kernels import generators

_native = torch.ops.simulated_cuda


class Event:
    def __init__(self, **_):
        pass

    def record(self, stream=None):
        pass

    def synchronize(self):
        meter.count_wait("an event")


class Stream:
    def __init__(self, *_, **__):
        pass

    def record_event(self):
        return Event()

    def wait_event(self, event):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        meter.count_wait("a stream")

    def is_capturing(self):
        return False


def _index(device):
    index = device if isinstance(device, int) else torch.device(device).index
    return _native.get_device() if index is None else index


def _exchange_device(index):
    before = _native.get_device()
    _native.set_device(index)
    return before


def replace_torch_cuda():
    default_stream = Stream()
    vars(torch.cuda).update(
        _initialized=True,
        _lazy_init=lambda: None,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        is_available=lambda: True,
        device_count=lambda: len(generators),
        current_device=_native.get_device,
        set_device=lambda device: _native.set_device(_index(device)),
        get_device_capability=lambda device=None: (9, 0),
        get_device_name=lambda device=None: "simulated",
        is_bf16_supported=lambda including_emulation=True: True,
        default_generators=generators,
        get_rng_state=lambda device="cuda": generators[_index(device)].get_state(),
        set_rng_state=lambda state, device="cuda": generators[_index(device)].set_state(state),
        max_memory_allocated=lambda device=None: _native.peak_memory(False),
        reset_peak_memory_stats=lambda device=None: _native.peak_memory(True),
        synchronize=lambda device=None: meter.count_wait("the device"),
        set_sync_debug_mode=lambda mode: setattr(meter, "warns_of_waits", mode == "warn"),
        Event=Event,
        Stream=Stream,
        stream=contextlib.nullcontext,
        current_stream=lambda device=None: default_stream,
        is_current_stream_capturing=lambda: False,
    )
    torch.accelerator.current_stream = torch.cuda.current_stream
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP's CUDA timer is not in this build

    resize_on_host = torch.UntypedStorage.resize_

    def resize(storage, size):
        return _native.resize_storage(storage, size) if storage.device.type == "cuda" else resize_on_host(storage, size)

    torch.UntypedStorage.resize_ = resize
