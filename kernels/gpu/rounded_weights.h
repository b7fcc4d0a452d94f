// Turns codes into the very weights that `decompress` gives, rounded to the type that the tensor cores take.
//
// The weights are the 16-row operand. Of a warp's items, the four with one `lane / 4` hold the same four of 32
// channels. A *register* is 32 bits of an operand: two neighbouring inputs of one channel, or one in TF32.
//
// Defines  SPAN                     inputs that surely share a block: a power of two from 16 on
//          HALF_SCALES, SYMMETRIC   the arguments of those names, as constants

// A block's scales and offsets for four channels, with their coefficients.
typedef struct {
  float4 scale, offset;
  local const float* levels;
} Block;

INLINE Block block_of(uint4 scale_bits, uint4 offset_bits, float4 factor, local const float* levels) {
  const Block block = {block_floats(scale_bits, HALF_SCALES) * factor,
                       SYMMETRIC ? 0 : block_floats(offset_bits, HALF_SCALES) * factor, levels};
  return block;
}

// The weights whose fields lie `shift` bits up in the mantissa. Under an exponent that makes its lowest bit worth 1,
// a field is a float without a conversion: the code plus a power of two. If that power is small, its product with
// a float16 scale is exact and can come off the offset, once for all the block's weights.
INLINE float4 weights_at(uint4 fields, int shift, Block block) {
#ifdef LEVELS
  const uint4 offsets = fields >> (shift - 2) & 0x3C;
  return LEVELS_AT(block.levels, offsets) * block.scale;
#endif
  const uint mask = CODE_MASK << shift, exponent = (150 - shift) << 23;
  const float4 raised = as_float4((uint4)(mask_and_set(fields.x, mask, exponent), mask_and_set(fields.y, mask, exponent),
                                          mask_and_set(fields.z, mask, exponent), mask_and_set(fields.w, mask, exponent)));
  const float raise = as_float(exponent) + CODE_BIAS;
  if (HALF_SCALES && shift >= 15) return raised * block.scale + (block.offset - raise * block.scale);
  return SYMMETRIC ? (raised - raise) * block.scale : (raised - raise) * block.scale + block.offset;
}

// The registers of four channels whose first fields lie at the constant `shift`.
INLINE uint4 registers_at(uint4 fields, int shift, Block block) {
  const float4 low = weights_at(fields, shift, block);
#if OPERAND_TYPE
  const float4 high = weights_at(fields, shift + CODE_SHIFT(1), block);
  return (uint4)(to_pair(low.x, high.x), to_pair(low.y, high.y), to_pair(low.z, high.z), to_pair(low.w, high.w));
#else
  return to_tf32(low);
#endif
}

// Operand i of a product holds channels 2i and 2i + 1, from the registers of the sum's two halves.
#define OPERANDS_OF(first, second) {(uint4)(first.xy, second.xy), (uint4)(first.zw, second.zw)}
