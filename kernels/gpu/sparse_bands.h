// Finds a band's blocks in a SparseResource's leaves as they lie. Whatever the maps hold, it stays inside them.
//
// Defines  ITEMS  the group's size
//          BLOCK  output channels in a band

#define COUNT_OF(band) ((uint)clamp(nnz_map[band], 0, block_count))

// A block's step. As in the reference, a negative one counts from the end.
INLINE int step_of(int stored, int depth) { return stored < 0 ? stored + depth : stored; }

// The number of blocks before the group's first band. All items of the group must call it.
INLINE uint blocks_before(int band, global const int* nnz_map, int block_count, local uint* total) {
  uint counted = 0;
  _Pragma("unroll 8") for (int other = get_local_id(0); other < band; other += ITEMS) counted += COUNT_OF(other);
  if (get_local_id(0) == 0) *total = 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (counted) atomic_add(total, counted);
  barrier(CLK_LOCAL_MEM_FENCE);
  return min(*total, (uint)block_count);
}

#if HAS_CODES
typedef struct __attribute__((aligned(BLOCK))) {
  char of[BLOCK];
} Block;
#else
typedef struct __attribute__((aligned(BLOCK < 4 ? 4 * BLOCK : 16))) {
  float of[BLOCK];
} Block;
#endif
