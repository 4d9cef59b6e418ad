"""How gradients and weights travel between processes: all-reduce, DDP, Apex, FSDP and XLA."""
