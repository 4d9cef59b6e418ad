"""The settings: what they mean (`model`), where they come from (`sources`) and how files are read (`files`)."""

from accel.config.model import Config, template
from accel.config.sources import ConfigSource, Settings, read_settings

__all__ = ["Config", "ConfigSource", "Settings", "read_settings", "template"]
