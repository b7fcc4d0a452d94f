// y[pixel, o] = epilogue(sum over taps of x[pixel + tap, o / multiplier] * weight[o, tap] + bias[o])
//
// A task is a range of output rows. Each takes PIXELS neighbouring pixels at a time, tile by tile.
//
// Defines  PIXELS      outputs in registers
//          KERNEL_W    the kernel's width, if it is known when building
//          STRIDE_W    the stride, with dilation 1, if known: the taps of a row then share their loads
//          MULTIPLIED  whether an input channel has several outputs
//          LONG_SUM    whether to sum the taps in chains of CHAIN

#ifndef KERNEL_W
#define KERNEL_W s.kernel_w
#define STRIDE_W s.stride_w
#define DILATION_W s.dilation_w
#else
#define DILATION_W 1
#endif

INLINE float16 read_channels(const Sizes s, global const io* pixel, int channel, const bool is_whole) {
#if MULTIPLIED
  float lanes[TILE];
  for (int lane = 0; lane < TILE; lane++)
    lanes[lane] = read1(pixel + MIN(channel + lane, s.out_channels - 1) / s.group_outputs);
  return *(loose_float16*)lanes;
#else
  return read_tile(pixel + channel, is_whole ? TILE : s.in_channels - channel);
#endif
}

// With `is_inside`, no tap leaves the image sideways; with `is_whole`, the tile has all its channels.
INLINE void convolve(const Sizes s, global const io* image, global const float* weight, global const float* bias,
                     const Epilogue e, global io* y, size_t at, int top, int left, int channel, const int pixels,
                     const bool is_inside, const bool is_whole) {
  float16 sum[PIXELS], earlier[PIXELS] = {0};
  int chain = 0;
  UNROLL for (int p = 0; p < pixels; p++) sum[p] = AT16(bias + channel);
  weight += (size_t)channel * s.depth;
  NO_UNROLL for (int ky = 0; ky < s.kernel_h; ky++, weight += KERNEL_W * TILE) {
    const int iy = top + ky * s.dilation_h;
    if ((uint)iy >= (uint)s.in_h) continue;
    global const io* row = image + ((long)iy * s.in_w + left) * s.in_channels;
    for (int kx = 0; kx < KERNEL_W; kx++) {
      const float16 tap = AT16(weight + kx * TILE);
      UNROLL for (int p = 0; p < pixels; p++) {
        const int dx = p * STRIDE_W + kx * DILATION_W;
        if (is_inside || (uint)(left + dx) < (uint)s.in_w)
          sum[p] += tap * read_channels(s, row + (long)dx * s.in_channels, channel, is_whole);
      }
      if (LONG_SUM && ++chain % CHAIN == 0) UNROLL for (int p = 0; p < pixels; p++) earlier[p] += sum[p], sum[p] = 0;
    }
  }
  if (LONG_SUM) UNROLL for (int p = 0; p < pixels; p++) sum[p] += earlier[p];
  UNROLL for (int p = 0; p < pixels; p++)
    emit_tile(e, y, at + (size_t)p * s.out_channels + channel, channel, sum[p], 0,
              is_whole ? TILE : s.out_channels - channel);
}

kernel void depthwise(PARAMETERS) {
  START_WORKER;
  const Weights w = {WEIGHT};
  const Epilogue e = NEW_EPILOGUE;
  // A depthwise weight is tiny, so each worker dequantizes all of it. The panels of a float one adjoin too.
  global float* panels = SCRATCH(panels);
  global const float* taps = panel(&w, &s, 0, 0, s.depth, panels);
  for (int tile = 1; tile * TILE < s.out_channels; tile++)
    panel(&w, &s, tile, 0, s.depth, panels + tile * s.depth * TILE);
  const int lines = s.batch * s.out_h, span = (KERNEL_W - 1) * DILATION_W;
  for (int task; draw_task(queue, &s, &task);) {
    const int part = task % s.line_parts, share_of_lines = task / s.line_parts, shares = s.tasks / s.line_parts;
    const int first_x = share(part, s.line_parts, s.out_w), stop_x = share(part + 1, s.line_parts, s.out_w);
    for (int line = share(share_of_lines, shares, lines); line < share(share_of_lines + 1, shares, lines); line++) {
      global const io* image = x + (size_t)(line / s.out_h) * s.in_h * s.in_w * s.in_channels;
      const int top = line % s.out_h * s.stride_h - s.pad_top;
      for (int ox = first_x, pixels; ox < stop_x; ox += pixels) {
        const int left = ox * STRIDE_W - s.pad_left;
        const size_t at = ((size_t)line * s.out_w + ox) * s.out_channels;
        const int inside = left < 0 ? 0 : MIN(stop_x - ox, (s.in_w - left - span + STRIDE_W - 1) / STRIDE_W);
        pixels = inside >= PIXELS ? PIXELS : inside >= 2 ? 2 : 1;
        int channel = 0;
#define WHOLE_TILES(count, is_inside)                                     \
  NO_UNROLL for (; channel + TILE <= s.out_channels; channel += TILE)     \
    convolve(s, image, taps, bias, e, y, at, top, left, channel, count, is_inside, true)
        if (pixels == PIXELS) WHOLE_TILES(PIXELS, true);
        else if (pixels == 2) WHOLE_TILES(2, true);
        else WHOLE_TILES(1, false);
        NO_UNROLL for (; channel < s.out_channels; channel += TILE)
          NO_UNROLL for (int p = 0; p < pixels; p++)
            convolve(s, image, taps, bias, e, y, at + (size_t)p * s.out_channels, top, left + p * STRIDE_W,
                     channel, 1, false, false);
      }
    }
  }
}
