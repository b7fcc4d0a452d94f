"""The GPU kernels on an NVIDIA GPU: layers beside PyTorch, and whole models beside plain JAX."""
