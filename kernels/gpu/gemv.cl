// y[m, o] = sum over i of x[m, i] * (code[o, i] * scale[o, b] + offset[o, b]) * coefficient[o], for few rows
//
// A work-group takes TILES tiles of channels and ROWS rows, whose inputs it keeps in local memory, and cuts
// the sum into SLICES. In one pass an item reads RUN words of four channels, 16 bytes at a time and all in
// one block, while the next pass's are on their way. SPREAD neighbouring slices interleave their words, so
// that their loads coalesce. The slices meet in local memory.
//
// Grid     row blocks (one, if ROWS is 1), then channel blocks, then slabs of `slab_words` words
// Defines  ROWS, TILES, SLICES   SLICES is at least 4
//          RUN, SPREAD   SPREAD divides SLICES; RUN * SPREAD words divide a block, a slab and the inputs
//          PASSES        the passes whose inputs local memory holds at once
//          WHOLE_WORDS   0 if a block or the inputs end inside a word. Then RUN and SPREAD are 1
//          BLOCK_WORDS   the words in a block, or 0 to work that out from `block_size`
//          DENORMALS     1 to multiply one row by fields that are only masked; see `scaled_input`
//          SPLIT         1 if there are several slabs
//          HALF_SCALES, SYMMETRIC   the arguments of those names, as constants

#define QUADS (TILES * TILE / 4)
#define ITEMS (QUADS * SLICES)
#define PASS (SLICES * RUN)
#define STAGED (PASSES * PASS)  // words whose inputs local memory holds
#define X_QUADS (PER_WORD / 4)
#define PADDED(word) ((word) + (word) / (RUN * SPREAD) * SPREAD)  // so that slices read different banks
#define STAGE_LOADS CEIL_DIV(STAGED, ITEMS)
#define MOVES_ORIGIN (ROWS == 1 && !SYMMETRIC && !DENORMALS)

// The signed code at `position` less `origin`, exactly. Under an exponent that makes its lowest bit worth 1,
// a field becomes a float without a shift or a conversion, which many GPUs do slowly.
INLINE float4 code_at(uint4 word, int position, const uint* exponents, float4 origin) {
  const int shift = position * BITS % 16;
  const uint4 fields = position * BITS < 16 ? word : word >> 16;
  const uint4 field = fields & (((1u << BITS) - 1) << shift);
  if (DENORMALS) return as_float4(field);
  return as_float4(field | exponents[shift / BITS]) - ((float)((1 << (23 - shift)) + (1 << (BITS - 1))) + origin);
}

// The code whose weight is nearest zero. Counted from it, neither a code's part of a weight nor the offset's
// is much larger than the weight, so no digits cancel, however large an input. fmax drops the NaN of 0 / 0.
INLINE float4 nearest_zero(float4 step, float4 shift) {
  return fmin(fmax(rint(-shift / step), (float)-(1 << (BITS - 1))), (float)((1 << (BITS - 1)) - 1));
}

// Read as a float, a masked field is the denormal field * 2^(shift - 149). Inputs scaled like this make
// every product 2^-39 of its worth, at two instructions a weight instead of three.
INLINE float4 scaled_input(float4 x) {
  return x * (BITS == 4 ? (float4)(0x1p110f, 0x1p106f, 0x1p102f, 0x1p98f) : (float4)(0x1p110f, 0x1p102f, 0x1p110f, 0x1p102f));
}

// Whether that neither overflows nor loses bits for a word's inputs, on a device that keeps denormals.
INLINE bool can_scale(float4 sizes, uint one) {
  const float size = sizes.x + sizes.y + sizes.z + sizes.w;
  return size < 0x1p17f && (size > 0x1p-70f || size == 0) && as_float(one) * 0x1p110f != 0;
}

// The branch keeps the loads together: without it, a compiler puts each off until it is needed.
#define FETCH(word)                                                                                               \
  if ((word) < stop) {                                                                                            \
    UNROLL for (int j = 0; j < RUN; j++) next_packed[j] = load_codes(codes, words, (word) + j * SPREAD, channel); \
    const int block = (uint)(word) / (BLOCK_WORDS ? BLOCK_WORDS : (uint)block_size / PER_WORD);                   \
    next_scale = load_block_bits(scale, HALF_SCALES, blocks, block, channel);                                     \
    next_offset = SYMMETRIC ? 0 : load_block_bits(offset, HALF_SCALES, blocks, block, channel);                   \
  }

