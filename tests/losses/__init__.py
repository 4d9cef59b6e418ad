"""Losses that mix samples, and optimizers that look twice, give what one plain process does."""
