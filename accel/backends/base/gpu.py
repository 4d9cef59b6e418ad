"""What the backends that honour the `device` key have in common."""

from accel.accelerator import Accelerator
from accel.backends.base.device_choice import count_devices
from accel.config import Config


class GPUAccelerator(Accelerator):
    """Runs a process on each of `torch.accelerator`'s devices by default, and on the CPU where there is none."""

    @classmethod
    def device_count(cls, config: Config) -> int | None:
        return count_devices(config)
