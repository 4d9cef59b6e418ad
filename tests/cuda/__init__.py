"""The code for devices: CUDA on GPUs or else simulated, and another simulated type. `make test-cuda` runs them."""
