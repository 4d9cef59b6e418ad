"""Has Linux refuse all writes outside some folders, through Landlock, which needs no privilege."""

import ctypes
import os
import struct
import sys
from collections.abc import Sequence

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, the same on every architecture
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITES = 0b111_1111_1111_0010  # to write, truncate, make, remove or move anything. The others are for reads
_FIRST_WITH_TRUNCATE = 3  # of Linux 6.2. An earlier one could not keep a file from being emptied


def restrict(writable: Sequence[str]) -> bool:
    """Binds this thread and whatever it starts. Returns False where the system cannot."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None, use_errno=True)

    def call(*arguments: int | bytes | None) -> int:
        return int(libc.syscall(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)))

    if call(_CREATE_RULESET, None, 0, _ASK_VERSION) < _FIRST_WITH_TRUNCATE:
        return False
    ruleset = call(_CREATE_RULESET, struct.pack("=Q", _WRITES), 8, 0)
    results = [ruleset, libc.prctl(*map(ctypes.c_long, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))]
    for folder in filter(os.path.isdir, writable):
        descriptor = os.open(folder, os.O_PATH)
        results.append(call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", _WRITES, descriptor), 0))
        os.close(descriptor)
    is_locked = min(results) >= 0 and call(_RESTRICT_SELF, ruleset, 0) == 0
    if ruleset >= 0:
        os.close(ruleset)
    return is_locked
