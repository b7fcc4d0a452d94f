// y[m, o] = sum over i of x[m, i] * (code[o, i] * scale[o, b] + offset[o, b]) * coefficient[o], for few rows
//
// A work-group takes TILES tiles of channels and ROWS rows, whose inputs it keeps in local memory, and cuts
// the sum into SLICES. In one pass an item takes a run of RUN words of four channels, all in one block. It
// works on PREFETCH of them while the next PREFETCH are on their way. SPREAD neighbouring slices interleave their
// words, so that their loads coalesce. The slices meet in local memory. Words are counted as in planes.h, stored or not.
//
// Grid     row blocks (one, if ROWS is 1), then channel blocks, then splits of `split_words` words
// Defines  ROWS, TILES, SLICES, PREFETCH
//          RUN, SPREAD   RUN * SPREAD words divide a block, a split and the inputs
//          PASSES        the passes whose inputs local memory holds at once
//          ONE_STAGE     1 if those cover a split, which frees registers
//          WHOLE_WORDS   0 if a block or the inputs end inside a word.
//          BLOCK_WORDS   the words in a block, or 0 to work that out from `block_size`
//          DENORMALS     1 to try a faster sum of one row first: see denormal_codes.h
//          SPLIT         1 if there are several splits
//          HALF_SCALES, SYMMETRIC   the arguments of those names, as constants

#if SLICES < (DENORMALS ? 8 : 4) || SLICES % SPREAD || RUN % PREFETCH
#error "SLICES is at least 4, or 8 with DENORMALS; SPREAD divides SLICES, and PREFETCH divides RUN"
#endif
#if (!WHOLE_WORDS && (RUN > 1 || SPREAD > 1 || DENORMALS)) || (DENORMALS && ROWS > 1)
#error "RUN, SPREAD and DENORMALS need WHOLE_WORDS, and DENORMALS one row"
#endif

#define QUADS (TILES * TILE / 4)
#define ITEMS (QUADS * SLICES)
#define PASS (SLICES * RUN)
#define STAGED (PASSES * PASS)  // words whose inputs local memory holds
#define X_QUADS (PER_WORD / 4)
#define PADDED(word) ((word) + (word) / (RUN * SPREAD) * SPREAD)  // so that slices read different banks
#define STAGE_LOADS CEIL_DIV(STAGED, ITEMS)
#define CHANNELS (TILES * TILE)
#define WORDS (GROUP_WORDS == 1 ? words : CEIL_DIV(inputs, PER_WORD))
// A prefetch of whole groups is fetched as it is stored, and its other words are joined when they are needed.
#define WHOLE_GROUPS (GROUP_WORDS > 1 && SPREAD == 1 && PREFETCH % GROUP_WORDS == 0)
#define FETCHED (WHOLE_GROUPS ? PREFETCH / GROUP_WORDS * GROUP_STORED : PREFETCH)
#define MOVES_ORIGIN (ROWS == 1 && !SYMMETRIC)

typedef struct {
  float4 staged[ROWS][X_QUADS][WHOLE_WORDS ? PADDED(STAGED) : 1];
  float4 slice_sums[1 + DENORMALS][SLICES][QUADS];                 // of the products, then of the squared parts
  float word_sums[ROWS == 1 ? PADDED(STAGED) : 1][1 + DENORMALS];  // of the inputs, then of their squares
  uint largest[2];  // the bits of the largest magnitude among the channels, for each kind of `slice_sums`
  float levels[16];
} Shared;

// The field at `position` less the origin, exactly. Under an exponent that makes its lowest bit worth 1,
// a field becomes a float without a shift or a conversion, which many GPUs do slowly.
INLINE float4 code_at(local Shared* shared, uint4 word, int position, const uint* exponents, float4 origin, bool denormals) {
#ifdef LEVELS
  const uint4 offsets = (position % 2 ? word >> 2 : word << 2) & 0x3C3C3C3C, offset = offsets >> position / 2 * 8 & 0xFF;
  return LEVELS_AT(shared->levels, offset);
#endif
  const int shift = CODE_SHIFT(position) % 16;
  const uint4 fields = position < PER_WORD / 2 ? word : word >> 16;
  const uint4 field = fields & CODE_MASK << shift;
  if (denormals) return as_float4(field);
  return as_float4(field | exponents[position % (PER_WORD / 2)]) -
         (shift ? origin + ((1 << (23 - shift)) - 0x1p23f) : origin);
}

INLINE uint4 word_of_prefetch(const uint4* fetched, int word) {
  if (!WHOLE_GROUPS) return fetched[word];
#define OF_PREFETCH(stored) fetched[GROUP_START(word) + (stored)]
  RETURN_WORD(uint4, OF_PREFETCH, PLACE_OF(word))
}

#define FETCH_CODES(word)                                                                     \
  UNROLL for (int j = 0; j < FETCHED; j++)                                                    \
    next_packed[j] = WHOLE_GROUPS ? load_stored(codes, words, GROUP_START(word) + j, channel) \
                                  : load_codes(codes, words, (word) + j * SPREAD, channel);

