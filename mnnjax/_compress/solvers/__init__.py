"""Pruners and quantizers. They take and return arrays, and know no resource."""
