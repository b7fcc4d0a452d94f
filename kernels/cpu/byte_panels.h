// Copies the 8-bit codes of TILES tiles into a *panel*, which lists *runs*. A run has the signed codes that meet
// RUN consecutive bytes of input, and the offset of those bytes from an output pixel's first input. So one loop
// serves every kernel size, stride and grouping. Codes that a run has no use for are zero.
//
// Without VNNI or sdot, pmaddubsw adds pairs of products into shorts, and widening those costs as much again. So a
// run's four words are added up as shorts first. A short then sums eight products, whose inputs are 0 to 255. If the
// eight codes' magnitudes add up to at most 257, that sum lies in a window of 2^16 numbers, and starting it from the
// right `start` makes the window that of a short. For example, codes of 60, -40 and six zeros give -10200 to 15300.
// Starting from 10200 - 32768, that is -32768 to -7268. Nearly all runs of 7-bit codes fit. One that does not is
// listed as two with half the codes each, and so on, so the sums are exact for any weight.
//
// Defines  TILES  channel tiles in registers

#define RUN 16
#define RUN_WORDS (RUN / 4)
#if defined(ARM) && defined(__ARM_FEATURE_MATMUL_INT8)
#define HAS_MATMUL 1
#else
#define HAS_MATMUL 0
#endif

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
  int first_run, runs;
} Panel;

_Static_assert(sizeof(Panel) <= 4 * PANEL_FLOATS && sizeof(Run) <= 4 * RUN_FLOATS, "the planner's sizes");

typedef struct {
  global Run* runs;
  global int* offsets;
  int count;
  uint16 code_sums[TILES], starts[TILES];
} RunList;

typedef char tile_codes __attribute__((ext_vector_type(4 * TILE)));
#define BYTE_ONES 0x01010101u

// Lists a run if its sums are sure to be exact.
INLINE bool list_run(RunList* list, const uint16 codes[RUN_WORDS][TILES], int offset) {
  global Run* run = list->runs + list->count;
  uint16 sums[TILES] = {0};
#if HAS_DOT
  UNROLL for (int t = 0; t < TILES; t++) UNROLL for (int word = 0; word < RUN_WORDS; word++) {
#if HAS_VNNI
    sums[t] = DOT_BYTES(sums[t], (uint16)BYTE_ONES, codes[word][t]);
#else
    sums[t] = ARM(sdot, sums[t], (uint4)BYTE_ONES, codes[word][t]);
#endif
    // smmla takes two words of two channels in a register: first those of the low eight channels.
    const uint16 first = codes[word & 2][t], second = codes[word | 1][t];
    run->codes[word][t] = !HAS_MATMUL ? codes[word][t] : word % 2 ? ZIP(first, second, 8) : ZIP(first, second, 0);
  }
#else
  uint16 excess = 0;
  UNROLL for (int t = 0; t < TILES; t++) {
    shorts magnitudes = 0;
    UNROLL for (int word = 0; word < RUN_WORDS; word++) {
      const tile_codes own = AS(codes[word][t], tile_codes);
      const shorts pair = AS(multiply_bytes(AS(own < (tile_codes)0 ? -own : own, uint16), BYTE_ONES), shorts);
      excess |= AS((shorts)128 - pair, uint16);  // pmaddubsw itself saturates beyond this
      magnitudes += pair;
      sums[t] = add_shorts(sums[t], multiply_bytes(BYTE_ONES, codes[word][t]));
      run->codes[word][t] = codes[word][t];
    }
    excess |= AS((shorts)257 - magnitudes, uint16);
    const shorts negative = (magnitudes - AS(sums[t], shorts)) >> (shorts)1;
    run->start[t] = AS(negative * (shorts)255 ^ (shorts)0x8000, uint16);
    sums[t] = add_halves(sums[t]);
  }
  const ulong4 either = as_ulong4(excess.lo | excess.hi);
  if ((either.x | either.y | either.z | either.w) & 0x8000800080008000) return false;
  UNROLL for (int t = 0; t < TILES; t++) list->starts[t] += add_halves(run->start[t]);
#endif
  UNROLL for (int t = 0; t < TILES; t++) list->code_sums[t] += sums[t];
  list->offsets[list->count++] = offset;
  return true;
}

