"""Float weights in channel tiles: direct, depthwise and Winograd convolution."""
