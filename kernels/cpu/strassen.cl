// A 1x1 convolution by `levels` of Strassen's recursion, unrolled by the host into 7^levels products.
//
// Each operand is a grid of side x side quadrants, side = 2^levels. The reduction is cut into slices.
// Pixels and channel tiles are dealt out in turn, so that a *leaf row* is `side` neighbouring pixels and
// a *leaf tile* is `side` neighbouring groups of TILES tiles. What lies past an edge counts as zero.
// A task is a block of leaf rows by a range of leaf tiles. It sums the input's quadrants for all products,
// reading each pixel once; then for each leaf tile it sums the weight's, multiplies, and sums the products.
//
// Buffers  input_terms, weight_terms  the signed quadrants of each product
//          output_terms               the signed products of each quadrant of the result
//          Each is a list of lists: entries i and i + 1 bound list i. A term is 2 * index + is_negative.
// Scratch  zeros, the summed weight [TILES, CHUNK, TILE], staging [side * side, TILES, CHUNK, TILE],
//          sums [products, block_rows, TILES, TILE], inputs [chunks, products, block_rows, PITCH]

#define CHUNK (PITCH - TILE)
#define PANEL (CHUNK * TILE)
#define LARGEST_SIDE 32

INLINE float sign_of(int term) { return term & 1 ? -1 : 1; }

INLINE void add_terms(global float* to, global const float* const* quadrants,
                      global const int* terms, int floats, const int count, bool is_first) {
  global const float* from[4];
  float sign[4];
  UNROLL for (int t = 0; t < count; t++) from[t] = quadrants[terms[t] >> 1], sign[t] = sign_of(terms[t]);
  NO_UNROLL for (int i = 0; i < floats; i += TILE) {
    float16 sum = AT16(from[0] + i) * sign[0];
    UNROLL for (int t = 1; t < count; t++) sum += AT16(from[t] + i) * sign[t];
    AT16(to + i) = is_first ? sum : sum + AT16(to + i);
  }
}

// A product's list has a power of two of terms.
OUT_OF_LINE void sum_quadrants(global float* to, global const float* const* quadrants,
                               global const int* lists, int product, int floats) {
  global const int* terms = lists + lists[product];
  const int count = lists[product + 1] - lists[product];
  if (count == 1) add_terms(to, quadrants, terms, floats, 1, true);
  if (count == 2) add_terms(to, quadrants, terms, floats, 2, true);
  if (count >= 4) add_terms(to, quadrants, terms, floats, 4, true);
  for (int t = 4; t < count; t += 4) add_terms(to, quadrants, terms + t, floats, 4, false);
}

OUT_OF_LINE void sum_inputs(const Sizes* s, global const io* x, global const int* terms, int leaf_row,
                            global float* staging, global float* to, size_t plane) {
  const int side = s->side, rows = MIN(side, s->rows - leaf_row * side);
  global const float* quadrants[LARGEST_SIDE * LARGEST_SIDE];
  for (int q = 0; q < side * side; q++) quadrants[q] = staging + q * PITCH;
  for (int k = 0; k < s->slice; k += CHUNK) {
    const int steps = MIN(CHUNK, s->slice - k);
    for (int j = 0; j < side; j++) {
      const int first = j * s->slice + k, present = MAX(0, MIN(steps, s->depth - first));
      if (present) unfold(s, x, 0, leaf_row * side, rows, first, first + present, staging + j * PITCH, side * PITCH);
      for (int i = 0; i < side; i++) {
        const int written = i < rows ? present : 0;
        fill_zeros(staging + (i * side + j) * PITCH + written, (steps + TILE - 1) / TILE * TILE - written);
      }
    }
    for (int product = 0; product < s->products; product++, to += plane)
      sum_quadrants(to, quadrants, terms, product, steps);
  }
}

// A panel that may run past the weight's edges.
INLINE global const float* padded_panel(const Weights* w, const Sizes* s, int tile, int first, int steps,
                                        global float* scratch) {
  const int present = tile * TILE < s->out_channels ? MAX(0, MIN(steps, s->depth - first)) : 0;
  global const float* found = present ? panel(w, s, tile, first, present, scratch) : scratch;
  if (present == steps) return found;
  for (int i = 0; i < steps; i++) AT16(scratch + i * TILE) = i < present ? AT16(found + i * TILE) : 0;
  return scratch;
}

