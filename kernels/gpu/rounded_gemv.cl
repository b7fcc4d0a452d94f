// The product of few rows and the rounded weight, where the time is that of reading the codes.
//
// An item takes a *run* of 32 inputs, which at any width is BITS stored words, and the four items of a channel
// take neighbouring runs. The tensor cores see the inputs in another order than they lie in, but both operands
// alike, so nothing is rearranged. The warps of a group take turns at the runs, and meet in local memory.
//
// Grid     row blocks, then blocks of 32 channels, then splits of `split_runs` runs
// Defines  ROW_TILES  a group takes 8 * ROW_TILES rows
//          WARPS      in a work-group
//          AHEAD      1 to ask for the next run's codes before working on this one's

#define ITEMS (WARPS * 32)
#define ROWS (ROW_TILES * 8)
#define SPANS CEIL_DIV(32, SPAN)
#define X_LOADS (8 / PER_REGISTER)

// Nothing is converted yet, so that no instruction waits for these loads.
typedef struct {
  uint4 stored[BITS], scale[SPANS], offset[SPANS];
} Run;

INLINE void fetch(Run* fetched, WEIGHT_PARAMETERS, uint run, uint channel) {
  UNROLL for (int i = 0; i < SPANS; i++) {
    const int block = (run * 32 + i * SPAN) / (uint)block_size;
    fetched->scale[i] = load_block_bits(scale, HALF_SCALES, blocks, block, channel);
    fetched->offset[i] = SYMMETRIC ? 0 : load_block_bits(offset, HALF_SCALES, blocks, block, channel);
  }
  UNROLL for (int i = 0; i < BITS; i++) fetched->stored[i] = load_stored(codes, words, run * BITS + i, channel);
}

INLINE uint4 word_of(const Run* run, int word) {
#define OF_RUN(index) run->stored[GROUP_START(word) + (index)]
  RETURN_WORD(uint4, OF_RUN, PLACE_OF(word))
}

INLINE uint4 registers_of(const Run* run, int k, Block block) {
  const int shift = CODE_SHIFT(k % PER_WORD);
  return registers_at(word_of(run, k / PER_WORD) >> shift / 16 * 16, shift % 16, block);
}

kernel GROUP_OF(ITEMS) void rounded_gemv(PARAMETERS) {
  local float4 warp_sums[WARPS][ROWS][9];
  EXCHANGE(ITEMS)
  const int item = get_local_id(0), lane = item % 32, warp = item / 32;
  uint place = get_group_id(0);
  const int first_row = peel(&place, CEIL_DIV(rows, ROWS)) * ROWS;
  const int first_channel = peel(&place, CEIL_DIV(channels, 32)) * 32, split = place;
  const int start = split * split_runs + warp * 4, stop = min(inputs / 32, (split + 1) * split_runs);
  TAKE_WEIGHT_OF(first_channel)
  const uint channel = min(first_channel + lane / 4 * 4, (channels - 1) & ~3);
  const float4 factor = *(global const float4*)(coefficient + channel);
  float4 sums[2][ROW_TILES];
  UNROLL for (int tile = 0; tile < ROW_TILES; tile++) sums[0][tile] = sums[1][tile] = 0;

  Run next;
  if (AHEAD) fetch(&next, WEIGHT, min(start + lane % 4, stop - 1), channel);
  _Pragma("unroll 1") for (int first = start; first < stop; first += 4 * WARPS) {
    const int own = min(first + lane % 4, stop - 1);
    uint4 input[ROW_TILES][X_LOADS];
    UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
      global const io* row = x + (size_t)min(first_row + tile * 8 + lane / 4, rows - 1) * inputs;
      UNROLL for (int i = 0; i < X_LOADS; i++) input[tile][i] = load_now((global const uint4*)(row + own * 32) + i);
    }
    if (!AHEAD) fetch(&next, WEIGHT, own, channel);
    const Run run = next;
    if (AHEAD && first + 4 * WARPS < stop) fetch(&next, WEIGHT, min(own + 4 * WARPS, stop - 1), channel);
    const float4 own_factor = first + lane % 4 < stop ? factor : 0;  // A run past the last adds nothing.
    UNROLL for (int step = 0; step < 2 * X_LOADS; step++) {
      const int k = step * 2 * PER_REGISTER;
      const Block block = block_of(run.scale[k / SPAN], run.offset[k / SPAN], own_factor);
      const uint4 low = registers_of(&run, k, block), high = registers_of(&run, k + PER_REGISTER, block);
      const uint4 a[2] = OPERANDS_OF(low, high);
      UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
        const uint4 b = OPERAND_TYPE ? input[tile][step / 2] : to_tf32(as_float4(input[tile][step / 2]));
        UNROLL for (int i = 0; i < 2; i++) sums[i][tile] = mma(a[i], step % 2 ? b.zw : b.xy, sums[i][tile]);
      }
    }
  }

  UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
    warp_sums[warp][tile * 8 + lane % 4 * 2][lane / 4] = (float4)(sums[0][tile].xz, sums[1][tile].xz);
    warp_sums[warp][tile * 8 + lane % 4 * 2 + 1][lane / 4] = (float4)(sums[0][tile].yw, sums[1][tile].yw);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int row = item / 8; row < min(ROWS, rows - first_row); row += ITEMS / 8) {
    float4 sum = 0;
    UNROLL for (int other = 0; other < WARPS; other++) sum += warp_sums[other][row][item % 8];
    emit4(OUTPUT, split, first_row + row, first_channel + item % 8 * 4, 0, channels, sum);
  }
}
