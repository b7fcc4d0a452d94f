// A convolution and the depthwise one after it, whose large input never leaves L1.
//
// A task is a block of output lines of one image, by a range of channel tiles. For each tile in turn it computes the
// first layer a line at a time into a ring, and an output line as soon as the ring holds its taps. Channels are whole
// tiles, the reduction is one chunk, and both epilogues have only operands per channel.
//
// A narrow line would fill the register tile badly. So with `is_narrow`, the block's first layer is computed at once,
// into `plane`, and its lines are copied from there.
//
// Both sums are so short that a batch norm after them would take as long as they do. So each epilogue's leading
// arithmetic is folded into a copy of the tile's weights and into the value that its sums start from.
//
// Scratch  panels [TILES, depth + 2, TILE], starts [TILES, TILE], filters [TILES, 1 + taps, TILE],
//          inputs [pixels of a block, pitch], plane [pixels of a block, TILES, TILE],
//          ring [taps_h, ring_pixels, TILES, TILE]
// Defines  UNFOLDS  the first layer is no plain product
//          PIXELS   outputs in registers; no line has fewer
//          STEP_W   the depthwise layer's stride along a line

#define WIDTH (TILES * TILE)

#define STEPS_FUNCTION(name, steps)                               \
  INLINE float16 name(const Epilogue e, float16 y, int channel) { \
    const int count = TILE;                                       \
    steps return y;                                               \
  }
STEPS_FUNCTION(first_scale, SCALE_STEPS)
STEPS_FUNCTION(first_shift, SHIFT_STEPS)
STEPS_FUNCTION(last_scale, LAST_SCALE_STEPS)
STEPS_FUNCTION(last_shift, LAST_SHIFT_STEPS)
STEPS_FUNCTION(run_last_epilogue, LAST_EPILOGUE_STEPS)

INLINE void copy_scaled(global float* to, global const float* from, int steps, float16 scale) {
  NO_UNROLL for (int i = 0; i < steps * TILE; i += TILE) AT16(to + i) = AT16(from + i) * scale;
}

// One line of one tile. `filter` has the sums' start and then the taps. Line i of the first layer lies in slot
// i % taps_h of the ring, and `first_slot` is that of this line's first tap within the image.
OUT_OF_LINE void depthwise_line(const Sizes* s, global const float* ring, global const float* filter,
                                const Epilogue* epilogue, global float* y, int top, int first_slot, int channel) {
  const Epilogue e = *epilogue;
  const int first_ky = MAX(0, -top), lines = MIN(s->taps_h, s->inner_h - top) - first_ky;
  const int taps_w = s->taps_w, width = s->last_w;
  const size_t line_floats = (size_t)s->ring_pixels * WIDTH, pitch = s->out_channels;
  global const float *first_line = ring + first_slot * line_floats, *end = ring + s->taps_h * line_floats;
  global const float *first_tap = filter + (1 + first_ky * taps_w) * TILE, *ahead = y + width * pitch;
  NO_UNROLL for (int next = 0; next < width; next += PIXELS) {
    const int ox = MIN(next, width - PIXELS);  // the last group overlaps the one before
    global float* out = y + ox * pitch;
    float16 sum[PIXELS];
    UNROLL for (int p = 0; p < PIXELS; p++, ahead += pitch) {
      sum[p] = AT16(filter);
      PREFETCH(ahead);
    }
    global const float *line = first_line, *tap = first_tap;
    int ky = lines;
    NO_UNROLL do {
      global const float* from = line + ox * STEP_W * WIDTH;
      int kx = taps_w;
      NO_UNROLL do {
        UNROLL for (int p = 0; p < PIXELS; p++) sum[p] += AT16(tap) * AT16(from + p * STEP_W * WIDTH);
        tap += TILE, from += WIDTH;
        OWN_REGISTER(from);  // or LLVM keeps each pixel for the next tap, and spills the sums
      } while (--kx);
      if ((line += line_floats) == end) line = ring;
    } while (--ky);
    UNROLL for (int p = 0; p < PIXELS; p++, out += pitch) AT16(out) = run_last_epilogue(e, sum[p], channel);
  }
}

