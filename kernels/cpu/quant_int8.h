// Products of quantized codes with inputs rounded to int8, for quant_rows.cl.
//
// The four low nibbles of a word, or its four high ones, are multiplied by four input bytes: see integer_sums.h.
// An 8-bit code is two such nibbles, unless VNNI takes it whole.

typedef struct {
  uint input[SEGMENT / 4];  // for 4 bits, each 8 inputs are ordered 0 2 4 6 1 3 5 7, like the nibbles
  uint start;               // the bits that a channel's sums start from
  float step, sum;          // an input is its byte times the step; the sum is of the bytes
  float energy, row_energy;
  float leaning, row_leaning;  // zero: integer sums do not round
  float unused;
} Prepared;

#define LATE_BIAS(rows) 0
#define FROM_ORIGIN(rows, x) false
#define WHOLE_BYTES (BITS == 8 && HAS_VNNI)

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
  to->start = start_of(WHOLE_BYTES ? 128 : 8, by_pair.x, by_pair.y).s0;
  to->step = step;
  to->sum = by_pair.x + by_pair.y;
  to->energy = sum_lanes(squares) + (step * to->sum) * (step * to->sum);
  to->leaning = 0;
}

INLINE float input_at(global const Prepared* x, int slot) {
  return ((global const char*)x->input)[BITS == 4 ? slot / 8 * 8 + slot % 2 * 4 + slot % 8 / 2 : slot] * x->step;
}

#if HAS_VNNI && BITS == 4
#define HAS_ONE_ROW_LOOP
// With a single sum, each of one row's instructions would wait for the one before. So the high nibbles get a
// sum of their own, and stay in place, where they count 16 times.
INLINE int16 one_row_loop(global const uint* codes, const int words, global const Prepared* x) {
  uint16 low = x->start, high = 0;
  UNROLL for (int word = 0; word < words; word++) {
    const uint16 packed = WORDS_AT(codes + word * TILE);
    PREFETCH(codes + word * TILE + PREFETCH_WORDS);
    low = add_products(low, packed & 0x0F0F0F0F, x->input[2 * word]);
    high = add_products(high, packed & 0xF0F0F0F0, x->input[2 * word + 1]);
  }
  return as_int16(low) + (as_int16(high) >> 4);
}
#endif

// Sums (nibble - 8) * input over a segment: of both nibbles for 4 bits, of those at `shift` for 8.
INLINE void multiply_nibbles(global const uint* codes, int words, global const Prepared* x, const int shift,
                             int16 result[ROWS], const int rows) {
#ifdef HAS_ONE_ROW_LOOP
  if (rows == 1 && (words == 8 || words == 4)) {  // a whole segment, or a block of 32: constants, to unroll
    *result = words == 8 ? one_row_loop(codes, 8, x) : one_row_loop(codes, 4, x);
    return;
  }
#endif
  uint16 sum[ROWS];
  UNROLL for (int r = 0; r < rows; r++) sum[r] = x[r].start;
  NO_UNROLL for (int word = 0; word < words; word++) {
    const uint16 packed = WORDS_AT(codes + word * TILE);
    if (!shift) PREFETCH(codes + word * TILE + PREFETCH_WORDS);
    UNROLL for (int plane = 0; plane < 8 / BITS; plane++) {
      const uint16 nibbles = WHOLE_BYTES ? packed : (packed >> (shift + 4 * plane)) & 0x0F0F0F0F;
      UNROLL for (int r = 0; r < rows; r++)
        sum[r] = add_products(sum[r], nibbles, x[r].input[word * (8 / BITS) + plane]);
    }
  }
  UNROLL for (int r = 0; r < rows; r++) result[r] = whole_sums(sum[r]);
}

INLINE void accumulate(global const uint* codes, int words, global const Prepared* x, global const scale_type* scales,
                       global const scale_type* offsets, float16* total, const int rows, const bool from_origin,
                       uint16 origin) {
  int16 sum[ROWS], high[ROWS];
  multiply_nibbles(codes, words, x, 0, sum, rows);
  if (BITS == 8 && !WHOLE_BYTES) {  // code - 128 = 16 * (high - 8) + (low - 8) + 8
    multiply_nibbles(codes, words, x, 4, high, rows);
    UNROLL for (int r = 0; r < rows; r++) sum[r] += 16 * high[r] + 8 * (int)x[r].sum;
  }
  const float16 scale = read_scales(scales), offset = offsets ? read_scales(offsets) : 0;
  UNROLL for (int r = 0; r < rows; r++)
    total[r] += weighted_sum(CONVERT(sum[r], float16), x[r].sum, scale, offset) * x[r].step;
}
