"""Whole models on the CPU, beside XLA, ONNX Runtime, OpenVINO, MNN and llama.cpp."""
