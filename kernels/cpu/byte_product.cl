// y[m, o] = epilogue(step * scale[o] * sum over k of (unfolded x[m, k] - zero) * code[o, k] + bias[o]), for x in bytes.
//
// The image has no padding left to add, so each input lies at a fixed offset from its output pixel's first. A task
// is a block of output pixels by a range of channel tiles. It fills as many panels as stay in L1, and passes the rows
// over them. Sums stay in registers, as integers, from the first step to the last.
//
// Buffers  steps  with ROW_STEPS, one for each row. The grid's own is then 1
// Scratch  panels, runs, offsets; and for each row of a block, its `firsts` input and its `row_sums` of inputs
// Defines  ROWS         in registers
//          CACHED_RUNS  that stay in L1 together
//          SYMMETRIC    whether the weight has no offsets

typedef uint loose_uint __attribute__((aligned(1)));

#if HAS_MATMUL
// sum[r] has the low eight channels of rows r and r + 1, as integer.cl explains, and sum[r + 1] the rest.
INLINE void multiply_run(global const Run* run, global const uchar* x[ROWS], size_t offset, uint16 sum[ROWS][TILES],
                         const int rows, const int span) {
  UNROLL for (int r = 0; r < rows; r += 2) {
    const uint4 upper = as_uint4(BYTES_AT(x[r] + offset)) ^ 0x80808080;
    const uint4 lower = as_uint4(BYTES_AT(x[r + 1] + offset)) ^ 0x80808080;
    UNROLL for (int word = 0; word < RUN_WORDS; word++) UNROLL for (int t = 0; t < TILES; t++) {
      const uint4 inputs = word < 2 ? (uint4)(upper.lo, lower.lo) : (uint4)(upper.hi, lower.hi);
      sum[r + word % 2][t] = ARM(smmla, sum[r + word % 2][t], inputs, run->codes[word][t]);
    }
  }
}
#elif HAS_DOT
INLINE void multiply_run(global const Run* run, global const uchar* x[ROWS], size_t offset, uint16 sum[ROWS][TILES],
                         const int rows, const int span) {
  UNROLL for (int word = 0; word < RUN_WORDS; word++) UNROLL for (int r = 0; r < rows; r++) {
    const uint input = ((global const loose_uint*)(x[r] + offset))[word];
    UNROLL for (int t = 0; t < TILES; t++) {
#if HAS_VNNI
      sum[r][t] = DOT_BYTES(sum[r][t], (uint16)input, run->codes[word][t]);
#else
      sum[r][t] = ARM(sdot, sum[r][t], (uint4)input ^ 0x80808080, run->codes[word][t]);
#endif
      PIN(sum[r][t]);
    }
  }
}
#else
INLINE void multiply_run(global const Run* run, global const uchar* x[ROWS], size_t offset, uint16 sum[ROWS][TILES],
                         const int rows, const int span) {
  UNROLL for (int r = 0; r < rows; r++) {
#ifdef X86  // Each row reads the codes from L1 again, since they would not fit in registers beside the sums.
    __asm__ volatile("" : "+r"(run));
#endif
    uint16 narrow[TILES];
    UNROLL for (int word = 0; word < span; word++) {
      const uint input = ((global const loose_uint*)(x[r] + offset))[word];
      UNROLL for (int t = 0; t < TILES; t++) {
        narrow[t] = add_shorts(word ? narrow[t] : run->start[t], multiply_bytes(input, run->codes[word][t]));
        PIN(narrow[t]);
        if (word < span - 1) continue;
        sum[r][t] += add_halves(narrow[t]);
        PIN(sum[r][t]);
      }
    }
  }
}
#endif

// What a task's rows share.
typedef struct {
  global const Panel* panels;
  global const Run* runs;
  global const int* offsets;
  global const ulong* firsts;  // addresses
  global const float *row_sums, *steps;
  int first_row, rows, channels;
} Block;

// The runs of one panel.
typedef struct {
  global const Run* runs[LISTS];
  global const int *offsets[LISTS], *stop[LISTS];
  global const uint16* start;
} Pass;