// The branch keeps the loads together: without it, a compiler puts each off until it is needed.
#define FETCH_RUN(word)                                                                         \
  if ((word) < stop) {                                                                          \
    const int block = (uint)(word) / (BLOCK_WORDS ? BLOCK_WORDS : (uint)block_size / PER_WORD); \
    next_scale = load_block_bits(scale, HALF_SCALES, blocks, block, channel);                   \
    next_offset = SYMMETRIC ? 0 : load_block_bits(offset, HALF_SCALES, blocks, block, channel); \
    FETCH_CODES(word)                                                                           \
  }

// A run's sum of codes times huge inputs may overflow though the result does not. This has no such sum.
INLINE float plain_sum(global const io* x, WEIGHT_PARAMETERS, int channel, int start, int stop) {
  float total = 0, chain = 0;
  _Pragma("unroll 1") for (int i = start; i < stop; i++) {
    chain += lane_of(weight4(WEIGHT, i, channel & ~3), channel % 4) * load1(x + i);
    if (i % 256 == 255) total += chain, chain = 0;
  }
  return total + chain;
}

INLINE void multiply(local Shared* shared, bool denormals, global const io* restrict x, WEIGHT_PARAMETERS,
                     OUTPUT_PARAMETERS, int split_words) {
  const uint item = get_local_id(0);
  // From fastest to slowest, an item's number holds its quad, its place in the spread, its tile and its run.
  const int quad = item % 4 + item / (4 * SPREAD) % TILES * 4, neighbour = item / 4 % SPREAD;
  const uint run = item / (QUADS * SPREAD), own_word = run * RUN * SPREAD + neighbour;
  uint place = get_group_id(0);
  const int first_row = ROWS == 1 ? 0 : peel(&place, CEIL_DIV(rows, ROWS)) * ROWS;
  const int first_channel = (SPLIT ? peel(&place, CEIL_DIV(channels, CHANNELS)) : place) * CHANNELS;
  const int split = SPLIT ? place : 0, start = split * split_words, stop = min(WORDS, start + split_words);
  const int channel = min(first_channel + quad * 4, (channels - 1) & ~3);
  const int out_channel = min(first_channel + (int)(item % CHANNELS), channels - 1);
  const float own_bias = SPLIT ? 0 : bias[out_channel];
  // Stored scales fill float16's range. Sums of those would overflow long before the result does.
  const float4 factor = *(global const float4*)(coefficient + channel);
  global const io* x_rows[ROWS];
  float4 sums[ROWS], parts = 0;
  UNROLL for (int r = 0; r < ROWS; r++) {
    x_rows[r] = x + (size_t)min(first_row + r, rows - 1) * inputs;
    sums[r] = 0;
  }

#if WHOLE_WORDS
  // Hiding this constant from the compiler keeps the exponents in registers, where masking a field and
  // setting its exponent can be one instruction.
  const uint one = 1 + (words >> 31);
  uint exponents[PER_WORD / 2];
  UNROLL for (int i = 0; i < PER_WORD / 2; i++) exponents[i] = ((150 - CODE_SHIFT(i)) << 23) * one;

  for (int base = start; ONE_STAGE ? base == start : base < stop; base += STAGED) {
    // The inputs are asked for first, or they would queue behind the codes.
    float4 fetched[STAGE_LOADS][ROWS][X_QUADS];
    UNROLL for (int i = 0; i < STAGE_LOADS; i++)
      UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int q = 0; q < X_QUADS; q++)
          fetched[i][r][q] = load4(x_rows[r] + min(base + (int)item + i * ITEMS, stop - 1) * PER_WORD + q * 4);
    uint4 next_packed[FETCHED], next_scale, next_offset;
    FETCH_RUN(base + own_word)
    UNROLL for (int i = 0; i < STAGE_LOADS; i++)
      if (STAGED % ITEMS == 0 || item + i * ITEMS < STAGED) {
        const int to = PADDED(item + i * ITEMS);
        float4 sum = fetched[i][0][0];
        float squares = LEAST_SQUARES;
        UNROLL for (int q = 0; q < X_QUADS; q++) {
          UNROLL for (int r = 0; r < ROWS; r++)
            shared->staged[r][q][to] = denormals ? scaled_input(fetched[i][r][q], q) : fetched[i][r][q];
          if (q) sum += fetched[i][0][q];
          UNROLL for (int j = 0; j < 4; j++) squares += lane_of(fetched[i][0][q], j) * lane_of(fetched[i][0][q], j);
        }
        if (MOVES_ORIGIN || denormals) shared->word_sums[to][0] = sum.x + sum.y + (sum.z + sum.w);
        if (denormals) shared->word_sums[to][DENORMALS] = squares;
      }
    barrier(CLK_LOCAL_MEM_FENCE);

    const int end = min(stop, base + STAGED);
    int at = PADDED(own_word);
    _Pragma("unroll 1") for (int word = base + own_word; word < end; word += PASS, at += PADDED(PASS)) {
      const float4 step = block_floats(next_scale, HALF_SCALES), shift = block_floats(next_offset, HALF_SCALES);
      const float4 full_step = step * factor, full_shift = SYMMETRIC ? 0 : shift * factor;
      const float4 origin = MOVES_ORIGIN && !denormals ? origin_of(step, shift) : (float4)MIDDLE_ORIGIN;
      float4 code_sum = 0;
      float x_sum = 0, square_sum = 0;
      _Pragma("unroll 1") for (int done = 0; done < RUN * SPREAD; done += PREFETCH * SPREAD) {
        uint4 packed[PREFETCH];
        UNROLL for (int j = 0; j < PREFETCH; j++) packed[j] = word_of_prefetch(next_packed, j);
        if (done < (RUN - PREFETCH) * SPREAD) {
          FETCH_CODES(word + done + PREFETCH * SPREAD)
        } else if (PASSES > 1 && word + PASS < end) {
          FETCH_RUN(word + PASS)
        }
        Chain chain = {0};
        UNROLL for (int j = 0; j < PREFETCH; j++) {
          const int from = at + done + j * SPREAD;
          if (denormals)
            chain.x_sum += shared->word_sums[from][0], square_sum += shared->word_sums[from][DENORMALS];
          else if (MOVES_ORIGIN)
            x_sum += shared->word_sums[from][0];
          UNROLL for (int q = 0; q < X_QUADS; q++) {
            float4 values[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) values[r] = shared->staged[r][q][from];
            UNROLL for (int i = 0; i < 4; i++) {
              const float4 code = code_at(shared, packed[j], q * 4 + i, exponents, origin, denormals);
              // One row scales its sum once a run. Several rows share the cost of scaling each code.
              if (denormals)
                chain.products += code * lane_of(values[0], i);
              else if (ROWS == 1)
                code_sum += code * lane_of(values[0], i);
              else
                UNROLL for (int r = 0; r < ROWS; r++) sums[r] += (code * full_step + full_shift) * lane_of(values[r], i);
            }
          }
          if (denormals && (j == PREFETCH - 1 || (j + 1) * PER_WORD % CHAIN == 0))
            end_chain(&chain, &code_sum, &x_sum, &square_sum, inputs);
        }
      }
      if (denormals) parts += square_sum * full_step * full_step;
      if (ROWS == 1) sums[0] += code_sum * full_step;
      if (MOVES_ORIGIN) sums[0] += x_sum * (denormals ? full_shift : weight_at_origin(origin, step, shift) * factor);
    }
    if (!ONE_STAGE) barrier(CLK_LOCAL_MEM_FENCE);
  }
