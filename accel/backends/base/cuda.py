"""The one thing that CUDA needs beyond `torch.accelerator`. It has not run on a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from accel.backends.base.torch_accelerator import AcceleratorDevice


class CUDADevice(AcceleratorDevice):
    """An NVIDIA or AMD GPU."""

    def checkpoint(self, forward: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        if not torch.compiler.is_compiling():
            # cuDNN's RNNs draw dropout from a state of their own, which restarts whenever the generator is set. The
            # second run begins by setting it, so the first must too, or the two would drop different units.
            self.set_rng_state(self.rng_state())
        return super().checkpoint(forward, args)
