// The transforms of Winograd's F(4x4, 3x3), at the points 0, 1, -1, 2, -2 and infinity. Between them,
// product.cl multiplies the 36 pairs of matrices.
//
// A patch is 4 x 4 output pixels and the 6 x 6 input pixels that they read.

#define PATCH_OF(patch)                                              \
  uint image = patch;                                                \
  const int left = peel(&image, CEIL_DIV(out_width, 4)) * 4;         \
  const int top = peel(&image, CEIL_DIV(out_height, 4)) * 4

// Each transform works in place on six values that lie `s` apart.
INLINE void spread_weight(float4* v, int s) {
  const float4 a = v[0], b = v[s], c = v[2 * s];
  v[0] = a / 4;
  v[s] = (a + b + c) / -6;
  v[2 * s] = (a - b + c) / -6;
  v[3 * s] = (a + 2 * b + 4 * c) / 24;
  v[4 * s] = (a - 2 * b + 4 * c) / 24;
  v[5 * s] = c;
}

INLINE void spread_input(float* v, int s) {
  const float a = v[0], b = v[s], c = v[2 * s], d = v[3 * s], e = v[4 * s], f = v[5 * s];
  v[0] = 4 * a - 5 * c + e;
  v[s] = (e - 4 * c) + (d - 4 * b);
  v[2 * s] = (e - 4 * c) - (d - 4 * b);
  v[3 * s] = (e - c) + 2 * (d - b);
  v[4 * s] = (e - c) - 2 * (d - b);
  v[5 * s] = 4 * b - 5 * d + f;
}

INLINE void collect_output(float* v, int s) {
  const float sum1 = v[s] + v[2 * s], difference1 = v[s] - v[2 * s];
  const float sum2 = v[3 * s] + v[4 * s], difference2 = v[3 * s] - v[4 * s];
  v[0] += sum1 + sum2;
  v[s] = difference1 + 2 * difference2;
  v[2 * s] = sum1 + 4 * sum2;
  v[3 * s] = difference1 + 8 * difference2 + v[5 * s];
}

#ifdef KERNEL_winograd_weight
// Writes float[36, inputs, quads * 4]. An item takes four output channels of one input.
kernel void winograd_weight(PARAMETERS) {
  const size_t item = get_global_id(0), input = item / quads;
  if (input >= inputs) return;
  float4 v[36];
  UNROLL for (int tap = 0; tap < 9; tap++)
    v[tap / 3 * 6 + tap % 3] = weight4(WEIGHT, tap * inputs + input, item % quads * 4);
  UNROLL for (int i = 0; i < 3; i++) spread_weight(v + i, 6);
  UNROLL for (int i = 0; i < 6; i++) spread_weight(v + 6 * i, 1);
  UNROLL for (int i = 0; i < 36; i++) matrices[(size_t)i * inputs * quads + item] = v[i];
}
#endif

#ifdef KERNEL_winograd_input
// Writes float[36, patches, in_channels]. An item takes one channel of one patch.
kernel void winograd_input(PARAMETERS) {
  const size_t item = get_global_id(0), patch = item / in_channels;
  if (patch >= patches) return;
  PATCH_OF(patch);
  x += item - patch * in_channels;
  float v[36];
  UNROLL for (int i = 0; i < 36; i++) {
    const int row = top + i / 6 - pad_y, column = left + i % 6 - pad_x;
    // Pixels that negative padding crops must stay out, or a NaN among them would reach the patch.
    const bool is_read = IS_INSIDE(row, column) && top + i / 6 < out_height + 2 && left + i % 6 < out_width + 2;
    v[i] = is_read ? load1(x + (size_t)((image * height + row) * width + column) * in_channels) : 0;
  }
  UNROLL for (int i = 0; i < 6; i++) spread_input(v + i, 6);
  UNROLL for (int i = 0; i < 6; i++) spread_input(v + 6 * i, 1);
  UNROLL for (int i = 0; i < 36; i++) matrices[(size_t)i * patches * in_channels + item] = v[i];
}
#endif

#ifdef KERNEL_winograd_output
// Reads float[36, patches, channels]. An item takes one channel of one patch.
kernel void winograd_output(PARAMETERS) {
  const size_t item = get_global_id(0), patch = item / channels;
  if (patch >= patches) return;
  PATCH_OF(patch);
  float v[36];
  UNROLL for (int i = 0; i < 36; i++) v[i] = matrices[(size_t)i * patches * channels + item];
  UNROLL for (int i = 0; i < 6; i++) collect_output(v + i, 6);
  UNROLL for (int i = 0; i < 4; i++) collect_output(v + 6 * i, 1);
  UNROLL for (int i = 0; i < 16; i++) {
    const int row = top + i / 4, column = left + i % 4;
    if (row < out_height && column < out_width)
      emit1(OUTPUT, 0, (image * out_height + row) * out_width + column, item - patch * channels, v[i / 4 * 6 + i % 4]);
  }
}
#endif
