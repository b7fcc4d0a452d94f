"""Runs OpenCL kernels from inside `jax.jit`."""
