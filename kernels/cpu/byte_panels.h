// Copies the 8-bit codes of TILES tiles into a *panel*, which lists *runs*. A run has the signed codes that meet
// RUN consecutive bytes of input, and the offset of those bytes from an output pixel's first input. So one loop
// serves every kernel size, stride and grouping. Codes that a run has no use for are zero.
//
// Without VNNI or sdot, pmaddubsw adds pairs of products into shorts, and widening those costs as much again. So the
// products of a *span* of words are added up as shorts first. Inputs are 0 to 255, so if the magnitudes of a short's
// codes add up to at most 257, its sum lies in a window of 2^16 numbers. Starting it from the right `start` makes that
// the window of a short. For example, codes of 60, -40 and zeros give -10200 to 15300, and starting from 10200 - 32768
// they give -32768 to -7268.
//
// A run goes on the first list if all its four words make one span, which holds for most 7-bit codes. The second list
// has spans of two words, which all 7-bit codes fit. Otherwise the run's codes are halved, and it is listed twice. So
// the sums are exact for any weight.
//
// Defines  TILES  channel tiles in registers

#define RUN 16
#define RUN_WORDS (RUN / 4)
#if defined(ARM) && defined(__ARM_FEATURE_MATMUL_INT8)
#define HAS_MATMUL 1
#else
#define HAS_MATMUL 0
#endif

#define LISTS (HAS_DOT ? 1 : 2)

typedef struct {
  uint16 codes[RUN_WORDS][TILES];
#if !HAS_DOT
  uint16 start[TILES];
#endif
} Run;

typedef struct {
  Affine affine[TILES];
  float16 offset[TILES];  // what multiplies a row's sum of inputs, unless the weight is symmetric
  uint16 start[TILES];    // takes the zero point, and the runs' own starts, off the sums
  int first[LISTS], stop[LISTS];  // its runs on each list
} Panel;

_Static_assert(sizeof(Panel) <= 4 * PANEL_FLOATS && sizeof(Run) <= 4 * RUN_FLOATS, "the planner's sizes");

// The second list starts at `most_runs` in both arrays.
typedef struct {
  global Run* runs;
  global int* offsets;
  int stop[2];
  uint16 code_sums[TILES], starts[TILES];  // of the panel at hand
} RunLists;

typedef char tile_codes __attribute__((ext_vector_type(4 * TILE)));
#define BYTE_ONES 0x01010101u

#if HAS_DOT
INLINE bool list_run(RunLists* lists, const uint16 codes[RUN_WORDS][TILES], int offset) {
  global Run* run = lists->runs + lists->stop[0];
  UNROLL for (int t = 0; t < TILES; t++) UNROLL for (int word = 0; word < RUN_WORDS; word++) {
#if HAS_VNNI
    lists->code_sums[t] = DOT_BYTES(lists->code_sums[t], (uint16)BYTE_ONES, codes[word][t]);
#else
    lists->code_sums[t] = ARM(sdot, lists->code_sums[t], (uint4)BYTE_ONES, codes[word][t]);
#endif
    // smmla takes two words of two channels in a register: first those of the low eight channels.
    const uint16 first = codes[word & 2][t], second = codes[word | 1][t];
    run->codes[word][t] = !HAS_MATMUL ? codes[word][t] : word % 2 ? ZIP(first, second, 8) : ZIP(first, second, 0);
  }
  lists->offsets[lists->stop[0]++] = offset;
  return true;
}
#else
INLINE bool has_negative(signed_shorts values) {
  const ulong8 words = AS(values, ulong8);
  const ulong4 either = words.lo | words.hi;
  return (either.x | either.y | either.z | either.w) & 0x8000800080008000;
}

