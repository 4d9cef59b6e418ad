"""The CUDA code: on GPUs where there are any, and else on the simulated device. `make test-cuda` runs them."""
