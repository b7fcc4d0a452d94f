"""The GPU kernels on an NVIDIA GPU, beside PyTorch, cuBLAS and cuDNN."""
