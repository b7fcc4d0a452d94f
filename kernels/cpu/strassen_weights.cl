// Forms the weight's side of every product of strassen.cl, which explains leaves.
//
// Buffers  terms  the signed quadrants of each product
// Scratch  panels [side * side, chunk, TILE]

// A panel that may run past the weight's edges.
INLINE global const float* padded_panel(const Weights* w, const Sizes* s, int tile, int first, int steps,
                                        global float* scratch) {
  const int present = tile * TILE < s->out_channels ? MAX(0, MIN(steps, s->depth - first)) : 0;
  global const float* found = present ? panel(w, s, tile, first, present, scratch) : scratch;
  if (present == steps) return found;
  for (int i = 0; i < steps; i++) AT16(scratch + i * TILE) = i < present ? AT16(found + i * TILE) : 0;
  return scratch;
}

// A task is one chunk of one leaf.
kernel void strassen_weights(PARAMETERS) {
  START_WORKER;
  const Weights w = {WEIGHT};
  const int side = s.side, panel_floats = s.chunk * TILE;
  global float* panels = SCRATCH(panels);
  global const float* quadrants[LARGEST_SIDE * LARGEST_SIDE];
  for (int task; draw_task(queue, &s, &task);) {
    const int first_tile = (s.first_leaf + task / s.chunks) * side * TILES, k = task % s.chunks * s.chunk;
    const int steps = MIN(s.chunk, s.slice - k);
    for (int t = 0; t < TILES; t++) {
      for (int q = 0; q < side * side; q++)
        quadrants[q] = padded_panel(&w, &s, first_tile + q % side * TILES + t, q / side * s.slice + k, steps,
                                    panels + q * panel_floats);
      for (int product = 0; product < s.products; product++)
        sum_quadrants(summed + (((size_t)task * s.products + product) * TILES + t) * panel_floats, quadrants,
                      terms, product, steps * TILE);
    }
  }
}
