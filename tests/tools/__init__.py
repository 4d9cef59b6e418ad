"""The `accel` command's tools."""
