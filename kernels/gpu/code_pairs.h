// Turns codes into pairs of 16-bit floats for the tensor cores. A float is (code + RAISE) * CODE_STEP, exactly.
//
// A field that is set into the mantissa of 1024, or of 128 in bfloat16, adds itself to that number. So one mask
// makes a pair, of the fields that lie 16 bits apart. Levels come from a table of all pairs instead, by the byte.
//
// Defines  CODE_PARTS  2 if each level is the sum of two bfloat16, and otherwise 1

#define BFLOAT (OPERAND_TYPE == 2)
// Stored scales fill float16's range. This step keeps their sums from overflowing before the result does.
#define CODE_STEP (BFLOAT ? 0x1p-28f : 1.0f)
#define CODE_STEPS (BFLOAT ? 0x31803180u : 0x3C003C00u)
#define BASES (BFLOAT ? 0x35003500u : 0x64006400u)  // a pair of 128 steps, or of 1024

#ifdef LEVELS

#define RAISE 0.0f
// The inputs that meet pair i, counted from a word's first.
#define FIRST_OF_PAIR(i) (2 * (i))
#define SECOND_OF_PAIR(i) (2 * (i) + 1)
// Each item of a warp has its own copy of the table, in its own bank.
#define TABLE_UNITS (CODE_PARTS * 256 * 8)

INLINE void make_table(local uint4* table) {
  for (uint byte = get_local_id(0); byte < 256; byte += get_local_size(0)) {
    const uint2 parts = split_pair(SELECT_LEVELS(float, byte) * CODE_STEP, SELECT_LEVELS(float, byte >> 4) * CODE_STEP);
    UNROLL for (int i = 0; i < CODE_PARTS * 8; i++) table[(i / 8 * 256 + byte) * 8 + (byte + i) % 8] = i < 8 ? parts.x : parts.y;
  }
}

INLINE uint pair_of_codes(uint word, int pair, local const uint4* table, int part) {
  const uint at = mask_and_set(pair ? word >> (8 * pair - 7) : word << 7, 0xFF << 7, get_local_id(0) % 32 * 4);
  return *(local const uint*)((local const char*)(table + part * 256 * 8) + at);
}

#else

#define RAISE (!BFLOAT ? 1024.0f + CODE_BIAS : BITS < 8 ? 128.0f + CODE_BIAS : 0.0f)
#define FIRST_OF_PAIR(i) ((i) / (PER_WORD / 2) * PER_WORD + (i) % (PER_WORD / 2))
#define SECOND_OF_PAIR(i) (FIRST_OF_PAIR(i) + PER_WORD / 2)
#define TABLE_UNITS 0

INLINE void make_table(local uint4* table) {}

INLINE uint pair_of_codes(uint word, int pair, local const uint4* table, int part) {
  const uint fields = word >> CODE_SHIFT(pair);
  if (BITS < 8 || !BFLOAT) return mask_and_set(fields, CODE_MASK * 0x10001u, BASES);
  // The eighth bit lands in bfloat16's exponent, where it makes 256 of 128. Inverted, it says which to subtract.
  const uint low = mask_and_set(fields, 0x007F007F, BASES), top = mask_and_set(~fields, 0x00800080, BASES | 0x80008000);
  return pair_fma(low, 0x3F803F80, top);
}

#endif
