// y[m, o] = activate(sum over i of x[m, i] * w[o, i] + bias[o]), dequantizing w in registers.
//
// This is gemv, batched gemv and gemm, which differ in how many rows a task takes. A task is a block of
// rows by a range of channel tiles. The block's inputs are prepared once, segment by segment, and then
// each tile's codes stream past up to ROWS rows at a time. The tiles of up to three weights, all with the
// same inputs and blocks, are numbered in one sequence, and their outputs lie side by side.
//
// Scratch  Prepared [passes, segments, rows of the pass]
// Defines  ROWS     rows in registers: 4 or 8
//          WEIGHTS  1 or 3

typedef struct {
  Weights leaves;
  global const float* bias;
  int channels;
} Part;

INLINE int rows_of_pass(int left) { return left >= ROWS ? ROWS : MIN(left, 4); }

OUT_OF_LINE void prepare_rows(const Sizes* s, global const io* x, global const Segment* segments, int first_row,
                              int rows, global Prepared* prepared) {
  for (int done = 0, count; done < rows; done += count, prepared += count * s->segments) {
    count = rows_of_pass(rows - done);
    for (int r = 0; r < count; r++) {
      const int row = first_row + done + r;
      const int iy = row / s->out_w % s->out_h * s->stride_h - s->pad_top;
      const int ix = row % s->out_w * s->stride_w - s->pad_left;
      const bool inside = (uint)iy < (uint)s->in_h && (uint)ix < (uint)s->in_w;
      global const io* pixel = x + (((long)(row / s->out_w / s->out_h) * s->in_h + iy) * s->in_w + ix) * s->depth;
      float step = 0;
      for (int i = 0; i < s->segments; i++) {
        Segment segment = segments[i];
        if (!inside)
          segment.stop_channel = 0;
        else if (segment.first_channel == segment.block * s->block_size)
          step = block_step(pixel + segment.first_channel, MIN(s->block_size, s->depth - segment.first_channel));
        prepare(pixel, segment, step, prepared + i * count + r);
      }
    }
  }
}

// Rounding costs about 2e-7 of the shifts. So where a large input meets zero weights, and the shifts are
// over 32 times the outputs, the error would near its bound. This also fails on any overflow.
INLINE bool is_accurate(float16 outputs, float16 shifted) {
  const float16 squares = outputs * outputs;
  const float size = sum_lanes(squares.lo + squares.hi), shifts = sum_lanes(shifted.lo + shifted.hi);
  return shifts <= 32 * 32 * size && size < INFINITY;
}

// One row of a pass of `rows`, the slow way: each weight is dequantized before it is multiplied.
OUT_OF_LINE void multiply_plainly(const Sizes* s, const Part* part, int tile, global const Segment* segments,
                                  global const Prepared* x, global io* y, int rows) {
  const Weights* w = &part->leaves;
  const float16 coefficient = AT16(w->coefficient + tile * TILE);
  float16 total = AT16(part->bias + tile * TILE);
  NO_UNROLL for (global const Segment* end = segments + s->segments; segments != end; segments++, x += rows) {
    global const uint* codes = w->codes + ((size_t)tile * s->words + segments->first_word) * TILE;
    const size_t at = ((size_t)tile * s->blocks + segments->block) * TILE;
    const float16 scale = read_scales(w->scale + at) * coefficient;
    const float16 offset = s->symmetric ? 0 : read_scales(w->offset + at) * coefficient;
    float16 sum = 0;
    NO_UNROLL for (int word = 0; word < segments->words; word++)
      UNROLL for (int j = 0; j < PER_WORD; j++)
        sum += dequantize(WORDS_AT(codes + word * TILE), j, scale, offset) * input_at(x, word * PER_WORD + j);
    total += sum;
  }
  write_tile(y, activate(total, s->low, s->high), 0, part->channels - tile * TILE);
}

