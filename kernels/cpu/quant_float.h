// Products of quantized codes with float32 inputs, for quant_rows.cl.
//
// A code is masked where it sits in its span of the word, so it comes out times a power of two. The
// input is divided by that power beforehand, which spares a shift for each code.
//
// Defines  CODE_BITS  2 to 8, of the BITS that are stored
//          SUBNORMAL  The masked code is not even converted: its bits are the float code * 2^-149. Each
//                     segment's inputs are scaled up to match, so products and sums round just as they
//                     would otherwise. Only for x86 CPUs that multiply subnormals at full speed.
//          LEVELS_AS_BYTES  With LEVELS that are whole numbers, one shuffle turns four codes into bytes, which count
//                     from the least level and then go the way of codes. Otherwise each is looked up as a float.

#ifdef LEVELS
#define FIELD_BIAS (LEVELS_AS_BYTES ? (int)-LEVEL_TABLE.s0 : 0)
#else
#define FIELD_BIAS CODE_BIAS
#endif

typedef struct {
  float input[SEGMENT];
  float sum, squared_size, row_squared_size;
  float gain;   // the power of two that the inputs were multiplied by
  float start;  // a quarter of what cancels the codes' bias in a sum of products
  float unit;   // the factor that turns that sum into its true value
  float coherence, row_coherence;
} Prepared;

#define UNDO_POSITION as_float8((127 - POSITION((int8)(0, 1, 2, 3, 4, 5, 6, 7))) << 23)

#if SUBNORMAL
#define SIGNED_CODES(fields, bias) (as_float16(fields) - as_float16(bias))
#else
#define SIGNED_CODES(fields, bias) CONVERT(as_int16(fields) - as_int16(bias), float16)
#endif

// One row has no time to take the bias off each code, so its four sums start with the opposite of their total.
#if (defined(__AVX512F__) || (defined(__AVX2__) && BITS < 8)) && CODE_BITS == BITS && !PORTABLE
#define LATE_BIAS(rows) (rows == 1 ? FIELD_BIAS : 0)
#else
#define LATE_BIAS(rows) 0
#endif

// A block's *origin* is the code whose weight is nearest zero. Codes that are counted from it leave nothing to cancel,
// but that is too slow for a single row. Without it, repeated inputs of one sign round the same way in every segment,
// and the errors add up to 3e-7 of the outputs times the root of the row's *coherence*. That is the total of its
// segments' sum(x)^2 / sum(x^2), which is n for n equal inputs. So a very coherent row counts from the origin too.
#define FROM_ORIGIN(rows, x) (rows > 1 || (x)->row_coherence > 1500)

INLINE float block_step(global const io* x, int count) { return 1; }

INLINE void prepare(global const io* x, const Segment segment, float step, global Prepared* to) {
  float gain = 1, unit = 1;
  if (SUBNORMAL) {  // brings the largest input to 2^126, or as near as one factor can
    const int count = segment.stop_channel - segment.first_channel;
    const int exponent = MAX(largest_magnitude(x + segment.first_channel, count) >> 23, 126);
    gain = as_float((380 - exponent) << 23);
    unit = as_float(MIN(exponent + 23, 255) << 23);
  }
  float8 sum = 0, squares = 0;
  for (int slot = 0; slot < segment.words * PER_WORD; slot += 8) {
    const float8 inputs = read_slots(x, segment, slot);
    AT8(to->input + slot) = inputs * (UNDO_POSITION * gain);
    sum += inputs;
    squares += inputs * inputs;
  }
  to->sum = sum_lanes(sum);
  to->squared_size = sum_lanes(squares) + to->sum * to->sum;
  to->coherence = sum_lanes(squares) > 0 ? to->sum * to->sum / sum_lanes(squares) : 0;
  to->gain = gain;
  to->start = -FIELD_BIAS / 4.0f * to->sum / unit;
  to->unit = unit;
}

INLINE float input_at(global const Prepared* x, int slot) { return x->input[slot] / x->gain * (1 << POSITION(slot)); }

// With few rows, each gets several sums, so that a multiply-add need not wait for the one before.
#define CHAINS(rows) (rows == 1 ? 4 : rows == 2 ? 2 : 1)

INLINE void add_word(uint16 packed, global const float* inputs, float16 sum[ROWS][4], const int rows, uint16 origin) {
  UNROLL for (int j = 0; j < PER_WORD; j++) {
#if !defined(LEVELS)
    if (j && !POSITION(j)) packed >>= SPAN;
    const float16 code = SIGNED_CODES(packed & (CODE_MASK << POSITION(j)), origin << POSITION(j));
#elif LEVELS_AS_BYTES
    const uint16 bytes = level_bytes(packed >> j % 2 * BITS, FIELD_BIAS, 0, 255);
    const float16 code = SIGNED_CODES(j < 6 ? bytes & (255u << POSITION(j)) : bytes >> 24, origin << POSITION(j));
#else
    const float16 code = WORD_LEVELS(packed, j);
#endif
    UNROLL for (int r = 0; r < rows; r++) sum[r][j % CHAINS(rows)] += code * inputs[r * sizeof(Prepared) / 4 + j];
  }
}

// Adds one segment of one tile to the totals of `rows` rows. Its first word is at `place` of the group at `codes`.
INLINE void accumulate(global const uint* codes, int place, int words, global const Prepared* x,
                       global const scale_type* scales, global const scale_type* offsets, float16* total,
                       const int rows, const bool from_origin, uint16 origin) {
  const int late_bias = from_origin ? 0 : LATE_BIAS(rows);
  if (!from_origin) origin = FIELD_BIAS - late_bias;
  const int chains = CHAINS(rows);
  float16 sum[ROWS][4];
  UNROLL for (int r = 0; r < rows; r++) UNROLL for (int c = 0; c < chains; c++) sum[r][c] = late_bias ? x->start : 0;
  global const float* inputs = x->input;
  if (USES_AVX2_LOOP(rows, late_bias) && WHOLE_GROUPS) {
    avx2_loop(codes, (uint)words / GROUP_WORDS, inputs, sum[0]);
  } else if (GROUP_WORDS == 1 || (late_bias && WHOLE_GROUPS)) {  // unrolled, a word's place is a constant
    global const uint* end = codes + GROUP_START(words) * TILE;
    NO_UNROLL for (; codes != end; codes += GROUP_STORED * TILE, inputs += GROUP_WORDS * PER_WORD)
      UNROLL for (int word = 0; word < GROUP_WORDS; word++)
        add_word(next_word(codes, word), inputs + word * PER_WORD, sum, rows, origin);
  } else {
    NO_UNROLL for (int word = 0; word < words; word++)
      add_word(next_word(codes, place + word), inputs + word * PER_WORD, sum, rows, origin);
  }
  const float16 scale = read_scales(scales);
  float16 offset = offsets ? read_scales(offsets) : 0;
  if (from_origin) offset += CONVERT(as_int16(origin) - FIELD_BIAS, float16) * scale;
  UNROLL for (int r = 0; r < rows; r++) {
    if (chains == 4) sum[r][0] += sum[r][2], sum[r][1] += sum[r][3];
    if (chains >= 2) sum[r][0] += sum[r][1];
    if (SUBNORMAL) sum[r][0] *= x[r].unit;
    total[r] += sum[r][0] * scale + offset * x[r].sum;  // one rounding of the total, and not two
  }
}
