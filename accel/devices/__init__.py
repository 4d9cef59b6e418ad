"""Where tensors live: the CPU, a GPU, or XLA."""
