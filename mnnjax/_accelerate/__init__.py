"""Runs a model on compressed parameters, and says how it runs."""
