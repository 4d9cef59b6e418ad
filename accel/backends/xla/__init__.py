"""The `xla` backend."""
