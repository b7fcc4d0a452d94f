"""Attention: the op over named axes, its public form, and its kernels."""
