"""Exact runs: `batches_per_update`, `bitwise` and `shard_optimizer`, on any number of processes."""
