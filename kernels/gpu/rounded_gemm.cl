// The product of many rows and the rounded weight, on the warpgroups of compute capability 9.0.
//
// A *k-tile* is 128 bytes of each row's inputs. One warpgroup of *fillers* copies k-tiles into a ring in local
// memory, straight from the operands as they lie. A stage holds the rows, and then for each warp of a slice the
// stored words and the blocks' scales and offsets of its 32 channels. Those warps decode the weights of half a k-tile
// while the tensor cores work on the half before. A k-tile has four *steps*, each one instruction deep.
//
// Grid     row blocks, then `channel_blocks` blocks of channels that start at `first_channel`, then splits of
//          `split_tiles` k-tiles. Partial sums leave out the channels before `first_channel`
// Defines  ROWS           of a group, a multiple of 8
//          WARPS          that multiply, a multiple of 4
//          SLICES         of those warps, which take turns at the k-tiles of the same channels
//          FILLERS        the items that only fill
//          STAGES         in the ring, at most 14
//          STAGE          the size of one in units of 16 bytes, a multiple of 64
//          SUM_REGISTERS  of an item that multiplies, or 0 if all items have as many
//          BLOCK_SIZE     the argument of that name, as a constant

#define ITEMS (WARPS * 32)
#define SLICE_WARPS (WARPS / SLICES)
#define SLICE_ITEMS (ITEMS / SLICES)
// A lone warpgroup decodes a k-tile before the products of the last are done. Several fill each other's gaps better.
#define RUNS_AHEAD (WARPS == 4)
#define ITEM ((uint)get_local_id(0))
#define K_TILE (32 * PER_REGISTER)
#define HALF_STEP (4 * PER_REGISTER)  // the inputs of which four items hold a register each
#define SPANS CEIL_DIV(K_TILE, SPAN)
// In units of 16 bytes, for one warp: the codes, one block's scales, and all scales and offsets.
#define CODE_UNITS (K_TILE * BITS / 32 * 8)
#define SCALE_UNITS (HALF_SCALES ? 4 : 8)
#define BLOCK_UNITS (SPANS * (SYMMETRIC ? 1 : 2) * SCALE_UNITS)
#define PART_OF(stage, warp) ((stage) + ROWS * 8 + (warp) * (CODE_UNITS + BLOCK_UNITS))

#if STAGE < ROWS * 8 + SLICE_WARPS * (CODE_UNITS + BLOCK_UNITS) || STAGE % 64 || SLICE_WARPS % 4 || ROWS % 8 || STAGES > 14
#error "STAGE holds a k-tile and is a multiple of 64; 4 divides a slice's warps, and 8 ROWS; STAGES is at most 14"
#endif
#if STAGES < 2 || STAGES % SLICES || STAGES * STAGE * 4 < (ITEMS - SLICE_ITEMS) * ROWS
#error "There are two stages or more, each belongs to one slice, and the ring holds the later slices' sums"
#endif

// Eight fillers copy a row, in the order that start_wide_product describes. Rows past the last repeat it.
INLINE void copy_inputs(local uint4* stage, int tile, global const io* x, int inputs, int first_row, int rows) {
  const uint filler = ITEM % 128;
  UNROLL for (int i = 0; i < ROWS; i += 16) {
    global const io* row = x + (size_t)min(first_row + i + (int)filler / 8, rows - 1) * inputs;
    if (i + 16 <= ROWS || filler < 64)
      start_copy(stage + i * 8 + (filler ^ filler / 8 % 8), (global const uint4*)row + tile * 8 + filler % 8);
  }
}

