"""Saving, loading and importing: a file per format."""
