// Sorts a SparseResource's blocks into the order in which sparse.cl meets them: by column block, then
// chunk, then band. Whatever the maps hold, every index that this writes is in range.
//
// Buffers  taps     int2[]: a tap's phase, and its shift within the phase
//          ordered  values float[block_count, height]; then byte offsets int[block_count] into sparse.cl's tile;
//                   then a zero, and ends int[column blocks, chunks, bands of a column block]
// Grid     a work-group for each column block of each channel group
// Defines  ITEMS    the group's size

// The sum of `own` over the items before `end`, at most `limit`.
INLINE uint sum_before(local uint* shared, uint own, int end, uint limit) {
  shared[get_local_id(0)] = own;
  barrier(CLK_LOCAL_MEM_FENCE);
  uint sum = 0;
  for (int i = 0; i < end; i++) sum = min(sum + shared[i], limit);
  barrier(CLK_LOCAL_MEM_FENCE);
  return sum;
}

kernel GROUP_OF(ITEMS) void sparse_order(PARAMETERS) {
  local uint shared[ITEMS];
  const int item = get_local_id(0), column_blocks = CEIL_DIV(part_bands, column_bands);
  const int within_part = get_group_id(0) % column_blocks * column_bands;
  const int first_band = get_group_id(0) / column_blocks * part_bands + within_part;
  const int bands = min(column_bands, part_bands - within_part);
  const uint limit = block_count;
  global int* offsets = (global int*)ordered + (size_t)block_count * height;
  global int* ends = offsets + block_count + 1 + get_group_id(0) * chunks * column_bands;
  if (get_global_id(0) == 0) ends[-1] = 0;
#define COUNT(band) (uint) clamp(nnz_map[band], 0, block_count)

  uint earlier = 0;
  for (int band = item; band < first_band; band += ITEMS) earlier = min(earlier + COUNT(band), limit);
  const uint first = sum_before(shared, earlier, ITEMS, limit);
  const int cells = chunks * column_bands, share = CEIL_DIV(cells, ITEMS);
  for (int cell = item; cell < cells; cell += ITEMS) ends[cell] = 0;
  barrier(CLK_GLOBAL_MEM_FENCE);

  // The first pass counts each cell's blocks. The second moves them, which turns starts into ends.
  for (int pass = 0; pass < 2; pass++) {
    for (int band = item; band < bands; band += ITEMS) {
      uint start = first;
      for (int before = 0; before < band; before++) start = min(start + COUNT(first_band + before), limit);
      for (uint block = start; block < min(start + COUNT(first_band + band), limit); block++) {
        const int listed = data_offset_map[block], wrapped = listed < 0 ? listed + depth : listed;
        const int k = clamp(wrapped, 0, depth - 1), input = k % inputs;
        const int2 tap = taps[k / inputs];
        const int at = ends[(tap.x * CEIL_DIV(inputs, chunk_size) + input / chunk_size) * column_bands + band]++;
        if (pass == 0) continue;
        offsets[at] = (tap.y * (chunk_size + 1) + input % chunk_size) * sizeof(float);
        for (int c = 0; c < height; c++)
          ordered[(size_t)at * height + c] = k == wrapped ? values[(size_t)block * height + c] : 0;
      }
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
    const int own_end = pass ? 0 : min(cells, (item + 1) * share);
    uint own = 0;
    for (int cell = item * share; cell < own_end; cell++) own += ends[cell];
    uint start = first + sum_before(shared, own, item, limit);
    for (int cell = item * share; cell < own_end; cell++) {
      const int count = ends[cell];
      ends[cell] = start;
      start += count;
    }
    barrier(CLK_GLOBAL_MEM_FENCE);
  }
}
