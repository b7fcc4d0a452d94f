// A 3x3, stride 1 convolution by Winograd's F(4x4, 3x3), on the points 0, 1, -1, 2, -2 and infinity.
//
// Each 6x6 patch of input gives 4x4 outputs from 36 products per channel pair, where the direct sum takes
// 144. A task is a block of patches by a range of channel tiles. The weight is transformed as it is read,
// six of the 36 points at a time: a quarter of the memory traffic of a stored transform, and never stale.
// The weight transform's fractions are folded into the input's, which leaves it only small integers.
//
// Scratch  zeros, weights [6, TILES, PITCH, TILE], sums [36, block_rows, TILES, TILE],
//          inputs [chunks, 36, block_rows, PITCH]. Their points lie WEIGHT_PLANE, sum_plane and input_plane apart

#if IO_TYPE != 0 || PITCH % 8
#error "Winograd reads float32, and 8 divides PITCH"
#endif

INLINE void transform_input(const float8 d[6], float8 v[6]) {
  const float8 even1 = d[4] - 4 * d[2], odd1 = d[3] - 4 * d[1], even2 = d[4] - d[2], odd2 = 2 * (d[3] - d[1]);
  v[0] = d[0] - 1.25f * d[2] + 0.25f * d[4];
  v[1] = (even1 + odd1) * (-1.0f / 6);
  v[2] = (even1 - odd1) * (-1.0f / 6);
  v[3] = (even2 + odd2) * (1.0f / 24);
  v[4] = (even2 - odd2) * (1.0f / 24);
  v[5] = 4 * d[1] - 5 * d[3] + d[5];
}

INLINE void transform_output(const float16 m[6], float16 out[4]) {
  const float16 even1 = m[1] + m[2], odd1 = m[1] - m[2], even2 = m[3] + m[4], odd2 = m[3] - m[4];
  out[0] = m[0] + even1 + even2;
  out[1] = odd1 + 2 * odd2;
  out[2] = even1 + 4 * even2;
  out[3] = odd1 + 8 * odd2 + m[5];
}

INLINE void transform_channels(global const float* pixel[6][6], int channel, int count, global float* to,
                               size_t plane) {
  float8 across[6][6], line[6], v[6];
  NO_UNROLL for (int i = 0; i < 6; i++) {
    UNROLL for (int j = 0; j < 6; j++) line[j] = read_some(pixel[i][j] + channel, count);
    transform_input(line, v);
    UNROLL for (int j = 0; j < 6; j++) across[j][i] = v[j];
  }
  NO_UNROLL for (int j = 0; j < 6; j++) {
    transform_input(across[j], v);
    UNROLL for (int i = 0; i < 6; i++) AT8(to + (i * 6 + j) * plane) = v[i];
  }
}

OUT_OF_LINE void transform_patch(const Sizes* s, global const float* x, global const float* zeros, int patch,
                                 global float* to, size_t plane) {
  const int left = patch % s->patches_w * 4 - s->pad_left;
  const int top = patch / s->patches_w % s->patches_h * 4 - s->pad_top;
  const int channels = s->in_channels;
  x += (size_t)(patch / s->patches_w / s->patches_h) * s->in_h * s->in_w * channels;
  // Pixels that negative padding crops must stay out, or the transform would spread them over the patch.
  const uint height = MAX(0, MIN(s->in_h, s->out_h + 2 - s->pad_top));
  const uint width = MAX(0, MIN(s->in_w, s->out_w + 2 - s->pad_left));
  global const float* pixel[6][6];
  for (int i = 0; i < 6; i++)
    for (int j = 0; j < 6; j++) {
      const bool inside = (uint)(top + i) < height && (uint)(left + j) < width;
      pixel[i][j] = inside ? x + ((size_t)(top + i) * s->in_w + left + j) * channels : zeros;
    }
  uint c = 0;
  for (; c + 8 <= channels; c += 8) transform_channels(pixel, c, 8, to + c / PITCH * 36 * plane + c % PITCH, plane);
  if (c < channels) transform_channels(pixel, c, channels - c, to + c / PITCH * 36 * plane + c % PITCH, plane);
}

// Row `point` of the transform, for `steps` input channels of one tile. Neighbouring taps are `tap` elements apart.
INLINE void transform_weight_row(global const weight_type* g, size_t tap, int steps, global float* to,
                                 const int point) {
  const float at = point == 1 ? 1 : point == 2 ? -1 : point == 3 ? 2 : -2;
  NO_UNROLL for (int i = 0; i < steps * TILE; i += TILE) {
    float16 h[3];
    UNROLL for (int kx = 0; kx < 3; kx++) {
      const float16 g0 = read_weights(g + i + kx * tap), g2 = read_weights(g + i + (6 + kx) * tap);
      h[kx] = point == 0 ? g0 : point == 5 ? g2 : g0 + at * read_weights(g + i + (3 + kx) * tap) + at * at * g2;
    }
    const float16 even1 = h[0] + h[2], even2 = h[0] + 4 * h[2];
    AT16(to + i) = h[0];
    AT16(to + i + WEIGHT_PLANE) = even1 + h[1];
    AT16(to + i + 2 * WEIGHT_PLANE) = even1 - h[1];
    AT16(to + i + 3 * WEIGHT_PLANE) = even2 + 2 * h[1];
    AT16(to + i + 4 * WEIGHT_PLANE) = even2 - 2 * h[1];
    AT16(to + i + 5 * WEIGHT_PLANE) = h[2];
  }
}

