// y = x rounded as compute_dtype=int8 does, in float32, for the layers that float kernels multiply faster.
//
// Buffers  x, y  float[rows, inputs]; a row is one group of one pixel

INLINE float8 rounded(float8 values, float8 steps) {
  return NEAREST_INTEGER(values / (steps > 0 ? steps : 1)) * steps;
}

kernel void round_inputs(PARAMETERS) {
  START_WORKER;
  for (int task; draw_task(queue, &s, &task);)
    for (int row = share(task, s.tasks, s.rows), end = share(task + 1, s.tasks, s.rows); row < end; row += 8) {
      global const float* from[8];
      global float* to[8];
      UNROLL for (int p = 0; p < 8; p++) {
        const size_t at = (size_t)MIN(row + p, end - 1) * s.inputs;
        from[p] = x + at, to[p] = y + at;
      }
      for (int i = 0; i < s.inputs;) {
        const int stop = MIN(i + s.block_size, s.inputs);
        const float8 steps = block_steps(from, i, stop);
        NO_UNROLL for (; i + 8 <= stop; i += 8)
          UNROLL for (int p = 0; p < 8; p++) AT8(to[p] + i) = rounded(AT8(from[p] + i), steps[p]);
        NO_UNROLL for (; i < stop; i++) {
          float8 across;
          UNROLL for (int p = 0; p < 8; p++) across[p] = from[p][i];
          across = rounded(across, steps);
          UNROLL for (int p = 0; p < 8; p++) to[p][i] = across[p];
        }
      }
    }
}
