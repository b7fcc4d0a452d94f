// How a warp of staged_gemv.cl copies a chunk of its tiles to local memory, and reads weights and inputs there.
//
// Of a warp's items, the four with one `lane / 4` hold two channels of a tile, and each takes a *share* of a span.
// Sizes are in *units* of 16 bytes. Copies start on a line of 8 units, since others become several requests each.

#define WARPS (GROUPS * SLICES)
#define ITEMS (WARPS * 32)
#define ITEM ((uint)get_local_id(0))
#define LANE (ITEM % 32)
#define SPANS (CHUNK / SPAN)
#define SPLIT_SPANS (SPLIT_CHUNKS * SPANS)
#define SHARE (SPAN / 4)
#define SHARE_WORDS (SHARE / PER_WORD)

// A tile's codes in a stage, one block's scales, and all its scales and offsets.
#define CODE_UNITS (CHUNK * BITS / 8)
#define SCALE_UNITS (HALF_SCALES ? 2 : 4)
#define BLOCK_UNITS (SPANS * (SYMMETRIC ? 1 : 2) * SCALE_UNITS)
#define TILE_UNITS (CEIL_DIV(CODE_UNITS + BLOCK_UNITS, 8) * 8)
// The units of a stored word are moved by this xor, so that the shares of a span lie in different banks.
#define SWIZZLE(word) (GROUP_WORDS > 1 ? 0 : SHARE_WORDS == 1 ? (word) & 2 : (word) / SHARE_WORDS % 4 * 2)

// The inputs as they lie in memory. Rows of short shares are padded, which puts neighbours in different banks.
#define SHARE_UNITS (SHARE * (IO_TYPE ? 2 : 4) / 16)
#define ROW_UNITS (SPLIT_SPANS * 4 * SHARE_UNITS | (SHARE_UNITS == 1 ? 4 : 0))
#define SHARE_AT(inputs, span, row) ((inputs) + (row) * ROW_UNITS + ((span) * 4 + LANE % 4) * SHARE_UNITS)

// A warp's sums of one row, with padding that puts the rows in different banks.
#define SUM_PITCH (TILES * 4 + 1)

// Stored scales fill float16's range. Counting codes in this step keeps sums from overflowing before the result does.
#define CODE_STEP (OPERAND_TYPE == 1 && IO_TYPE == 1 ? 1.0f : 0x1p-28f)

#if SHARE < PER_WORD || RING_UNITS < STAGES * TILES * TILE_UNITS || RING_UNITS < ROWS * SUM_PITCH
#error "A share is whole words, and a ring holds its stages and at last its warp's sums"
#endif

INLINE void copy_chunk(local uint4* stage, uint chunk, WEIGHT_PARAMETERS, uint first_tile, uint last_tile) {
  UNROLL for (int tile = 0; tile < TILES; tile++) {
    global const uint4* from = codes + (size_t)min(first_tile + tile, last_tile) * words * 4 + chunk * CODE_UNITS;
    UNROLL for (uint i = 0; i < CODE_UNITS; i += 32)
      if (i + 32 <= CODE_UNITS || i + LANE < CODE_UNITS)
        start_copy(stage + tile * TILE_UNITS + i + (LANE ^ SWIZZLE((i + LANE) / 4)), from + i + LANE);
  }
  UNROLL for (uint i = 0; i < TILES * BLOCK_UNITS; i += 32) {
    const uint tile = (i + LANE) / BLOCK_UNITS, unit = (i + LANE) % BLOCK_UNITS, which = unit / SCALE_UNITS;
    const uint block = (chunk * SPANS + which % SPANS) / (BLOCK_SIZE / SPAN);
    const size_t from = ((size_t)min(first_tile + tile, last_tile) * blocks + block) * SCALE_UNITS + unit % SCALE_UNITS;
    if (i + 32 <= TILES * BLOCK_UNITS || tile < TILES)
      start_copy(stage + tile * TILE_UNITS + CODE_UNITS + unit, (global const uint4*)(which < SPANS ? scale : offset) + from);
  }
}

// A word of the item's two channels, at the constant `place` from the group that starts at the stored word `first`.
INLINE uint2 staged_word(local const uint4* own, uint first, int place) {
#define OF_STAGE(index) ((local const uint2*)own)[(first + GROUP_START(place) + (index)) * 8 + LANE / 4 ^ 2 * SWIZZLE(LANE % 4 * SHARE_WORDS)]
  RETURN_WORD(uint2, OF_STAGE, PLACE_OF(place))
}

// Joining needs a word's place as a constant, so items that share a group choose among the places that they may have.
INLINE uint2 word_of_share(local const uint4* own, int word) {
  const uint first = LANE % 4 * SHARE_WORDS, stored = GROUP_START(first);
  uint2 fields = staged_word(own, stored, word);
  UNROLL for (int place = SHARE_WORDS; place < GROUP_WORDS; place += SHARE_WORDS) {
    const uint2 other = staged_word(own, stored, place + word);
    fields = PLACE_OF(first) == place ? other : fields;
  }
  return fields;
}

// The scales or offsets of the item's two channels.
INLINE float2 staged_block(local const uint4* own, int which) {
  local const uint4* bits = own + CODE_UNITS + which * SCALE_UNITS;
  return HALF_SCALES ? from_halves((uint2)(((local const uint*)bits)[LANE / 4], 0)).xy : ((local const float2*)bits)[LANE / 4];
}

INLINE float input_at(const uint4* loaded, int at) {
  if (IO_TYPE == 0) return as_float(word_at(loaded, at));
  const uint2 pair = (uint2)(word_at(loaded, at / 2), 0);
  return lane_of(IO_TYPE == 1 ? from_halves(pair) : from_bfloats(pair), at % 2);
}

// The bits of the power of two below the largest input of a span, of which `loaded` is the item's share. The floor
// keeps a step that is derived from it from underflowing.
INLINE uint largest_power(EXCHANGE_PARAMETER const uint4* loaded) {
  float largest = 0x1p-101f;
  UNROLL for (int i = 0; i < SHARE; i++) largest = fmax(largest, fabs(input_at(loaded, i)));
  UNROLL for (int flipped = 1; flipped < 4; flipped *= 2) largest = fmax(largest, of_lane(largest, flipped));
  return as_uint(largest) & 0x7F800000;
}

// The factor that makes 2^exponent of that power.
INLINE float inverse_of(uint power, uint exponent) { return as_float(((2 * 127 + exponent) << 23) - power); }
