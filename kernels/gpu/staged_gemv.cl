// The quantized product of few rows on tensor cores, where the time is that of reading the codes.
//
// A work-group stages its inputs once in local memory, in the order in which masks cut pairs of codes from a word.
// Each warp streams its own tiles through a ring, a *chunk* of inputs at a time. The tensor cores multiply the
// codes, as the 16-row operand, by the staged *columns*. The float32 sum of each span is then scaled, and the offset
// times the span's sum of inputs is added. A float32 row is two columns of bfloat16, which keep 16 of its bits.
//
// Of a warp's items, the four with one `lane / 4` hold two channels of a tile, and each takes a *share* of a span.
//
// Grid     blocks of GROUPS * TILES tiles, then splits of SPLIT_CHUNKS chunks
// Defines  ROWS, CHUNKS     all that the product has
//          GROUPS, SLICES   warps with other channels, and warps with other chunks of the same channels
//          TILES            of a warp: 1, 2 or 4
//          CHUNK, SPAN      the inputs of a stage, and 32 or 64 that surely share a block
//          STAGES           in a warp's ring
//          RING_UNITS, LOCAL_UNITS   the size of that ring and of all local memory, in units of 16 bytes
//          COMPUTE_X        optional: a prologue that makes x, as mnnjax/_ops/gpu/prologue.py describes
//          BLOCK_SIZE, HALF_SCALES, SYMMETRIC   the arguments of those names, as constants

#define ITEMS (GROUPS * SLICES * 32)
#define ITEM ((uint)get_local_id(0))
#define LANE (ITEM % 32)
#define PARTS (IO_TYPE ? 1 : 2)
#define COLUMNS (ROWS * PARTS)
#define COLUMN_TILES CEIL_DIV(COLUMNS, 8)
#define SPANS (CHUNK / SPAN)
#define TURNS CEIL_DIV(SPLIT_CHUNKS, SLICES)
#define SHARE (SPAN / 4)
#define SHARE_WORDS (SHARE / PER_WORD)
#define WORD_PAIRS (PER_WORD / 2)

// In units of 16 bytes: a tile's codes in a stage, one block's scales, all its scales and offsets, and the inputs.
#define CODE_UNITS (CHUNK * BITS / 8)
#define SCALE_UNITS (HALF_SCALES ? 2 : 4)
#define BLOCK_UNITS (SPANS * (SYMMETRIC ? 1 : 2) * SCALE_UNITS)
#define TILE_UNITS (CODE_UNITS + BLOCK_UNITS)
#define X_UNITS (SPLIT_CHUNKS * CHUNK / 8 * COLUMNS)
#define X_UNIT(span, eighth, column, share) ((((span) * (SHARE / 8) + (eighth)) * COLUMNS + (column)) * 4 + (share))
// The units of a stored word are moved by this xor, so that the shares of a span lie in different banks.
#define SWIZZLE(word) (GROUP_WORDS > 1 ? 0 : SHARE_WORDS == 1 ? (word) & 2 : (word) / SHARE_WORDS % 4 * 2)

