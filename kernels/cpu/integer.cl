// y[m, o] = epilogue(sum over k of unfolded x[m, k] * w[o, k] + bias[o]), for quantized w and x rounded to int8.
//
// A task is a block of output pixels by a range of channel tiles, in one group. A table leads from its rows and
// taps to the rounded pixels, so nothing is unfolded. A tile's codes are unpacked a few segments at a time, and
// stay in L1 while the rows pass. Each segment is summed exactly, and then scaled and added to a float32 total.
//
// Buffers  segment_table  those of one tap. With several taps, each tap starts at a word
// Scratch  panels of PANEL_BYTES in all, totals [block_rows, TILES, TILE], and the arrays of Inputs
// Defines  TILES  channel tiles in registers, for each of ROWS rows

#if FIRST_FORM == BYTES && (TILES == 1 || defined(__AVX512F__))
#define ROWS 6
#else  // the codes then take no registers: each instruction reads its own from L1
#define ROWS 3
#endif
#define EMITTED_ROWS 12

// One segment. A *lane* is four codes of each channel.
typedef struct {
  float16 scale[TILES], offset[TILES];
  size_t lanes;
  global const char* inputs;  // its segment of slot 0
  global const uint* table;   // its tap's row
} Panel;
#define CODES_OF(panel) ((global uint16*)((panel) + 1))  // [SEGMENT / 4, variants, TILES]

INLINE int variants_of(Form form) { return form == SIGNED ? 4 : 1; }
INLINE int panel_bytes(Form form) { return sizeof(Panel) + SEGMENT * TILE * TILES * variants_of(form); }
#define NEXT_PANEL(panel, form) ((global Panel*)((global char*)(panel) + panel_bytes(form)))

_Static_assert(sizeof(Rounded) == 4 * ROUNDED_FLOATS, "the planner's size of a Rounded");
_Static_assert(sizeof(Panel) + SEGMENT * TILE * TILES * 4 <= PANEL_BYTES, "room for one panel");

INLINE void unpack_codes(global const uint* codes, int place, int words, global uint16* to, const Form form) {
  NO_UNROLL for (int word = 0; word < words; word++, to += PER_BYTE * variants_of(form) * TILES) {
    const uint16 packed = word_at(codes, place + word);
    UNROLL for (int i = 0; i < PER_BYTE; i++) {
      const uint16 values = value_bytes(packed, i, 0, VALUE_BITS), bytes = values + (128 - FIELD_BIAS) * 0x01010101;
      // Unless they stay BYTES, the bias comes off, and a variant's bits say which of the odd codes are inverted.
      UNROLL for (int v = 0; v < variants_of(form); v++)
        to[(i * variants_of(form) + v) * TILES] =
            form == BYTES ? values : bytes ^ (0x80808080 ^ (v & 1 ? 0x0000FF00 : 0) ^ (v & 2 ? 0xFF000000 : 0));
    }
  }
}

// Unpacks `count` segments, numbered through all taps. Any beyond `tiles` repeat the last.
OUT_OF_LINE void fill_panels(const Sizes* s, const Weights* w, global const Segment* segments, const Inputs* inputs,
                             int first_tile, int tiles, int first, int count, global Panel* panel) {
  int tap = first / s->segments, i = first % s->segments;
  NO_UNROLL for (; count; count--, panel = NEXT_PANEL(panel, inputs->form)) {
    const Segment segment = segments[i];
    panel->lanes = segment.words * PER_WORD / 4;
    panel->inputs = inputs->rounded + (size_t)i * s->slots * rounded_bytes(inputs->form);
    panel->table = inputs->table + tap * s->block_rows;
    NO_UNROLL for (int t = 0; t < TILES; t++) {
      const size_t tile = first_tile + MIN(t, tiles - 1);
      const size_t at = (tile * s->blocks + segment.block) * TILE;
      const float16 coefficient = AT16(w->coefficient + tile * TILE);
      PREFETCH(w->scale + at + 16 * TILE);
      if (!s->symmetric) PREFETCH(w->offset + at + 16 * TILE);
      panel->scale[t] = read_scales(w->scale + at) * coefficient;
      panel->offset[t] = s->symmetric ? 0 : read_scales(w->offset + at) * coefficient;
      const int word = tap * s->group_inputs / PER_WORD + segment.first_word;
      global const uint* codes = w->codes + (tile * s->words + GROUP_START(word)) * TILE;
      IN_FORM(inputs->form, unpack_codes, codes, PLACE_OF(word), segment.words, CODES_OF(panel) + t);
    }
    if (++i == s->segments) i = 0, tap++;
  }
}

