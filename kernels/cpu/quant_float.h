// Products of quantized codes with float32 inputs, for quant_rows.cl.
//
// A code is masked where it sits in its word and converted, so it comes out times a power of two.
// The input is divided by that power beforehand, which spares a shift for each code.

typedef struct {
  float input[SEGMENT];
  float sum;
  float unused[7];  // keeps the next one aligned
} Prepared;

#if BITS == 4
#define UNDO_POSITION (float8)(1, 0x1p-4f, 0x1p-8f, 0x1p-12f, 0x1p-16f, 0x1p-20f, 0x1p-24f, 1)
#else
#define UNDO_POSITION (float8)(1, 0x1p-8f, 0x1p-16f, 1, 1, 0x1p-8f, 0x1p-16f, 1)
#endif

INLINE float block_step(global const io* x, int count) { return 1; }

INLINE void prepare(global const io* x, const Segment segment, float step, global Prepared* to) {
  float8 sum = 0;
  for (int slot = 0; slot < segment.words * PER_WORD; slot += 8) {
    const float8 inputs = read_slots(x, segment, slot);
    AT8(to->input + slot) = inputs * UNDO_POSITION;
    sum += inputs;
  }
  to->sum = sum_lanes(sum);
}

// Adds one segment of one tile to the totals of `rows` rows.
INLINE void accumulate(global const uint* codes, int words, global const Prepared* x, float16 scale, float16 offset,
                       float16* total, const int rows) {
  // With few rows, each gets several sums, so that a multiply-add need not wait for the one before.
  const int chains = rows == 1 ? 4 : rows == 2 ? 2 : 1;
  float16 sum[ROWS][4];
  UNROLL for (int r = 0; r < rows; r++)
    UNROLL for (int c = 0; c < chains; c++) sum[r][c] = c ? 0 : -CODE_BIAS * x[r].sum;
  NO_UNROLL for (int word = 0; word < words; word++) {
    const uint16 packed = WORDS_AT(codes + word * TILE);
    PREFETCH(codes + word * TILE + PREFETCH_WORDS);
    UNROLL for (int j = 0; j < PER_WORD; j++) {
      const uint16 field = j == PER_WORD - 1 ? packed >> (32 - BITS) : packed & (CODE_MASK << (j * BITS));
      const float16 code = CONVERT(as_int16(field), float16);
      UNROLL for (int r = 0; r < rows; r++) sum[r][j % chains] += code * x[r].input[word * PER_WORD + j];
    }
  }
  UNROLL for (int r = 0; r < rows; r++) {
    UNROLL for (int c = 1; c < chains; c++) sum[r][0] += sum[r][c];
    total[r] += sum[r][0] * scale + offset * x[r].sum;
  }
}
