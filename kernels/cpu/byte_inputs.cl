// Prepares the input of byte_product.cl.
//
// With ROW_STEPS, it rounds each row of x[rows, in_channels] as compute_dtype=int8 does, and writes the row's step and
// its codes plus 128. Otherwise it pads or crops images of bytes to `out_h` by `out_w`, with the grid's zero point.

#if ROW_STEPS
INLINE int8 codes_of(float8 values, float step) {
  return as_int8(values / step + ROUNDING_BIAS) + 128;
}

kernel void byte_inputs(PARAMETERS) {
  START_WORKER;
  for (int task; draw_task(queue, &s, &task);)
    for (int row = share(task, s.tasks, s.rows), end = share(task + 1, s.tasks, s.rows); row < end; row += 8) {
      global const io* from[8];
      UNROLL for (int p = 0; p < 8; p++) from[p] = x + (size_t)MIN(row + p, end - 1) * s.in_channels;
      const float8 found = block_steps(from, 0, s.in_channels);
      NO_UNROLL for (int p = 0; p < MIN(8, end - row); p++) {
        global const io* values = x + (size_t)(row + p) * s.in_channels;
        global uchar* to = y + (size_t)(row + p) * s.in_channels;
        const float step = steps[row + p] = found[p], divisor = step > 0 ? step : 1;
        int i = 0;
        NO_UNROLL for (; i + 16 <= s.in_channels; i += 16) {
          const int16 codes = (int16)(codes_of(read8(values + i), divisor), codes_of(read8(values + i + 8), divisor));
          BYTES_AT(to + i) = CONVERT(codes, uchar16);
        }
        NO_UNROLL for (; i < s.in_channels; i++) to[i] = codes_of(read1(values + i), divisor).s0;
      }
    }
}
#else
INLINE void fill(global uchar* to, long count, uchar zero) {
  long i = 0;
  NO_UNROLL for (; i + 16 <= count; i += 16) BYTES_AT(to + i) = zero;
  NO_UNROLL for (; i < count; i++) to[i] = zero;
}

kernel void byte_inputs(PARAMETERS) {
  START_WORKER;
  const uchar zero = ZERO_POINT(x_grid + 2 * s.x_grid_index);
  const long left = (long)MIN(MAX(s.pad_left, 0), s.out_w) * s.in_channels, line_bytes = (long)s.out_w * s.in_channels;
  const long right = MAX(left, MIN((long)s.pad_left + s.in_w, (long)s.out_w) * s.in_channels);
  const int lines = s.batch * s.out_h;
  for (int task; draw_task(queue, &s, &task);)
    for (int line = share(task, s.tasks, lines); line < share(task + 1, s.tasks, lines); line++) {
      global uchar* to = y + line * line_bytes;
      const int iy = line % s.out_h - s.pad_top;
      long at = 0;
      if ((uint)iy < (uint)s.in_h) {
        global const uchar* from = x + (((long)(line / s.out_h) * s.in_h + iy) * s.in_w - s.pad_left) * s.in_channels;
        fill(to, at = left, zero);
        NO_UNROLL for (; at + 16 <= right; at += 16) BYTES_AT(to + at) = BYTES_AT(from + at);
        NO_UNROLL for (; at < right; at++) to[at] = from[at];
      }
      fill(to + at, line_bytes - at, zero);
    }
}
#endif
