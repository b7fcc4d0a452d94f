"""The files of `save` and `load`."""