OUT_OF_LINE void transform_weight(global const weight_type* g, size_t tap, int steps, global float* to, int point) {
  UNROLL for (int each = 0; each < 6; each++)
    if (point == each) transform_weight_row(g, tap, steps, to, each);
}

OUT_OF_LINE void finish_patch(const Sizes* s, global const float* sums, size_t plane, float16 bias, int patch,
                              int channel, const Epilogue* epilogue, global float* y) {
  const Epilogue e = *epilogue;
  const int left = patch % s->patches_w * 4, top = patch / s->patches_w % s->patches_h * 4;
  const int channels = s->out_channels, width = MIN(4, s->out_w - left), height = MIN(4, s->out_h - top);
  size_t at = (((size_t)(patch / s->patches_w / s->patches_h) * s->out_h + top) * s->out_w + left) * channels + channel;
  float16 down[4][6], line[6], out[4];
  NO_UNROLL for (int j = 0; j < 6; j++) {
    UNROLL for (int i = 0; i < 6; i++) line[i] = AT16(sums + (i * 6 + j) * plane);
    transform_output(line, out);
    UNROLL for (int i = 0; i < 4; i++) down[i][j] = out[i];
  }
  NO_UNROLL for (int i = 0; i < height; i++, at += (size_t)s->out_w * channels) {
    transform_output(down[i], out);
    UNROLL for (int j = 0; j < 4; j++)
      if (j < width) emit_tile(e, y, at + (size_t)j * channels, channel, out[j] + bias, 0, channels - channel);
  }
}

kernel void winograd(PARAMETERS) {
  START_WORKER;
  const size_t sum_plane = s.sum_plane, input_plane = s.input_plane;
  const size_t tap = (size_t)s.in_channels * TILE;
  const int all_tiles = (s.out_channels + TILE - 1) / TILE, patches = s.batch * s.patches_h * s.patches_w;
  const Epilogue e = NEW_EPILOGUE;
  global float *zeros = SCRATCH(zeros), *weights = SCRATCH(weights), *sums = SCRATCH(sums), *inputs = SCRATCH(inputs);
  for (int i = 0; i < s.zero_floats; i += TILE) AT16(zeros + i) = 0;

  for (int task, ready_patch = -1; draw_task(queue, &s, &task);) {
    const int first_patch = task / s.tile_parts * s.block_rows, rows = MIN(s.block_rows, patches - first_patch);
    const int first_tile = task % s.tile_parts * s.part_tiles, stop_tile = MIN(first_tile + s.part_tiles, all_tiles);
    if (ready_patch != first_patch)
      for (int r = 0; r < rows; r++) transform_patch(&s, x, zeros, first_patch + r, inputs + r * PITCH, input_plane);
    ready_patch = first_patch;

    for (int tile = first_tile, tiles; tile < stop_tile; tile += tiles) {
      tiles = tile + TILES <= stop_tile ? TILES : 1;
      for (int c = 0; c < s.in_channels; c += PITCH) {
        global const weight_type* g = weight + tile * 9 * tap + c * TILE;
        const int steps = MIN(PITCH, s.in_channels - c);
        global const weight_type* next = c + PITCH < s.in_channels ? g + PITCH * TILE : weight + (tile + tiles) * 9 * tap;
        for (int point = 0; point < 36; point++) {
          if (point % 6 == 0)
            for (int t = 0; t < tiles; t++)
              transform_weight(g + t * 9 * tap, tap, steps, weights + t * PITCH * TILE, point / 6);
          Product p;
          p.a = inputs + (c / PITCH * 36 + point) * input_plane;
          p.b = weights + point % 6 * WEIGHT_PLANE;
          p.b_gap = PITCH * TILE;
          p.depth = steps;
          p.out = sums + point * sum_plane;
          p.out_pitch = tiles * TILE;
          p.start = c ? p.out : zeros;
          p.start_pitch = c ? p.out_pitch : 0;
          // Each point fetches a quarter of one tap of the next weights.
          p.ahead = (size_t)(next + point / 4 * tap + point % 4 * (PITCH * TILE / 4));
          p.ahead_step = 64 * ROWS / MAX(rows, ROWS);
          p.ahead_gap = TILES > 1 ? 9 * tap * sizeof(weight_type) : 0;
          multiply(&p, rows, tiles);
        }
      }
      for (int r = 0; r < rows; r++)
        for (int t = 0; t < tiles; t++)
          finish_patch(&s, sums + (r * tiles + t) * TILE, sum_plane, AT16(bias + (tile + t) * TILE), first_patch + r,
                       (tile + t) * TILE, &e, y);
    }
  }
}
