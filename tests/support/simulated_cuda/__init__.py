"""A simulated CUDA device, for a torch that was built without CUDA. It is for the tests, and is never shipped.

After `install()`, the process has eight `cuda` devices whose tensors live in host memory and really compute. As CUDA
does, they refuse to mix with each other or with the CPU, and run backward on autograd's device thread. `meter` counts
their launches, waits and collectives. Those go over gloo.

`install("chip")` gives it the same devices as another package's would be, with the gaps that chip.py lists.

It cannot show timing, races between streams, NCCL, cuDNN, the caching allocator, CUDA graphs or compiled kernels.
"""

import hashlib
import shutil
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from tests.support.simulated_cuda import batch_norm

_SOURCE = Path(__file__).with_name("device.cpp")
_BUILD = Path(__file__).parents[3] / "build" / "simulated_cuda"
_TORCH = "2.13"  # the C++ interfaces that it implements change between releases


def why_unavailable(device_type="cuda"):
    """The reason to skip the tests that need it, or None."""
    if torch.backends.cuda.is_built():
        real = "needs a GPU, or " if device_type == "cuda" else ""
        return f"{real}the simulated device needs a torch that is built without CUDA"
    if not torch.__version__.startswith(f"{_TORCH}."):
        return f"the simulated device needs torch {_TORCH}"
    return None if shutil.which("g++") else "the simulated device needs g++"


def install(device_type="cuda"):
    """Gives this process the devices, for good. It must come before the process's first backward pass."""
    torch.ops.load_library(build(device_type))
    from tests.support.simulated_cuda import chip, kernels, namespace

    if device_type == "cuda":
        kernels.register("CUDA", batch_norm.KERNELS)
        namespace.replace_torch_cuda()
    else:
        chip.register()


def build(device_type="cuda"):
    """Returns the path of the device's compiled part, which takes half a minute the first time."""
    version = hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library, root = _BUILD / f"{device_type}-{version}.so", Path(torch.__file__).parent
    _BUILD.mkdir(parents=True, exist_ok=True)
    with FileLock(_BUILD / "lock", timeout=600):
        if not library.exists():
            partial = library.with_suffix(".partial")
            flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{root / 'include'}", f"-L{root / 'lib'}"]
            flags += [] if device_type == "cuda" else ["-DCHIP"]
            subprocess.run(["g++", *flags, _SOURCE, "-lc10", "-ltorch_cpu", "-o", partial], check=True, timeout=500)
            partial.rename(library)
    return library