INLINE void multiply_lane(global const Panel* panel, global const Rounded* x[ROWS], size_t lane,
                          uint16 sum[ROWS][TILES], const int rows, const Form form) {
  global const uint16* lane_codes = CODES_OF(panel) + lane * variants_of(form) * TILES;
  uint16 held[TILES];
  UNROLL for (int t = 0; t < TILES; t++) held[t] = lane_codes[t];
  UNROLL for (int r = 0; r < rows; r++) {
    const uint input = x[r]->input[lane], signs = form == SIGNED ? x[r]->signs[lane] : 0x10001;
    const size_t variant = form == SIGNED ? x[r]->variant[lane] : 0;
    global const uint16* own = (global const uint16*)((global const long*)lane_codes + variant);
    UNROLL for (int t = 0; t < TILES; t++) {
      const uint16 codes = ROWS == 6 ? held[t] : own[t];
#if HAS_DOT
      sum[r][t] = add_products(sum[r][t], codes, input);
#else
      uint16 products =
          form == BYTES ? multiply_bytes(codes, input) : multiply_shorts(multiply_bytes(input, codes), signs);
      PIN(products);
      sum[r][t] = form == BYTES ? add_shorts(sum[r][t], products) : sum[r][t] + products;
#endif
      PIN(sum[r][t]);
    }
  }
}

// Adds the products of a segment's lanes to the sums. The inputs of a spare lane are zero, so its codes do not matter.
#if defined(ARM) && defined(__ARM_FEATURE_MATMUL_INT8) && ROWS == 6
// smmla multiplies two rows by two channels, over eight inputs: two lanes. A register of its sums holds
//
//   row r channel c,  row r channel c + 1,  row r + 1 channel c,  row r + 1 channel c + 1
//
// So pairs[r] has the low eight channels of rows r and r + 1, and pairs[r + 1] the high eight.
INLINE void multiply_lanes(global const Panel* panel, global const Rounded* x[ROWS], uint16 sum[ROWS][TILES],
                           const int rows, const Form form) {
  UNROLL for (int t = 0; t < TILES; t++) {
    uint16 pairs[ROWS] = {0};
    NO_UNROLL for (size_t lane = 0; lane < panel->lanes; lane += 2) {
      const uint16 first = SIGNED_BYTES(CODES_OF(panel)[lane * TILES + t]);
      const uint16 second = SIGNED_BYTES(CODES_OF(panel)[(lane + 1) * TILES + t]);
      const uint16 low = ZIP(first, second, 0), high = ZIP(first, second, 8);
      UNROLL for (int r = 0; r < rows; r += 2) {
        const uint4 inputs = (uint4)(*(global uint2*)(x[r]->input + lane), *(global uint2*)(x[r + 1]->input + lane));
        pairs[r] = ARM(smmla, pairs[r], inputs, low);
        pairs[r + 1] = ARM(smmla, pairs[r + 1], inputs, high);
      }
    }
    UNROLL for (int r = 0; r < rows; r += 2) {
      const ulong16 both = (ulong16)(AS(pairs[r], ulong8), AS(pairs[r + 1], ulong8));
      sum[r][t] += as_uint16(both.even);
      sum[r + 1][t] += as_uint16(both.odd);
    }
  }
}
#else
INLINE void multiply_lanes(global const Panel* panel, global const Rounded* x[ROWS], uint16 sum[ROWS][TILES],
                           const int rows, const Form form) {
  const size_t lanes = panel->lanes;
  size_t lane = 0;
  NO_UNROLL do {
    multiply_lane(panel, x, lane, sum, rows, form);
    multiply_lane(panel, x, lane + 1, sum, rows, form);
  } while ((lane += 2) < lanes);
}
#endif

typedef struct {
  global const Panel *panels, *stop;
  bool is_first;
  size_t ahead, ahead_step, ahead_gap;  // the next panels' codes, of which each segment fetches two lines per tile
} Pass;

INLINE void multiply_pass(Pass* pass, int row, global float16* totals, const int rows, const Form form) {
  if (pass->is_first) UNROLL for (int i = 0; i < rows * TILES; i++) totals[i] = 0;
  NO_UNROLL for (global const Panel* panel = pass->panels; panel != pass->stop; panel = NEXT_PANEL(panel, form)) {
    UNROLL for (int i = 0; i < 2 * TILES; i++) PREFETCH(pass->ahead + i / 2 * pass->ahead_gap + i % 2 * 64);
    pass->ahead += pass->ahead_step;
    global const Rounded* x[ROWS];
    uint16 sum[ROWS][TILES];
    UNROLL for (int r = 0; r < rows; r++) {
      x[r] = (global const Rounded*)(panel->inputs + panel->table[row + r]);
      UNROLL for (int t = 0; t < TILES; t++) sum[r][t] = form == POSITIVE ? 0 : x[r]->start;
    }
    multiply_lanes(panel, x, sum, rows, form);
    UNROLL for (int r = 0; r < rows; r++) UNROLL for (int t = 0; t < TILES; t++) {
      const float16 code_sum = CONVERT(form == BYTES ? whole_sums(sum[r][t]) : as_int16(sum[r][t]), float16);
      totals[r * TILES + t] += weighted_sum(code_sum, x[r]->sum, panel->scale[t], panel->offset[t]) * x[r]->step;
    }
  }
}

