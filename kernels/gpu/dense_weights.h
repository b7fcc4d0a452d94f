// Reads a float weight. weight4(WEIGHT, k, channel) is step k of four output channels, from a multiple of four on.
//
// A resource's tiles have strides (K * TILE, TILE), and a row-major matrix has (TILE, its width).
//
// Defines  WEIGHT_TYPE  optional: as IO_TYPE

#define TAKE_LATER_WEIGHT(n) weight = weight_##n - first_##n / TILE * tile_stride;

INLINE float4 weight4(WEIGHT_PARAMETERS, uint k, uint channel) {
  weight += channel / TILE * tile_stride + channel % TILE + (long)k * step_stride;
#if WEIGHT_TYPE == 1
  return from_halves(*(global const uint2*)weight);
#elif WEIGHT_TYPE == 2
  return from_bfloats(*(global const uint2*)weight);
#else
  return *(global const float4*)weight;
#endif
}
