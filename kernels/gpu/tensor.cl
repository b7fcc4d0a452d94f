// The quantized product on tensor cores. They multiply exact codes, counted from their origin, by 16-bit
// inputs. The float32 sum of each *unit* of STEPS * 32 inputs is then scaled, and the origin's weight times the
// unit's sum of inputs is added.
//
// The codes are the 16-row operand. Of a warp's items, the four with one `lane / 4` hold the same four of 32
// channels, and each takes eight of a step's 32 inputs, in the pairs (0, 4), (1, 5), (2, 6) and (3, 7) that
// masks cut from a word. The resource's own order therefore needs no repacking.
//
// Defines  STEPS      a unit divides a block and the inputs
//          ROW_TILES  a warp takes 8 * ROW_TILES rows and 32 channels
//          UNITS      that a warp of tensor_gemv asks for at once
//          WARPS      in a work-group
//          STAGE      the size of what tensor_stages.cl writes for one unit
//          WARPGROUPS 1 for the products of compute capability 9.0
//          UNIT_IS_BLOCK            1 if they are the same size
//          HALF_SCALES, SYMMETRIC   the arguments of those names, as constants

#define ITEMS (WARPS * 32)
#define ONES (BFLOAT ? 0x3F803F80u : 0x3C003C00u)
#define CODE_STEPS (BFLOAT ? 0x37803780u : ONES)  // a pair of CODE_STEP

#define STEP_WORDS (PER_WORD == 4 ? 2 : 1)  // that hold an item's eight inputs

// Eight fields less their origin, as four pairs. A field set into the mantissa of 1024, or of 128 in bfloat16,
// adds itself to that number. One that lies four bits higher adds itself to 64, once divided by 16.
#define MINUS(number, shift) ((as_uint(origin) - as_uint(0x1p23f)) * (0x10001u << shift) + (number | 0x80008000u))
#define NUMBER (BFLOAT ? 0x3B003B00u : 0x64006400u)

INLINE uint low_pair(uint fields, float origin) {
  if (BITS < 8 || !BFLOAT) return pair_fma(mask_and_set(fields, CODE_MASK * 0x10001u, NUMBER), ONES, MINUS(NUMBER, 0));
  // The eighth bit lands in bfloat16's exponent, where it makes 256 of 128. Every sum on the way is exact.
  const uint low = pair_fma(mask_and_set(fields, 0x007F007F, NUMBER), ONES, (as_uint((0x1p23f - origin) * CODE_STEP) >> 16) * 0x10001u);
  return pair_fma(pair_fma(mask_and_set(fields, 0x00800080, NUMBER), ONES, 0xBB80BB80), ONES, low);
}

INLINE uint4 decode(uint first, uint second, float origin) {
#define LOW(fields) low_pair(fields, origin)
#if PER_WORD == 4
  const uint2 zipped = zip_halves(first, second);
  return (uint4)(LOW(zipped.x), LOW(zipped.x >> 8), LOW(zipped.y), LOW(zipped.y >> 8));
#elif PER_WORD == 16
  const uint half_word = first >> get_local_id(0) % 2 * 16, bytes = half_word & 0xFF | (half_word & 0xFF00) << 8;
  return (uint4)(LOW(bytes), LOW(bytes >> 2), LOW(bytes >> 4), LOW(bytes >> 6));
#elif BFLOAT || BITS == 3
  return (uint4)(LOW(first), LOW(first >> BITS), LOW(first >> 8), LOW(first >> 8 + BITS));
#else
#define HIGH(fields) pair_fma(mask_and_set(fields, 0x00F000F0, NUMBER), 0x2C002C00, MINUS(0x54005400, 4))
  return (uint4)(LOW(first), HIGH(first), LOW(first >> 8), HIGH(first >> 8));
#endif
}

// What an item reads of the weight for one unit. Nothing is converted yet, so that no instruction waits for
// these loads.
typedef struct {
  uint4 words[STEPS][STEP_WORDS], scale, offset;
} Fetched;

INLINE void fetch(Fetched* fetched, WEIGHT_PARAMETERS, int unit, int first_channel, int channels) {
  const int lane = get_local_id(0) % 32, block = UNIT_IS_BLOCK ? unit : (uint)unit * UNIT / (uint)block_size;
  const uint channel = min(first_channel + lane / 4 * 4, (channels - 1) & ~3);
  UNROLL for (int step = 0; step < STEPS; step++)
    UNROLL for (int i = 0; i < STEP_WORDS; i++)
      fetched->words[step][i] = load_codes(codes, words, (unit * STEPS + step) * (32 / PER_WORD) + lane % 4 * 8 / PER_WORD + i, channel);
  fetched->scale = load_block_bits(scale, HALF_SCALES, blocks, block, channel);
  fetched->offset = SYMMETRIC ? 0 : load_block_bits(offset, HALF_SCALES, blocks, block, channel);
}

INLINE float4 origins(const Fetched* fetched) {
  if (SYMMETRIC) return MIDDLE_ORIGIN;
  return origin_of(block_floats(fetched->scale, HALF_SCALES), block_floats(fetched->offset, HALF_SCALES));
}

