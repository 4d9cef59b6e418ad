"""Methods that accel replaces on a user's objects."""
