// Exact sums of products of small integers, for a tile of channels. Each channel has a 32-bit lane of four
// bytes, and all lanes meet the same 32 bits of input.
//
// Without VNNI, products of bytes are added in pairs into two 16-bit sums. Those can run on only for codes of up to
// 4 bits: a sum starts at -8 times its inputs, so it ends as 32 products of at most 8 * 127, which fit. That it
// may wrap on the way does no harm. With VNNI, or with Arm's sdot, one instruction adds four products of any bytes
// to a 32-bit sum.
//
// Defines  PORTABLE  use no instructions of x86 or Arm

#define AS __builtin_astype
typedef ushort shorts __attribute__((ext_vector_type(32)));
typedef short signed_shorts __attribute__((ext_vector_type(32)));

// A code's *value* is the unsigned number that is multiplied: its field, or with LEVELS its level plus 128.
#ifdef LEVELS
#define VALUE_BITS 8
#else
#define VALUE_BITS BITS
#endif
#define FIELD_BIAS (1 << (VALUE_BITS - 1))

// For the i-th code of each byte, `bits` of its value from `shift` up.
INLINE uint16 value_bytes(uint16 packed, const int i, const int shift, const int bits) {
#ifdef LEVELS
  return level_bytes(packed >> i * BITS, FIELD_BIAS, shift, (1 << bits) - 1);
#else
  return packed >> (shift + i * BITS) & ((1u << bits) - 1) * 0x01010101;
#endif
}

// Up to version 21, clang declares the bytes that vpdpbusd multiplies as ints.
#if __clang_major__ >= 22
typedef uchar dot_unsigned;
typedef char dot_signed;
#else
typedef int dot_unsigned, dot_signed;
#endif

// X86 applies an instruction to two whole tiles, read as `element`s. DOT_BYTES adds to each lane of `sums` the four
// products of the unsigned bytes in `a` with the signed ones in `b`.
#if defined(__AVX512BW__) && !PORTABLE
#define REGISTER(element, value) AS(value, element __attribute__((vector_size(64))))
#define X86(name, element, a, b) AS(__builtin_ia32_##name##512(REGISTER(element, a), REGISTER(element, b)), uint16)
#define DOT_BYTES(sums, a, b) \
  AS(__builtin_ia32_vpdpbusd512(REGISTER(int, sums), REGISTER(dot_unsigned, a), REGISTER(dot_signed, b)), uint16)
#elif defined(__AVX2__) && !PORTABLE
#define REGISTER(element, value) AS(value, element __attribute__((vector_size(32))))
#define HALF(name, ...) AS(__builtin_ia32_##name##256(__VA_ARGS__), uint8)
#define X86(name, element, a, b)                                                 \
  (uint16)(HALF(name, REGISTER(element, (a).lo), REGISTER(element, (b).lo)), \
           HALF(name, REGISTER(element, (a).hi), REGISTER(element, (b).hi)))
#define DOT_HALF(sums, a, b) HALF(vpdpbusd, REGISTER(int, sums), REGISTER(dot_unsigned, a), REGISTER(dot_signed, b))
#define DOT_BYTES(sums, a, b) (uint16)(DOT_HALF((sums).lo, (a).lo, (b).lo), DOT_HALF((sums).hi, (a).hi, (b).hi))
#endif
#if defined(X86) && (defined(__AVX512VNNI__) || defined(__AVXVNNI__))
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