// Puts a span on a list. Its codes have these sums of magnitudes and of values.
INLINE void list_span(RunLists* lists, const int list, const uint16 codes[][TILES],
                      const signed_shorts magnitudes[TILES], const signed_shorts sums[TILES], int offset) {
  global Run* run = lists->runs + lists->stop[list];
  lists->offsets[lists->stop[list]++] = offset;
  UNROLL for (int t = 0; t < TILES; t++) {
    UNROLL for (int word = 0; word < RUN_WORDS >> list; word++) run->codes[word][t] = codes[word][t];
    const shorts negative = AS(magnitudes[t] - sums[t], shorts) >> (shorts)1;
    run->start[t] = AS(negative * (shorts)255 ^ (shorts)0x8000, uint16);
    lists->starts[t] += add_halves(run->start[t]);
    lists->code_sums[t] += add_halves(AS(sums[t], uint16));
  }
}

// Lists a run if its sums are sure to be exact.
INLINE bool list_run(RunLists* lists, const uint16 codes[RUN_WORDS][TILES], int offset) {
  signed_shorts magnitudes[2][TILES] = {0}, sums[2][TILES] = {0}, room = 0, room_as_one = 0;
  UNROLL for (int t = 0; t < TILES; t++) {
    UNROLL for (int word = 0; word < RUN_WORDS; word++) {
      const tile_codes own = AS(codes[word][t], tile_codes);
      const uint16 unsigned_codes = AS(own < (tile_codes)0 ? -own : own, uint16);
      const signed_shorts magnitude = AS(multiply_bytes(unsigned_codes, BYTE_ONES), signed_shorts);
      const signed_shorts sum = AS(multiply_bytes(BYTE_ONES, codes[word][t]), signed_shorts);
      // pmaddubsw itself saturates if the two codes of one sign add up to more than 128.
      room |= (signed_shorts)256 - magnitude - (sum < (signed_shorts)0 ? -sum : sum);
      magnitudes[word / 2][t] += magnitude, sums[word / 2][t] += sum;
    }
    room |= (signed_shorts)257 - magnitudes[0][t] | (signed_shorts)257 - magnitudes[1][t];
    room_as_one |= (signed_shorts)257 - magnitudes[0][t] - magnitudes[1][t];
  }
  if (has_negative(room)) return false;
  // Two words of zeros, as at the end of a segment, are left out.
  signed_shorts used[2] = {0};
  UNROLL for (int t = 0; t < TILES; t++) used[0] |= magnitudes[0][t], used[1] |= magnitudes[1][t];
  const bool has_last = has_negative(-used[1]), has_first = has_negative(-used[0]) || !has_last;
  if (has_first && has_last && !has_negative(room_as_one)) {
    UNROLL for (int t = 0; t < TILES; t++) magnitudes[0][t] += magnitudes[1][t], sums[0][t] += sums[1][t];
    list_span(lists, 0, codes, magnitudes[0], sums[0], offset);
    return true;
  }
  if (has_first) list_span(lists, 1, codes, magnitudes[0], sums[0], offset);
  if (has_last) list_span(lists, 1, codes + 2, magnitudes[1], sums[1], offset + RUN / 2);
  return true;
}
#endif

// Halves of codes are at most 64 in magnitude, so they always fit.
OUT_OF_LINE void list_halves(RunLists* lists, const uint16 codes[RUN_WORDS][TILES], int offset) {
  NO_UNROLL for (int i = 0; i < 2; i++) {
    uint16 halves[RUN_WORDS][TILES];
    UNROLL for (int word = 0; word < RUN_WORDS; word++) UNROLL for (int t = 0; t < TILES; t++) {
      const tile_codes whole = AS(codes[word][t], tile_codes), lower = whole >> (tile_codes)1;
      halves[word][t] = AS(i ? whole - lower : lower, uint16);
    }
    list_run(lists, halves, offset);
  }
}

