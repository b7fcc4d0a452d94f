// y[m, i] = sum over o of x[m, o] * w[o, i], for a block-sparse matrix w.
//
// Vectors run along rows, and a task is one vector of them. A band's inputs stay in registers while each of its
// blocks adds to the sum of one i. Sums have two levels, which keeps long ones accurate.
//
// Scratch  partial, sums  [inputs, TILE rows]
// Defines  BLOCK_OC  output channels in a block

#define BANDS_PER_LEVEL 256

kernel void sparse_transposed(PARAMETERS) {
  START_WORKER;
  global float *partial = SCRATCH(partial), *sums = SCRATCH(sums);
  for (int task; draw_task(queue, &s, &task);) {
    const int first_row = task * TILE, rows = MIN(TILE, s.rows - first_row);
    for (size_t i = 0; i < s.inputs; i++) AT16(partial + i * TILE) = AT16(sums + i * TILE) = 0;
    for (uint band = 0, block = 0; band < s.bands; band++) {
      float lanes[BLOCK_OC][TILE];
      for (int r = 0; r < TILE; r++)
        UNROLL for (int c = 0; c < BLOCK_OC; c++) {
          const int channel = band * BLOCK_OC + c;
          lanes[c][r] = r < rows && channel < s.outputs ? x[(size_t)(first_row + r) * s.outputs + channel] : 0;
        }
      float16 columns[BLOCK_OC];
      UNROLL for (int c = 0; c < BLOCK_OC; c++) columns[c] = *(loose_float16*)lanes[c];
      float steps[BLOCK_OC];
      UNROLL for (int c = 0; c < BLOCK_OC; c++) steps[c] = WEIGHT_OF(1.0f, band * BLOCK_OC + c);
      // The limits keep maps that tree_map has mangled from reaching outside the buffers.
      NO_UNROLL for (const uint stop = block + MIN(nnz_map[band], s.kept - block); block < stop; block++) {
        global float* to = partial + (size_t)MIN(data_offset_map[block], (uint)s.inputs - 1) * TILE;
        float16 sum = AT16(to);
        UNROLL for (int c = 0; c < BLOCK_OC; c++) sum += columns[c] * (values[(size_t)block * BLOCK_OC + c] * steps[c]);
        AT16(to) = sum;
      }
      if ((band + 1) % BANDS_PER_LEVEL == 0 || band + 1 == s.bands)
        for (size_t i = 0; i < s.inputs; i++) {
          AT16(sums + i * TILE) += AT16(partial + i * TILE);
          AT16(partial + i * TILE) = 0;
        }
    }
    for (int r = 0; r < rows; r++)
      for (size_t i = 0; i < s.inputs; i++) y[(size_t)(first_row + r) * s.inputs + i] = sums[i * TILE + r];
  }
}
