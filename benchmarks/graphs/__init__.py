"""Imported .mnn and ONNX models beside their own runtimes."""