INLINE void multiply_rows(const Pass pass, global const ulong* firsts, uint16 totals[][TILES], const int rows) {
  global const uchar* x[ROWS];
  uint16 sum[ROWS][TILES];
  UNROLL for (int r = 0; r < rows; r++) {
    x[r] = (global const uchar*)firsts[r];
    UNROLL for (int t = 0; t < TILES; t++) sum[r][t] = HAS_MATMUL ? 0 : pass.start[t];
  }
  UNROLL for (int i = 0; i < LISTS; i++) {
    global const Run* run = pass.runs[i];
    NO_UNROLL for (global const int* offset = pass.offsets[i]; offset != pass.stop[i]; offset++)
      multiply_run(run++, x, *offset, sum, rows, RUN_WORDS >> i);
  }
  UNROLL for (int r = 0; r < rows; r++) UNROLL for (int t = 0; t < TILES; t++) {
#if HAS_MATMUL
    const ulong16 both = (ulong16)(AS(sum[r & -2][t], ulong8), AS(sum[r | 1][t], ulong8));
    totals[r][t] = as_uint16(r % 2 ? both.odd : both.even) + pass.start[t];
#else
    totals[r][t] = sum[r][t];
#endif
  }
}

#define LAST_ROWS (HAS_MATMUL ? 2 : 1)
// Rows whose sums are finished together. Shorter loops would wait for their last results too often.
#define STRIP 24

OUT_OF_LINE void multiply_strip(const Block* block, global const Panel* panel, int row, int rows,
                                uint16 totals[][TILES]) {
  Pass pass = {.start = panel->start};
  UNROLL for (int i = 0; i < LISTS; i++) {
    pass.runs[i] = block->runs + panel->first[i];
    pass.offsets[i] = block->offsets + panel->first[i], pass.stop[i] = block->offsets + panel->stop[i];
  }
  global const ulong *firsts = block->firsts + row, *stop = firsts + rows;
  NO_UNROLL for (; firsts + ROWS <= stop; firsts += ROWS, totals += ROWS) multiply_rows(pass, firsts, totals, ROWS);
  NO_UNROLL for (; firsts < stop; firsts += LAST_ROWS, totals += LAST_ROWS)
    multiply_rows(pass, firsts, totals, LAST_ROWS);
}

INLINE float16 scaled(uint16 total, const Affine affine, float16 offset, global const float* row_sum,
                      global const float* step) {
  const float16 sum = CONVERT(as_int16(total), float16);
  if (SYMMETRIC && !ROW_STEPS) return sum * affine.scale + affine.shift;
  const float16 product = SYMMETRIC ? sum * affine.scale : sum * affine.scale + *row_sum * offset;
  return product * (ROW_STEPS ? *step : 1) + affine.shift;
}

INLINE void emit_strip(const Block* block, const Output out, global const Panel* panel, int t, int row, int rows,
                       int channel, const uint16 totals[][TILES], int lanes) {
  const Affine affine = panel->affine[t];
  const size_t pitch = block->channels;
  global const float *row_sums = block->row_sums + row, *steps = block->steps + (ROW_STEPS ? row : 0);
#define ROW(r) scaled(totals[r][t], affine, panel->offset[t], row_sums + (r), steps + (r))
  EMIT_ROWS(out, (block->first_row + row) * pitch + channel, pitch, channel, ROW, rows, lanes);
}

OUT_OF_LINE void multiply_block(const Block* block, const Output* output, int first_channel, int stop_channel) {
  NO_UNROLL for (int row = 0; row < block->rows; row += STRIP) {
    const int rows = MIN(STRIP, block->rows - row);
    global const Panel* panel = block->panels;
    NO_UNROLL for (int channel = first_channel; channel < stop_channel; panel++) {
      uint16 totals[STRIP][TILES];
      multiply_strip(block, panel, row, rows, totals);
      NO_UNROLL for (int t = 0; t < TILES && channel < stop_channel; t++, channel += TILE) {
        const int lanes = stop_channel - channel;
        if (lanes >= TILE) emit_strip(block, *output, panel, t, row, rows, channel, totals, TILE);
        else if (lanes == 8) emit_strip(block, *output, panel, t, row, rows, channel, totals, 8);
        else emit_strip(block, *output, panel, t, row, rows, channel, totals, lanes);
      }
    }
  }
}

