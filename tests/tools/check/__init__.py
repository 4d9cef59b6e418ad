"""Every backend and every split gives plain PyTorch's run."""
