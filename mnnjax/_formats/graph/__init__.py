"""Whole models from ONNX and .mnn files as ordinary JAX: what the two formats share."""
