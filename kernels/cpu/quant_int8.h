// Products of quantized codes with inputs rounded to int8, for quant_rows.cl.
//
// The four low nibbles of a word, or its four high ones, are multiplied by four input bytes and added in
// pairs into two 16-bit sums. A sum starts at -8 times its inputs, so it ends as 32 products of at most
// 8 * 127, which fit; that it may wrap on the way does no harm. An 8-bit code is two such nibbles.
// With VNNI, one instruction adds all four products to a 32-bit sum.
//
// Defines  PORTABLE  use no x86 built-ins

typedef ushort pair_sums __attribute__((ext_vector_type(32)));

typedef struct {
  uint input[SEGMENT / 4];  // for 4 bits, each 8 inputs are ordered 0 2 4 6 1 3 5 7, like the nibbles
  uint start;               // the bits that a channel's sums start from
  float step;               // an input is its byte times this
  float sum, energy, row_energy;
  float leaning, row_leaning;  // zero: integer sums do not round
  float unused;
} Prepared;

#define LATE_BIAS(rows) (BITS == 8 ? 8 : 0)
#define LEANS(row) false

#define AS __builtin_astype

#if defined(__AVX512VNNI__) && !PORTABLE
typedef int16 Sums;
typedef int ints16 __attribute__((vector_size(64)));
INLINE uint start_of(int2 by_pair) { return -8 * (by_pair.x + by_pair.y); }
INLINE Sums add_products(Sums sums, uint16 nibbles, uint inputs) {
  return AS(__builtin_ia32_vpdpbusd512(AS(sums, ints16), AS(nibbles, ints16), AS((uint16)inputs, ints16)), Sums);
}
INLINE int16 whole_sums(Sums sums) { return sums; }
#else

#if defined(__AVX2__) && !PORTABLE
typedef char bytes32 __attribute__((vector_size(32)));
typedef short shorts16 __attribute__((vector_size(32)));
#ifdef __AVX512BW__
typedef char bytes64 __attribute__((vector_size(64)));
typedef short shorts32 __attribute__((vector_size(64)));
INLINE pair_sums multiply_pairs(uint16 nibbles, uint inputs) {
  return AS(__builtin_ia32_pmaddubsw512(AS(nibbles, bytes64), AS((uint16)inputs, bytes64)), pair_sums);
}
INLINE int16 add_pairs(pair_sums sums) {
  return AS(__builtin_ia32_pmaddwd512(AS(sums, shorts32), AS((pair_sums)1, shorts32)), int16);
}
#else
INLINE uint8 multiply_half(uint8 nibbles, uint inputs) {
  return AS(__builtin_ia32_pmaddubsw256(AS(nibbles, bytes32), AS((uint8)inputs, bytes32)), uint8);
}
INLINE int8 add_half(ushort16 sums) {
  return AS(__builtin_ia32_pmaddwd256(AS(sums, shorts16), AS((short16)1, shorts16)), int8);
}
INLINE pair_sums multiply_pairs(uint16 nibbles, uint inputs) {
  return AS((uint16)(multiply_half(nibbles.lo, inputs), multiply_half(nibbles.hi, inputs)), pair_sums);
}
INLINE int16 add_pairs(pair_sums sums) { return (int16)(add_half(sums.lo), add_half(sums.hi)); }
#endif
#else
INLINE pair_sums multiply_pairs(uint16 nibbles, uint inputs) {
  const pair_sums both = AS(nibbles, pair_sums);
  const short2 x = as_short2(inputs);
  const uint even = as_uint(as_short2(as_ushort2(x) << 8) >> 8), odd = as_uint(x >> 8);
  return (both & (pair_sums)15) * AS((uint16)even, pair_sums) +
         (both >> (pair_sums)8) * AS((uint16)odd, pair_sums);
}
INLINE int16 add_pairs(pair_sums sums) {
  const uint16 both = AS(sums, uint16);
  return (as_int16(both << 16) >> 16) + (as_int16(both) >> 16);
}
#endif

typedef pair_sums Sums;
INLINE uint start_of(int2 by_pair) { return as_uint(CONVERT(-8 * by_pair, short2)); }
INLINE Sums add_products(Sums sums, uint16 nibbles, uint inputs) { return sums + multiply_pairs(nibbles, inputs); }
INLINE int16 whole_sums(Sums sums) { return add_pairs(sums); }
#endif

INLINE float block_step(global const io* x, int count) { return as_float(largest_magnitude(x, count)) / 127; }

