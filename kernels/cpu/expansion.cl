// A convolution and the depthwise one after it, whose large input never leaves L1.
//
// A task is a band of output lines of one image, by a range of channel tiles. For each tile in turn it computes the
// first layer a line at a time into a ring, and an output line as soon as the ring holds its taps. Channels are whole
// tiles, the reduction is one chunk, and both epilogues have only operands per channel.
//
// Scratch  panels [TILES, depth, TILE], inputs [pixels of a band, pitch], ring [taps_h, ring_pixels, TILES, TILE]
// Defines  UNFOLDS  the first layer is no plain product
//          PIXELS   outputs in registers; no line has fewer
//          STEP_W   the depthwise layer's stride along a line

#define WIDTH (TILES * TILE)

INLINE float16 run_last_epilogue(const Epilogue e, float16 y, int channel) {
  const int count = TILE;
  LAST_EPILOGUE_STEPS
  return y;
}

// One line of one tile. Line i of the first layer lies in slot i % taps_h of the ring.
OUT_OF_LINE void depthwise_line(const Sizes* s, global const float* ring, global const float* taps,
                                global const float* bias, const Epilogue* epilogue, global float* y, int top,
                                int channel) {
  const Epilogue e = *epilogue;
  const int first_ky = MAX(0, -top), stop_ky = MIN(s->taps_h, s->inner_h - top), taps_w = s->taps_w;
  const size_t line_floats = (size_t)s->ring_pixels * WIDTH, pitch = s->out_channels;
  global const float *first_line = ring + (top + first_ky) % s->taps_h * line_floats, *end = ring + s->taps_h * line_floats;
  NO_UNROLL for (int next = 0; next < s->last_w; next += PIXELS) {
    const int ox = MIN(next, s->last_w - PIXELS);  // the last group overlaps the one before
    global float* out = y + ox * pitch;
    float16 sum[PIXELS];
    UNROLL for (int p = 0; p < PIXELS; p++) {
      sum[p] = AT16(bias + channel);
      PREFETCH(out + (s->last_w + p) * pitch);
    }
    global const float *line = first_line, *tap = taps + first_ky * taps_w * TILE;
    NO_UNROLL for (int ky = first_ky; ky < stop_ky; ky++) {
      global const float* from = line + ox * STEP_W * WIDTH;
      NO_UNROLL for (int kx = taps_w; kx; kx--, tap += TILE, from += WIDTH)
        UNROLL for (int p = 0; p < PIXELS; p++) sum[p] += AT16(tap) * AT16(from + p * STEP_W * WIDTH);
      if ((line += line_floats) == end) line = ring;
    }
    UNROLL for (int p = 0; p < PIXELS; p++) AT16(out + p * pitch) = run_last_epilogue(e, sum[p], channel);
  }
}

kernel void expansion(PARAMETERS) {
  START_WORKER;
  const Weights w = {WEIGHT};
  const Epilogue e = NEW_EPILOGUE;
  global float *panels = SCRATCH(panels), *inputs = SCRATCH(inputs), *ring = SCRATCH(ring);
  fill_zeros(ring, s.taps_h * s.ring_pixels * WIDTH);  // what the lines do not cover is their padding

  for (int task; draw_task(queue, &s, &task);) {
    const int part = task % s.tile_parts, band = task / s.tile_parts % s.bands, image = task / s.tile_parts / s.bands;
    const int first_line = share(band, s.bands, s.last_h), stop_line = share(band + 1, s.bands, s.last_h);
    const int first_inner = MAX(first_line * s.step_h - s.margin_top, 0);
    const int stop_inner = MIN((stop_line - 1) * s.step_h - s.margin_top + s.taps_h, s.inner_h);
    const int first_row = (image * s.inner_h + first_inner) * s.inner_w;
    if (UNFOLDS) unfold(&s, x, 0, first_row, (stop_inner - first_inner) * s.inner_w, 0, s.depth, inputs, s.pitch);
    global const float* rows = UNFOLDS ? inputs : x + (size_t)first_row * s.pitch;
    const int stop_tile = MIN((part + 1) * s.part_tiles, s.out_channels / TILE);

    for (int tile = part * s.part_tiles, tiles; tile < stop_tile; tile += tiles) {
      tiles = tile + TILES <= stop_tile ? TILES : 1;
      Product p = {.a_pitch = s.pitch, .depth = s.depth, .out_pitch = WIDTH, .is_result = true, .epilogue = e};
      p.channel = tile * TILE, p.start = bias + tile * TILE;
      p.b = panel(&w, &s, tile, 0, s.depth, panels);
      if (tiles > 1) p.b_gap = panel(&w, &s, tile + 1, 0, s.depth, panels + (s.depth + 2) * TILE) - p.b;
      for (int line = first_line, inner = 0; line < stop_line; line++) {
        const int top = line * s.step_h - s.margin_top;
        for (inner = MAX(inner, top); inner < MIN(top + s.taps_h, s.inner_h); inner++) {
          p.a = rows + (size_t)(inner - first_inner) * s.inner_w * s.pitch;
          p.out = ring + (inner % s.taps_h * s.ring_pixels + s.margin_left) * WIDTH;
          p.ahead = (size_t)(p.a + s.inner_w * s.pitch), p.ahead_gap = 64, p.ahead_step = 4 * 4 * ROWS;
          multiply(&p, s.inner_w, tiles);
        }
        global float* out = y + ((size_t)image * s.last_h + line) * s.last_w * s.out_channels;
        for (int t = 0, channel = p.channel; t < tiles; t++, channel += TILE)
          depthwise_line(&s, ring + t * TILE, taps + (size_t)channel * s.taps_h * s.taps_w, last_bias, &e,
                         out + channel, top, channel);
      }
    }
  }
}
