"""Where the kernel cannot guard the files, keeps a script from starting programs that might change them."""

import errno
import os
import re
import shlex
import subprocess
from typing import Any

_HARMLESS = re.compile(
    r"(python[\d.]*w?|([\w.-]+-)?(gcc|g\+\+|c\+\+|cc|clang|clang\+\+)(-[\d.]+)?|cl|nvcc|ptxas|ninja|ldconfig|uname|"
    r"nvidia-smi|sysctl|lscpu|which|ver)( .*)?|git (rev-parse|describe|log|show|status|diff)( .*)?",
    re.DOTALL,
)


def _check(command: Any, *, shell: bool) -> None:
    words = [*map(os.fsdecode, [command] if isinstance(command, str | bytes | os.PathLike) else command)]
    is_compound = shell and re.search(r"[;&|<>`$\n]", " ".join(words))
    if len(words) == 1 and not os.path.exists(words[0]):
        words = shlex.split(words[0].replace("\\", "/")) or [""]
    program = os.path.basename(words[0]).lower().removesuffix(".exe")
    if is_compound or not _HARMLESS.fullmatch(" ".join([program, *words[1:]])):
        cause = "accel's trial run cannot keep another program's writes apart on this system, so it does not start it"
        raise PermissionError(errno.EACCES, cause, words[0])


def restrict() -> None:
    system, start = os.system, subprocess.Popen.__init__

    def checked_system(command: Any) -> int:
        _check(command, shell=True)
        return system(command)

    def checked_start(self: Any, args: Any, *more: Any, **options: Any) -> None:
        _check(args, shell=bool(options.get("shell")))
        start(self, args, *more, **options)

    os.system, subprocess.Popen.__init__ = checked_system, checked_start  # type: ignore[method-assign]