INLINE void prepare(global const io* x, const Segment segment, float step, global Prepared* to) {
  int8 sum = 0;
  float8 squares = 0;
  for (int slot = 0; slot < segment.words * PER_WORD; slot += 8) {
    // Adding 1.5 * 2^23 rounds to the nearest even integer, and leaves that in the low bits.
    const float8 inputs = read_slots(x, segment, slot), shifted = inputs / (step > 0 ? step : 1) + 0x1.8p23f;
    squares += inputs * inputs;
    int8 rounded = as_int8(as_uint8(shifted) - as_uint(0x1.8p23f));
    if (BITS == 4) rounded = rounded.s02461357;
    const char8 bytes = CONVERT(rounded, char8);
    *(global uint2*)(to->input + slot / 4) = as_uint2(bytes);
    sum += CONVERT(bytes, int8);
  }
  const int4 by_byte = sum.lo + sum.hi;
  const int2 by_pair = by_byte.even + by_byte.odd;
  to->start = start_of(by_pair);
  to->step = step;
  to->sum = step * (by_pair.x + by_pair.y);
  to->energy = sum_lanes(squares) + to->sum * to->sum;
  to->leaning = 0;
}

INLINE float input_at(global const Prepared* x, int slot) {
  return ((global const char*)x->input)[BITS == 4 ? slot / 8 * 8 + slot % 2 * 4 + slot % 8 / 2 : slot] * x->step;
}

#if defined(__AVX512VNNI__) && !PORTABLE && BITS == 4
#define HAS_ONE_ROW_LOOP
// With a single sum, each of one row's instructions would wait for the one before. So the high nibbles get a
// sum of their own, and stay in place, where they count 16 times.
INLINE int16 one_row_loop(global const uint* codes, const int words, global const Prepared* x) {
  Sums low = as_int(x->start), high = 0;
  UNROLL for (int word = 0; word < words; word++) {
    const uint16 packed = WORDS_AT(codes + word * TILE);
    PREFETCH(codes + word * TILE + PREFETCH_WORDS);
    low = add_products(low, packed & 0x0F0F0F0F, x->input[2 * word]);
    high = add_products(high, packed & 0xF0F0F0F0, x->input[2 * word + 1]);
  }
  return low + (high >> 4);
}
#endif

// Sums (nibble - 8) * input over a segment: of both nibbles for 4 bits, of those at `shift` for 8.
INLINE void multiply_nibbles(global const uint* codes, int words, global const Prepared* x, const int shift,
                             float16 scale, float16* total, const int rows) {
#ifdef HAS_ONE_ROW_LOOP
  if (rows == 1 && (words == 8 || words == 4)) {  // a whole segment, or a block of 32: constants, to unroll
    const int16 sum = words == 8 ? one_row_loop(codes, 8, x) : one_row_loop(codes, 4, x);
    *total += CONVERT(sum, float16) * (scale * x->step);
    return;
  }
#endif
  Sums sum[ROWS];
  UNROLL for (int r = 0; r < rows; r++) sum[r] = AS((uint16)x[r].start, Sums);
  NO_UNROLL for (int word = 0; word < words; word++) {
    const uint16 packed = WORDS_AT(codes + word * TILE);
    if (!shift) PREFETCH(codes + word * TILE + PREFETCH_WORDS);
    UNROLL for (int plane = 0; plane < 8 / BITS; plane++) {
      const uint16 nibbles = (packed >> (shift + 4 * plane)) & 0x0F0F0F0F;
      UNROLL for (int r = 0; r < rows; r++)
        sum[r] = add_products(sum[r], nibbles, x[r].input[word * (8 / BITS) + plane]);
    }
  }
  UNROLL for (int r = 0; r < rows; r++) total[r] += CONVERT(whole_sums(sum[r]), float16) * (scale * x[r].step);
}

INLINE void accumulate(global const uint* codes, int words, global const Prepared* x, global const scale_type* scales,
                       global const scale_type* offsets, float16* total, const int rows, const int late_bias) {
  const float16 scale = read_scales(scales);
  multiply_nibbles(codes, words, x, 0, scale, total, rows);
  float16 offset = offsets ? read_scales(offsets) : 0;
  if (BITS == 8) {  // code - 128 = 16 * (high - 8) + (low - 8) + 8
    multiply_nibbles(codes, words, x, 4, 16 * scale, total, rows);
    offset += 8 * scale;
  }
  UNROLL for (int r = 0; r < rows; r++) total[r] += offset * x[r].sum;
}