INLINE void multiply_pass(const Sizes* s, const Part* part, int tile, global const Segment* segments,
                          global const Prepared* x, global io* y, const int rows) {
  global const uint* codes = part->leaves.codes + (size_t)tile * s->words * TILE;
  global const scale_type* scales = part->leaves.scale + (size_t)tile * s->blocks * TILE;
  global const scale_type* offsets = part->leaves.offset + (size_t)tile * s->blocks * TILE;
  const bool symmetric = s->symmetric;
  Total total[ROWS];
  UNROLL for (int r = 0; r < rows; r++) total[r].sum = total[r].shifted = 0;
  global const Prepared* inputs = x;
  NO_UNROLL for (global const Segment *each = segments, *end = each + s->segments; each != end; each++, inputs += rows) {
    const int at = each->block * TILE;
    PREFETCH(scales + at + 16 * TILE);
    if (!symmetric) PREFETCH(offsets + at + 16 * TILE);
    accumulate(codes + each->first_word * TILE, each->words, inputs, scales + at, symmetric ? 0 : offsets + at,
               total, rows);
  }
  const float16 coefficient = AT16(part->leaves.coefficient + tile * TILE), bias = AT16(part->bias + tile * TILE);
  UNROLL for (int r = 0; r < rows; r++, y += s->out_channels) {
    const float16 outputs = total[r].sum * coefficient + bias;
    if (is_accurate(outputs, total[r].shifted * coefficient * coefficient))
      write_tile(y, activate(outputs, s->low, s->high), 0, part->channels - tile * TILE);
    else
      multiply_plainly(s, part, tile, segments, x + r, y, rows);
  }
}

OUT_OF_LINE void multiply_tile(const Sizes* s, const Part* part, int tile, global const Segment* segments,
                               global const Prepared* x, global io* y, int rows) {
  for (int count; rows; rows -= count, x += count * s->segments, y += (size_t)count * s->out_channels) {
    count = rows_of_pass(rows);
#define WITH(n) if (n <= ROWS && count == n) multiply_pass(s, part, tile, segments, x, y, MIN(n, ROWS));
    WITH(1) WITH(2) WITH(3) WITH(4) WITH(8)
  }
}

#define PART_PARAMETERS(n) global const float *bias##n, NUMBERED_WEIGHT_PARAMETERS(n)
#define PART(n) {{NUMBERED_WEIGHT_ARGUMENTS(n)}, bias##n, s.channels##n}

kernel void quant_rows(global const Sizes* sizes, global int* queue, global float* scratch, global const io* x,
                       global io* y, global const Segment* segments, PART_PARAMETERS(0)
#if WEIGHTS == 3
                       , PART_PARAMETERS(1), PART_PARAMETERS(2)
#endif
) {
  const Sizes s = *sizes;
#if WEIGHTS == 3
  const Part parts[] = {PART(0), PART(1), PART(2)};
#else
  const Part parts[] = {PART(0)};
#endif
  global Prepared* prepared = (global Prepared*)join(queue, scratch, &s);
#if SUBNORMAL
  const uint mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(mode & ~0x40);  // XLA's threads read subnormals as zero
#endif
  for (int task, ready_row = -1; draw_task(queue, &s, &task);) {
    const int first_row = task / s.tile_parts * s.block_rows, rows = MIN(s.block_rows, s.rows - first_row);
    if (ready_row != first_row) prepare_rows(&s, x, segments, first_row, rows, prepared);
    ready_row = first_row;
    global io* out = y + (size_t)first_row * s.out_channels;
    int first_tile = task % s.tile_parts * s.part_tiles;
    for (int i = 0; i < WEIGHTS; i++) {
      const int tiles = (parts[i].channels + TILE - 1) / TILE;
      for (int tile = MAX(first_tile, 0); tile < MIN(first_tile + s.part_tiles, tiles); tile++)
        multiply_tile(&s, parts + i, tile, segments, prepared, out + tile * TILE, rows);
      first_tile -= tiles;
      out += parts[i].channels;
    }
  }
#if SUBNORMAL
  __builtin_ia32_ldmxcsr(mode);
#endif
}
