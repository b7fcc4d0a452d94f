// Copies a few rows of the unfolded input, as float32. The whole input is never unfolded.

// Both of these may write up to 7 floats too many, for which every destination has room.
INLINE void fill_zeros(global float* to, int count) {
  NO_UNROLL for (int i = 0; i < count; i += 8) AT8(to + i) = 0;
}

INLINE void copy_run(global float* to, global const io* from, int count, global const io* end, size_t ahead) {
  if (from + count + 15 <= end) {
    int i = 0;
    NO_UNROLL for (; i + 8 < count; i += 16) {
      PREFETCH(from + i + ahead);
      AT16(to + i) = (float16)(read8(from + i), read8(from + i + 8));
    }
    if (i < count) AT8(to + i) = read8(from + i);
  } else {
    NO_UNROLL for (int i = 0; i < count; i += 8) AT8(to + i) = read_some(from + i, count - i);
  }
}

// Row r of `to` gets steps first_step to stop_step of output pixel first_row + r, for one group.
OUT_OF_LINE void unfold(const Sizes* sizes, global const io* x, int group, int first_row, int rows,
                        int first_step, int stop_step, global float* to, int pitch) {
  const Sizes s = *sizes;
  const size_t image_size = (size_t)s.in_h * s.in_w * s.in_channels;
  global const io* end = x + s.batch * image_size;
  const int first_tap = first_step / s.group_inputs, first_channel = first_step % s.group_inputs;
  const int first_ky = first_tap / s.kernel_w, first_kx = first_tap % s.kernel_w;
  const bool taps_adjoin = s.dilation_w == 1 && s.group_inputs == s.in_channels;
  // A line is one row of taps. An image's last row is left out, since reads may go 7 elements too far.
  const long line = (long)s.kernel_w * s.in_channels;
  const bool has_short_lines = taps_adjoin && line <= 32 && stop_step - first_step == s.depth && s.in_w >= 8;
  const long last_top = s.in_h - 1 - (long)(s.kernel_h - 1) * s.dilation_h;
  const size_t line_gap = (size_t)s.dilation_h * s.in_w * s.in_channels;
  // Short runs a pixel apart defeat the hardware's prefetcher, so those of later pixels are asked for.
  const size_t ahead = (size_t)(s.in_channels < 256 ? 4 : 2) * s.stride_w * s.in_channels;
  int ox = first_row % s.out_w, oy = first_row / s.out_w % s.out_h;
  global const io* image = x + first_row / s.out_w / s.out_h * image_size + group * s.group_inputs;
  for (int r = 0; r < rows; r++, to += pitch) {
    int ky = first_ky, kx = first_kx, channel = first_channel, k = 0;
    const int top = oy * s.stride_h - s.pad_top, left = ox * s.stride_w - s.pad_left;
    // This takes most pixels of a first layer, whose runs are so short that finding them costs more than copying them.
    if (has_short_lines && left >= 0 && left + s.kernel_w <= s.in_w && top >= 0 && top < last_top) {
      global const io* from = image + ((size_t)top * s.in_w + left) * s.in_channels;
      NO_UNROLL for (; k < s.depth; k += line, from += line_gap)
        NO_UNROLL for (int i = 0; i < line; i += 8) AT8(to + k + i) = read8(from + i);
    }
    for (; k < stop_step - first_step; channel = 0) {
      const int iy = top + ky * s.dilation_h, ix = left + kx * s.dilation_w;
      const bool inside = (uint)iy < (uint)s.in_h && (uint)ix < (uint)s.in_w;
      const int taps = inside && taps_adjoin ? MIN(s.kernel_w - kx, s.in_w - ix) : 1;
      const int count = MIN(taps * s.group_inputs - channel, stop_step - first_step - k);
      if (inside)
        copy_run(to + k, image + ((size_t)iy * s.in_w + ix) * s.in_channels + channel, count, end, ahead);
      else
        fill_zeros(to + k, count);
      k += count;
      if ((kx += taps) == s.kernel_w) kx = 0, ky++;
    }
    if (++ox == s.out_w) {
      ox = 0;
      if (++oy == s.out_h) oy = 0, image += image_size;
    }
  }
}
