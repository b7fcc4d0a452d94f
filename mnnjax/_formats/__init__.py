"""Saving, loading and importing: a folder for each file format."""
