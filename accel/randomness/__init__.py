"""Seeds that follow the script's own, depend on where the run is, and never on how it is split."""

from accel.randomness.host import (
    derive,
    host_state,
    seed_host,
    seed_python_and_numpy,
    seeded,
    set_host_state,
    unmarked_torch_state,
)
from accel.randomness.run import Randomness, Seeding

__all__ = [
    "Randomness",
    "Seeding",
    "derive",
    "host_state",
    "seed_host",
    "seed_python_and_numpy",
    "seeded",
    "set_host_state",
    "unmarked_torch_state",
]
