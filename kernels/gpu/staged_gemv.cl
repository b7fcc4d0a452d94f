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
//          RING_UNITS       the size of that ring, in units of 16 bytes
//          COMPUTE_X        optional: a prologue that makes x, as mnnjax/_ops/gpu/prologue.py describes
//          BLOCK_SIZE, HALF_SCALES, SYMMETRIC   the arguments of those names, as constants

#define WARPS (GROUPS * SLICES)
#define ITEMS (WARPS * 32)
#define ITEM ((uint)get_local_id(0))
#define LANE (ITEM % 32)
#define PARTS (IO_TYPE ? 1 : 2)
#define COLUMNS (ROWS * PARTS)
#define COLUMN_TILES CEIL_DIV(COLUMNS, 8)
#define SPANS (CHUNK / SPAN)
#define SHARE (SPAN / 4)
#define SHARE_WORDS (SHARE / PER_WORD)
#define WORD_PAIRS (PER_WORD / 2)
#define NEEDS_SUMS (!SYMMETRIC || RAISE != 0)
#ifndef COMPUTE_X
#define X_SOURCE_UNITS 0
#endif

// In units of 16 bytes: a tile's codes in a stage, one block's scales, all its scales and offsets, and the inputs.
#define CODE_UNITS (CHUNK * BITS / 8)
#define SCALE_UNITS (HALF_SCALES ? 2 : 4)
#define BLOCK_UNITS (SPANS * (SYMMETRIC ? 1 : 2) * SCALE_UNITS)
#define TILE_UNITS (CODE_UNITS + BLOCK_UNITS)
#define X_UNITS (SPLIT_CHUNKS * CHUNK / 8 * COLUMNS)
#define X_UNIT(span, eighth, column, share) ((((span) * (SHARE / 8) + (eighth)) * COLUMNS + (column)) * 4 + (share))
#define SUM_UNITS ((SPLIT_CHUNKS * SPANS * COLUMNS / 32 + 1) * 8)
// Before it is staged, a share lies in the same units, in the order that it has in memory.
#define SHARE_UNITS (SHARE * PARTS / 8)
#define RAW_UNIT(span, row, share, unit) X_UNIT(span, (unit) / PARTS, (row) * PARTS + (unit) % PARTS, share)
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

// Turns a share of one row, which lies in its own units as it does in memory, into its columns. The 8 shares of a
// warp's quads meet ones on the tensor cores, which gives their sums: `sums[part].xy` are those of two of the quads.
INLINE void stage_share(EXCHANGE_PARAMETER local uint4* staged, uint span, uint row, bool is_own, float4* sums) {
  uint4 loaded[SHARE_UNITS];
  UNROLL for (int i = 0; i < SHARE_UNITS; i++) loaded[i] = is_own ? staged[RAW_UNIT(span, row, LANE % 4, i)] : 0;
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
  UNROLL for (int part = 0; part < PARTS; part++) {
    sums[part] = 0;
    UNROLL for (int i = 0; i < SHARE / 2; i += 4) {
      const uint4 four = (uint4)(pairs[part][i], pairs[part][i + 1], pairs[part][i + 2], pairs[part][i + 3]);
      if (is_own) staged[X_UNIT(span, i / 4, row * PARTS + part, LANE % 4)] = four;
      if (NEEDS_SUMS) sums[part] = mma(CODE_STEPS, four.zw, mma(CODE_STEPS, four.xy, sums[part]));
    }
  }
}

