// Sorts a SparseResource's blocks into the order in which sparse.cl meets them: by column block, then
// chunk, then band. Whatever the maps hold, every index that this writes is in range.
//
// Buffers  taps     int2[]: a tap's phase, and its shift within the phase
//          ordered  values float[block_count, height]; then byte offsets int[block_count] into sparse.cl's tile;
//                   then a zero, and ends int[column blocks, chunks, bands of a column block]
// Grid     a work-group for each band of each column block, those past a channel group's last band included
// Defines  ITEMS    the group's size
//
// It is a stable counting sort. With JAX on CUDA it runs in every call, so it is one launch whose groups
// share nothing: each counts the whole column block, and then moves its own band. They take ITEMS chunks at a time.

#define TALLEST 8  // block
#define AHEAD 8    // blocks that an item loads before it counts any

// The sum of `own` over this item and those before it, at most `limit`. It leaves all those sums in `sums`.
INLINE uint4 running_sum(local uint4* sums, uint4 own, uint4 limit) {
  const int item = get_local_id(0);
  for (int reach = 1; reach < ITEMS; reach *= 2) {
    sums[item] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    own = min(own + (item >= reach ? sums[max(item - reach, 0)] : (uint4)0), limit);
    barrier(CLK_LOCAL_MEM_FENCE);
  }
  sums[item] = own;
  barrier(CLK_LOCAL_MEM_FENCE);
  return own;
}

// A block's chunk, its byte offset in the tile, and whether its step exists.
INLINE int4 place_of(STEPS_PARAMETERS, uint block) {
  const int listed = data_offset_map[block], wrapped = listed < 0 ? listed + depth : listed;
  const uint k = clamp(wrapped, 0, depth - 1), input = k % (uint)inputs;
  const int2 tap = taps[k / (uint)inputs];
  const int chunk = tap.x * CEIL_DIV(inputs, chunk_size) + input / (uint)chunk_size;
  return (int4)(chunk, (tap.y * (chunk_size + 1) + input % (uint)chunk_size) * (int)sizeof(float), k == wrapped, 0);
}

kernel GROUP_OF(ITEMS) void sparse_order(PARAMETERS) {
  local uint4 sums[ITEMS];
  local uint cursors[ITEMS], keys[ITEMS] __attribute__((aligned(16)));
  const int item = get_local_id(0);
  uint place = get_group_id(0);
  const int band = peel(&place, column_bands), column_block = place;
  const int within_part = peel(&place, CEIL_DIV(part_bands, column_bands)) * column_bands;
  const int first_band = place * part_bands + within_part, bands = min(column_bands, part_bands - within_part);
  global int* offsets = (global int*)ordered + (size_t)block_count * height;
  global int* ends = offsets + block_count + 1 + column_block * chunks * column_bands + band;
  if (get_global_id(0) == 0) ends[-1] = 0;

  // Where the blocks start of: the column block, this band, the next band and the next column block.
  const int4 edges = first_band + (int4)(0, min(band, bands), min(band + 1, bands), bands);
  uint4 counts = 0;
  for (int other = item; other < edges.w; other += ITEMS)
    counts = min(counts + (as_uint4(other < edges) & (uint)clamp(nnz_map[other], 0, block_count)), (uint4)block_count);
  running_sum(sums, counts, (uint4)block_count);
  const uint4 starts = sums[ITEMS - 1];

  for (int first_chunk = 0; first_chunk < chunks; first_chunk += ITEMS) {
    cursors[item] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    // A block of an earlier band goes before this band's of the same chunk. Any other, before those of the next.
    for (uint block = starts.x + item; block < starts.w; block += AHEAD * ITEMS) {
      int precedes[AHEAD];
      UNROLL for (int i = 0; i < AHEAD; i++)
        precedes[i] = place_of(STEPS, min(block + i * ITEMS, starts.w - 1)).x + (block + i * ITEMS >= starts.y);
      UNROLL for (int i = 0; i < AHEAD; i++)
        if (block + i * ITEMS < starts.w && precedes[i] < first_chunk + ITEMS)
          atomic_inc(cursors + max(precedes[i] - first_chunk, 0));
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    cursors[item] = starts.x + running_sum(sums, (uint4)cursors[item], (uint4)block_count).x;

    for (uint first = starts.y; first < starts.z; first += ITEMS) {
      const uint block = min(first + item, starts.z - 1);
      float value[TALLEST];
      UNROLL for (int c = 0; c < TALLEST; c++)
        value[c] = WEIGHT_OF(values[(size_t)block * height + min(c, height - 1)],
                             place * part_channels + min((within_part + band) * height + c, part_channels - 1));
      const int4 own = place_of(STEPS, block);
      const uint key = keys[item] = first + item < starts.z ? own.x - first_chunk : ITEMS;
      barrier(CLK_LOCAL_MEM_FENCE);
      if (key < ITEMS) {
        int4 equal = 0;  // a vector's true is -1
        for (int quad = 0; quad < item / 4; quad++) equal += ((local const uint4*)keys)[quad] == key;
        uint at = cursors[key] - (equal.x + equal.y + equal.z + equal.w);
        for (int before = item & ~3; before < item; before++) at += keys[before] == key;
        offsets[at] = own.y;
        UNROLL for (int c = 0; c < TALLEST; c++)
          if (c < height) ordered[(size_t)at * height + c] = own.z ? value[c] : 0;
      }
      barrier(CLK_LOCAL_MEM_FENCE);
      if (key < ITEMS) atomic_inc(cursors + key);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (first_chunk + item < chunks) ends[(first_chunk + item) * column_bands] = cursors[item];
  }
}
