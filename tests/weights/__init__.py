"""A model that is built empty gets the weights that plain PyTorch or transformers would give it, on any split."""
