// y[m, o] = sum over taps t of x[pixel of m at t, o / multiplier] * w[t, o]
//
// Grid     an item for four channels of PIXELS output pixels in a row, channels fastest
// Defines  PIXELS  they share each load of the weight
//          LONG_SUM  1 moves the sums to totals after every CHAIN taps

kernel void depthwise(PARAMETERS) {
  const int quads = CEIL_DIV(channels, 4), multiplier = channels / in_channels;
  const size_t pixel_block = get_global_id(0) / quads;
  const int channel = (get_global_id(0) - pixel_block * quads) * 4;
  uint line = pixel_block;
  const int first_column = peel(&line, CEIL_DIV(out_width, PIXELS)) * PIXELS;
  if (line >= rows / out_width) return;
  const int image = line / out_height, top = line % out_height * stride_y - pad_y;
  const bool is_vector = multiplier == 1 && channels % 4 == 0;
  const int4 input = min(channel + (int4)(0, 1, 2, 3), (int4)(channels - 1)) / multiplier;

  float4 sums[PIXELS];
  UNROLL for (int i = 0; i < PIXELS; i++) sums[i] = 0;
#if LONG_SUM
  float4 totals[PIXELS] = {0};
#endif
  for (int tap_y = 0; tap_y < kernel_height; tap_y++)
    for (int tap_x = 0; tap_x < kernel_width; tap_x++) {
      const float4 w = weight4(WEIGHT, tap_y * kernel_width + tap_x, channel);
      UNROLL for (int i = 0; i < PIXELS; i++) {
        const int row = top + tap_y * dilation_y, column = (first_column + i) * stride_x - pad_x + tap_x * dilation_x;
        if (!IS_INSIDE(row, column)) continue;
        global const io* p = x + (size_t)((image * height + row) * width + column) * in_channels;
        sums[i] += w * (is_vector ? load4(p + channel)
                                  : (float4)(load1(p + input.x), load1(p + input.y), load1(p + input.z), load1(p + input.w)));
      }
#if LONG_SUM
      if ((tap_y * kernel_width + tap_x) % CHAIN == 0)
        UNROLL for (int i = 0; i < PIXELS; i++) totals[i] += sums[i], sums[i] = 0;
#endif
    }
#if LONG_SUM
  UNROLL for (int i = 0; i < PIXELS; i++) sums[i] += totals[i];
#endif
  UNROLL for (int i = 0; i < PIXELS; i++)
    if (first_column + i < out_width)
      emit4(OUTPUT, 0, line * out_width + first_column + i, channel, 0, channels, sums[i]);
}
