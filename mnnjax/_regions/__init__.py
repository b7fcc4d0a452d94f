"""Runs as much of a model as it can in one call of a GPU that has its own memory."""