// Quarters of codes are at most 32 in magnitude, so they always fit.
OUT_OF_LINE void list_in_parts(RunList* list, const uint16 codes[RUN_WORDS][TILES], int offset) {
  uint16 pending[3][RUN_WORDS][TILES];
  UNROLL for (int i = 0; i < RUN_WORDS * TILES; i++) pending[0][i / TILES][i % TILES] = codes[i / TILES][i % TILES];
  for (int top = 0; top >= 0;) {
    UNROLL for (int word = 0; word < RUN_WORDS; word++) UNROLL for (int t = 0; t < TILES; t++) {
      const tile_codes whole = AS(pending[top][word][t], tile_codes), part = whole >> (tile_codes)1;
      pending[top][word][t] = AS(whole - part, uint16), pending[top + 1][word][t] = AS(part, uint16);
    }
    for (top++; top >= 0 && list_run(list, pending[top], offset);) top--;
  }
}

// Gathers a run code by code. Byte i of it is at `position + i` in a segment, whose steps start at `first_step`, and
// the bytes before `fresh` belong to the run before.
OUT_OF_LINE void gather_run(const Sizes* s, global const uint* stored, int first_channel, int first_step, int position,
                            int fresh, uint16 codes[RUN_WORDS][TILES]) {
  UNROLL for (int i = 0; i < RUN_WORDS * TILES; i++) codes[i / TILES][i % TILES] = 0;
  NO_UNROLL for (int lane = 0; lane < MIN(TILES * TILE, s->out_channels - first_channel); lane++) {
    const int channel = first_channel + lane, own = channel / s->group_outputs * s->group_inputs;
    global const uchar* row = (global const uchar*)(stored + (size_t)(channel / TILE) * s->words * TILE + channel % TILE);
    const int stop = MIN(position + RUN, own + s->group_inputs * s->segment_taps);
    NO_UNROLL for (int at = MAX(fresh, own); at < stop; at++) {
      const uint step = first_step + at - own, i = at - position;
      ((uchar*)codes)[(i / 4 * TILES * TILE + lane) * 4 + i % 4] = row[step / 4 * 4 * TILE + step % 4] ^ 128;
    }
  }
}

// A *segment* is `segment_taps` taps of a line of the kernel, whose inputs adjoin. Its last run steps back, so that
// no read passes its end. Only a segment shorter than a run is overrun, and the planner leaves room for that.
OUT_OF_LINE void fill_panel(const Sizes* s, const Weights* w, int tile, int zero, RunList* shared, global Panel* panel) {
  RunList list = {shared->runs, shared->offsets, shared->count};
  const int channel = tile * TILE, last_tile = (s->out_channels - 1) / TILE;
  const int first_group = channel / s->group_outputs;
  const int last_group = (MIN(channel + TILES * TILE, s->out_channels) - 1) / s->group_outputs;
  const int first = first_group * s->group_inputs, stop = (last_group + 1) * s->group_inputs * s->segment_taps;
  const int last_position = MAX(s->in_channels * s->segment_taps - RUN, 0);
  global const uint* stored[TILES];
  UNROLL for (int t = 0; t < TILES; t++) stored[t] = w->codes + (size_t)MIN(tile + t, last_tile) * s->words * TILE;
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
          codes[word][t] = (WORDS_AT(from) ^ 0x80808080) & (position + 4 * word < at ? 0 : ~0u);
        }
      } else {
        gather_run(s, w->codes, channel, tap * s->group_inputs, position, at, apart);
        UNROLL for (int i = 0; i < RUN_WORDS * TILES; i++) codes[i / TILES][i % TILES] = apart[i / TILES][i % TILES];
      }
      if (!list_run(&list, codes, pixel * s->in_channels + position)) {
        RunList copy = list;  // Copies let the common case keep both in registers.
        UNROLL for (int i = 0; i < RUN_WORDS * TILES; i++) apart[i / TILES][i % TILES] = codes[i / TILES][i % TILES];
        list_in_parts(&copy, apart, pixel * s->in_channels + position);
        list = copy;
      }
    }
  }
  UNROLL for (int t = 0; t < TILES; t++) panel->start[t] = -list.starts[t] - (zero - VALUE_OFFSET) * list.code_sums[t];
  panel->first_run = shared->count, panel->runs = list.count - shared->count;
  shared->count = list.count;
}
