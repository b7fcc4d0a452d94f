// A 1x1 convolution by some levels of Strassen's recursion, unrolled by the host into 7^levels products.
//
// Each operand is a grid of side x side quadrants, side = 2^levels. The reduction is cut into slices.
// Pixels and channel tiles go to the quadrants in turn, so that a *leaf row* is `side` neighbouring pixels and
// a *leaf* is `side` neighbouring groups of TILES tiles. What lies past an edge counts as zero.
//
// A task is a block of leaf rows by a range of leaves. It forms the input's side of every product, reading each
// pixel once, multiplies by what strassen_weights.cl has formed, and sums the products into the result.
//
// Buffers  summed        float[leaves, chunks, products, TILES, chunk, TILE]
//          input_terms   the signed quadrants of each product
//          output_terms  the signed products of each quadrant of the result
// Scratch  zeros [TILES, TILE], pixels [side, side, chunks * chunk + TILE],
//          sums [products, block_rows, TILES, TILE], inputs [chunks, products, block_rows, PITCH]

OUT_OF_LINE void sum_inputs(const Sizes* s, global const io* x, global const int* terms, int leaf_row,
                            global float* pixels, global float* to, size_t plane) {
  const int side = s->side, rows = MIN(side, s->rows - leaf_row * side), pitch = s->chunks * s->chunk + TILE;
  for (int j = 0; j < side; j++) {
    const int first = j * s->slice, present = MAX(0, MIN(s->slice, s->depth - first));
    if (present) unfold(s, x, 0, leaf_row * side, rows, first, first + present, pixels + j * pitch, side * pitch);
    for (int i = 0; i < side; i++) {
      const int written = i < rows ? present : 0;
      fill_zeros(pixels + (i * side + j) * pitch + written, pitch - TILE - written);
    }
  }
  global const float* quadrants[LARGEST_SIDE * LARGEST_SIDE];
  for (int k = 0; k < s->slice; k += s->chunk) {
    for (int q = 0; q < side * side; q++) quadrants[q] = pixels + q * pitch + k;
    for (int product = 0; product < s->products; product++, to += plane) {
      for (int i = 0; i < s->chunk; i += TILE) PREFETCH(to + 2 * plane + i);
      sum_quadrants(to, quadrants, terms, product, s->chunk);
    }
  }
}

OUT_OF_LINE void finish_row(const Sizes* s, global const int* lists, global const float* sums, size_t plane,
                            global const float* bias, int leaf_row, int first_tile, const Epilogue* epilogue,
                            global io* y) {
  const Epilogue e = *epilogue;
  for (int i = 0; i < s->side && leaf_row * s->side + i < s->rows; i++)
    for (int j = 0; j < s->side; j++) {
      const int channel = (first_tile + j * TILES) * TILE, quadrant = i * s->side + j;
      if (channel >= s->out_channels) break;
      float16 sum = 0;
      NO_UNROLL for (int t = lists[quadrant]; t < lists[quadrant + 1]; t += 2)  // a list has an even length
        sum += AT16(sums + (lists[t] >> 1) * plane) * sign_of(lists[t]) +
               AT16(sums + (lists[t + 1] >> 1) * plane) * sign_of(lists[t + 1]);
      emit_tile(e, y, (size_t)(leaf_row * s->side + i) * s->out_channels + channel, channel,
                sum + AT16(bias + channel), 0, s->out_channels - channel);
    }
}

kernel void strassen(PARAMETERS) {
  START_WORKER;
  const int side = s.side, leaf_rows = (s.rows + side - 1) / side, panel_floats = s.chunk * TILE;
  const size_t sum_plane = s.sum_plane, input_plane = s.input_plane;
  const Epilogue e = NEW_EPILOGUE;
  global float *zeros = SCRATCH(zeros), *pixels = SCRATCH(pixels), *sums = SCRATCH(sums), *inputs = SCRATCH(inputs);
  fill_zeros(zeros, TILES * TILE);

  for (int task, ready_row = -1; draw_task(queue, &s, &task);) {
    const int first_row = task / s.tile_parts * s.block_rows, rows = MIN(s.block_rows, leaf_rows - first_row);
    const int first_leaf = task % s.tile_parts * s.part_tiles, stop_leaf = MIN(first_leaf + s.part_tiles, s.leaves);
    if (ready_row != first_row)
      for (int r = 0; r < rows; r++)
        sum_inputs(&s, x, input_terms, first_row + r, pixels, inputs + r * PITCH, input_plane);
    ready_row = first_row;

    global const float* b = summed + (size_t)first_leaf * s.chunks * s.products * TILES * panel_floats;
    for (int leaf = first_leaf; leaf < stop_leaf; leaf++) {
      const int first_tile = (s.first_leaf + leaf) * side * TILES;
      global const float* a = inputs;
      for (int k = 0; k < s.slice; k += s.chunk)
        for (int product = 0; product < s.products; product++, a += input_plane, b += TILES * panel_floats) {
          Product p;
          p.a = a;
          p.b = b;
          p.b_gap = panel_floats;
          p.depth = MIN(s.chunk, s.slice - k);
          p.out = sums + product * sum_plane;
          p.out_pitch = TILES * TILE;
          p.start = k ? p.out : zeros;
          p.start_pitch = k ? p.out_pitch : 0;
          p.ahead = (size_t)(b + TILES * panel_floats);  // the next product's, in two halves
          p.ahead_gap = 2 * TILES * panel_floats;
          p.ahead_step = MIN(64, 128 * TILES * ROWS / rows + 1);
          multiply(&p, rows, TILES);
        }
      for (int r = 0; r < rows; r++) {
        for (int i = 0; i < side; i++)
          for (int j = 0; j < side * TILES; j++)
            PREFETCH(y + (size_t)((first_row + r + 1) * side + i) * s.out_channels + (first_tile + j) * TILE);
        for (int t = 0; t < TILES; t++)
          finish_row(&s, output_terms, sums + (r * TILES + t) * TILE, sum_plane, bias, first_row + r,
                     first_tile + t, &e, y);
      }
    }
  }
}
