"""Chooses the form of each layer, for a bound on what the whole model loses."""
