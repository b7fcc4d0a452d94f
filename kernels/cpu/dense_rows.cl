// y[m, o] = epilogue(sum over i of x[m, i] * w[o, i] + bias[o]), widening a 16-bit w in registers.
//
// With few rows the time is that of reading the weight, so each tile streams past once for every ROWS rows.
// A task is such rows by a range of tiles. Sums have two levels, which keeps long ones accurate.
//
// Scratch  inputs [ROWS, pitch]
// Defines  ROWS  in registers

#if ROWS > 4 || WEIGHT_TYPE == 0
#error "ROWS is at most 4, and the weight has 16 bits"
#endif

#define CHAINS (ROWS == 1 ? 4 : ROWS == 2 ? 2 : 1)  // sums per row, so that no multiply-add waits for another
#define STREAMS 2  // parts of a tile that are read side by side, which keeps more memory requests in flight
#define K_TILE 128  // steps of each stream in the first level of a sum
#define PREFETCH_STEPS 32

#if WEIGHT_TYPE == 2  // a shift widens the even channels and a mask the odd ones, so they are summed apart
typedef uint8 loose_uint8 __attribute__((aligned(2)));
INLINE float16 read_step(global const weight_type* at) {
  const uint8 pairs = *(global const loose_uint8*)at;
  return as_float16((uint16)(pairs << 16, pairs & 0xFFFF0000));
}
#define IN_ORDER(sums) (sums).s08192a3b4c5d6e7f
#else
#define read_step read_weights
#define IN_ORDER(sums) (sums)
#endif

OUT_OF_LINE void multiply_tile(global const weight_type* w, global const float* x, size_t pitch, int depth,
                               float16* totals) {
  const size_t part = depth / (2 * STREAMS) * 2;  // a cache line holds two steps
  UNROLL for (int r = 0; r < ROWS; r++) totals[r] = 0;
  NO_UNROLL for (size_t k = STREAMS * part; k < depth; k++)
    UNROLL for (int r = 0; r < ROWS; r++) totals[r] += read_step(w + k * TILE) * x[r * pitch + k];
  for (int done = 0; done < part; done += K_TILE) {
    float16 sum[ROWS][CHAINS];
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int c = 0; c < CHAINS; c++) sum[r][c] = 0;
    NO_UNROLL for (int left = MIN(K_TILE, part - done); left; left -= 2, w += 2 * TILE, x += 2)
      UNROLL for (int stream = 0; stream < STREAMS; stream++) {
        PREFETCH(w + (stream * part + PREFETCH_STEPS) * TILE);
        UNROLL for (int i = 0; i < 2; i++) {
          const float16 weights = read_step(w + (stream * part + i) * TILE);
          UNROLL for (int r = 0; r < ROWS; r++)
            sum[r][(2 * stream + i) % CHAINS] += weights * x[r * pitch + stream * part + i];
        }
      }
    UNROLL for (int r = 0; r < ROWS; r++) {
      UNROLL for (int c = 1; c < CHAINS; c++) sum[r][0] += sum[r][c];
      totals[r] += sum[r][0];
    }
  }
}

kernel void dense_rows(PARAMETERS) {
  START_WORKER;
  const Weights w = {WEIGHT};
  const Epilogue e = NEW_EPILOGUE;
  const int tiles = (s.out_channels + TILE - 1) / TILE;
  for (int task, ready_row = -1; draw_task(queue, &s, &task);) {
    // The last rows reach back, so that all are real. Those that an earlier task has are not written.
    const int part = task % s.tile_parts, first_new = task / s.tile_parts * ROWS;
    const int first_row = MIN(first_new, s.rows - ROWS);
    if (ready_row != first_row) unfold(&s, x, 0, first_row, ROWS, 0, s.depth, SCRATCH(inputs), s.pitch);
    ready_row = first_row;
    for (int tile = share(part, s.tile_parts, tiles); tile < share(part + 1, s.tile_parts, tiles); tile++) {
      const int channel = tile * TILE;
      float16 totals[ROWS];
      multiply_tile(stored_panel(&w, &s, tile, 0), SCRATCH(inputs), s.pitch, s.depth, totals);
      NO_UNROLL for (int r = first_new - first_row; r < ROWS; r++)
        emit_tile(e, y, (size_t)(first_row + r) * s.out_channels + channel, channel,
                  IN_ORDER(totals[r]) + AT16(bias + channel), 0, s.out_channels - channel);
    }
  }
}
