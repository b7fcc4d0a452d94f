"""MNN's .mnn files."""