kernel GROUP_OF(ITEMS) void staged_gemv(PARAMETERS) {
  LOCAL_MEMORY(memory, TABLE_UNITS + X_UNITS + SUM_UNITS + WARPS * RING_UNITS + X_SOURCE_UNITS + CEIL_DIV(ITEMS, 4));
  EXCHANGE(ITEMS)
  local uint4 *const table = memory, *const staged = table + TABLE_UNITS, *const rings = staged + X_UNITS + SUM_UNITS;
  local uint4 *const ring = rings + ITEM / 32 * RING_UNITS, *const sources = rings + WARPS * RING_UNITS;
  local float* const span_sums = (local float*)(staged + X_UNITS);  // [spans][COLUMNS]
  uint place = get_group_id(0);
  const uint group = ITEM / 32 / SLICES, slice = ITEM / 32 % SLICES, last_tile = (channels - 1) / TILE;
  const uint wanted_tile = (peel(&place, CEIL_DIV(channels, GROUPS * TILES * TILE)) * GROUPS + group) * TILES;
  const uint first_tile = min(wanted_tile, last_tile), split = SPLIT_CHUNKS < CHUNKS ? place : 0;
  const uint start = split * SPLIT_CHUNKS, chunks = CHUNKS % SPLIT_CHUNKS ? min(CHUNKS - start, (uint)SPLIT_CHUNKS) : SPLIT_CHUNKS;

  // All else is asked for before the codes, or it would queue behind them.
#ifdef COMPUTE_X
#define COPY_SOURCE(type, name, first, units)                                                           \
  local const type* const name = (local const type*)(sources + first);                                  \
  for (uint i = ITEM; i < units; i += ITEMS) start_copy(sources + first + i, (global const uint4*)name##_global + i);
  FOR_EACH_SOURCE_OF_X(COPY_SOURCE)
#else
  for (uint i = ITEM; i < chunks * SPANS * ROWS * 4 * SHARE_UNITS; i += ITEMS) {
    const uint unit = i % (4 * SHARE_UNITS), row = i / (4 * SHARE_UNITS) % ROWS, span = i / (4 * SHARE_UNITS * ROWS);
    global const io* from = x + (size_t)row * (CHUNKS * CHUNK) + (start * SPANS + span) * SPAN;
    start_copy(staged + RAW_UNIT(span, row, unit / SHARE_UNITS, unit % SHARE_UNITS), (global const uint4*)from + unit);
  }
#endif
  end_copy_group();
  TAKE_WEIGHT_OF(first_tile * TILE)
  // The items that will finish the first rows bring what they then read into the cache.
  const uint own_quad = slice * 32 + LANE, own_channel = min(first_tile * TILE + own_quad % (TILES * 4) * 4, (channels - 1u) & ~3);
  local uint* const unread = (local uint*)(sources + X_SOURCE_UNITS) + ITEM;
#define ASK_FOR_OPERAND(operand) touch(unread, operand + (own_quad / (TILES * 4) * channels + own_channel & ~1))
  if (own_quad < ROWS * TILES * 4) {
    touch(unread, coefficient + own_channel);
    if (!is_partial) touch(unread, bias + own_channel);
    if (!is_partial && WHOLE_QUADS) { FOR_EACH_PER_ELEMENT(ASK_FOR_OPERAND) }
  }
#define FILL(slot, chunk)                                                                                           \
  if ((chunk) < chunks) copy_chunk(ring + (slot) * (TILES * TILE_UNITS), start + (chunk), WEIGHT, first_tile, last_tile); \
  end_copy_group();
  _Pragma("unroll 1") for (uint slot = 0; slot < EARLY; slot++) { FILL(slot, slot * SLICES + slice) }
  make_table(table);
  await_copy_groups(EARLY);
  barrier(CLK_LOCAL_MEM_FENCE);
  _Pragma("unroll 1") for (uint slot = EARLY; slot < STAGES; slot++) { FILL(slot, slot * SLICES + slice) }

#ifdef COMPUTE_X
#define INPUT_OF(at) ((uint)(at) % (CHUNKS * CHUNK))
#define UNIT_OF(at) RAW_UNIT(INPUT_OF(at) / SPAN, ROWS > 1 ? (uint)(at) / (CHUNKS * CHUNK) : 0, (uint)(at) / SHARE % 4, (uint)(at) % SHARE * PARTS / 8)
#define KEEP(at, value) ((local io*)(staged + UNIT_OF(at)))[(uint)(at) % (8 / PARTS)] = io_bits(value);
  COMPUTE_X
  barrier(CLK_LOCAL_MEM_FENCE);
#endif
  _Pragma("unroll 2") for (uint first = 0; first < SPLIT_CHUNKS * SPANS * ROWS; first += WARPS * 8) {
    const uint own = first + ITEM / 4, summed = first + ITEM / 32 * 8 + LANE % 4 * 2;  // Each counts spans and rows.
    float4 sums[PARTS];
    stage_share(EXCHANGE_ARGUMENT staged, own / ROWS, own % ROWS, own < chunks * SPANS * ROWS, sums);
    UNROLL for (int i = 0; i < 2 * PARTS; i++)
      if (NEEDS_SUMS && LANE < 4 && summed + i / PARTS < chunks * SPANS * ROWS)
        span_sums[summed * PARTS + i] = i / PARTS ? sums[i % PARTS].y : sums[i % PARTS].x;
  }
  barrier(CLK_LOCAL_MEM_FENCE);

  // A sum's components are two neighbouring columns of the first channel, and then of the second.
  float4 sums[TILES][COLUMN_TILES];
  UNROLL for (int i = 0; i < TILES * COLUMN_TILES; i++) sums[i / COLUMN_TILES][i % COLUMN_TILES] = 0;
  _Pragma("unroll 1") for (uint chunk = slice, slot = 0; chunk < chunks; chunk += SLICES, slot = slot + 1 == STAGES ? 0 : slot + 1) {
    await_copy_groups(STAGES - 1);
    UNROLL for (int span = 0; span < SPANS; span++) {
      uint4 b[COLUMN_TILES][SHARE / 8];
      float2 x_sums[COLUMN_TILES];
      UNROLL for (int c = 0; c < COLUMN_TILES; c++) {
        // Columns past the last repeat it.
        UNROLL for (int i = 0; i < SHARE / 8; i++)
          b[c][i] = (staged + X_UNIT(chunk * SPANS, 0, min(c * 8 + LANE / 4, COLUMNS - 1u), LANE % 4))[X_UNIT(span, i, 0, 0)];
        local const float* own = span_sums + chunk * (SPANS * COLUMNS) + min(c * 8 + LANE % 4 * 2, (COLUMNS - 1u) & ~1) + span * COLUMNS;
        x_sums[c] = !NEEDS_SUMS ? 0 : COLUMNS % 2 ? (float2)(own[0], own[COLUMNS > 1]) : *(local const float2*)own;
      }
      UNROLL for (int tile = 0; tile < TILES; tile++) {
        local const uint4* own = ring + slot * (TILES * TILE_UNITS) + tile * TILE_UNITS;
        float4 products[COLUMN_TILES];
        UNROLL for (int c = 0; c < COLUMN_TILES; c++) products[c] = RAISE != 0 ? -RAISE * x_sums[c].xyxy : 0;
        UNROLL for (int step = 0; step < SHARE / 4; step++) {
          const uint2 fields = word_of_share(own + span * (SPAN * BITS / 8), 2 * step / WORD_PAIRS);
          UNROLL for (int part = 0; part < CODE_PARTS; part++) {
#define PAIR(word, pair) pair_of_codes(word, (2 * step + pair) % WORD_PAIRS, table, part)
            const uint4 a = (uint4)(PAIR(fields.x, 0), PAIR(fields.y, 0), PAIR(fields.x, 1), PAIR(fields.y, 1));
            UNROLL for (int c = 0; c < COLUMN_TILES; c++)
              products[c] = mma(a, step % 2 ? b[c][step / 2].zw : b[c][step / 2].xy, products[c]);
          }
        }
        const float2 scales = staged_block(own, span), offsets = SYMMETRIC ? 0 : staged_block(own, SPANS + span);
        UNROLL for (int c = 0; c < COLUMN_TILES; c++) {
          sums[tile][c] += scales.xxyy * products[c];
          if (!SYMMETRIC) sums[tile][c] += offsets.xxyy * x_sums[c].xyxy;
        }
      }
    }
    await_warp();
    FILL(slot, chunk + STAGES * SLICES)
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
  for (uint quad = own_quad; quad < ROWS * TILES * 4; quad += SLICES * 32) {
    float4 sum = 0;
    UNROLL for (int other = 0; other < SLICES; other++) sum += as_float4(rings[(group * SLICES + other) * RING_UNITS + quad]);
    const float4 factor = *(global const float4*)(coefficient + own_channel) * (1 / CODE_STEP);
    emit4(OUTPUT, split, quad / (TILES * 4), wanted_tile * TILE + quad % (TILES * 4) * 4, 0, channels, sum * factor);
  }
}
