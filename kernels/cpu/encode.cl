// Rounds x[rows, length] to the codes of a grid. A row of y[rows, length + 1] ends with whether it had a NaN.

INLINE uchar16 codes_of(float16 values, float step, float zero) {
  float16 steps = values / step;
  steps = steps > -zero ? steps : (float16)-zero;
  steps = steps < 255 - zero ? steps : (float16)(255 - zero);
  return CONVERT(as_int16(steps + ROUNDING_BIAS) + (int)zero, uchar16);
}

kernel void encode(PARAMETERS) {
  START_WORKER;
  const float step = grid[2 * s.grid_index], zero = ZERO_POINT(grid + 2 * s.grid_index);
  for (int task; draw_task(queue, &s, &task);)
    for (int row = share(task, s.tasks, s.rows), end = share(task + 1, s.tasks, s.rows); row < end; row++) {
      global const io* from = x + (size_t)row * s.length;
      global uchar* to = y + (size_t)row * (s.length + 1);
      int16 is_nan = 0;
      int i = 0;
      NO_UNROLL for (; i + TILE <= s.length; i += TILE) {
        const float16 values = read_tile(from + i, TILE);
        is_nan |= values != values;
        BYTES_AT(to + i) = codes_of(values, step, zero);
      }
      const float16 last = read_tile(from + i, s.length - i);
      const uchar16 codes = codes_of(last, step, zero);
      NO_UNROLL for (int lane = 0; i + lane < s.length; lane++) to[i + lane] = codes[lane];
      const ulong2 flags = as_ulong2(CONVERT(is_nan | last != last, char16));
      to[s.length] = (flags.x | flags.y) != 0;
    }
}
