"""Weight-only quantized convolution, and the gather that shares its weight."""
