"""The errors that accel raises."""


class AccelError(Exception):
    """The base of every error from accel. Its message names the cause and the fix."""


class ConfigError(AccelError):
    """A config key or value is unknown, invalid, or at odds with another."""


class BackendUnavailableError(AccelError):
    """The backend or device that was named cannot run here."""
