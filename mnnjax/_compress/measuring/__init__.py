"""Measures what compression does to the outputs of a model."""
