// Reads a float weight. weight4(WEIGHT, k, channel) is step k of four output channels, from a multiple of four on.
//
// A resource's tiles have strides (K * TILE, TILE), and a row-major matrix has (TILE, its width).

INLINE float4 weight4(WEIGHT_PARAMETERS, uint k, uint channel) {
  return *(global const float4*)(weight + channel / TILE * tile_stride + channel % TILE + (long)k * step_stride);
}
