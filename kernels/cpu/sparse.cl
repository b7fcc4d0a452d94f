// A block-sparse convolution, whose time falls with the number of kept blocks.
//
// Vectors run along pixels. A task takes a block of *positions*, output pixels numbered row by row on a
// grid that may have spare columns and rows. It packs their input as [channel, slot], and then each block
// of the weight costs one row of that times BLOCK_OC values. The slots form *strips*: slot j of a strip
// holds the pixel at its (dy, dx) from position j. Taps that differ by whole positions share a strip at
// different shifts, so a 3x3 kernel packs its input once and not nine times.
//
// Buffers  strips       int[strip_count, 3]: dy, dx, and the slots it has beyond the block's own
//          row_offsets  int[K]: where reduction step k starts in the packed input
// Scratch  zeros [zero_floats], band starts, sums [TILE, VECTORS, LANES], packed input [inputs, pitch]
// Defines  BLOCK_OC  1, 2, 4 or 8
//          LANES     8 or 16 pixels in a vector
//          VECTORS   vectors in registers for each of up to 4 channels, at most 8

#define HEIGHT MIN(BLOCK_OC, 4)  // blocks of 8 are walked twice
#if LANES == 16
typedef float16 pixels;
#define PIXELS_AT AT16
#else
typedef float8 pixels;
#define PIXELS_AT AT8
#endif

// Transposes the 4x4 halves of four vectors.
INLINE void transpose_halves(float8* v) {
  const float8 low01 = SHUFFLE(v[0], v[1], 0, 8, 1, 9, 4, 12, 5, 13), high01 = SHUFFLE(v[0], v[1], 2, 10, 3, 11, 6, 14, 7, 15);
  const float8 low23 = SHUFFLE(v[2], v[3], 0, 8, 1, 9, 4, 12, 5, 13), high23 = SHUFFLE(v[2], v[3], 2, 10, 3, 11, 6, 14, 7, 15);
  v[0] = SHUFFLE(low01, low23, 0, 1, 8, 9, 4, 5, 12, 13);
  v[1] = SHUFFLE(low01, low23, 2, 3, 10, 11, 6, 7, 14, 15);
  v[2] = SHUFFLE(high01, high23, 0, 1, 8, 9, 4, 5, 12, 13);
  v[3] = SHUFFLE(high01, high23, 2, 3, 10, 11, 6, 7, 14, 15);
}

INLINE void transpose(const float8 rows[8], float8 columns[8]) {
  UNROLL for (int i = 0; i < 4; i++) {
    columns[i] = (float8)(rows[i].lo, rows[i + 4].lo);
    columns[i + 4] = (float8)(rows[i].hi, rows[i + 4].hi);
  }
  transpose_halves(columns);
  transpose_halves(columns + 4);
}

typedef struct {
  int image, y, x;
} Position;

INLINE Position position_at(const Sizes* s, int index) {
  return (Position){index / s->grid_w / s->grid_h, index / s->grid_w % s->grid_h, index % s->grid_w};
}

INLINE void advance(const Sizes* s, Position* at) {
  if (++at->x < s->grid_w) return;
  at->x = 0;
  if (++at->y == s->grid_h) at->y = 0, at->image++;
}

OUT_OF_LINE void pack_strip(const Sizes* s, global const io* x, global const io* zeros, Position at, int dy, int dx,
                            int slots, global float* packed) {
  const int channels = s->group_inputs;
  const size_t pitch = s->pitch;
  for (int slot = 0; slot < slots; slot += 8) {
    global const io* from[8];
    for (int i = 0; i < 8; i++, advance(s, &at)) {
      const int iy = at.y * s->stride_h + dy - s->pad_top, ix = at.x * s->stride_w + dx - s->pad_left;
      const bool inside = at.image < s->batch && (uint)iy < (uint)s->in_h && (uint)ix < (uint)s->in_w;
      from[i] = inside ? x + (((size_t)at.image * s->in_h + iy) * s->in_w + ix) * s->in_channels : zeros;
    }
    global float* to = packed + slot;
    int c = 0;
    NO_UNROLL for (; c + 8 <= channels; c += 8) {
      float8 rows[8], columns[8];
      UNROLL for (int i = 0; i < 8; i++) rows[i] = read8(from[i] + c);
      transpose(rows, columns);
      UNROLL for (int i = 0; i < 8; i++, to += pitch) AT8(to) = columns[i];
    }
    NO_UNROLL for (; c < channels; c++, to += pitch) UNROLL for (int i = 0; i < 8; i++) to[i] = read1(from[i] + c);
  }
}

typedef struct {
  global const float* values;
  global const uint* steps;
  global const int *starts, *row_offsets;
  uint last_step;
} Blocks;

