// Looks codes up in LEVEL_TABLE with a CPU's shuffles.

#if defined(__AVX2__) && !PORTABLE
#define AS_REGISTER(element, value) __builtin_astype(value, element __attribute__((vector_size(sizeof(value)))))
#endif

// The level of the code in the low four bits of each lane.
INLINE float8 levels8(uint8 fields) {
#ifdef AS_REGISTER
#define PERMUTED(table) __builtin_ia32_permvarsf256(AS_REGISTER(float, table), AS_REGISTER(int, fields))
  const float8 low = __builtin_astype(PERMUTED(LEVEL_TABLE.lo), float8), high = __builtin_astype(PERMUTED(LEVEL_TABLE.hi), float8);
  return as_int8(fields << 28) < 0 ? high : low;
#else
  return SELECT_LEVELS(float8, fields);
#endif
}

INLINE float16 levels16(uint16 fields) {
#if defined(AS_REGISTER) && defined(__AVX512F__)
  return __builtin_astype(__builtin_ia32_permvarsf512(AS_REGISTER(float, LEVEL_TABLE), AS_REGISTER(int, fields)), float16);
#else
  return (float16)(levels8(fields.lo), levels8(fields.hi));
#endif
}

#if defined(AS_REGISTER) && SLOW_PERMUTES
// Before Zen 4, AMD's CPUs shuffle bytes four times as fast as they permute floats. So each byte of the floats is
// looked up in a table of its own, and the four results are interleaved. That turns the four bytes of a lane into
// four lanes, so the codes are transposed beforehand. The compiler shares all but the last step among a word's codes.
typedef uchar bytes32 __attribute__((ext_vector_type(32)));
#define BOTH(F, at) F(at), F(at + 16)
#define COLUMN(at) at, at + 4, at + 8, at + 12
#define TRANSPOSED(at) COLUMN(at), COLUMN(at + 1), COLUMN(at + 2), COLUMN(at + 3)
#define ZIP2(at, gap) at, at + gap, at + 1, at + 1 + gap
#define ZIP_BYTES(at) ZIP2(at, 32), ZIP2(at + 2, 32), ZIP2(at + 4, 32), ZIP2(at + 6, 32)
#define ZIP_SHORTS(at) ZIP2(at, 16), ZIP2(at + 2, 16), ZIP2(at + 8, 16), ZIP2(at + 10, 16)

INLINE bytes32 level_byte(uint8 codes, const int byte) {
  const uint4 table = as_uint4(CONVERT(as_uint16(LEVEL_TABLE) >> 8 * byte & 255, uchar16));
  return __builtin_astype(__builtin_ia32_pshufb256(AS_REGISTER(char, (uint8)(table, table)), AS_REGISTER(char, codes)), bytes32);
}

INLINE ushort16 level_half(uint8 codes, const int first_byte, const bool is_late) {
  const bytes32 low = level_byte(codes, first_byte), high = level_byte(codes, first_byte + 1);
  return __builtin_astype(is_late ? SHUFFLE(low, high, BOTH(ZIP_BYTES, 8)) : SHUFFLE(low, high, BOTH(ZIP_BYTES, 0)), ushort16);
}

INLINE float8 word_levels8(uint8 packed, const int position) {
  const bytes32 bytes = __builtin_astype(packed, bytes32);
  const uint8 codes = __builtin_astype(SHUFFLE(bytes, bytes, BOTH(TRANSPOSED, 0)), uint8) >> position % 2 * 4 & 0x0F0F0F0F;
  const ushort16 low = level_half(codes, 0, position >= 4), high = level_half(codes, 2, position >= 4);
  return as_float8(position / 2 % 2 ? SHUFFLE(low, high, ZIP_SHORTS(4)) : SHUFFLE(low, high, ZIP_SHORTS(0)));
}
#define WORD_LEVELS(packed, position) (float16)(word_levels8((packed).lo, position), word_levels8((packed).hi, position))
#else
#define WORD_LEVELS(packed, position) levels16((packed) >> (position) * 4)
#endif

// For whole levels: replaces the code in the low half of each byte by `(level + bias) >> shift & mask`.
INLINE uint16 level_bytes(uint16 packed, const int bias, const int shift, const int mask) {
#ifdef AS_REGISTER
  const uint4 quarter = as_uint4(CONVERT((CONVERT(LEVEL_TABLE, int16) + bias) >> shift & mask, uchar16));
  const uint16 table = (uint16)(quarter, quarter, quarter, quarter), codes = packed & 0x0F0F0F0F;
#define SHUFFLE_BYTES(bits, type, table, codes) \
  __builtin_astype(__builtin_ia32_pshufb##bits(AS_REGISTER(char, table), AS_REGISTER(char, codes)), type)
#ifdef __AVX512BW__
  return SHUFFLE_BYTES(512, uint16, table, codes);
#else
  return (uint16)(SHUFFLE_BYTES(256, uint8, table.lo, codes.lo), SHUFFLE_BYTES(256, uint8, table.hi, codes.hi));
#endif
#else
  uint16 bytes = 0;
  NO_UNROLL for (int at = 0; at < 32; at += 8)
    bytes |= as_uint16((CONVERT(levels16(packed >> at), int16) + bias) >> shift & mask) << at;
  return bytes;
#endif
}
