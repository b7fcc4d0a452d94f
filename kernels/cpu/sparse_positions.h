// The positions that the sparse kernels' vectors run along, as sparse/taps.py explains them, and the bands' blocks.

typedef struct {
  int image, y, x;
} Position;

// A macro, since Oclgrind cannot run an inlined function that returns a struct.
#define POSITION_AT(s, index) {(index) / s.grid_w / s.grid_h, (index) / s.grid_w % s.grid_h, (index) % s.grid_w}

INLINE void advance(const Sizes* s, Position* at) {
  if (++at->x < s->grid_w) return;
  at->x = 0;
  if (++at->y == s->grid_h) at->y = 0, at->image++;
}

// Gives where a position's pixel starts in x, for the phase whose origin is (dy, dx), or -1 for padding.
INLINE long input_offset(const Sizes* s, const Position* at, int dy, int dx) {
  const int y = at->y * s->stride_h + dy, x = at->x * s->stride_w + dx;
  const bool is_inside = at->image < s->batch && (uint)y < (uint)s->in_h && (uint)x < (uint)s->in_w;
  return is_inside ? (((long)at->image * s->in_h + y) * s->in_w + x) * s->in_channels : -1;
}

// Gives where a position's pixel starts in y, or -1 for a spare position.
INLINE long output_offset(const Sizes* s, const Position* at) {
  const bool is_output = at->image < s->batch && at->y < s->out_h && at->x < s->out_w;
  return is_output ? (((long)at->image * s->out_h + at->y) * s->out_w + at->x) * s->out_channels : -1;
}

// Finds each band's first block. The limits keep a map that tree_map has mangled from reaching outside a buffer.
INLINE void find_starts(const Sizes* s, global const uint* nnz_map, global int* starts) {
  starts[0] = 0;
  for (uint band = 0, total = 0; band < s->groups * s->group_bands; band++)
    starts[band + 1] = total += MIN(MIN(nnz_map[band], (uint)s->depth), s->kept - total);
}

// Turns sums by channel into tiles by pixel: those of four neighbouring positions, whose channels lie `pitch` apart.
INLINE void transpose_sums(global const float* sums, const int pitch, float16* tiles) {
  float8 v[2][4];
  UNROLL for (int o = 0; o < 8; o++) {
    global const float* row = sums + (o / 4 * 8 + o % 4) * pitch;
    v[o / 4][o % 4] = (float8)(AT4(row), AT4(row + 4 * pitch));
  }
  transpose_halves(v[0]);
  transpose_halves(v[1]);
  UNROLL for (int i = 0; i < 4; i++) tiles[i] = (float16)(v[0][i], v[1][i]);
}