kernel void conv_depthwise(PARAMETERS) {
  START_WORKER;
  const Weights w = {WEIGHT};
  const Epilogue e = NEW_EPILOGUE;
  global float *panels = SCRATCH(panels), *starts = SCRATCH(starts), *filters = SCRATCH(filters);
  global float *inputs = SCRATCH(inputs), *plane = SCRATCH(plane), *ring = SCRATCH(ring);
  const int tap_count = s.taps_h * s.taps_w;
  const int panel_floats = (s.depth + 2) * TILE, filter_floats = (1 + tap_count) * TILE;
  fill_zeros(ring, s.taps_h * s.ring_pixels * WIDTH);  // what the lines do not cover is their padding

  for (int task; draw_task(queue, &s, &task);) {
    const int part = task % s.tile_parts, block = task / s.tile_parts % s.line_blocks;
    const int image = task / s.tile_parts / s.line_blocks;
    const int first_line = share(block, s.line_blocks, s.last_h), stop_line = share(block + 1, s.line_blocks, s.last_h);
    const int first_inner = MAX(first_line * s.step_h - s.margin_top, 0);
    const int stop_inner = MIN((stop_line - 1) * s.step_h - s.margin_top + s.taps_h, s.inner_h);
    const int first_row = (image * s.inner_h + first_inner) * s.inner_w;
    if (UNFOLDS) unfold(&s, x, 0, first_row, (stop_inner - first_inner) * s.inner_w, 0, s.depth, inputs, s.pitch);
    global const float* rows = UNFOLDS ? inputs : x + (size_t)first_row * s.pitch;
    const int stop_tile = MIN((part + 1) * s.part_tiles, s.out_channels / TILE);

    for (int tile = part * s.part_tiles, tiles; tile < stop_tile; tile += tiles) {
      tiles = tile + TILES <= stop_tile ? TILES : 1;
      NO_UNROLL for (int t = 0, channel = tile * TILE; t < tiles; t++, channel += TILE) {
        global float *weights = panels + t * panel_floats, *filter = filters + t * filter_floats;
        copy_scaled(weights, panel(&w, &s, tile + t, 0, s.depth, weights), s.depth, first_scale(e, 1, channel));
        AT16(starts + t * TILE) = first_shift(e, AT16(bias + channel), channel);
        copy_scaled(filter + TILE, taps + (size_t)channel * tap_count, tap_count, last_scale(e, 1, channel));
        AT16(filter) = last_shift(e, AT16(last_bias + channel), channel);
      }
      Product p = {.a_pitch = s.pitch, .depth = s.depth, .epilogue = e};
      p.channel = tile * TILE, p.start = starts, p.b = panels, p.b_gap = panel_floats, p.ahead_gap = 64;
      const size_t next_panel = panel_address(&w, &s, tile + tiles, 0);
      if (s.is_narrow) {
        const int pixels = (stop_inner - first_inner) * s.inner_w;
        p.a = rows, p.out = plane;
        p.ahead = next_panel, p.ahead_step = MIN(64, 4 * STEP_BYTES * TILES * ROWS / pixels + 1);
        multiply(&p, pixels, tiles);
      }
      for (int line = first_line, inner = 0; line < stop_line; line++) {
        const int top = line * s.step_h - s.margin_top;
        for (inner = MAX(inner, top); inner < MIN(top + s.taps_h, s.inner_h); inner++) {
          const size_t first_pixel = (size_t)(inner - first_inner) * s.inner_w;
          p.out = ring + (inner % s.taps_h * s.ring_pixels + s.margin_left) * WIDTH;
          if (s.is_narrow) {
            copy_scaled(p.out, plane + first_pixel * WIDTH, s.inner_w * TILES, 1);
            continue;
          }
          p.a = rows + first_pixel * s.pitch;
          p.ahead = inner + 1 < stop_inner ? (size_t)(p.a + s.inner_w * s.pitch) : next_panel;
          p.ahead_step = 4 * 4 * ROWS;
          multiply(&p, s.inner_w, tiles);
        }
        global float* out = y + ((size_t)image * s.last_h + line) * s.last_w * s.out_channels;
        for (int t = 0, channel = p.channel; t < tiles; t++, channel += TILE)
          depthwise_line(&s, ring + t * TILE, filters + t * filter_floats, &e, out + channel, top,
                         MAX(top, 0) % s.taps_h, channel);
      }
    }
  }
}
