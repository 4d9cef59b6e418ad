"""The FSDP strategy, on torch's `fully_shard`."""
