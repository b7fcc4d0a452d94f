// Writes a SparseResource's weight with its zeros. Whatever the maps hold, it stays inside its buffers.
//
// Buffers  matrix  float[channels, depth]
// Grid     a work-group for each band
// Defines  ITEMS   the group's size
//          BLOCK   output channels in a band

// A block's step. As in the reference, a negative one counts from the end.
#define STEP(block) (data_offset_map[block] + (data_offset_map[block] < 0 ? depth : 0))

kernel GROUP_OF(ITEMS) void sparse_unpack(PARAMETERS) {
  local uint earlier_blocks, is_disordered;
  const uint item = get_local_id(0), band = get_group_id(0), within_part = band % part_bands * BLOCK;
  const int height = min(BLOCK, part_channels - (int)within_part);
  global float* rows = matrix + (size_t)(band / part_bands * part_channels + within_part) * depth;
  const uint count = clamp(nnz_map[band], 0, block_count);
  uint counted = 0;
  for (uint other = item; other < band; other += ITEMS) counted += clamp(nnz_map[other], 0, block_count);
  if (item == 0) earlier_blocks = is_disordered = 0;
  for (size_t i = item; i < (size_t)height * depth; i += ITEMS) rows[i] = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (counted) atomic_add(&earlier_blocks, counted);
  barrier(CLK_LOCAL_MEM_FENCE);

  const uint start = min(earlier_blocks, (uint)block_count), stop = min(start + count, (uint)block_count);
  for (uint block = start + item + 1; block < stop; block += ITEMS)
    if (STEP(block) <= STEP(block - 1)) atomic_max(&is_disordered, 1);
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

  // Steps that do not rise, which no packer gives, may repeat. Then one item adds up all the blocks.
  const bool adds = is_disordered;
  for (uint block = adds && item ? stop : start + item; block < stop; block += adds ? 1 : ITEMS) {
    const int step = STEP(block);
    UNROLL for (int c = 0; c < BLOCK; c++) {
      const float value = values[(size_t)block * BLOCK + c];
      const size_t at = (size_t)c * depth + step;
      if (c < height && step >= 0 && step < depth) rows[at] = adds ? rows[at] + value : value;
    }
  }
}
