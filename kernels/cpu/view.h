// Panels of a view of a weight, made from those of the header before this one. Tap t of the view is the stored
// tap taps[t].
//
// Defines  SWAPS_CHANNELS  whether the view's inputs are the stored outputs, and the other way round

#if SWAPS_CHANNELS
// to[c, r] = from[r, c], for TILE x TILE floats.
INLINE void transpose_tile(global const float* from, global float* to) {
  UNROLL for (int r = 0; r < TILE; r += 8)
    UNROLL for (int c = 0; c < TILE; c += 4) {
      float8 v[4];
      UNROLL for (int i = 0; i < 4; i++)
        v[i] = (float8)(AT4(from + (r + i) * TILE + c), AT4(from + (r + i + 4) * TILE + c));
      transpose_halves(v);
      UNROLL for (int i = 0; i < 4; i++) AT8(to + (c + i) * TILE + r) = v[i];
    }
}
#endif

// Uses 2 * TILE steps of `scratch` beyond the panel's own.
OUT_OF_LINE global const float* view_panel(const Weights* w, const Sizes* s, int tile, int first_step, int steps,
                                           global float* scratch) {
  Sizes stored = *s;
  stored.depth = s->stored_depth, stored.group_inputs = s->stored_inputs;
  int tap = first_step / s->view_inputs, input = first_step % s->view_inputs;
  for (int done = 0, run; done < steps; done += run) {
    global float* to = scratch + done * TILE;
    const int start = w->taps[tap] * s->stored_inputs;
#if SWAPS_CHANNELS
    const int skipped = input % TILE, present = MIN(TILE, s->stored_inputs - tile * TILE);
    run = MIN(MIN(TILE - skipped, s->view_inputs - input), steps - done);
    global float *square = scratch + steps * TILE, *turned = square + TILE * TILE;
    global const float* from = panel(w, &stored, input / TILE, start + tile * TILE, present, square);
    // The view's next tile lies right after this one, but the stored tiles are far apart.
    const size_t ahead = panel_address(w, &stored, input / TILE, start + (tile + 2) * TILE);
    UNROLL for (int line = 0; line < TILE * STEP_BYTES; line += 64) PREFETCH(ahead + line);
    if (present < TILE) {
      for (int i = 0; i < TILE; i++) AT16(square + i * TILE) = i < present ? AT16(from + i * TILE) : 0;
      from = square;
    }
    transpose_tile(from, run == TILE ? to : turned);
    from = run == TILE ? to : turned + skipped * TILE;
#else
    run = MIN(s->view_inputs - input, steps - done);
    global const float* from = panel(w, &stored, tile, start + input, run, to);
#endif
    if (from != to) NO_UNROLL for (int i = 0; i < run * TILE; i += TILE) AT16(to + i) = AT16(from + i);
    if ((input += run) == s->view_inputs) input = 0, tap++;
  }
  return scratch;
}

#define panel view_panel
#define panel_address(w, s, tile, first_step) ((size_t)(w)->taps)  // the kernel cannot tell what comes next