// The sums of `channels` channels from the first of `band` on.
INLINE void walk_bands(const Blocks* w, int band, int channels, global const float* packed, global float* sums,
                       const int vectors) {
  global const int* row_offsets = w->row_offsets;
  const uint last_step = w->last_step;
  NO_UNROLL for (uint channel = 0; channel < channels; channel += HEIGHT, sums += HEIGHT * VECTORS * LANES) {
    const int first = w->starts[band + channel / BLOCK_OC], stop = w->starts[band + channel / BLOCK_OC + 1];
    global const float* values = w->values + (size_t)first * BLOCK_OC + channel % BLOCK_OC;
    pixels sum[HEIGHT][VECTORS];
    UNROLL for (int o = 0; o < HEIGHT; o++) UNROLL for (int v = 0; v < vectors; v++) sum[o][v] = 0;
    NO_UNROLL for (global const uint *step = w->steps + first, *end = w->steps + stop; step != end; step++) {
      // The bound keeps a map that tree_map has mangled from reading outside the scratch.
      global const float* row = packed + row_offsets[MIN(*step, last_step)];
      UNROLL for (int o = 0; o < HEIGHT; o++)
        UNROLL for (int v = 0; v < vectors; v++) sum[o][v] += PIXELS_AT(row + v * LANES) * values[o];
      values += BLOCK_OC;
    }
    UNROLL for (int o = 0; o < HEIGHT; o++)
      UNROLL for (int v = 0; v < vectors; v++) PIXELS_AT(sums + (o * VECTORS + v) * LANES) = sum[o][v];
  }
}

OUT_OF_LINE void multiply_bands(const Blocks* w, int band, int channels, global const float* packed,
                                global float* sums, int vectors) {
#define WITH(n) if (n <= VECTORS && vectors == n) walk_bands(w, band, channels, packed, sums, MIN(n, VECTORS));
  WITH(1) WITH(2) WITH(3) WITH(4) WITH(5) WITH(6) WITH(7) WITH(8)
}

// Turns the sums back into pixels. `offsets` has each position's place in y, or -1 for a spare one.
OUT_OF_LINE void finish(const Sizes* s, global const float* sums, global const float* bias, const long* offsets,
                        int positions, int channels, global io* y) {
  float lanes[TILE];
  if (channels == TILE)
    *(loose_float16*)lanes = AT16(bias);
  else
    for (int lane = 0; lane < TILE; lane++) lanes[lane] = bias[MIN(lane, channels - 1)];
  const float16 addend = *(loose_float16*)lanes;
  const float low = s->low, high = s->high;
  NO_UNROLL for (int p = 0; p < positions; p += 8) {
    float8 rows[TILE], columns[TILE];
    UNROLL for (int o = 0; o < TILE; o++) rows[o] = AT8(sums + o * VECTORS * LANES + p);
    transpose(rows, columns);
    transpose(rows + 8, columns + 8);
    UNROLL for (int i = 0; i < 8; i++) {
      if (offsets[p + i] < 0) continue;
      write_tile(y + offsets[p + i], activate((float16)(columns[i], columns[i + 8]) + addend, low, high), 0, channels);
      PREFETCH(y + offsets[p + i] + 2 * TILE);
    }
  }
}

kernel void sparse(global const Sizes* sizes, global int* queue, global float* scratch, global const io* x,
                   global io* y, global const float* bias, global const float* values, global const uint* nnz_map,
                   global const uint* data_offset_map, global const int* strips, global const int* row_offsets) {
  const Sizes s = *sizes;
  const int bands = s.groups * s.group_bands, group_tiles = (s.group_outputs + TILE - 1) / TILE;
  global float* zeros = join(queue, scratch, &s);
  global int* starts = (global int*)(zeros + s.zero_floats);
  global float* sums = zeros + s.zero_floats + (bands / TILE + 1) * TILE;
  global float* packed = sums + TILE * VECTORS * LANES;
  for (int i = 0; i < s.zero_floats; i += TILE) AT16(zeros + i) = 0;
  starts[0] = 0;
  for (uint band = 0, total = 0; band < bands; band++) starts[band + 1] = total += MIN(nnz_map[band], s.kept - total);
  const Blocks w = {values, data_offset_map, starts, row_offsets, s.depth - 1};

  for (int task, ready = -1; draw_task(queue, &s, &task);) {
    const int part = task % s.tile_parts, input = task / s.tile_parts;
    const int group = input % s.groups, block = input / s.groups;
    const int first_vector = share(block, s.position_blocks, s.vectors);
    const int vectors = share(block + 1, s.position_blocks, s.vectors) - first_vector;
    Position at = position_at(&s, first_vector * LANES);
    if (ready != input)
      for (int strip = 0, slot = 0; strip < s.strip_count; slot += s.block_slots + strips[3 * strip++ + 2])
        pack_strip(&s, x + group * s.group_inputs, (global const io*)zeros, at, strips[3 * strip], strips[3 * strip + 1],
                   vectors * LANES + strips[3 * strip + 2], packed + slot);
    ready = input;

    const int passes = (vectors + VECTORS - 1) / VECTORS;
    for (int pass = 0; pass < passes; pass++) {
      const int first = share(pass, passes, vectors), count = share(pass + 1, passes, vectors) - first;
      long offsets[VECTORS * LANES];
      for (int p = 0; p < count * LANES; p++, advance(&s, &at)) {
        const bool is_output = at.image < s.batch && at.y < s.out_h && at.x < s.out_w;
        offsets[p] = is_output ? (((long)at.image * s.out_h + at.y) * s.out_w + at.x) * s.out_channels : -1;
      }
      const int stop_tile = share(part + 1, s.tile_parts, group_tiles);
      for (int tile = share(part, s.tile_parts, group_tiles); tile < stop_tile; tile++) {
        const int channel = group * s.group_outputs + tile * TILE, channels = MIN(TILE, s.group_outputs - tile * TILE);
        multiply_bands(&w, group * s.group_bands + tile * (TILE / BLOCK_OC), channels, packed + first * LANES, sums, count);
        finish(&s, sums, bias + channel, offsets, count * LANES, channels, y + channel);
      }
    }
  }
}