// The inputs of one output pixel, less the zero point, added up. Only a layer without groups asks for it.
INLINE float sum_of_inputs(const Sizes* s, global const uchar* first, int zero) {
  const int length = s->in_channels * s->segment_taps;
  int sum = -zero * s->depth;
  NO_UNROLL for (int tap = 0; tap < s->kernel_h * s->kernel_w; tap += s->segment_taps) {
    const int pixel = tap / s->kernel_w * s->dilation_h * s->in_w + tap % s->kernel_w * s->dilation_w;
    global const uchar* segment = first + pixel * s->in_channels;
    for (int i = 0; i < length; i++) sum += segment[i];
  }
  return sum;
}

kernel void byte_product(PARAMETERS) {
  START_WORKER;
  const Weights w = {WEIGHT};
  const Output out = NEW_OUTPUT;
  const float step = x_grid[2 * s.x_grid_index], zero = ZERO_POINT(x_grid + 2 * s.x_grid_index);
  global Panel* panels = (global Panel*)SCRATCH(panels);
  global ulong* firsts = (global ulong*)SCRATCH(firsts);
  RunLists lists = {(global Run*)SCRATCH(runs), (global int*)SCRATCH(offsets)};
  Block block = {panels, lists.runs, lists.offsets, firsts, SCRATCH(row_sums), .channels = s.pitch};

  for (int task, ready = -1, filled = -1, filled_stop; draw_task(queue, &s, &task);) {
    block.first_row = task / s.tile_parts * s.block_rows;
    block.rows = MIN(s.block_rows, s.rows - block.first_row);
    block.steps = steps + (ROW_STEPS ? block.first_row : 0);
    if (ready != block.first_row) {
      ready = block.first_row;
      int ox = ready % s.out_w, oy = ready / s.out_w % s.out_h, image = ready / s.out_w / s.out_h;
      NO_UNROLL for (int r = 0; r < block.rows; r++) {
        const size_t pixel = ((size_t)image * s.in_h + oy * s.stride_h) * s.in_w + ox * s.stride_w;
        firsts[r] = (size_t)(x + pixel * s.in_channels);
        if (!SYMMETRIC) SCRATCH(row_sums)[r] = sum_of_inputs(&s, x + pixel * s.in_channels, zero);
        if (++ox < s.out_w) continue;
        ox = 0;
        if (++oy == s.out_h) oy = 0, image++;
      }
      firsts[block.rows] = firsts[0];  // smmla takes rows in pairs
    }
    const int first = task % s.tile_parts * s.part_tiles * TILE;
    const int stop = MIN(first + s.part_tiles * TILE, s.out_channels);
    for (int channel = first; channel < stop; channel = filled_stop) {
      if (filled != channel) {  // A small layer's panels serve all of a worker's tasks.
        filled = filled_stop = channel, lists.stop[0] = 0, lists.stop[1] = s.most_runs;
        for (global Panel* panel = panels; filled_stop < stop; panel++) {
          fill_panel(&s, &w, filled_stop / TILE, zero, &lists, panel);
          NO_UNROLL for (int t = 0; t < TILES && filled_stop < stop; t++, filled_stop += TILE) {
            const float16 unit = AT16(w.coefficient + filled_stop) * step;
            const int column = s.column + filled_stop, lanes = stop - filled_stop;
            const float16 scale = read_scales(w.scale + filled_stop) * unit;
            const float16 offset = SYMMETRIC ? 0 : read_scales(w.offset + filled_stop) * unit;
            panel->affine[t] = affine_of(out, scale, AT16(bias + filled_stop), column, lanes);
            if (!SYMMETRIC) panel->offset[t] = affine_of(out, offset, 0, column, lanes).scale;
          }
          const int runs = lists.stop[0] + lists.stop[1] - s.most_runs;
          if (runs + runs / (panel - panels + 1) > CACHED_RUNS) break;  // The next is about as long.
        }
      }
      multiply_block(&block, &out, s.column + channel, s.column + MIN(filled_stop, stop));
    }
  }
}
