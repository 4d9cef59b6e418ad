"""How gradients and weights travel between processes: all-reduce, DDP, Apex and FSDP."""