#if SHARE < PER_WORD || RING_UNITS < STAGES * TILES * TILE_UNITS || RING_UNITS < ROWS * TILES * 4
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
INLINE uint2 word_of_share(local const uint4* own, int span, int word) {
  const uint first = LANE % 4 * SHARE_WORDS, stored = span * (SPAN * BITS / 32) + GROUP_START(first);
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

// Stages one share from its inputs as they lie in memory.
INLINE void stage_share(local uint4* staged, const uint4* loaded, uint span, uint row, uint share) {
  uint pairs[PARTS][SHARE / 2];
  UNROLL for (int i = 0; i < SHARE / 2; i++) {
    const int first = FIRST_OF_PAIR(i), second = SECOND_OF_PAIR(i);
#if IO_TYPE
    const uint2 zipped = zip_halves(word_at(loaded, first / 2), word_at(loaded, second / 2));
    pairs[0][i] = second == first + 1 ? word_at(loaded, i) : first % 2 ? zipped.y : zipped.x;
#else
    const uint2 parts = split_pair(as_float(word_at(loaded, first)), as_float(word_at(loaded, second)));
    pairs[0][i] = parts.x, pairs[1][i] = parts.y;
#endif
  }
  UNROLL for (int part = 0; part < PARTS; part++)
    UNROLL for (int i = 0; i < SHARE / 2; i += 4)
      staged[X_UNIT(span, i / 4, row * PARTS + part, share)] =
          (uint4)(pairs[part][i], pairs[part][i + 1], pairs[part][i + 2], pairs[part][i + 3]);
}

kernel GROUP_OF(ITEMS) void staged_gemv(PARAMETERS) {
  LOCAL_MEMORY(memory, LOCAL_UNITS);
  EXCHANGE(ITEMS)
  local uint4 *const table = memory, *const staged = table + TABLE_UNITS, *const rings = staged + X_UNITS;
  local uint4* const ring = rings + ITEM / 32 * RING_UNITS;
  uint place = get_group_id(0);
  const uint group = ITEM / 32 / SLICES, slice = ITEM / 32 % SLICES, last_tile = (channels - 1) / TILE;
  const uint wanted_tile = (peel(&place, CEIL_DIV(channels, GROUPS * TILES * TILE)) * GROUPS + group) * TILES;
  const uint first_tile = min(wanted_tile, last_tile), split = SPLIT_CHUNKS < CHUNKS ? place : 0;
  const uint start = split * SPLIT_CHUNKS, chunks = min(CHUNKS - start, (uint)SPLIT_CHUNKS);
  TAKE_WEIGHT_OF(first_tile * TILE)

  // All that is small is asked for first, or it would queue behind the codes.
#ifdef COMPUTE_X
#define ASK_FOR(pointer, bytes) for (uint at = ITEM * 128; at < bytes; at += ITEMS * 128) prefetch_line((global const char*)pointer + at);
  FOR_EACH_SOURCE_OF_X(ASK_FOR)
#endif
  float2 factors[TILES];
  UNROLL for (int tile = 0; tile < TILES; tile++)
    factors[tile] = ((global const float2*)coefficient)[min(first_tile + tile, last_tile) * 8 + LANE / 4];
  const uint own_quad = min(first_tile * TILE + LANE % (TILES * 4) * 4, (uint)channels - 1);
#define ASK_FOR_OPERAND(operand) prefetch_line(operand + min(ITEM % (SLICES * 32) / (TILES * 4), ROWS - 1u) * channels + own_quad)
  if (!is_partial) {
    prefetch_line(bias + own_quad);
    FOR_EACH_PER_ELEMENT(ASK_FOR_OPERAND)
  }

  // Warps that have no chunk left repeat the last, with a factor of zero.
#define CHUNK_OF(turn) min((turn) * SLICES + slice, chunks - 1)
#define FILL(slot, turn)                                                                                                 \
  if ((turn) < TURNS) copy_chunk(ring + (slot) * (TILES * TILE_UNITS), start + CHUNK_OF(turn), WEIGHT, first_tile, last_tile); \
  end_copy_group();
  UNROLL for (uint turn = 0; turn < EARLY; turn++) { FILL(turn, turn) }
  make_table(table);

#ifdef COMPUTE_X
  local io* const x = (local io*)(rings + ITEMS / 32 * RING_UNITS);
#define X_SPACE local
#define KEEP(at, value) x[at] = io_bits(value);
  COMPUTE_X
  barrier(CLK_LOCAL_MEM_FENCE);
#else
#define X_SPACE global
#endif
#define SHARES (SPLIT_CHUNKS * SPANS * ROWS * 4)
#define SHARE_LOADS (SHARE * PARTS / 8)
#define IN_FLIGHT (SHARES <= ITEMS ? 1 : SHARES <= 2 * ITEMS ? 2 : 4 / PARTS)
  _Pragma("unroll 1") for (uint first = ITEM; first < SHARES; first += IN_FLIGHT * ITEMS) {
    uint4 loaded[IN_FLIGHT][SHARE_LOADS];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const uint share = first + i * ITEMS, span = start * SPANS + min(share / (4 * ROWS), chunks * SPANS - 1);
      X_SPACE const io* from = x + (size_t)(share / 4 % ROWS) * (CHUNKS * CHUNK) + span * SPAN + share % 4 * SHARE;
      UNROLL for (int j = 0; j < SHARE_LOADS; j++) loaded[i][j] = ((X_SPACE const uint4*)from)[j];
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const uint share = first + i * ITEMS;
      if (SHARES % (IN_FLIGHT * ITEMS) == 0 || share < SHARES) stage_share(staged, loaded[i], share / (4 * ROWS), share / 4 % ROWS, share % 4);
    }
  }
  UNROLL for (uint turn = EARLY; turn < STAGES; turn++) { FILL(turn, turn) }
  barrier(CLK_LOCAL_MEM_FENCE);

  // A sum's components are two neighbouring columns of the first channel, and then of the second.
  float4 sums[TILES][COLUMN_TILES];
  UNROLL for (int tile = 0; tile < TILES; tile++) {
    factors[tile] *= 1 / CODE_STEP;
    UNROLL for (int c = 0; c < COLUMN_TILES; c++) sums[tile][c] = 0;
  }
  _Pragma("unroll 1") for (uint turn = 0, slot = 0; turn < TURNS; turn++, slot = slot + 1 == STAGES ? 0 : slot + 1) {
    if ((SPLIT_CHUNKS % SLICES || CHUNKS % SPLIT_CHUNKS) && turn * SLICES + slice >= chunks)
      UNROLL for (int tile = 0; tile < TILES; tile++) factors[tile] = 0;
    await_copy_groups(STAGES - 1);
    UNROLL for (int span = 0; span < SPANS; span++) {
      uint4 b[COLUMN_TILES][SHARE / 8];
      float4 x_sums[COLUMN_TILES];
      UNROLL for (int c = 0; c < COLUMN_TILES; c++) {
        x_sums[c] = 0;
        UNROLL for (int i = 0; i < SHARE / 8; i++) {
          b[c][i] = staged[X_UNIT(CHUNK_OF(turn) * SPANS + span, i, min(c * 8 + LANE / 4, COLUMNS - 1u), LANE % 4)];
          if (!SYMMETRIC || RAISE) x_sums[c] = mma(CODE_STEPS, b[c][i].zw, mma(CODE_STEPS, b[c][i].xy, x_sums[c]));
        }
      }
      UNROLL for (int tile = 0; tile < TILES; tile++) {
        local const uint4* own = ring + (slot * TILES + tile) * TILE_UNITS;
        float4 products[COLUMN_TILES];
        UNROLL for (int c = 0; c < COLUMN_TILES; c++) products[c] = 0;
        UNROLL for (int step = 0; step < SHARE / 4; step++) {
          const uint2 fields = word_of_share(own, span, 2 * step / WORD_PAIRS);
          UNROLL for (int part = 0; part < CODE_PARTS; part++) {
#define PAIR(word, pair) pair_of_codes(word, (2 * step + pair) % WORD_PAIRS, table, part)
            const uint4 a = (uint4)(PAIR(fields.x, 0), PAIR(fields.y, 0), PAIR(fields.x, 1), PAIR(fields.y, 1));
            UNROLL for (int c = 0; c < COLUMN_TILES; c++)
              products[c] = mma(a, step % 2 ? b[c][step / 2].zw : b[c][step / 2].xy, products[c]);
          }
        }
        const float2 scales = staged_block(own, span) * factors[tile];
        const float2 offsets = (SYMMETRIC ? 0 : staged_block(own, SPANS + span) * factors[tile]) - RAISE * scales;
        UNROLL for (int c = 0; c < COLUMN_TILES; c++) {
          sums[tile][c] += scales.xxyy * products[c];
          if (!SYMMETRIC || RAISE) sums[tile][c] += offsets.xxyy * x_sums[c].xyxy;
        }
      }
    }
    await_warp();
    FILL(slot, turn + STAGES)
  }

  // Each warp leaves its sums in its own ring, as float[ROWS][TILES * TILE].
  UNROLL for (int tile = 0; tile < TILES; tile++)
    UNROLL for (int c = 0; c < COLUMN_TILES; c++)
      UNROLL for (int i = 0; i < (COLUMNS > 1 ? 2 / PARTS : 1); i++) {
        const uint row = (c * 8 + LANE % 4 * 2 + i) / PARTS;
        const float2 even = sums[tile][c].xz, odd = sums[tile][c].yw;
        if (row < ROWS) ((local float2*)ring)[(row * TILES + tile) * 8 + LANE / 4] = PARTS == 2 ? even + odd : i ? odd : even;
      }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (uint quad = slice * 32 + LANE; quad < ROWS * TILES * 4; quad += SLICES * 32) {
    float4 sum = 0;
    UNROLL for (int other = 0; other < SLICES; other++) sum += as_float4(rings[(group * SLICES + other) * RING_UNITS + quad]);
    emit4(OUTPUT, split, quad / (TILES * 4), wanted_tile * TILE + quad % (TILES * 4) * 4, 0, channels, sum);
  }
}
