"""Runs the first updates of a user's script, harmlessly, for `accel verify` and `accel profile`."""
