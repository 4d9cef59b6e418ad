"""Keeps a script from changing any file, or sending anything to a tracker. It needs only the standard library.

`overlay` gives Python's own file functions a private copy of whatever they change. `libraries` does so for well-known
native code, and silences trackers. On Linux, `landlock` has the kernel refuse any write that gets past those.
"""

import json
import os

from . import files, landlock, libraries, programs
from .overlay import Overlay

SETTINGS = "SANDBOX_OF_ACCEL"  # a variable with the overlay's folder, and how the paths start that are really written
_IS_LOCKED = "LANDLOCK_OF_ACCEL"
is_entered = False


def enter() -> None:
    """For good, and for this process's children too."""
    global is_entered
    folder, real = json.loads(os.environ[SETTINGS])
    if _IS_LOCKED in os.environ or landlock.restrict([*map(os.path.dirname, real)]):
        os.environ[_IS_LOCKED] = "1"
    else:
        programs.restrict()
    overlay = Overlay(folder, real)
    files.redirect(overlay)
    libraries.redirect(overlay)
    is_entered = True
