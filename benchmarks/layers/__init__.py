"""Single layers on a CPU: mnnjax beside XLA, ONNX Runtime and MNN."""
