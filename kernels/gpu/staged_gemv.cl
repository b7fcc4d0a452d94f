// The quantized product of few rows on tensor cores, where the time is that of reading the codes.
//
// A work-group stages its inputs once in local memory, in the order in which masks cut codes from a word. Each warp
// streams its own tiles through a ring, a *chunk* of inputs at a time. The tensor cores multiply the exact codes, as
// the 16-row operand. The sum of each *span* is then scaled, and the offset times the span's sum of inputs is added.
// The arithmetic is that of staged_bytes.h or staged_halves.h.
//
// Grid     blocks of GROUPS * TILES tiles, then splits of SPLIT_CHUNKS chunks
// Defines  ROWS, CHUNKS     all that the product has
//          GROUPS, SLICES   warps with other channels, and warps with other chunks of the same channels
//          TILES            of a warp: 1 or 2
//          CHUNK, SPAN      the inputs of a stage, and 32 or 64 that surely share a block
//          STAGES           in a warp's ring
//          RING_UNITS       the size of that ring, in units of 16 bytes
//          COMPUTE_X        optional: a prologue that makes x, as mnnjax/_ops/gpu/prologue.py describes
//          COMPUTE_GATE     optional, likewise: it combines the two halves of the channels, and only that is written.
//                           Each even group then has tiles of the first half, and the next group those of the second
//          BLOCK_SIZE, HALF_SCALES, SYMMETRIC   the arguments of those names, as constants

#ifndef COMPUTE_X
#define X_SOURCE_UNITS 0
#endif
#ifdef COMPUTE_GATE
#define HALVES 2
#else
#define HALVES 1
#endif

