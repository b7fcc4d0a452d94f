// Writes a SparseResource's weight with its zeros, as io[channels, depth], for XLA's own product.
//
// A band's rows are put together in local memory, CHUNK steps at a time, so that every store is wide.
//
// Grid     a work-group for `group_bands` bands
// Defines  CHUNK   a multiple of 4
//          VECTOR  4 if that divides the depth, else 1

kernel GROUP_OF(ITEMS) void sparse_unpack(PARAMETERS) {
  local float4 chunk[BLOCK][CHUNK / 4];
  local uint earlier_blocks, is_disordered;
  const int item = get_local_id(0), first_band = get_group_id(0) * group_bands;
  for (int i = item; i < BLOCK * CHUNK / 4; i += ITEMS) chunk[i / (CHUNK / 4)][i % (CHUNK / 4)] = 0;
  if (item == 0) is_disordered = 0;
  uint stop = blocks_before(first_band, nnz_map, block_count, &earlier_blocks);

  for (int band = first_band; band < min(first_band + group_bands, bands); band++) {
    const uint start = stop, within_part = band % part_bands * BLOCK;
    const int height = min(BLOCK, part_channels - (int)within_part);
    const int channel = band / part_bands * part_channels + within_part;
    global io* rows = matrix + (size_t)channel * depth;
    stop = min(start + COUNT_OF(band), (uint)block_count);
    _Pragma("unroll 4") for (uint block = start + item + 1; block < stop; block += ITEMS)
      if (step_of(data_offset_map[block], depth) <= step_of(data_offset_map[block - 1], depth)) atomic_max(&is_disordered, 1);
    barrier(CLK_LOCAL_MEM_FENCE);

    // Steps that do not rise, which no packer gives, may repeat. Then one item adds up all the blocks.
    const bool is_alone = is_disordered;
    uint block = is_alone && item ? stop : start + item;
    for (int first = 0; first < depth; first += CHUNK) {
      const int width = min(CHUNK, depth - first);
      if (is_alone && item == 0) block = start;
      for (; block < stop; block += is_alone ? 1 : ITEMS) {
        const int step = step_of(data_offset_map[block], depth);
        const Block kept = ((global const Block*)values)[block];
        if (step >= first + width && !is_alone) break;
        if (step >= first && step < first + width)
          UNROLL for (int c = 0; c < BLOCK; c++)
            ((local float*)chunk[c])[step - first] += WEIGHT_OF(kept.of[c], channel + min(c, height - 1));
      }
      barrier(CLK_LOCAL_MEM_FENCE);
      for (int i = item * VECTOR; i < width; i += ITEMS * VECTOR)
        UNROLL for (int c = 0; c < BLOCK; c++) {
#if VECTOR == 4
          if (c < height) store4(rows + (size_t)c * depth + first + i, chunk[c][i / 4]);
          chunk[c][i / 4] = 0;
#else
          if (c < height) store1(rows + (size_t)c * depth + first + i, ((local float*)chunk[c])[i]);
          ((local float*)chunk[c])[i] = 0;
#endif
        }
      barrier(CLK_LOCAL_MEM_FENCE);
    }
  }
}