// ARM applies an instruction that adds to `sums` to a tile's four registers. It is assembly because clang's built-ins
// for it change with its version.
#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD) && !PORTABLE
#define ARM_QUARTER(name, sums, a, b)                                              \
  ({                                                                               \
    uint4 total = sums;                                                            \
    __asm__(#name " %0.4s, %1.16b, %2.16b" : "+w"(total) : "w"(a), "w"(b));        \
    total;                                                                         \
  })
#define ARM(name, sums, a, b)                                                                                   \
  (uint16)(ARM_QUARTER(name, (sums).s0123, a, (b).s0123), ARM_QUARTER(name, (sums).s4567, a, (b).s4567),        \
           ARM_QUARTER(name, (sums).s89ab, a, (b).s89ab), ARM_QUARTER(name, (sums).scdef, a, (b).scdef))
#define HAS_DOT 1
// Both operands are signed there, so a value of 8 bits is multiplied as 128 less.
#define VALUE_OFFSET (VALUE_BITS == 8 ? 128 : 0)
#define SIGNED_BYTES(codes) ((codes) ^ VALUE_OFFSET * 0x01010101u)
#else
#define HAS_DOT HAS_VNNI
#define VALUE_OFFSET 0
#endif

// Interleaves the words of eight channels of two tiles, from channel i on, as smmla takes them.
#define ZIP(a, b, i) \
  SHUFFLE(a, b, i, i + 16, i + 1, i + 17, i + 2, i + 18, i + 3, i + 19, i + 4, i + 20, i + 5, i + 21, i + 6, i + 22, i + 7, i + 23)

// Keeps the order of the source. Integer additions commute, so LLVM would put them off and spill the products.
#if defined(X86) && defined(__AVX512BW__)
#define PIN(value) __asm__ volatile("" : "+v"(value))
#elif defined(X86)
#define PIN(value)                             \
  {                                            \
    uint8 lo = value.lo, hi = value.hi;        \
    __asm__ volatile("" : "+x"(lo), "+x"(hi)); \
    value = (uint16)(lo, hi);                  \
  }
#else
#define PIN(value)
#endif

// Each multiplies neighbours and adds the two products. For bytes, `a` is unsigned, and that sum must fit a short.
#ifdef X86
INLINE uint16 multiply_bytes(uint16 a, uint16 b) { return X86(pmaddubsw, char, a, b); }
INLINE uint16 multiply_shorts(uint16 a, uint16 b) { return X86(pmaddwd, short, a, b); }
#else
INLINE uint16 multiply_bytes(uint16 a, uint16 b) {
  const shorts low = AS(AS(AS(b, shorts) << (shorts)8, signed_shorts) >> (signed_shorts)8, shorts);
  const shorts high = AS(AS(b, signed_shorts) >> (signed_shorts)8, shorts);
  return AS((AS(a, shorts) & (shorts)255) * low + (AS(a, shorts) >> (shorts)8) * high, uint16);
}
INLINE uint16 multiply_shorts(uint16 a, uint16 b) {
  return as_uint16((as_int16(a << 16) >> 16) * (as_int16(b << 16) >> 16) + (as_int16(a) >> 16) * (as_int16(b) >> 16));
}
#endif
INLINE uint16 add_shorts(uint16 a, uint16 b) { return AS(AS(a, shorts) + AS(b, shorts), uint16); }
INLINE uint16 add_halves(uint16 pairs) { return multiply_shorts(pairs, 0x10001); }

// Sums of unsigned codes times signed inputs. They start from start_of(the codes' bias, the sums of the inputs
// in the low and the high half of a lane), which takes eight rows at once.
#if HAS_DOT || (BITS > 4 && BITS < 8)  // two products of 7 bits fit a short, and are widened at once
INLINE uint8 start_of(int bias, int8 low, int8 high) { return as_uint8((VALUE_OFFSET - bias) * (low + high)); }
INLINE uint16 add_products(uint16 sums, uint16 codes, uint inputs) {
#if HAS_VNNI
  return DOT_BYTES(sums, codes, (uint16)inputs);
#elif HAS_DOT
  return ARM(sdot, sums, (uint4)inputs, SIGNED_BYTES(codes));
#else
  return sums + add_halves(multiply_bytes(codes, inputs));
#endif
}
INLINE int16 whole_sums(uint16 sums) { return as_int16(sums); }
#else
INLINE uint8 start_of(int bias, int8 low, int8 high) {
  return as_uint8(-bias * low) & 0xFFFF | as_uint8(-bias * high) << 16;
}
INLINE uint16 add_products(uint16 sums, uint16 nibbles, uint inputs) {
  return add_shorts(sums, multiply_bytes(nibbles, inputs));
}
INLINE int16 whole_sums(uint16 sums) { return as_int16(add_halves(sums)); }
#endif

// A segment's sum of weights times integer inputs, from its sum of codes times inputs and its sum of inputs.
// Where a large input meets a weight of zero, the two parts cancel. Neither is rounded before they do: the sum of
// inputs has 13 bits, and so its product with the 11 bits of a float16 offset is exact.
INLINE float16 weighted_sum(float16 code_sum, float input_sum, float16 scale, float16 offset) {
  const float16 leading = HALF_SCALES ? offset : as_float16(as_uint16(offset) & 0xFFFFE000);
  const float16 shifted = leading * input_sum, sum = code_sum * scale + shifted;
  return HALF_SCALES ? sum : (offset - leading) * input_sum + sum;
}
