"""Compresses a .mnn or ONNX file in one call, and reports what that lost."""
