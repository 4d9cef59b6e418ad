"""What `set_up` does to a model: precision, the forward, BatchNorm and activation checkpointing."""