// A warp of fillers copies the part of 32 channels. A part wholly past the last channel is skipped, since all the items
// would queue for the same bytes. What lies there instead only reaches sums that nobody stores.
INLINE void copy_weights(local uint4* part, int tile, WEIGHT_PARAMETERS, int first_channel, int channels) {
  if (first_channel >= channels) return;
  const uint lane = ITEM % 32, channel = min(first_channel + (int)lane % 8 * 4, channels - 4);
  codes += ((size_t)(channel / TILE) * words + lane / 8) * 4 + channel % TILE / 4 + tile * (CODE_UNITS / 2);
  UNROLL for (int i = 0; i < CODE_UNITS; i += 32)
    if (i + 32 <= CODE_UNITS || i + lane < CODE_UNITS) start_copy(part + i + lane, codes + i / 2);
  const uint per_unit = 32 / SCALE_UNITS, first = min(first_channel + (int)(lane % SCALE_UNITS * per_unit), channels - 4);
  UNROLL for (int i = 0; i < BLOCK_UNITS; i += 32) {
    const uint which = (i + lane) / SCALE_UNITS, block = (tile * K_TILE + which % SPANS * SPAN) / BLOCK_SIZE;
    const size_t from = ((size_t)(first / TILE) * blocks + block) * (TILE / per_unit) + first % TILE / per_unit;
    if (i + lane < BLOCK_UNITS)
      start_copy(part + CODE_UNITS + i + lane, (global const uint4*)(which < SPANS ? scale : offset) + from);
  }
}

INLINE uint4 staged_word(local const uint4* own, int word) {
#define OF_STAGE(index) own[(GROUP_START(word) + (index)) * 8 + ITEM % 32 / 4]
  RETURN_WORD(uint4, OF_STAGE, PLACE_OF(word))
}

INLINE uint4 staged_block_bits(local const uint4* own, int part) {
  local const uint4* bits = own + CODE_UNITS + part * SCALE_UNITS;
  const int quad = ITEM % 32 / 4;
  return HALF_SCALES ? (uint4)(((local const uint2*)bits)[quad], 0, 0) : bits[quad];
}

// The item's registers among the HALF_STEP inputs from the constant `k` on.
INLINE uint4 staged_registers(local const uint4* own, int k, Block block) {
  const uint within = ITEM % 4 * PER_REGISTER;
  uint4 word;
  if (PER_WORD >= HALF_STEP || GROUP_WORDS == 1)
    word = staged_word(own + within / PER_WORD * 8, k / PER_WORD);
  else  // Joining needs a word's place as a constant.
    word = within < PER_WORD ? staged_word(own, k / PER_WORD) : staged_word(own, k / PER_WORD + 1);
  return registers_at(word, CODE_SHIFT(k % PER_WORD) + CODE_SHIFT(within % PER_WORD), block);
}

INLINE void store_rounded(global io* p, float4 values) {
  if (OPERAND_TYPE)
    *(global uint2*)p = (uint2)(to_pair(values.x, values.y), to_pair(values.z, values.w));
  else
    store4(p, values);
}

