// Reads the leaves of a QuantResource. weight4 is as in dense_weights.h.
//
// Defines  IMAGE  1 if the codes are an RGBA image with a row for each tile, 0 if they are a buffer

#if IMAGE
#define CODES read_only image2d_t codes
constant sampler_t EXACT = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
#else
#define CODES global const uint4 *restrict codes
#endif

#ifndef HALF_SCALES  // which the fastest kernels have as a constant
#define HALF_SCALES half_scales
#endif
#define TAKE_LATER_WEIGHT(n)                                                            \
  const long tiles = first_##n / TILE, scales = tiles * blocks * (HALF_SCALES ? 4 : 8); \
  codes = codes_##n - tiles * words * 4;                                                \
  scale = scale_##n - scales;                                                           \
  offset = offset_##n - scales;                                                         \
  coefficient = coefficient_##n - first_##n;

INLINE uint4 load_stored(CODES, int words, int word, uint channel) {
#if IMAGE
  return read_imageui(codes, EXACT, (int2)(word * 4 + channel % TILE / 4, channel / TILE));
#else
  return (codes + ((size_t)(channel / TILE) * words * 4 + channel % TILE / 4))[(long)word * 4];
#endif
}

// One word of four channels, which have `words` stored ones.
INLINE uint4 load_codes(CODES, int words, int word, uint channel) {
#define OF_QUAD(stored) load_stored(codes, words, GROUP_START(word) + (stored), channel)
  RETURN_WORD(uint4, OF_QUAD, PLACE_OF(word))
}

// The scales or offsets of four channels in one block. Converting them apart lets a kernel load early.
INLINE uint4 load_block_bits(global const uint2* values, int is_half, int blocks, int block, uint channel) {
  const size_t first = (size_t)(channel / TILE) * blocks * 4 + channel % TILE / 4;
  if (is_half) return (uint4)((values + first)[(long)block * 4], 0, 0);
  return ((global const uint4*)values + first)[(long)block * 4];
}

INLINE float4 block_floats(uint4 bits, int is_half) { return is_half ? from_halves(bits.xy) : as_float4(bits); }

INLINE float4 load_block(global const uint2* values, int is_half, int blocks, int block, uint channel) {
  return block_floats(load_block_bits(values, is_half, blocks, block, channel), is_half);
}

// The fastest kernels multiply the codes apart from the offsets. They count the codes from the *origin*, the
// field whose weight is nearest zero. Then neither part is much larger than the weight, so no digits cancel,
// however large an input. An origin is held as the float 2^23 + field, and may lie one past the last field.
#define MIDDLE_ORIGIN (0x1p23f + CODE_BIAS)

INLINE float4 origin_of(float4 step, float4 shift) {
  // Subtracting a float's bits from this constant gives its reciprocal to 5.1%: 0.41 of a code at 4 bits.
  // Newton's step makes that 0.33 at 8 bits. A division would cost as much as all the rest.
  float4 per_range = as_float4(0x7EF311C7u - (BITS << 23) - as_uint4(step));
  if (BITS > 4) per_range *= 2 - per_range * step * (1 << BITS);
  const float4 share = fmin(fmax(0.5f - shift * per_range, 0.0f), 1.0f);
  return share * (1 << BITS) + 0x1p23f;  // which rounds it
}

INLINE float4 weight_at_origin(float4 origin, float4 step, float4 shift) {
  return (origin - MIDDLE_ORIGIN) * step + shift;
}

INLINE float4 weight4(WEIGHT_PARAMETERS, uint k, uint channel) {
  const float4 factor = *(global const float4*)(coefficient + channel);
  const uint4 fields = load_codes(codes, words, k / PER_WORD, channel) >> CODE_SHIFT(k % PER_WORD);
#ifdef LEVELS
  const float4 code = SELECT_LEVELS(float4, fields);
#else
  const float4 code = convert_float4(as_int4(fields & CODE_MASK) - CODE_BIAS);
#endif
  const int block = k % (uint)inputs / (uint)block_size;
  const float4 step = load_block(scale, half_scales, blocks, block, channel) * factor;
  const float4 shift = symmetric ? (float4)0 : load_block(offset, half_scales, blocks, block, channel) * factor;
  return code * step + shift;  // one expression, so that a fused multiply-add rounds it once
}
