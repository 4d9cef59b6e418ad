"""What a simulated device's module answers. Streams and events only count the waits that they cause."""

import contextlib
import os
import socket
import time
import types
import uuid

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
        self._at = time.perf_counter()  # every kernel has finished by now

    def elapsed_time(self, later):
        return 1e3 * (later._at - self._at)

    def query(self):
        return True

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


def _visible():
    """The host's numbers for the devices that this process sees."""
    shown = os.environ.get("CUDA_VISIBLE_DEVICES")
    return shown.split(",") if shown else [str(number) for number in range(len(generators))]


def _properties(device):
    name = f"{socket.gethostname()} {_visible()[_index(device)]}"
    return types.SimpleNamespace(uuid=uuid.uuid5(uuid.NAMESPACE_OID, name))


def device_module(device_type):
    """What torch needs of any device's module."""
    default_stream = Stream()
    return {
        "_initialized": True,
        "_lazy_init": lambda: None,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": _exchange_device,
        "is_available": lambda: True,
        "device_count": lambda: len(_visible()),
        "current_device": _native.get_device,
        "set_device": lambda device: _native.set_device(_index(device)),
        "default_generators": generators,
        "get_rng_state": lambda device=device_type: generators[_index(device)].get_state(),
        "set_rng_state": lambda state, device=device_type: generators[_index(device)].set_state(state),
        "synchronize": lambda device=None: meter.count_wait("the device"),
        "Event": Event,
        "Stream": Stream,
        "stream": contextlib.nullcontext,
        "current_stream": lambda device=None: default_stream,
    }


def replace_torch_cuda():
    vars(torch.cuda).update(
        device_module("cuda"),
        get_device_capability=lambda device=None: (9, 0),
        get_device_name=lambda device=None: "simulated",
        get_device_properties=_properties,
        is_bf16_supported=lambda including_emulation=True: True,
        max_memory_allocated=lambda device=None: _native.peak_memory(False),
        reset_peak_memory_stats=lambda device=None: _native.peak_memory(True),
        set_sync_debug_mode=lambda mode: setattr(meter, "warns_of_waits", mode == "warn"),
        is_current_stream_capturing=lambda: False,
    )
    complete_torch(torch.cuda.current_stream)


def complete_torch(current_stream):
    """Stands in for what torch would ask of the device's C++ that device.cpp lacks."""
    torch.accelerator.current_stream = current_stream
    torch._C._accelerator_isAllocatorInitialized = lambda: True
    torch._C._accelerator_getDeviceStats = lambda _: {"allocated_bytes": {"all": {"peak": _native.peak_memory(False)}}}
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP's CUDA timer is not in this build

    resize_on_host = torch.UntypedStorage.resize_

    def resize(storage, size):
        is_simulated = storage.device.type not in ("cpu", "meta")
        return _native.resize_storage(storage, size) if is_simulated else resize_on_host(storage, size)

    torch.UntypedStorage.resize_ = resize
