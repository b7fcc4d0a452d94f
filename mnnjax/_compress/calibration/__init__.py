"""Measures what each layer's inputs are like, and fits the layers to them."""
