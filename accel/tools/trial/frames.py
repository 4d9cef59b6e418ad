"""Tells the script's own frames from those of libraries."""

import functools
import inspect
import site
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

_LIBRARIES = [str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"), *site.getsitepackages()]


def frames_of_script(innermost: FrameType | None = None) -> list[FrameType]:
    """From the innermost outwards. By default they are this thread's."""
    frames = (frame for frame, _ in traceback.walk_stack(innermost or inspect.currentframe()))
    return [frame for frame in frames if _is_own_file(frame.f_code.co_filename)]


@functools.cache
def _is_own_file(file: str) -> bool:
    is_library = "site-packages" in file or any(map(Path(file).is_relative_to, _LIBRARIES))
    return not (is_library or file.startswith("<"))
