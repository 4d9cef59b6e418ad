"""The optimizer recipes give what their papers and plain PyTorch give."""
