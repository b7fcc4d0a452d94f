// y[m, o] = epilogue(sum over i of x[m, i] * w[o, i] + bias[o]), dequantizing w in registers.
//
// This is gemv, batched gemv and gemm, which differ in how many rows a task takes. A task is a block of
// rows by a range of channel tiles. The block's inputs are prepared once, segment by segment, and then
// each tile's codes stream past up to ROWS rows at a time.
//
// Scratch  Prepared [passes, segments, rows of the pass]
// Defines  ROWS          rows in registers
//          WHOLE_GROUPS  every segment is whole groups of words

#if ROWS != 4 && ROWS != 8
#error "ROWS is 4 or 8"
#endif
_Static_assert(sizeof(Prepared) == 4 * PREPARED_FLOATS, "the planner sizes the scratch by PREPARED_FLOATS");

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
      float step = 0, squared_size = 0, coherence = 0;
      for (int i = 0; i < s->segments; i++) {
        Segment segment = segments[i];
        if (!inside)
          segment.stop_channel = 0;
        else if (segment.first_channel == segment.block * s->block_size)
          step = block_step(pixel + segment.first_channel, MIN(s->block_size, s->depth - segment.first_channel));
        prepare(pixel, segment, step, prepared + i * count + r);
        squared_size += prepared[i * count + r].squared_size;
        coherence += prepared[i * count + r].coherence;
      }
      prepared[r].row_squared_size = squared_size;
      prepared[r].row_coherence = coherence;
    }
  }
}

// Gives the stored field whose weight is nearest zero.
INLINE uint16 origin_of(global const scale_type* scales, global const scale_type* offsets) {
  const float16 code = -read_scales(offsets) / read_scales(scales), above = MAX(code, (float16)-CODE_BIAS);
  return as_uint16(MIN(above, (float16)(CODE_BIAS - 1)) + (ROUNDING_BIAS + CODE_BIAS)) & CODE_MASK;
}

INLINE void multiply_pass(const Sizes* s, const Part* part, int tile, global const Segment* segments,
                          global const Prepared* x, float16* sums, const int rows, const bool from_origin) {
  global const uint* codes = part->leaves.codes + (size_t)tile * s->words * TILE;
  global const scale_type* scales = part->leaves.scale + (size_t)tile * s->blocks * TILE;
  global const scale_type* offsets = part->leaves.offset + (size_t)tile * s->blocks * TILE;
  const bool symmetric = s->symmetric;
  float16 total[ROWS];
  UNROLL for (int r = 0; r < rows; r++) total[r] = 0;
  // Each origin is found a segment early, or the products would wait for its division.
  uint16 next_origin = from_origin && !symmetric ? origin_of(scales, offsets) : FIELD_BIAS;
  NO_UNROLL for (global const Segment* end = segments + s->segments; segments != end; segments++, x += rows) {
    const int at = segments->block * TILE;
    PREFETCH(scales + at + 16 * TILE);
    if (!symmetric) PREFETCH(offsets + at + 16 * TILE);
    const uint16 origin = next_origin;
    if (from_origin && !symmetric && segments + 1 != end)
      next_origin = origin_of(scales + segments[1].block * TILE, offsets + segments[1].block * TILE);
    const int place = WHOLE_GROUPS ? 0 : PLACE_OF(segments->first_word);
    accumulate(codes + GROUP_START(segments->first_word) * TILE, place, segments->words, x, scales + at,
               symmetric ? 0 : offsets + at, total, rows, from_origin, origin);
  }
  UNROLL for (int r = 0; r < rows; r++) sums[r] = total[r];
}

// A function of its own, so that the checks take no registers from its loops.
OUT_OF_LINE void multiply_rows(const Sizes* s, const Part* part, int tile, global const Segment* segments,
                               global const Prepared* x, float16* sums, int rows) {
#define WITH(n) \
  if (n <= ROWS && rows == n) multiply_pass(s, part, tile, segments, x, sums, MIN(n, ROWS), FROM_ORIGIN(n, x));
  if (rows == 1 && !FROM_ORIGIN(1, x)) {
    multiply_pass(s, part, tile, segments, x, sums, 1, false);
    return;
  }
  WITH(1) WITH(2) WITH(3) WITH(4) WITH(8)
}

OUT_OF_LINE void multiply_tile(const Sizes* s, const Part* part, int tile, global const Segment* segments,
                               global const Prepared* x, const Epilogue* e, global io* y, int first_row, int rows,
                               int channel) {
  const Weights* w = &part->leaves;
  float16 outputs[ROWS];
  float8 largest_shifts = 0;
  size_t at = (size_t)first_row * s->out_channels + channel;
  for (int done = 0, count; done < rows; done += count, x += count * s->segments) {
    count = rows_of_pass(rows - done);
    multiply_rows(s, part, tile, segments, x, outputs, count);
    // After a pass, the scales are in the cache. From the origin, only an overflow is left to notice.
    if (!FROM_ORIGIN(count, x) && (!done || count == 1))
      largest_shifts = paired_squares(largest_shift(s, w, tile, 0, s->blocks, LATE_BIAS(1)));
    NO_UNROLL for (int r = 0; r < count; r++, at += s->out_channels) {
      outputs[r] = outputs[r] * AT16(w->coefficient + tile * TILE) + AT16(part->bias + tile * TILE);
      if (!is_accurate(outputs[r], largest_shifts * x[r].row_squared_size))
        recompute_if_inaccurate(s, w, tile, part->bias, segments, x + r, count, outputs + r);
      emit_tile(*e, y, at, channel, outputs[r], 0, part->channels - tile * TILE);
    }
  }
}

kernel void quant_rows(PARAMETERS) {
  START_WORKER;
  const Epilogue e = NEW_EPILOGUE;
  const Part parts[] = NEW_PARTS;
  global Prepared* prepared = (global Prepared*)SCRATCH(prepared);
#if SUBNORMAL
  const uint mode = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(mode & ~0x8040);  // XLA's threads read subnormals as zero, and flush them to zero.
#endif
  for (int task, ready_row = -1; draw_task(queue, &s, &task);) {
    const int first_row = task / s.tile_parts * s.block_rows, rows = MIN(s.block_rows, s.rows - first_row);
    if (ready_row != first_row) prepare_rows(&s, x, segment_table, first_row, rows, prepared);
    ready_row = first_row;
    int first_tile = task % s.tile_parts * s.part_tiles, first_channel = 0;
    for (int i = 0; i < WEIGHTS; i++) {
      const int tiles = (parts[i].channels + TILE - 1) / TILE;
      for (int tile = MAX(first_tile, 0); tile < MIN(first_tile + s.part_tiles, tiles); tile++)
        multiply_tile(&s, parts + i, tile, segment_table, prepared, &e, y, first_row, rows, first_channel + tile * TILE);
      first_tile -= tiles;
      first_channel += parts[i].channels;
    }
  }
#if SUBNORMAL
  __builtin_ia32_ldmxcsr(mode);
#endif
}
