"""The `accel` command, and what stands behind it."""
