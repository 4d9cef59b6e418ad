"""The model that comes back from set_up is the one that went in, in the precision that was asked for."""