// The 16-row operands of one step: a[i][half] holds channels 2i and 2i + 1 for 16 of the 32 inputs.
INLINE void decode_step(uint4 a[2][2], const Fetched* fetched, int step) {
  const uint4 first = fetched->words[step][0], second = fetched->words[step][STEP_WORDS - 1];
  const float4 origin = origins(fetched);
  const uint4 c0 = decode(first.x, second.x, origin.x), c1 = decode(first.y, second.y, origin.y);
  const uint4 c2 = decode(first.z, second.z, origin.z), c3 = decode(first.w, second.w, origin.w);
  a[0][0] = (uint4)(c0.x, c1.x, c0.y, c1.y), a[0][1] = (uint4)(c0.z, c1.z, c0.w, c1.w);
  a[1][0] = (uint4)(c2.x, c3.x, c2.y, c3.y), a[1][1] = (uint4)(c2.z, c3.z, c2.w, c3.w);
}

// d += a * b for one step, or d = a * b for a unit's first.
INLINE void multiply_step(EXCHANGE_PARAMETER float4 d[2][ROW_TILES], const Fetched* fetched, int step, const uint4* b) {
  uint4 a[2][2];
  decode_step(a, fetched, step);
  UNROLL for (int tile = 0; tile < ROW_TILES; tile++)
    UNROLL for (int i = 0; i < 2; i++) d[i][tile] = mma(a[i][0], b[tile].xy, step ? d[i][tile] : (float4)0);
  UNROLL for (int tile = 0; tile < ROW_TILES; tile++)
    UNROLL for (int i = 0; i < 2; i++) d[i][tile] = mma(a[i][1], b[tile].zw, d[i][tile]);
}

// sums[tile][i] is the item's four channels of row 8 * tile + 2 * (lane % 4) + i.
INLINE void add_offsets(float4 sums[ROW_TILES][2], const Fetched* fetched, float4 factor, const float2* x_sums) {
  const float4 offsets = factor * weight_at_origin(origins(fetched), block_floats(fetched->scale, HALF_SCALES),
                                                   block_floats(fetched->offset, HALF_SCALES));
  UNROLL for (int tile = 0; tile < (SYMMETRIC ? 0 : ROW_TILES); tile++) {
    sums[tile][0] += offsets * x_sums[tile].x;
    sums[tile][1] += offsets * x_sums[tile].y;
  }
}

INLINE void add_scaled(float4 sums[ROW_TILES][2], const Fetched* fetched, float4 factor, float4 d[2][ROW_TILES]) {
  const float4 scales = factor * block_floats(fetched->scale, HALF_SCALES);
  UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
    sums[tile][0] += scales * (float4)(d[0][tile].xz, d[1][tile].xz);
    sums[tile][1] += scales * (float4)(d[0][tile].yw, d[1][tile].yw);
  }
}

// Stored scales fill float16's range, so their sums would overflow long before the result does.
#define OWN_FACTOR (*(global const float4*)(coefficient + min(first_channel + lane / 4 * 4, (channels - 1) & ~3)) * (1 / CODE_STEP))
#define FOR_EACH_SUM UNROLL for (int tile = 0; tile < ROW_TILES; tile++) UNROLL for (int i = 0; i < 2; i++)

#ifdef KERNEL_tensor_gemv

