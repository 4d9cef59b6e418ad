"""torch's settings for the whole process that `threads` and `bitwise` choose, for as long as an accelerator is open."""

import os
from contextlib import ExitStack

import torch

from accel.comm.communicator import Communicator
from accel.config import Config
from accel.errors import AccelError, by_rank, differ

_CUBLAS_WORKSPACE = ":4096:8"


class KernelSettings:
    """Sets the CPU's threads, and with `bitwise` torch's deterministic kernels. `close` puts back what was there."""

    def __init__(self, config: Config, comm: Communicator) -> None:
        self._threads = config.threads or (1 if config.bitwise else None)
        self._undo = ExitStack()
        if config.bitwise:
            _check_hosts_alike(comm)
            self._choose_deterministic_kernels()
            self._check_cublas(comm)
        if self._threads is not None:
            self._undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self._threads)

    def check_bitwise(self) -> None:
        """Raises if the script has undone a setting that `bitwise` needs."""
        if torch.get_num_threads() != self._threads:
            fault = f"torch.set_num_threads({torch.get_num_threads()}), which changes sums. Set the config key threads."
        elif torch.backends.cudnn.benchmark:
            fault = "torch.backends.cudnn.benchmark = True, which picks kernels by timing. Remove that line."
        elif not torch.are_deterministic_algorithms_enabled() or torch.is_deterministic_algorithms_warn_only_enabled():
            fault = "the script's own torch.use_deterministic_algorithms(), which lets other kernels run. Remove it."
        else:
            return
        raise AccelError(f"bitwise cannot work with {fault}")

    def close(self) -> None:
        self._undo.close()

    def _check_cublas(self, comm: Communicator) -> None:
        """Up to 2.9, torch reads the variable once, at the process's first matmul on a GPU, which may have been."""

        def multiply() -> None:
            ones = torch.ones(2, 2, device=comm.device)
            try:
                torch.mm(ones, ones)
            except RuntimeError as error:
                raise AccelError(
                    f"bitwise needs CUBLAS_WORKSPACE_CONFIG={_CUBLAS_WORKSPACE} from the first use of the GPU on. "
                    "Export that before the script starts, or call get_accelerator() before anything runs on the GPU."
                ) from error

        try:
            comm.run_or_raise_on_all("get_accelerator()", multiply if comm.device.type == "cuda" else lambda: None)
        except AccelError:
            self.close()
            raise

    def _choose_deterministic_kernels(self) -> None:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", _CUBLAS_WORKSPACE)
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        self._undo.callback(
            torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled(), warn_only=warn_only
        )
        torch.use_deterministic_algorithms(True)
        # Filling each new tensor takes a launch, and helps only code that reads what it never wrote.
        for owner, name in (
            (torch.utils.deterministic, "fill_uninitialized_memory"),
            (torch.backends.cudnn, "benchmark"),
        ):
            self._undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, False)


def _check_hosts_alike(comm: Communicator) -> None:
    device = comm.device
    name_of = getattr(torch.get_device_module(device), "get_device_name", None)
    kernels = torch.backends.cpu.get_cpu_capability() if name_of is None else name_of(device)
    if differ((builds := comm.poll("get_accelerator()", f"torch {torch.__version__} on {kernels}")).values):
        raise AccelError(
            f"bitwise needs one build of torch and one kind of device, and this job has {by_rank(builds)}."
        )
