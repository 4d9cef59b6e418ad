"""What the backends that honour the `device` key have in common."""

from accel.accelerator import Accelerator
from accel.config import Config
from accel.devices.gpu import count_gpus


class GPUAccelerator(Accelerator):
    """Runs a process on each GPU by default, and on the CPU where there is none."""

    @classmethod
    def device_count(cls, config: Config) -> int | None:
        return count_gpus(config)
