// y[m, o] = sum over i of x[m, i] * (code[o, i] * scale[o, b] + offset[o, b]) * coefficient[o], for few rows
//
// A work-group takes TILES tiles of channels and ROWS rows, and cuts the sum into SLICES. In one pass an
// item reads RUN words of four channels, 16 bytes at a time and all in one block. SPREAD neighbouring
// slices interleave their words, so that their loads coalesce. The slices meet in local memory.
//
// Grid     row blocks, then channel blocks, then slabs of `slab_words` words
// Defines  ROWS, TILES, SLICES
//          RUN, SPREAD   SPREAD divides SLICES; RUN * SPREAD words divide a block, a slab and the inputs
//          WHOLE_WORDS   0 if a block or the inputs end inside a word. Then RUN and SPREAD are 1
//          HALF_SCALES, SYMMETRIC   the arguments of those names, as constants

#define QUADS (TILES * TILE / 4)
#define ITEMS (QUADS * SLICES)
#define PASS (SLICES * RUN)
#define X_QUADS (PER_WORD / 4)
#define STAGE_LOADS CEIL_DIV(PASS * X_QUADS, ITEMS)
#define PADDED(at) ((at) + (at) / (RUN * SPREAD * X_QUADS))

// The signed code at `position`, exactly. Under an exponent that makes its lowest bit worth 1, a field
// becomes a float without a shift or a conversion, which many GPUs do slowly.
INLINE float4 code_at(uint4 word, int position, const uint* exponents) {
  const int shift = position * BITS % 16;
  const uint4 fields = position * BITS < 16 ? word : word >> 16;
  const float4 biased = as_float4(fields & (((1u << BITS) - 1) << shift) | exponents[shift / BITS]);
  return biased - (float)((1 << (23 - shift)) + (1 << (BITS - 1)));
}

kernel GROUP_OF(ITEMS) void gemv(global const io* restrict x, WEIGHT_PARAMETERS, OUTPUT_PARAMETERS, int slab_words) {
  local float4 slice_sums[SLICES][QUADS];
  const uint item = get_local_id(0);
  // From fastest to slowest, an item's number holds its quad, its place in the spread, its tile and its run.
  const int quad = item % 4 + item / (4 * SPREAD) % TILES * 4, neighbour = item / 4 % SPREAD;
  const int run = item / (QUADS * SPREAD);
  uint place = get_group_id(0);
  const int first_row = peel(&place, CEIL_DIV(rows, ROWS)) * ROWS;
  const int first_channel = peel(&place, CEIL_DIV(channels, TILES * TILE)) * TILES * TILE, slab = place;
  const int channel = min(first_channel + quad * 4, (channels - 1) & ~3);
  const int stop = min(words, (slab + 1) * slab_words);

  // `words` is never negative. Hiding that keeps the exponents in registers, where masking a field and
  // setting its exponent can be one instruction.
  uint exponents[16 / BITS];
  UNROLL for (int i = 0; i < 16 / BITS; i++) exponents[i] = ((150 - i * BITS) << 23) + (words >> 31);

  const float4 factor = WHOLE_WORDS ? *(global const float4*)(coefficient + channel) : 1;
#if EARLY_BIAS
  const float own_bias = bias[min(first_channel + (int)item, channels - 1)];
#endif
  global const io* x_rows[ROWS];
  float4 sums[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    x_rows[r] = x + (size_t)min(first_row + r, rows - 1) * inputs;
    sums[r] = 0;
  }

#if STAGE
  local float4 staged[ROWS][PADDED(PASS * X_QUADS)];
  const int own = run * RUN * SPREAD + neighbour;
  for (int base = slab * slab_words; base < stop; base += PASS) {
    const int word = base + own < stop ? base + own : base;
    float4 fetched[ROWS][STAGE_LOADS];
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int i = 0; i < STAGE_LOADS; i++)
        fetched[r][i] = load4(x_rows[r] + min((base * X_QUADS + (int)item + i * ITEMS) * 4, inputs - 4));
#else
  for (int word = slab * slab_words + run * RUN * SPREAD + neighbour; word < stop; word += PASS) {
#endif
#if WHOLE_WORDS
    uint4 packed[RUN];
    UNROLL for (int j = 0; j < RUN; j++) packed[j] = load_codes(codes, words, word + j * SPREAD, channel);
    const int block = (uint)word * PER_WORD / (uint)block_size;
    const float4 step = load_block(scale, HALF_SCALES, blocks, block, channel);
    const float4 shift = SYMMETRIC ? 0 : load_block(offset, HALF_SCALES, blocks, block, channel);
#if STAGE
    if (base > slab * slab_words) barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int i = 0; i < STAGE_LOADS; i++)
        if (PASS * X_QUADS % ITEMS == 0 || item + i * ITEMS < PASS * X_QUADS) staged[r][PADDED(item + i * ITEMS)] = fetched[r][i];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (base + own < stop) {
#else
    {
#endif
    float4 code_sum = 0, x_sum = 0;
    UNROLL for (int j = 0; j < RUN; j++)
      UNROLL for (int q = 0; q < X_QUADS; q++) {
        float4 values[ROWS];
#if STAGE
        UNROLL for (int r = 0; r < ROWS; r++) values[r] = staged[r][own * X_QUADS + run + j * SPREAD * X_QUADS + q];
#else
        UNROLL for (int r = 0; r < ROWS; r++) values[r] = load4(x_rows[r] + word * PER_WORD + (j * SPREAD * PER_WORD + q * 4));
#endif
        x_sum += values[0];
        UNROLL for (int i = 0; i < 4; i++) {
          const float4 code = code_at(packed[j], q * 4 + i, exponents);
          // One row scales its sum once a run. Several rows share the cost of scaling each code.
          if (ROWS == 1)
            code_sum += code * lane_of(values[0], i);
          else
            UNROLL for (int r = 0; r < ROWS; r++) sums[r] += (code * step + shift) * lane_of(values[r], i);
        }
      }
    if (ROWS == 1) sums[0] += code_sum * step;
    if (ROWS == 1 && !SYMMETRIC) sums[0] += (x_sum.x + x_sum.y + x_sum.z + x_sum.w) * shift;
    }
#else
    for (int i = word * PER_WORD; i < min(inputs, (word + 1) * PER_WORD); i++) {
      const float4 w = weight4(WEIGHT, i, channel);
      UNROLL for (int r = 0; r < ROWS; r++) sums[r] += w * load1(x_rows[r] + i);
    }
#endif
  }

  UNROLL for (int r = 0; r < ROWS; r++) {
    if (r) barrier(CLK_LOCAL_MEM_FENCE);
    slice_sums[run * SPREAD + neighbour][quad] = sums[r] * factor;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < TILES * TILE && first_channel + item < channels && first_row + r < rows) {
      float sum = 0;
      UNROLL for (int slice = 0; slice < SLICES; slice++) sum += ((local float*)slice_sums[slice])[item];
#if EARLY_BIAS
      store1(y + (size_t)(first_row + r) * channels + first_channel + item, activate(sum + own_bias, low, high));
#else
      emit1(OUTPUT, slab, first_row + r, first_channel + item, sum);
#endif
    }
  }
}