kernel GROUP_OF(ITEMS + FILLERS) void rounded_gemm(PARAMETERS) {
  local float levels[16];
#ifdef LEVELS
  FILL_LEVELS(levels);
#endif
  RING(ring, STAGE * 16);
  EXCHANGE(ITEMS)
  const int lane = ITEM % 32;
  uint place = get_group_id(0);
  const int first_row = peel(&place, CEIL_DIV(rows, ROWS)) * ROWS;
  const int group_channel = first_channel + peel(&place, channel_blocks) * SLICE_ITEMS;
  const int split = place, start = split * split_tiles;
  const uint tiles = min(inputs / K_TILE - start, split_tiles);

#define FILL_RING                                                                                      \
  const int first_warp = ITEM % 128 / 32 * (SLICE_WARPS / 4);                                          \
  TAKE_WEIGHT_OF(group_channel + first_warp * 32)                                                      \
  _Pragma("unroll 1") for (uint tile = 0; tile < tiles + STAGES; tile++) {                             \
    local uint4* stage = ring + tile % STAGES * STAGE;                                                 \
    if (tile >= STAGES) await_empty(tile % STAGES);                                                    \
    if (tile >= tiles) continue;                                                                       \
    UNROLL for (int i = 0; i < SLICE_WARPS / 4; i++)                                                   \
      copy_weights(PART_OF(stage, first_warp + i), start + tile, WEIGHT, group_channel + (first_warp + i) * 32, channels); \
    copy_inputs(stage, start + tile, x, inputs, first_row, rows);                                      \
    mark_full_once_copied(tile % STAGES);                                                              \
  }
  AS_FILLERS(FILL_RING);

  const uint slice = SLICES > 1 ? warp_uniform(ITEM / SLICE_ITEMS) : 0, warp = SLICES > 1 ? ITEM / 32 % SLICE_WARPS : ITEM / 32;
  const int warp_channel = group_channel + warp * 32, channel = min(warp_channel + lane / 4 * 4, channels - 4);
  TAKE_WEIGHT_OF(warp_channel)
  const float4 factor = *(global const float4*)(coefficient + channel);
  float sums[2][ROWS / 2];
  UNROLL for (int i = 0; i < ROWS / 2; i++) sums[0][i] = sums[1][i] = 0;

  _Pragma("unroll 1") for (uint tile = slice; tile < tiles; tile += SLICES) {
    local const uint4 *stage = ring + tile % STAGES * STAGE, *own = PART_OF(stage, warp);
    await_full(tile % STAGES, tile / STAGES);
    Block block;
    // Starting two steps at once was the quickest way for the warpgroups to take turns at the tensor cores.
    UNROLL for (int first = 0; first < 4; first += 2) {
      uint4 a[4];
      UNROLL for (int step = 0; step < 2; step++) {
        const int k = (first + step) * 2 * HALF_STEP;
        if (k % SPAN == 0)
          block = block_of(staged_block_bits(own, k / SPAN), SYMMETRIC ? 0 : staged_block_bits(own, SPANS + k / SPAN), factor, levels);
        const uint4 low = staged_registers(own, k, block), high = staged_registers(own, k + HALF_STEP, block);
        const uint4 operands[2] = OPERANDS_OF(low, high);
        a[2 * step] = operands[0], a[2 * step + 1] = operands[1];
      }
      hand_over(a, 4);
      UNROLL for (int n = 0; n < 4; n++) start_wide_product(sums[n % 2], a[n], stage, first + n / 2);
      if (RUNS_AHEAD) await_earlier_wide_products();
      if (RUNS_AHEAD && first == 0 && tile > 0) mark_empty((tile - 1) % STAGES);
    }
    if (RUNS_AHEAD) continue;
    await_wide_products(sums);
    mark_empty(tile % STAGES);
  }
  if (RUNS_AHEAD) {
    await_wide_products(sums);
    mark_empty((tiles - 1) % STAGES);
  }

#if SLICES > 1
  // The later slices hand their sums to the first, through the ring.
#define HANDED(from, i) ((local float2*)ring)[(((from) - 1) * (ROWS / 2) + (i)) * SLICE_ITEMS + ITEM % SLICE_ITEMS]
  await_slices();
  UNROLL for (int i = 0; i < ROWS / 2; i++)
    if (slice) HANDED(slice, i) = (float2)(sums[0][i], sums[1][i]);
  await_slices();
  if (slice) return;
  UNROLL for (int from = 1; from < SLICES; from++)
    UNROLL for (int i = 0; i < ROWS / 2; i++) sums[0][i] += HANDED(from, i).x, sums[1][i] += HANDED(from, i).y;
#endif

  // Only the stores are conditional, so that the loads of the epilogue's operands need not wait for each other.
  if (warp_channel + lane / 4 * 4 >= channels) return;
  const float4 own_bias = is_partial ? 0 : *(global const float4*)(bias + channel);
#define ROW(i) (first_row + (i) / 2 * 8 + lane % 4 * 2 + (i) % 2)
  const int skipped = is_partial ? first_channel : 0;
#define AT(i) (((size_t)split * rows + min(ROW(i), rows - 1)) * (channels - skipped) + channel - skipped)
  UNROLL for (int first = 0; first < ROWS / 4; first += 8) {
    float4 values[8];
    UNROLL for (int i = first; i < first + 8 && i < ROWS / 4; i++) {
      const int from = i / 2 * 4 + i % 2;
      const float4 sum = (float4)(sums[0][from], sums[0][from + 2], sums[1][from], sums[1][from + 2]);
      values[i % 8] = is_partial ? sum : run_epilogue(OUTPUT, sum + own_bias, AT(i), channel, true);
      compute_now(values[i % 8]);
    }
    UNROLL for (int i = first; i < first + 8 && i < ROWS / 4; i++)
      if (ROW(i) < rows && is_partial)
        *(global float4*)((global float*)y + AT(i)) = values[i % 8];
      else if (ROW(i) < rows)
        store_rounded(y + AT(i), values[i % 8]);
  }
}