OUT_OF_LINE void finish_row(const Sizes* s, global const int* lists, global const float* sums, size_t plane,
                            global const float* bias, int leaf_row, int first_tile, global io* y) {
  for (int i = 0; i < s->side && leaf_row * s->side + i < s->rows; i++)
    for (int j = 0; j < s->side; j++) {
      const int channel = (first_tile + j * TILES) * TILE, quadrant = i * s->side + j;
      if (channel >= s->out_channels) break;
      float16 sum = 0;
      NO_UNROLL for (int t = lists[quadrant]; t < lists[quadrant + 1]; t++)
        sum += AT16(sums + (lists[t] >> 1) * plane) * sign_of(lists[t]);
      write_tile(y + (size_t)(leaf_row * s->side + i) * s->out_channels + channel,
                 activate(sum + AT16(bias + channel), s->low, s->high), 0, s->out_channels - channel);
    }
}

kernel void strassen(global const Sizes* sizes, global int* queue, global float* scratch, global const io* x,
                     global io* y, global const float* bias, WEIGHT_PARAMETERS, global const int* input_terms,
                     global const int* weight_terms, global const int* output_terms) {
  const Sizes s = *sizes;
  const Weights w = {WEIGHT_ARGUMENTS};
  const int side = s.side, leaf_rows = (s.rows + side - 1) / side;
  const size_t sum_plane = s.block_rows * TILES * TILE + TILE, input_plane = s.block_rows * PITCH + TILE;
  global float* zeros = join(queue, scratch, &s);
  global float* summed = zeros + TILES * TILE;
  global float* staging = summed + TILES * PANEL;
  global float* sums = staging + side * side * TILES * PANEL;
  global float* inputs = sums + s.products * sum_plane;
  global const float* quadrants[TILES][LARGEST_SIDE * LARGEST_SIDE];
  fill_zeros(zeros, TILES * TILE);

  for (int task, ready_row = -1; draw_task(queue, &s, &task);) {
    const int first_row = task / s.tile_parts * s.block_rows, rows = MIN(s.block_rows, leaf_rows - first_row);
    const int first_leaf = task % s.tile_parts * s.part_tiles, stop_leaf = MIN(first_leaf + s.part_tiles, s.leaf_tiles);
    if (ready_row != first_row)
      for (int r = 0; r < rows; r++)
        sum_inputs(&s, x, input_terms, first_row + r, staging, inputs + r * PITCH, input_plane);
    ready_row = first_row;

    for (int leaf = first_leaf; leaf < stop_leaf; leaf++) {
      const int first_tile = leaf * side * TILES;
      for (int k = 0; k < s.slice; k += CHUNK) {
        const int steps = MIN(CHUNK, s.slice - k);
        for (int t = 0; t < TILES; t++)
          for (int q = 0; q < side * side; q++)
            quadrants[t][q] = padded_panel(&w, &s, first_tile + q % side * TILES + t, q / side * s.slice + k, steps,
                                           staging + (q * TILES + t) * PANEL);
        for (int product = 0; product < s.products; product++) {
          for (int t = 0; t < TILES; t++)
            sum_quadrants(summed + t * PANEL, quadrants[t], weight_terms, product, steps * TILE);
          Product p;
          p.a = inputs + (k / CHUNK * s.products + product) * input_plane;
          p.b = summed;
          p.b_gap = PANEL;
          p.depth = steps;
          p.out = sums + product * sum_plane;
          p.out_pitch = TILES * TILE;
          p.start = k ? p.out : zeros;
          p.start_pitch = k ? p.out_pitch : 0;
          // The summed inputs are far larger than L2, so each pass fetches the rows of the next.
          p.ahead = (size_t)(p.a + ROWS * PITCH);
          p.ahead_step = (ROWS * PITCH * 16 + steps - 1) / steps;
          p.ahead_gap = 64;
          multiply(&p, rows, TILES);
        }
      }
      for (int r = 0; r < rows; r++)
        for (int t = 0; t < TILES; t++)
          finish_row(&s, output_terms, sums + (r * TILES + t) * TILE, sum_plane, bias, first_row + r, first_tile + t, y);
    }
  }
}
