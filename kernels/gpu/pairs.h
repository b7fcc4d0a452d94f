// Helpers for the registers of the tensor cores' operands, which ptx.h describes.

#define PER_REGISTER (OPERAND_TYPE ? 2 : 1)

INLINE uint word_at(const uint4* words, int at) {
  const uint4 four = words[at / 4];
  return at % 4 == 0 ? four.x : at % 4 == 1 ? four.y : at % 4 == 2 ? four.z : four.w;
}

// The low halves of a and b, and their high halves.
INLINE uint2 zip_halves(uint a, uint b) { return (uint2)(pick_bytes(a, b, 0x5410), pick_bytes(a, b, 0x7632)); }

// The two low bytes of a and b in turns, and their two high bytes.
INLINE uint2 zip_bytes(uint a, uint b) { return (uint2)(pick_bytes(a, b, 0x5140), pick_bytes(a, b, 0x7362)); }

// Two pairs whose sum is the two floats, to twice the digits that one pair has.
INLINE uint2 split_pair(float low, float high) {
  const uint first = to_pair(low, high);
  const float4 rounded = OPERAND_TYPE == 2 ? from_bfloats((uint2)(first, 0)) : from_halves((uint2)(first, 0));
  return (uint2)(first, to_pair(low - rounded.x, high - rounded.y));
}

// The bits of a float that the kernel's own type holds exactly.
#if IO_TYPE
INLINE io io_bits(float value) { return IO_TYPE == 1 ? float16_bits(value) : as_uint(value) >> 16; }
#else
INLINE io io_bits(float value) { return value; }
#endif
