"""The `mnnjax` command."""
