"""Convolution, of which a linear layer is the 1x1 case."""