// The warps of a group take turns at the units of the same rows and channels, and meet in local memory.
// Grid  row blocks, then channel blocks, then splits of `split_units` units
kernel GROUP_OF(ITEMS) void tensor_gemv(PARAMETERS) {
  local float4 warp_sums[WARPS][ROWS][9];
  EXCHANGE(ITEMS)
  const int item = get_local_id(0), lane = item % 32, warp = item / 32, units = inputs / UNIT;
  uint place = get_group_id(0);
  const int first_row = peel(&place, CEIL_DIV(rows, ROWS)) * ROWS, first_channel = peel(&place, CEIL_DIV(channels, 32)) * 32;
  const int split = place, start = split * split_units + warp * UNITS, stop = min(units, (split + 1) * split_units);
  TAKE_WEIGHT_OF(first_channel)
  const int out_channel = first_channel + item % 8 * 4;
  const float4 factor = OWN_FACTOR;
  float4 sums[ROW_TILES][2];
  FOR_EACH_SUM sums[tile][i] = 0;

  Fetched next[UNITS];
#define FETCH_UNITS(first) \
  UNROLL for (int i = 0; i < UNITS; i++) fetch(next + i, WEIGHT, min((first) + i, stop - 1), first_channel, channels);
  FETCH_UNITS(start)
  _Pragma("unroll 1") for (int first = start; first < stop; first += WARPS * UNITS) {
    uint4 input[UNITS][STEPS][ROW_TILES];
    UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
      global const io* row = x + (size_t)min(first_row + tile * 8 + lane / 4, rows - 1) * inputs + lane % 4 * 8;
      UNROLL for (int i = 0; i < UNITS; i++)
        UNROLL for (int step = 0; step < STEPS; step++)
          input[i][step][tile] = load_eight(row + min(first + i, stop - 1) * UNIT + step * 32);
    }
    Fetched fetched[UNITS];
    UNROLL for (int i = 0; i < UNITS; i++) fetched[i] = next[i];
    if (first + WARPS * UNITS < stop) FETCH_UNITS(first + WARPS * UNITS)
    UNROLL for (int i = 0; i < UNITS; i++) {
      if (i && first + i >= stop) fetched[i].scale = fetched[i].offset = 0;  // A unit past the last adds nothing.
      float4 totals[ROW_TILES], d[2][ROW_TILES];
      float2 x_sums[ROW_TILES];
      UNROLL for (int step = 0; step < STEPS; step++) {
        UNROLL for (int tile = 0; tile < ROW_TILES; tile++) {
          const uint4 b = input[i][step][tile] = in_pair_order(input[i][step][tile]);
          totals[tile] = SYMMETRIC ? 0 : mma(CODE_STEPS, b.zw, mma(CODE_STEPS, b.xy, step ? totals[tile] : (float4)0));
          x_sums[tile] = totals[tile].xy;
        }
        multiply_step(EXCHANGE_ARGUMENT d, fetched + i, step, input[i][step]);
      }
      add_offsets(sums, fetched + i, factor, x_sums);
      add_scaled(sums, fetched + i, factor, d);
    }
  }

  FOR_EACH_SUM warp_sums[warp][tile * 8 + lane % 4 * 2 + i][lane / 4] = sums[tile][i];
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int row = item / 8; row < min(ROWS, rows - first_row); row += ITEMS / 8) {
    float4 sum = 0;
    UNROLL for (int w = 0; w < WARPS; w++) sum += warp_sums[w][row][item % 8];
    emit4(OUTPUT, split, first_row + row, out_channel, 0, channels, sum);
  }
}

#else

INLINE void start_stage(local uint4* to, global const uint4* from) {
  UNROLL for (int i = 0; i < STAGE; i += ITEMS)
    if (i + ITEMS <= STAGE || i + get_local_id(0) < STAGE) start_copy(to + get_local_id(0) + i, from + get_local_id(0) + i);
}

// The warps of a group take different channels of the same rows, which they read from local memory.
// Grid  row blocks, then channel blocks, then splits of `split_units` units
kernel GROUP_OF(ITEMS) void tensor_gemm(PARAMETERS) {
  local uint4 staged[2][STAGE] __attribute__((aligned(128)));
  EXCHANGE(ITEMS)
  const int lane = get_local_id(0) % 32, warp = get_local_id(0) / 32, units = inputs / UNIT;
  uint place = get_group_id(0);
  const int row_block = peel(&place, CEIL_DIV(rows, ROWS));
  const int first_channel = (peel(&place, CEIL_DIV(channels, ITEMS)) * WARPS + warp) * 32;
  const int split = place, start = split * split_units, stop = min(units, start + split_units);
  TAKE_WEIGHT_OF(first_channel)
  const float4 factor = OWN_FACTOR;
  stages += (size_t)row_block * units * STAGE;
  float4 sums[ROW_TILES][2];
  FOR_EACH_SUM sums[tile][i] = 0;

  Fetched next;
  start_stage(staged[start % 2], stages + (size_t)start * STAGE);
  fetch(&next, WEIGHT, start, first_channel, channels);
  for (int unit = start; unit < stop; unit++) {
    const Fetched fetched = next;
    await_copies();
    barrier(CLK_LOCAL_MEM_FENCE);
    if (unit + 1 < stop) {
      start_stage(staged[~unit & 1], stages + (size_t)(unit + 1) * STAGE);
      fetch(&next, WEIGHT, unit + 1, first_channel, channels);
    }
    local const uint4* stage = staged[unit & 1];
    float4 d[2][ROW_TILES];
    UNROLL for (int step = 0; step < STEPS; step++) {
#if WARPGROUPS
      uint4 a[2][2];
      decode_step(a, &fetched, step);
      start_products(d, a, stage + step * 4 * ROWS, step > 0);
#else
      uint4 b[ROW_TILES];
      UNROLL for (int tile = 0; tile < ROW_TILES; tile++) b[tile] = stage[(step * ROW_TILES + tile) * 32 + lane];
      multiply_step(EXCHANGE_ARGUMENT d, &fetched, step, b);
#endif
    }
    float2 x_sums[ROW_TILES];
    UNROLL for (int tile = 0; tile < ROW_TILES; tile++) x_sums[tile] = ((local const float2*)(stage + STEPS * ROWS * 4))[tile * 4 + lane % 4];
    add_offsets(sums, &fetched, factor, x_sums);
#if WARPGROUPS
    await_products(d);
#endif
    add_scaled(sums, &fetched, factor, d);
  }

  FOR_EACH_SUM {
    const int row = row_block * ROWS + tile * 8 + lane % 4 * 2 + i, channel = first_channel + lane / 4 * 4;
    if (row < rows && channel < channels)
      emit4(OUTPUT, split, row, channel, 0, channels, sums[tile][i]);
  }
}

#endif
