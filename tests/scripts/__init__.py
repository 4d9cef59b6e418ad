"""Scripts that are drawn at random end on plain PyTorch's weights, or accel says why not."""