// The rows are rounded up to a multiple of ROWS / 3.
OUT_OF_LINE void multiply_rows(Pass* shared, int row, int stop, global float16* totals, Form form) {
  Pass pass = *shared;
  NO_UNROLL for (; row + ROWS <= stop; row += ROWS)
    IN_FORM(form, multiply_pass, &pass, row, totals + row * TILES, ROWS);
  NO_UNROLL for (; row < stop; row += ROWS / 3)
    IN_FORM(form, multiply_pass, &pass, row, totals + row * TILES, ROWS / 3);
  shared->ahead = pass.ahead;
}

// Where a task's outputs go: channel c of the part is column `column + c`, from `first_channel` to `stop_channel`.
typedef struct {
  int first_row, rows, column, first_channel, stop_channel;
} Outputs;

INLINE void multiply_tiles(const Sizes* s, const Part* part, int tile, int tiles, global const Segment* segments,
                           const Inputs* inputs, global Panel* panels, global float16* totals, const Outputs out,
                           const Epilogue e, global io* y) {
  const Weights* w = &part->leaves;
  const int count = s->kernel_h * s->kernel_w * s->segments, held = PANEL_BYTES / panel_bytes(inputs->form);
  Pass pass = {panels};
  pass.ahead_gap = panel_address(w, s, 1, 0) - panel_address(w, s, 0, 0);
  pass.ahead_step = MIN(128, 2 * SEGMENT * STEP_BYTES * ROWS / out.rows + 1);
  for (int first = 0;; first += held) {
    const int next = MIN(first + held, count);
    const int next_step = next / s->segments * s->group_inputs + segments[next % s->segments].first_channel;
    fill_panels(s, w, segments, inputs, tile, tiles, first, next - first, panels);
    pass.stop = (global Panel*)((global char*)panels + (next - first) * panel_bytes(inputs->form));
    pass.is_first = first == 0;
    pass.ahead = next < count ? panel_address(w, s, tile, next_step) : panel_address(w, s, tile + TILES, 0);
    if (next == count) break;
    multiply_rows(&pass, 0, out.rows, totals, inputs->form);
  }
  // The last panels take a few rows at a time, so that their arithmetic hides fetching the result's lines.
  for (int row = 0, stop; row < out.rows; row = stop) {
    stop = MIN(row + EMITTED_ROWS, out.rows);
    const size_t at = (size_t)(out.first_row + row) * s->out_channels + out.column + tile * TILE;
    UNROLL for (int r = 0; r < EMITTED_ROWS; r++) UNROLL for (int t = 0; t < TILES; t++) {
      PREFETCH(y + at + (size_t)r * s->out_channels + t * TILE);
      prefetch_operands(e, at + (size_t)r * s->out_channels + t * TILE);
    }
    multiply_rows(&pass, row, stop, totals, inputs->form);
    NO_UNROLL for (int t = 0, channel = tile * TILE; t < tiles; t++, channel += TILE) {
      const float16 bias = AT16(part->bias + channel);
      const int first = out.first_channel - channel, lanes = out.stop_channel - channel;
#define EMIT_ROWS(first, lanes)                                                          \
  NO_UNROLL for (int r = row; r < stop; r++)                                             \
    emit_tile(e, y, at + (size_t)(r - row) * s->out_channels + t * TILE, out.column + channel, \
              totals[r * TILES + t] + bias, first, lanes)
      if (first <= 0 && lanes >= TILE) EMIT_ROWS(0, TILE);
      else EMIT_ROWS(first, lanes);
    }
  }
}

kernel void integer(PARAMETERS) {
  START_WORKER;
  const Epilogue e = NEW_EPILOGUE;
  const Part parts[] = NEW_PARTS;
  Inputs inputs = {(global int2*)SCRATCH(seen), (global int*)SCRATCH(pixels), (global uint*)SCRATCH(table),
                   (global char*)SCRATCH(rounded)};

  for (int task, ready = -1; draw_task(queue, &s, &task);) {
    const int block = task / s.tile_parts, group = block % s.groups;
    Outputs out = {block / s.groups * s.block_rows};
    out.rows = MIN(s.block_rows, s.rows - out.first_row);
    if (ready != block) round_rows(&s, x + group * s.group_inputs, segment_table, out.first_row, out.rows, &inputs);
    ready = block;
    int skipped = task % s.tile_parts * s.part_tiles;
    NO_UNROLL for (int i = 0; i < WEIGHTS; out.column += parts[i++].channels) {
      out.first_channel = parts[i].channels / s.groups * group;
      out.stop_channel = parts[i].channels / s.groups * (group + 1);
      const int first = out.first_channel / TILE, end = (out.stop_channel + TILE - 1) / TILE;
      const int stop = MIN(first + skipped + s.part_tiles, end);
      for (int tile = first + MAX(skipped, 0); tile < stop; tile += TILES)
        multiply_tiles(&s, parts + i, tile, MIN(TILES, stop - tile), segment_table, &inputs,
                       (global Panel*)SCRATCH(panels), (global float16*)SCRATCH(totals), out, e, y);
      skipped -= end - first;
    }
  }
}
