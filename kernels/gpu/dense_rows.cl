// y[m, o] = sum over i of x[m, i] * w[i, o], for few rows, where the time is that of reading the weight
//
// A work-group takes one tile of channels and ROWS rows. An item takes four channels and every SLICES-th step,
// so that neighbours' loads coalesce. The slices meet in local memory.
//
// Grid     row blocks, then tiles
// Defines  ROWS, SLICES

#define IN_FLIGHT 8  // loads that an item starts before it needs any

kernel GROUP_OF(4 * SLICES) void dense_rows(PARAMETERS) {
  local float4 slice_sums[SLICES][4];
  const int quad = get_local_id(0) % 4, slice = get_local_id(0) / 4;
  uint tile = get_group_id(0);
  const int first_row = peel(&tile, CEIL_DIV(rows, ROWS)) * ROWS, channel = tile * TILE + quad * 4;
  TAKE_WEIGHT_OF(tile * TILE)
  float4 sums[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) sums[r] = 0;

  for (int first = slice; first < depth; first += IN_FLIGHT * SLICES) {
    float4 w[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) w[i] = weight4(WEIGHT, min(first + i * SLICES, depth - 1), channel);
    UNROLL for (int r = 0; r < ROWS; r++) {
      global const io* row = x + (size_t)min(first_row + r, rows - 1) * depth;
      float4 sum = 0;
      UNROLL for (int i = 0; i < IN_FLIGHT; i++)
        sum += w[i] * (first + i * SLICES < depth ? load1(row + first + i * SLICES) : 0);
      sums[r] += sum;
    }
  }

  UNROLL for (int r = 0; r < ROWS; r++) {
    slice_sums[slice][quad] = sums[r];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice == 0 && first_row + r < rows) {
      float4 total = 0;
      for (int other = 0; other < SLICES; other++) total += slice_sums[other][quad];
      emit4(OUTPUT, 0, first_row + r, channel, 0, channels, total);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
}