#else
  _Pragma("unroll 1") for (int word = start + own_word; word < stop; word += PASS)
    _Pragma("unroll 1") for (int i = word * PER_WORD; i < min(inputs, (word + 1) * PER_WORD); i++) {
      const float4 w = weight4(WEIGHT, i, channel);
      UNROLL for (int r = 0; r < ROWS; r++) sums[r] += w * load1(x_rows[r] + i);
    }
#endif

  UNROLL for (int r = 0; r < ROWS; r++) {
    if (r) barrier(CLK_LOCAL_MEM_FENCE);
    shared->slice_sums[0][run * SPREAD + neighbour][quad] = sums[r];
    if (denormals) shared->slice_sums[DENORMALS][run * SPREAD + neighbour][quad] = parts;
    if (denormals && item < 2) shared->largest[item] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item >= (1 + denormals) * CHANNELS) continue;
    local const float* column = (local const float*)shared->slice_sums[item / CHANNELS] + item % CHANNELS;
    float chains[4] = {0, 0, 0, 0};
    UNROLL for (int slice = 0; slice < SLICES; slice++) chains[slice % 4] += column[slice * CHANNELS];
    float sum = chains[0] + chains[1] + (chains[2] + chains[3]);
    if (item < CHANNELS && first_channel + item < channels && first_row + r < rows) {
      if (ROWS == 1 && !denormals && !isfinite(sum))
        sum = plain_sum(x, WEIGHT, out_channel, start * PER_WORD, min(inputs, stop * PER_WORD));
      const size_t at = ((size_t)split * rows + first_row + r) * channels + out_channel;
      if (SPLIT)
        ((global float*)y)[at] = sum;
      else
        store1(y + at, run_epilogue(OUTPUT, sum + own_bias, at, out_channel, false).x);
    }
    if (denormals) atomic_max(shared->largest + item / CHANNELS, as_uint(sum) & 0x7FFFFFFF);
  }
}

kernel GROUP_OF(ITEMS) void gemv(PARAMETERS) {
  local Shared shared;
#ifdef LEVELS
  FILL_LEVELS(shared.levels);
#endif
  TAKE_WEIGHT_OF((uint)get_group_id(0) / CEIL_DIV(rows, ROWS) * CHANNELS)
#if DENORMALS
  multiply(&shared, true, x, WEIGHT, OUTPUT, split_words);
  barrier(CLK_LOCAL_MEM_FENCE);
  if (is_accurate(as_float(shared.largest[0]), as_float(shared.largest[1]), as_float(1 + (words >> 31)))) return;
#endif
  multiply(&shared, false, x, WEIGHT, OUTPUT, split_words);
}
