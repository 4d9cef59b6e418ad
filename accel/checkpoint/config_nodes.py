"""OmegaConf's nodes as plain data. A script that has such a node has imported OmegaConf, so this never does."""

import enum
import sys
from typing import Any


def unwrap(value: Any) -> Any:
    """A node's outermost level as a dict, list or tuple. Any other value is returned as it is.

    Each entry is what the script would read. One that cannot be read, such as `???`, is the text that was written.
    """
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not omegaconf.OmegaConf.is_config(value):
        return value
    written = omegaconf.OmegaConf.to_container(value, resolve=False)

    def read(key: Any) -> Any:
        try:
            return _enum_by_name(value[key])
        except omegaconf.errors.OmegaConfBaseException:
            return written[key]

    if isinstance(written, dict):
        return {_enum_by_name(key): read(key) for key in written}
    return type(written)(map(read, range(len(written)))) if isinstance(written, list | tuple) else written


def _enum_by_name(value: object) -> object:
    """As OmegaConf writes an enum to YAML. One that is also a number or text is plain enough."""
    return value.name if isinstance(value, enum.Enum) and not isinstance(value, int | float | str) else value
