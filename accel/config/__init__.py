"""The settings: what they mean (`model`), where they come from (`merging`) and how files are read (`files`)."""

from accel.config.merging import ConfigSource, Settings, read_settings
from accel.config.model import Config, template

__all__ = ["Config", "ConfigSource", "Settings", "read_settings", "template"]
