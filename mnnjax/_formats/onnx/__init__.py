"""ONNX files. Importing this package's modules needs `onnx`."""