kernel GROUP_OF(ITEMS) void staged_gemv(PARAMETERS) {
  LOCAL_MEMORY(memory, WARPS * RING_UNITS + X_SOURCE_UNITS + ROWS * ROW_UNITS + STAGED_UNITS + ITEMS / 4);
  EXCHANGE(ITEMS)
  local uint4 *const ring = memory + ITEM / 32 * RING_UNITS, *const sources = memory + WARPS * RING_UNITS;
  local uint4 *const rows_of_x = sources + X_SOURCE_UNITS, *const staged = rows_of_x + ROWS * ROW_UNITS;
  uint place = get_group_id(0);
  const uint group = ITEM / 32 / SLICES, slice = ITEM / 32 % SLICES, last_tile = (channels - 1) / TILE;
  const uint wanted_tile = (peel(&place, CEIL_DIV(channels, GROUPS * TILES * TILE)) * GROUPS + group) / HALVES * TILES;
  const uint first_tile = min(wanted_tile + group % HALVES * (channels / TILE / 2), last_tile), split = SPLIT_CHUNKS < CHUNKS ? place : 0;
  const uint start = split * SPLIT_CHUNKS, chunks = CHUNKS % SPLIT_CHUNKS ? min(CHUNKS - start, (uint)SPLIT_CHUNKS) : SPLIT_CHUNKS;

  // All else is asked for before the codes, or it would queue behind them.
#ifdef COMPUTE_X
#define COPY_SOURCE(type, name, first, units)                          \
  local const type* const name = (local const type*)(sources + first); \
  for (uint i = ITEM; i < units; i += ITEMS) start_copy(sources + first + i, (global const uint4*)name##_global + i);
  FOR_EACH_SOURCE_OF_X(COPY_SOURCE)
#else
  // Every group reads the same lines, so each starts at another row.
#define CHUNK_UNITS (SPANS * 4 * SHARE_UNITS)
  for (uint i = ITEM; i < ROWS * SPLIT_CHUNKS * CHUNK_UNITS; i += ITEMS) {
    const uint row = (i / (SPLIT_CHUNKS * CHUNK_UNITS) + (uint)get_group_id(0)) % ROWS, unit = i % (SPLIT_CHUNKS * CHUNK_UNITS);
    if (unit < chunks * CHUNK_UNITS)
      start_copy(rows_of_x + row * ROW_UNITS + unit, (global const uint4*)x + (row * CHUNKS + start) * CHUNK_UNITS + unit);
  }
#endif
  end_copy_group();
  TAKE_WEIGHT_OF(first_tile * TILE)
  // The items that will finish the first rows bring what they then read into the cache.
  const uint own_quad = slice * 32 + LANE, own_channel = min(first_tile * TILE + own_quad % (TILES * 4) * 4, (channels - 1u) & ~3);
  local uint* const unread = (local uint*)(staged + STAGED_UNITS) + ITEM;
#define TOUCH_OPERAND(operand) touch(unread, operand + own_quad / (TILES * 4) * channels + own_channel)
  if (own_quad < ROWS * TILES * 4) {
    touch(unread, coefficient + own_channel);
    if (!is_partial) touch(unread, bias + own_channel);
    if (!is_partial && WHOLE_QUADS) { FOR_EACH_PER_ELEMENT(TOUCH_OPERAND) }
  }
#define FILL(slot, chunk)                                                                                                 \
  if ((chunk) < chunks) copy_chunk(ring + (slot) * (TILES * TILE_UNITS), start + (chunk), WEIGHT, first_tile, last_tile); \
  end_copy_group();
  FILL(0, slice)
  make_table(staged);
  await_copy_groups(1);
  barrier(CLK_LOCAL_MEM_FENCE);
  _Pragma("unroll 1") for (uint slot = 1; slot < STAGES; slot++) { FILL(slot, slot * SLICES + slice) }

#ifdef COMPUTE_X
#define KEEP(at, value) \
  ((local io*)(rows_of_x + (ROWS > 1 ? (uint)(at) / (CHUNKS * CHUNK) * (ROW_UNITS - SPLIT_SPANS * 4 * SHARE_UNITS) : 0)))[at] = io_bits(value);
  COMPUTE_X
  barrier(CLK_LOCAL_MEM_FENCE);
#endif
  stage_inputs(EXCHANGE_ARGUMENT rows_of_x, staged, chunks * SPANS);
  barrier(CLK_LOCAL_MEM_FENCE);

  TileSums sums[TILES] = {0};
  _Pragma("unroll 1") for (uint chunk = slice, slot = 0; chunk < chunks; chunk += SLICES, slot = slot + 1 == STAGES ? 0 : slot + 1) {
    await_copy_groups(STAGES - 1);
    UNROLL for (int span = 0; span < SPANS; span++) {
      SpanInputs span_inputs;
      read_span(&span_inputs, rows_of_x, staged, chunk * SPANS, span);
      UNROLL for (int tile = 0; tile < TILES; tile++) {
        local const uint4* own = ring + slot * (TILES * TILE_UNITS) + tile * TILE_UNITS;
        const float2 scales = staged_block(own, span), offsets = SYMMETRIC ? 0 : staged_block(own, SPANS + span);
        add_span(EXCHANGE_ARGUMENT sums + tile, &span_inputs, own + span * (SPAN * BITS / 8), scales, offsets, staged);
      }
    }
    await_warp();
    FILL(slot, chunk + STAGES * SLICES)
  }

  // Each warp leaves its sums in its own ring, row by row.
  UNROLL for (int tile = 0; tile < TILES; tile++) leave_sums(EXCHANGE_ARGUMENT (local float2*)ring + tile * 8 + LANE / 4, sums + tile);
  barrier(CLK_LOCAL_MEM_FENCE);
#define FOR_EACH_OWN_QUAD for (uint quad = own_quad; quad < ROWS * TILES * 4; quad += SLICES * 32)
#define SUM_OF(warp) ((local float4*)memory)[(group * SLICES + (warp)) * RING_UNITS + quad + quad / (TILES * 4)]
  const uint channel = wanted_tile * TILE + own_quad % (TILES * 4) * 4;
  FOR_EACH_OWN_QUAD {
    float4 sum = 0;
    UNROLL for (int warp = 0; warp < SLICES; warp++) sum += SUM_OF(warp);
    sum *= *(global const float4*)(coefficient + own_channel) * (1 / CODE_STEP);
    if (HALVES == 1) emit4(OUTPUT, split, quad / (TILES * 4), channel, 0, channels, sum);
    if (HALVES == 2) SUM_OF(0) = run_epilogue(OUTPUT, sum + *(global const float4*)(bias + own_channel), 0, own_channel, true);
  }
#ifdef COMPUTE_GATE
  barrier(CLK_LOCAL_MEM_FENCE);
  if (group % 2 || channel >= channels / 2) return;
  FOR_EACH_OWN_QUAD {
    float gated[4];
    UNROLL for (int i = 0; i < 4; i++) {
      const float first_half = lane_of(SUM_OF(0), i), second_half = lane_of(SUM_OF(SLICES), i);
      COMPUTE_GATE
      gated[i] = gate;
    }
    store4(y + quad / (TILES * 4) * (channels / 2) + channel, (float4)(gated[0], gated[1], gated[2], gated[3]));
  }
#endif
}
