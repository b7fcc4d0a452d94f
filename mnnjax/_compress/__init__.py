"""Pruners and quantizers: arrays in, arrays out."""
