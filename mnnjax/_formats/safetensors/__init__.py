"""Safetensors files, and the checkpoints that other frameworks keep in them."""
