// Products of quantized codes with inputs rounded to int8, for quant_rows.cl.
//
// One code from each byte of a word is multiplied by four input bytes: see integer_sums.h. An 8-bit value is taken
// in two *parts* of 4 bits, unless VNNI or sdot takes it whole.

typedef struct {
  uint input[SEGMENT / 4];  // in the order of those products: 0 2 4 6 1 3 5 7, with two codes per byte
  uint start;               // the bits that a channel's sums start from
  float step, sum;          // an input is its byte times the step; the sum is of the bytes
  float squared_size, row_squared_size;
  float coherence, row_coherence;  // Both are zero, since integer sums do not round.
  float unused;
} Prepared;

#define LATE_BIAS(rows) 0
#define FROM_ORIGIN(rows, x) false
#define PART_BITS (VALUE_BITS == 8 && !HAS_DOT ? 4 : VALUE_BITS)
#define PART_MASK (((1u << PART_BITS) - 1) * 0x01010101)

INLINE float block_step(global const io* x, int count) { return as_float(largest_magnitude(x, count)) / 127; }

INLINE void prepare(global const io* x, const Segment segment, float step, global Prepared* to) {
  int8 sum = 0;
  float8 squares = 0;
  for (int slot = 0; slot < segment.words * PER_WORD; slot += 8) {
    const float8 inputs = read_slots(x, segment, slot), shifted = inputs / (step > 0 ? step : 1) + ROUNDING_BIAS;
    squares += inputs * inputs;
    int8 rounded = as_int8(as_uint8(shifted) - as_uint(ROUNDING_BIAS));
    if (PER_BYTE == 2) rounded = rounded.s02461357;
    const char8 bytes = CONVERT(rounded, char8);
    *(global uint2*)(to->input + slot / 4) = as_uint2(bytes);
    sum += CONVERT(bytes, int8);
  }
  // At 2 bits the sums are so small that it does not matter which half of a lane starts from which inputs.
  if (PER_BYTE == 4)
    for (int word = 0; word < segment.words; word++)
      ((global char16*)to->input)[word] = ((global char16*)to->input)[word].s048c159d26ae37bf;
  const int4 by_byte = sum.lo + sum.hi;
  const int2 by_pair = by_byte.even + by_byte.odd;
  to->start = start_of(1 << (PART_BITS - 1), by_pair.x, by_pair.y).s0;
  to->step = step;
  to->sum = by_pair.x + by_pair.y;
  to->squared_size = sum_lanes(squares) + (step * to->sum) * (step * to->sum);
  to->coherence = 0;
}

INLINE float input_at(global const Prepared* x, int slot) {
  const int position = slot % PER_WORD;
  return ((global const char*)x->input)[slot - position + position % PER_BYTE * 4 + position / PER_BYTE] * x->step;
}

// For one row and constant words, unrolled. With VNNI and a single sum, each instruction would wait for the one
// before. So each code of a byte then has its own sum, and stays in place, where it counts a power of two times.
#ifdef X86
#define HAS_ONE_ROW_LOOP (VALUE_BITS != 8 && (BITS != 4 || HAS_VNNI))
#else  // Intel's runtime takes minutes to compile so many portable products
#define HAS_ONE_ROW_LOOP 0
#endif
INLINE int16 one_row_loop(global const uint* codes, const int place, const int words, global const Prepared* x) {
  uint16 sum[PER_BYTE] = {(uint16)x->start};
  UNROLL for (int word = 0; word < words; word++) {
    const uint16 packed = next_word(codes, place + word);
    UNROLL for (int i = 0; i < PER_BYTE; i++) {
      const uint16 four = HAS_VNNI ? packed & PART_MASK << i * BITS : packed >> i * BITS & PART_MASK;
      sum[HAS_VNNI * i] = add_products(sum[HAS_VNNI * i], four, x->input[PER_BYTE * word + i]);
      if (!HAS_VNNI) PIN(sum[0]);
    }
  }
  int16 total = whole_sums(sum[0]);
  if (HAS_VNNI) UNROLL for (int i = 1; i < PER_BYTE; i++) total += as_int16(sum[i]) >> i * BITS;
  return total;
}

// Sums (part - its bias) * input over a segment, for the parts at `shift` of their codes.
INLINE void multiply_parts(global const uint* codes, int place, int words, global const Prepared* x, const int shift,
                           int16 result[ROWS], const int rows) {
#define UNROLLED(first, count)                                                         \
  if (HAS_ONE_ROW_LOOP && rows == 1 && place == PLACE_OF(first) && words == (count)) { \
    *result = one_row_loop(codes, PLACE_OF(first), count, x);                          \
    return;                                                                            \
  }
  // A whole segment, and blocks of 32 and of 16, which can be either half of a group.
  UNROLLED(0, SEGMENT / PER_WORD) UNROLLED(0, 32 / PER_WORD)
  UNROLLED(0, 16 / PER_WORD) UNROLLED(16 / PER_WORD, 16 / PER_WORD)
  uint16 sum[ROWS];
  UNROLL for (int r = 0; r < rows; r++) sum[r] = x[r].start;
  NO_UNROLL for (int word = 0; word < words; word++) {
    const uint16 packed = shift ? word_at(codes, place + word) : next_word(codes, place + word);
    UNROLL for (int i = 0; i < PER_BYTE; i++) {
      const uint16 four = value_bytes(packed, i, shift, PART_BITS);
      UNROLL for (int r = 0; r < rows; r++) sum[r] = add_products(sum[r], four, x[r].input[word * PER_BYTE + i]);
    }
  }
  UNROLL for (int r = 0; r < rows; r++) result[r] = whole_sums(sum[r]);
}

INLINE void accumulate(global const uint* codes, int place, int words, global const Prepared* x,
                       global const scale_type* scales, global const scale_type* offsets, float16* total,
                       const int rows, const bool from_origin, uint16 origin) {
  int16 sum[ROWS], high[ROWS];
  multiply_parts(codes, place, words, x, 0, sum, rows);
  if (PART_BITS != VALUE_BITS) {  // code - 128 = 16 * (high - 8) + (low - 8) + 8
    multiply_parts(codes, place, words, x, 4, high, rows);
    UNROLL for (int r = 0; r < rows; r++) sum[r] += 16 * high[r] + 8 * (int)x[r].sum;
  }
  const float16 scale = read_scales(scales), offset = offsets ? read_scales(offsets) : 0;
  UNROLL for (int r = 0; r < rows; r++)
    total[r] += weighted_sum(CONVERT(sum[r], float16), x[r].sum, scale, offset) * x[r].step;
}
