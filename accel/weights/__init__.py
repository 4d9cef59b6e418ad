"""A model's weights alone: their first values, and the files that other tools read and write."""

from accel.weights.initialising import init_weights
from accel.weights.loading import load_weights
from accel.weights.saving import save_weights

__all__ = ["init_weights", "load_weights", "save_weights"]
