// Turns codes into the weights that `decompress` gives, rounded to the type that the tensor cores take.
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

// A field that lies `shift` bits up in the mantissa, under the exponent that makes its lowest bit worth 1, is a float
// without a conversion: it is *raised* by a power of two.
#define EXPONENT(shift) ((150 - (shift)) << 23)

// If the raise is small, its product with a float16 scale is exact and can come off the offset, once for a block.
// That rounds only an offset far below the scale, and by 2^-15 of the scale at most.
INLINE float4 weights_of_raised(uint4 bits, int shift, Block block) {
  const float4 raised = as_float4(bits);
  const float raise = as_float(EXPONENT(shift)) + CODE_BIAS;
  if (HALF_SCALES && shift >= 15) return raised * block.scale + (block.offset - raise * block.scale);
  return SYMMETRIC ? (raised - raise) * block.scale : (raised - raise) * block.scale + block.offset;
}

INLINE float4 weights_at(uint4 fields, int shift, Block block) {
#ifdef LEVELS
  const uint4 offsets = fields >> (shift - 2) & 0x3C;
  return LEVELS_AT(block.levels, offsets) * block.scale;
#endif
#define RAISED(word) mask_and_set(word, CODE_MASK << shift, EXPONENT(shift))
  return weights_of_raised((uint4)(RAISED(fields.x), RAISED(fields.y), RAISED(fields.z), RAISED(fields.w)), shift, block);
}

INLINE uint4 to_pairs(float4 low, float4 high) {
  return (uint4)(to_pair(low.x, high.x), to_pair(low.y, high.y), to_pair(low.z, high.z), to_pair(low.w, high.w));
}

// The registers of four channels whose first fields start at `bit` of their words.
INLINE uint4 registers_at(uint4 words, uint bit, Block block) {
#if BITS == 8 && OPERAND_TYPE
  // Two bytes do not both fit at the mantissa's top. A dot product takes one out, shifts it and raises it at once.
  const uint choice = 0x5410 + bit / 8 * 0x1111;
  const uint2 bytes = (uint2)(pick_bytes(words.x, words.y, choice), pick_bytes(words.z, words.w, choice));
#define DOTS(factors) (uint4)(dots_of_bytes(factors, bytes.x, EXPONENT(15)), dots_of_bytes(factors, bytes.y, EXPONENT(15)))
  return to_pairs(weights_of_raised(DOTS(1u << 15), 15, block), weights_of_raised(DOTS(1u << 31), 15, block));
#endif
  // Each item has its own place in the word, so it shifts anyway: to the mantissa's top, where the raise is least.
#ifdef LEVELS
  const int top = 2;  // There, a field is the offset of its level.
#else
  const int top = 23 - BITS - CODE_SHIFT(PER_REGISTER - 1);
#endif
#define MOVED(word) rotated_left(word, top - bit)
  const uint4 fields = (uint4)(MOVED(words.x), MOVED(words.y), MOVED(words.z), MOVED(words.w));
#if OPERAND_TYPE
  return to_pairs(weights_at(fields, top, block), weights_at(fields, top + CODE_SHIFT(1), block));
#else
  return to_tf32(weights_at(fields, top, block));
#endif
}

// Operand i of a product holds channels 2i and 2i + 1, from the registers of the sum's two halves.
#define OPERANDS_OF(first, second) {(uint4)(first.xy, second.xy), (uint4)(first.zw, second.zw)}
