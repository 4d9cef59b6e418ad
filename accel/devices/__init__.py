"""Where tensors live: the CPU, any device of `torch.accelerator`, or XLA."""
