"""Compresses whole models: the schemes, calibration, and the solvers behind them."""