kernel GROUP_OF(ITEMS) void gemv(global const io* restrict x, WEIGHT_PARAMETERS, OUTPUT_PARAMETERS, int slab_words) {
  local float4 slice_sums[SLICES][QUADS];
  const uint item = get_local_id(0);
  // From fastest to slowest, an item's number holds its quad, its place in the spread, its tile and its run.
  const int quad = item % 4 + item / (4 * SPREAD) % TILES * 4, neighbour = item / 4 % SPREAD;
  const uint run = item / (QUADS * SPREAD), own_word = run * RUN * SPREAD + neighbour;
  uint place = get_group_id(0);
  const int first_row = ROWS == 1 ? 0 : peel(&place, CEIL_DIV(rows, ROWS)) * ROWS;
  const int first_channel = (SPLIT ? peel(&place, CEIL_DIV(channels, TILES * TILE)) : place) * TILES * TILE;
  const int slab = SPLIT ? place : 0, start = slab * slab_words, stop = min(words, start + slab_words);
  const int channel = min(first_channel + quad * 4, (channels - 1) & ~3);
  const int out_channel = min(first_channel + (int)item, channels - 1);
  const float factor = coefficient[out_channel], own_bias = SPLIT ? 0 : bias[out_channel];
  global const io* x_rows[ROWS];
  float4 sums[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) {
    x_rows[r] = x + (size_t)min(first_row + r, rows - 1) * inputs;
    sums[r] = 0;
  }

#if WHOLE_WORDS
  local float4 staged[ROWS][X_QUADS][PADDED(STAGED)];
  local float word_sums[ROWS == 1 ? PADDED(STAGED) : 1];
  // Hiding this constant from the compiler keeps the exponents in registers, where masking a field and
  // setting its exponent can be one instruction, and leaves the test for denormals to the device.
  const uint one = 1 + (words >> 31);
  uint exponents[16 / BITS];
  UNROLL for (int i = 0; i < 16 / BITS; i++) exponents[i] = ((150 - i * BITS) << 23) * one;

  for (int base = start; base < stop; base += STAGED) {
    // The inputs are asked for first, or they would queue behind the codes.
    float4 fetched[STAGE_LOADS][ROWS][X_QUADS];
    UNROLL for (int i = 0; i < STAGE_LOADS; i++)
      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int q = 0; q < X_QUADS; q++)
          fetched[i][r][q] = load4(x_rows[r] + min(base + (int)item + i * ITEMS, stop - 1) * PER_WORD + q * 4);
    uint4 next_packed[RUN], next_scale, next_offset;
    FETCH(base + own_word)
    UNROLL for (int i = 0; i < STAGE_LOADS; i++)
      if (STAGED % ITEMS == 0 || item + i * ITEMS < STAGED) {
        float4 sum = 0, sizes = 0;
        UNROLL for (int q = 0; q < X_QUADS; q++) {
          UNROLL for (int r = 0; r < ROWS; r++)
            staged[r][q][PADDED(item + i * ITEMS)] = DENORMALS ? scaled_input(fetched[i][r][q]) : fetched[i][r][q];
          sum += fetched[i][0][q];
          sizes += fabs(fetched[i][0][q]);
        }
        const bool is_usable = !DENORMALS || can_scale(sizes, one);
        if (ROWS == 1) word_sums[PADDED(item + i * ITEMS)] = is_usable ? sum.x + sum.y + sum.z + sum.w : NAN;
      }
    barrier(CLK_LOCAL_MEM_FENCE);

    const int end = min(stop, base + STAGED);
    int at = PADDED(own_word);
    _Pragma("unroll 1") for (int word = base + own_word; word < end; word += PASS, at += PADDED(PASS)) {
      uint4 packed[RUN];
      UNROLL for (int j = 0; j < RUN; j++) packed[j] = next_packed[j];
      const float4 step = block_floats(next_scale, HALF_SCALES), shift = block_floats(next_offset, HALF_SCALES);
      if (PASSES > 1 && word + PASS < end) FETCH(word + PASS)
      const float4 origin = MOVES_ORIGIN ? nearest_zero(step, shift) : (float4)0;
      float4 code_sum = 0;
      float x_sum = 0;
      UNROLL for (int j = 0; j < RUN; j++) {
        if (ROWS == 1) x_sum += word_sums[at + j * SPREAD];
        UNROLL for (int q = 0; q < X_QUADS; q++) {
          float4 values[ROWS];
          UNROLL for (int r = 0; r < ROWS; r++) values[r] = staged[r][q][at + j * SPREAD];
          UNROLL for (int i = 0; i < 4; i++) {
            const float4 code = code_at(packed[j], q * 4 + i, exponents, origin);
            // One row scales its sum once a run. Several rows share the cost of scaling each code.
            if (ROWS == 1)
              code_sum += code * lane_of(values[0], i);
            else
              UNROLL for (int r = 0; r < ROWS; r++) sums[r] += (code * step + shift) * lane_of(values[r], i);
          }
        }
      }
      if (DENORMALS) code_sum = code_sum * 0x1p39f - (1 << (BITS - 1)) * x_sum;
      const float4 at_origin = MOVES_ORIGIN ? origin * step + shift : shift;
      if (ROWS == 1) sums[0] += SYMMETRIC ? code_sum * step : code_sum * step + x_sum * at_origin;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }
#endif

  // The plain way: for ragged blocks, and for an item that met inputs which could not be scaled.
  if (!WHOLE_WORDS || (DENORMALS && isnan(sums[0].x))) {
    sums[0] = 0;
    _Pragma("unroll 1") for (int word = start + own_word; word < stop; word += PASS)
      _Pragma("unroll 1") for (int step = 0; step < RUN * PER_WORD; step++) {
        const int i = (word + step / PER_WORD * SPREAD) * PER_WORD + step % PER_WORD;
        if (i >= inputs) break;
        const float4 w = weight4_times(WEIGHT, i, channel, 1);
        UNROLL for (int r = 0; r < ROWS; r++) sums[r] += w * load1(x_rows[r] + i);
      }
  }

  UNROLL for (int r = 0; r < ROWS; r++) {
    if (r) barrier(CLK_LOCAL_MEM_FENCE);
    slice_sums[run * SPREAD + neighbour][quad] = sums[r];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < TILES * TILE && first_channel + item < channels && first_row + r < rows) {
      float chains[4] = {0, 0, 0, 0};
      UNROLL for (int slice = 0; slice < SLICES; slice++) chains[slice % 4] += ((local float*)slice_sums[slice])[item];
      const float sum = (chains[0] + chains[1] + (chains[2] + chains[3])) * factor;
      const size_t at = ((size_t)slab * rows + first_row + r) * channels + out_channel;
      if (SPLIT)
        ((global float*)y)[at] = sum;
      else
        store1(y + at, activate(sum + own_bias, low, high));
    }
  }
}