// Gathers a run code by code. Byte i of it is at `position + i` in a segment, whose steps start at `first_step`, and
// the bytes before `fresh` belong to the run before.
OUT_OF_LINE void gather_run(const Sizes* s, global const uint* stored, int first_channel, int first_step, int position,
                            int fresh, uint16 codes[RUN_WORDS][TILES]) {
  UNROLL for (int i = 0; i < RUN_WORDS * TILES; i++) codes[i / TILES][i % TILES] = 0;
  NO_UNROLL for (int lane = 0; lane < MIN(TILES * TILE, s->out_channels - first_channel); lane++) {
    const int channel = first_channel + lane, own = channel / s->group_outputs * s->group_inputs;
    global const uint* words = stored + (size_t)(channel / TILE) * s->words * TILE + channel % TILE;
    const int stop = MIN(position + RUN, own + s->group_inputs * s->segment_taps);
    NO_UNROLL for (int at = MAX(fresh, own); at < stop; at++) {
      const uint step = first_step + at - own, i = at - position;
      ((uchar*)codes)[(i / 4 * TILES * TILE + lane) * 4 + i % 4] = words[step / 4 * TILE] >> step % 4 * 8 ^ 128;
    }
  }
}

// A *segment* is `segment_taps` taps of a line of the kernel, whose inputs adjoin. Its last run steps back, so that
// no read passes its end. Only a segment shorter than a run is overrun, and the planner leaves room for that.
OUT_OF_LINE void fill_panel(const Sizes* s, const Weights* w, int tile, int zero, RunLists* shared,
                            global Panel* panel) {
  RunLists lists = {shared->runs, shared->offsets, {shared->stop[0], shared->stop[1]}};
  const int channel = tile * TILE, last_tile = (s->out_channels - 1) / TILE;
  const int first_group = channel / s->group_outputs;
  const int last_group = (MIN(channel + TILES * TILE, s->out_channels) - 1) / s->group_outputs;
  const int first = first_group * s->group_inputs, stop = (last_group + 1) * s->group_inputs * s->segment_taps;
  const int last_position = MAX(s->in_channels * s->segment_taps - RUN, 0);
  global const uint* stored[TILES];
  uint16 exists[TILES];
  UNROLL for (int t = 0; t < TILES; t++) {
    stored[t] = w->codes + (size_t)MIN(tile + t, last_tile) * s->words * TILE;
    const int16 lane = (int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    exists[t] = as_uint16(lane < s->out_channels - (tile + t) * TILE);
  }
  NO_UNROLL for (int tap = 0; tap < s->kernel_h * s->kernel_w; tap += s->segment_taps) {
    const int pixel = tap / s->kernel_w * s->dilation_h * s->in_w + tap % s->kernel_w * s->dilation_w;
    NO_UNROLL for (int at = first; at < stop; at += RUN) {
      const int position = MIN(at, last_position), step = tap * s->group_inputs + position - first;
      uint16 codes[RUN_WORDS][TILES], apart[RUN_WORDS][TILES];
      const bool has_whole_words = first_group == last_group && (step | stop - first | at - position) % 4 == 0;
      if (has_whole_words && position >= first && position + RUN <= stop) {
        UNROLL for (int word = 0; word < RUN_WORDS; word++) UNROLL for (int t = 0; t < TILES; t++) {
          global const uint* from = stored[t] + (size_t)(step / 4 + word) * TILE;
          PREFETCH(from + 32 * TILE);
          codes[word][t] = (WORDS_AT(from) ^ 0x80808080) & exists[t] & (position + 4 * word < at ? 0 : ~0u);
        }
      } else {
        gather_run(s, w->codes, channel, tap * s->group_inputs, position, at, apart);
        UNROLL for (int i = 0; i < RUN_WORDS * TILES; i++) codes[i / TILES][i % TILES] = apart[i / TILES][i % TILES];
      }
      if (!list_run(&lists, codes, pixel * s->in_channels + position)) {
        RunLists copy = lists;  // Copies let the common case keep both in registers.
        UNROLL for (int i = 0; i < RUN_WORDS * TILES; i++) apart[i / TILES][i % TILES] = codes[i / TILES][i % TILES];
        list_halves(&copy, apart, pixel * s->in_channels + position);
        lists = copy;
      }
    }
  }
  UNROLL for (int t = 0; t < TILES; t++)
    panel->start[t] = -lists.starts[t] - (zero - VALUE_OFFSET) * lists.code_sums[t];
  UNROLL for (int i = 0; i < LISTS; i++)
    panel->first[i] = shared->stop[i], panel->stop[i] = shared->stop[i] = lists.stop[i];
}
