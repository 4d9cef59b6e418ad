"""Optimizer recipes. They are plain PyTorch, and work with or without the rest of accel."""

from accel.optim.build import build_optimizer, build_scheduler
from accel.optim.decay import decouple_weight_decay
from accel.optim.lamb import LAMB
from accel.optim.parameters import freeze, param_groups
from accel.optim.schedules import warmup_schedule

__all__ = [
    "LAMB",
    "build_optimizer",
    "build_scheduler",
    "decouple_weight_decay",
    "freeze",
    "param_groups",
    "warmup_schedule",
]
