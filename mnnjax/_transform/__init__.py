"""Whole models: compress, calibrate and accelerate."""
