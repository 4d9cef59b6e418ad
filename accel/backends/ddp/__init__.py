"""The DDP strategy: torch's DistributedDataParallel reduces the gradients while backward is still running."""
