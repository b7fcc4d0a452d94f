// The register tile behind the direct, Winograd and Strassen kernels.
//
// Defines  ROWS         rows in registers
//          TILES        channel tiles in registers; ROWS * TILES tiles must fit the register file
//          PITCH        floats from one row of the left operand to the next
//          IN_PLACE     optional: that is instead `a_pitch`, and known only at run time
//          ONE_CHUNK    optional: sums begin at `start`, which is the same for all rows, and `out` is
//                       [rows, TILES, TILE] in L1
//          TRANSFORMED  for Winograd and Strassen: the left operand is one long stream from beyond L2,
//                       which is prefetched, and the epilogue comes later

#if ROWS != 2 && ROWS != 6 && ROWS != 12
#error "ROWS is 2, 6 or 12"
#endif

#ifndef IN_PLACE
#define IN_PLACE 0
#endif
#ifndef ONE_CHUNK
#define ONE_CHUNK 0
#endif

// Hides where a pointer came from. Otherwise LLVM derives each row's address from the last one's, at one more
// instruction for every load, which is more than a core can issue beside the multiply-adds.
#if defined(__x86_64__) || defined(__aarch64__)
#define OWN_REGISTER(pointer) __asm__("" : "+r"(pointer))
#else
#define OWN_REGISTER(pointer)
#endif

typedef struct {
  global const float* a;      // [rows, PITCH]
  global const float* b;      // [depth, TILE] for each tile, b_gap floats apart
  global const float* start;  // added to the product: a bias with start_pitch 0, or partial sums
  global float* out;
  size_t a_pitch, b_gap, start_pitch, out_pitch;
  int depth;
#ifndef TRANSFORMED
  // With `is_result`, `out` is element `at` of the result, in channel `channel`, and the epilogue runs.
  int is_result, channel;
  size_t at;
  Epilogue epilogue;
#endif
  // Memory that the caller needs next. Two lines, ahead_gap bytes apart, are fetched every four steps.
  size_t ahead, ahead_step, ahead_gap;
} Product;

#define MULTIPLY_STEP(k)                                                                  \
  {                                                                                       \
    float16 weights[TILES];                                                               \
    UNROLL for (int t = 0; t < tiles; t++) weights[t] = AT16(b + t * b_gap + (k) * TILE); \
    UNROLL for (int r = 0; r < rows; r++) {                                               \
      const float input = IN_PLACE ? row[r][k] : a[r * PITCH + (k)];                      \
      UNROLL for (int t = 0; t < tiles; t++) sum[r][t] += weights[t] * input;             \
    }                                                                                     \
  }

// Computes `rows` rows and moves the pointers on. Both counts are constants at each use.
INLINE void multiply_tile(Product* p, const int rows, const int tiles) {
  float16 sum[ROWS][TILES];
  global const float *a = p->a, *b = p->b;
  const size_t a_pitch = IN_PLACE ? p->a_pitch : PITCH;
  const size_t b_gap = p->b_gap, ahead_step = p->ahead_step, ahead_gap = p->ahead_gap;
  size_t ahead = p->ahead;
  global const float* next_rows = a + rows * a_pitch;
  UNROLL for (int r = 0; r < rows; r++) UNROLL for (int t = 0; t < tiles; t++) {
    sum[r][t] = ONE_CHUNK ? AT16(p->start + t * TILE) : 0;
    if (!ONE_CHUNK) PREFETCH(p->out + r * p->out_pitch + t * TILE);
#ifndef TRANSFORMED
    if (p->is_result) prefetch_operands(p->epilogue, p->at + r * p->out_pitch + t * TILE);
#endif
  }
  global const float* row[ROWS];
  UNROLL for (int r = 0; r < rows; r++) row[r] = a + r * a_pitch;
#define ADVANCE(steps)                                      \
  a += steps, b += steps * TILE;                            \
  if (IN_PLACE) UNROLL for (int r = 0; r < rows; r++) {     \
    row[r] += steps;                                        \
    OWN_REGISTER(row[r]);                                   \
  }
  NO_UNROLL for (int left = p->depth >> 2; left; left--, ahead += ahead_step) {
    PREFETCH(ahead);
    MULTIPLY_STEP(0) MULTIPLY_STEP(1)
    PREFETCH(ahead + ahead_gap);
    MULTIPLY_STEP(2) MULTIPLY_STEP(3)
    ADVANCE(4)
#ifdef TRANSFORMED
    UNROLL for (int i = 0; i < 4 * ROWS; i += TILE) PREFETCH(next_rows + i);
    next_rows += 4 * ROWS + 1;
#endif
  }
  NO_UNROLL for (int left = p->depth & 3; left; left--) {
    MULTIPLY_STEP(0)
    ADVANCE(1)
  }
  global const float* start = p->start;
  global float* out = p->out;
  const size_t start_pitch = ONE_CHUNK ? 0 : p->start_pitch, out_pitch = ONE_CHUNK ? TILES * TILE : p->out_pitch;
#define STORE_EACH(expression)                                                          \
  UNROLL for (int r = 0; r < rows; r++, start += start_pitch, out += out_pitch)         \
    UNROLL for (int t = 0; t < tiles; t++) {                                            \
      const float16 total = ONE_CHUNK ? sum[r][t] : sum[r][t] + AT16(start + t * TILE); \
      AT16(out + t * TILE) = expression;                                                \
    }
#ifndef TRANSFORMED
  if (IO_TYPE == 0 && (ONE_CHUNK || p->is_result)) {
    const Epilogue e = p->epilogue;
    const size_t at = p->at;
    const int channel = p->channel;
    STORE_EACH(run_epilogue(e, total, at + r * out_pitch + t * TILE, channel + t * TILE, TILE))
    p->at += rows * out_pitch;
  } else
#endif
    STORE_EACH(total)
  p->a += rows * a_pitch;
  p->start = start;
  p->out = out;
  p->ahead = ahead;
}

INLINE void multiply_rows(Product* p, int rows, const int tiles) {
  // Fewer than five rows leave the multipliers idle, so up to five tiles give up a row each: 14 is 5 + 5 + 4.
  const int fives = ROWS == 6 ? MIN((6 - rows % 6) % 6, rows / 5) : 0;
  NO_UNROLL for (int left = fives; left; left--, rows -= 5) multiply_tile(p, MIN(5, ROWS), tiles);
  NO_UNROLL for (; rows >= ROWS; rows -= ROWS) multiply_tile(p, ROWS, tiles);
  if (ROWS > 4) NO_UNROLL for (; rows >= 4; rows -= 4) multiply_tile(p, MIN(4, ROWS), tiles);
  if (ROWS > 2 && rows & 2) multiply_tile(p, 2, tiles);
  if (rows & 1) multiply_tile(p, 1, tiles);
}

// out = a @ b + start, for 1 tile or TILES.
OUT_OF_LINE void multiply(Product* p, int rows, int tiles) {
  if (TILES == 1 || tiles == TILES)
    multiply_rows(p, rows, TILES);
  else
    multiply_rows(p, rows, 1);
}
