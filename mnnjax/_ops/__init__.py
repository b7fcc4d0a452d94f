"""The ops: geometry, the JAX primitive, and a folder per variant."""
