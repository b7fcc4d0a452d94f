// y[pixel, c] = epilogue(step * scale[c] * sum over taps of (x[pixel + tap, c] - zero) * code[c, tap] + bias[c])
//
// The sums are of whole numbers below 2^24, so floats hold them exactly, and multiply them faster than any instruction
// for bytes could without pairs of channels to add. A task is a range of *strips* of PIXELS outputs along a line. A
// strip first lists the addresses of its input pixels, in which a pixel of zero points stands for the padding.
//
// Scratch  taps [tiles, depth, TILE], a Channels for each tile, pixels [kernel_h, COLUMNS], and the padding
// Defines  PIXELS, LANES  the outputs and the channels in registers
//          KERNEL_W
//          STRIDE_W       the stride if neighbouring outputs share their inputs, and otherwise 0

#define COLUMN(p, kx) (STRIDE_W ? (p) * STRIDE_W + (kx) : (kx) * PIXELS + (p))
#define COLUMNS (COLUMN(PIXELS - 1, KERNEL_W - 1) + 1)

typedef float lanes __attribute__((ext_vector_type(LANES)));
typedef int lane_ints __attribute__((ext_vector_type(LANES)));
typedef uchar lane_codes __attribute__((ext_vector_type(LANES), aligned(1)));

typedef struct {
  Affine affine;
  float16 start;  // takes the zero point off the sums
} Channels;

// How far a column lies from the first.
INLINE long distance_of(const Sizes* s, const int column) {
  return STRIDE_W ? column : (long)(column / PIXELS) * s->dilation_w + (long)(column % PIXELS) * s->stride_w;
}

INLINE void list_pixels(const Sizes* s, global const uchar* image, global const uchar* padding, int oy, int ox,
                        global ulong* pixels) {
  const long top = (long)oy * s->stride_h - s->pad_top, left = (long)ox * s->stride_w - s->pad_left;
  const bool is_inside = left >= 0 && left + distance_of(s, COLUMNS - 1) < s->in_w;
  NO_UNROLL for (int ky = 0; ky < s->kernel_h; ky++, pixels += COLUMNS) {
    const long iy = top + (long)ky * s->dilation_h;
    const ulong width = (ulong)iy < s->in_h ? s->in_w : 0;
    const ulong first = (size_t)image + (iy * s->in_w + left) * s->in_channels;
    UNROLL for (int column = 0; column < COLUMNS; column++)
      pixels[column] = first + distance_of(s, column) * s->in_channels;
    if (is_inside && width) continue;
    UNROLL for (int column = 0; column < COLUMNS; column++)
      pixels[column] = (ulong)(left + distance_of(s, column)) < width ? pixels[column] : (size_t)padding;
  }
}

// Sums LANES channels, of which `count` exist.
INLINE void sum_lanes(const Sizes* s, global const ulong* pixels, global const float* taps, lanes start, size_t channel,
                      int count, float* totals) {
  lanes sum[PIXELS];
  UNROLL for (int p = 0; p < PIXELS; p++) sum[p] = start;
  NO_UNROLL for (int ky = 0; ky < s->kernel_h; ky++, pixels += COLUMNS, taps += KERNEL_W * TILE)
    UNROLL for (int column = 0; column < COLUMNS; column++) {
      global const uchar* from = (global const uchar*)pixels[column] + channel;
      const uchar16 some = count >= LANES ? (uchar16)0 : read_codes(from, count);
      const lane_codes codes = count >= LANES ? *(global const lane_codes*)from : *(const lane_codes*)&some;
      const lanes x = CONVERT(CONVERT(codes, lane_ints), lanes);
      UNROLL for (int p = 0; p < PIXELS; p++) UNROLL for (int kx = 0; kx < KERNEL_W; kx++)
        if (COLUMN(p, kx) == column) sum[p] += x * *(global const lanes*)(taps + kx * TILE);
    }
  UNROLL for (int p = 0; p < PIXELS; p++) *(lanes*)(totals + p * TILE) = sum[p];
}

OUT_OF_LINE void convolve_strip(const Sizes* sizes, const Output* output, global const ulong* pixels,
                                global const float* taps, global const Channels* tile, size_t first, int outputs) {
  const Sizes s = *sizes;
  const Output out = *output;
  NO_UNROLL for (int channel = 0; channel < s.out_channels; channel += TILE, tile++, taps += s.depth * TILE) {
    float16 totals[PIXELS];
    const int count = s.out_channels - channel;
    NO_UNROLL for (int lane = 0; lane < MIN(TILE, count); lane += LANES) {
      const lanes start = *(global const lanes*)((global const float*)&tile->start + lane);
      float* to = (float*)totals + lane;
      if (count - lane >= LANES) sum_lanes(&s, pixels, taps + lane, start, channel + lane, LANES, to);
      else sum_lanes(&s, pixels, taps + lane, start, channel + lane, count - lane, to);
    }
    const Affine affine = tile->affine;
#define PIXEL(p) totals[p] * affine.scale + affine.shift
    if (count >= TILE) EMIT_ROWS(out, first + channel, s.out_channels, channel, PIXEL, outputs, TILE);
    else EMIT_ROWS(out, first + channel, s.out_channels, channel, PIXEL, outputs, count);
  }
}

kernel void byte_depthwise(PARAMETERS) {
  START_WORKER;
  const Weights w = {WEIGHT};
  const Output out = NEW_OUTPUT;
  const float step = x_grid[2 * s.x_grid_index], zero = ZERO_POINT(x_grid + 2 * s.x_grid_index);
  global Channels* tiles = (global Channels*)SCRATCH(tiles);
  global ulong* pixels = (global ulong*)SCRATCH(pixels);
  global uchar* padding = (global uchar*)SCRATCH(padding);
  NO_UNROLL for (int channel = 0; channel < s.out_channels; channel += TILE) {
    // An offset counts in steps of the scale too, unless that is zero.
    const float16 scale = read_scales(w.scale + channel), unit = scale == 0 ? 1 : scale;
    const float16 offset = s.symmetric ? 0 : read_scales(w.offset + channel) / unit;
    float16 sum = 0;
    NO_UNROLL for (int tap = 0; tap < s.depth; tap++) {
      const uint16 word = WORDS_AT(w.codes + (size_t)channel * s.words + tap / 4 * TILE);
      const float16 weight = dequantize(word, tap % 4, scale == 0 ? 0 : (float16)1, offset);
      AT16(SCRATCH(taps) + (size_t)channel * s.depth + tap * TILE) = weight;
      sum += weight;
    }
    const float16 total_scale = unit * AT16(w.coefficient + channel) * step;
    tiles[channel / TILE].affine = affine_of(out, total_scale, AT16(bias + channel), channel, s.out_channels - channel);
    tiles[channel / TILE].start = -zero * sum;
    BYTES_AT(padding + channel) = (uchar)zero;
  }

  const int line_strips = (s.out_w + PIXELS - 1) / PIXELS, strips = s.batch * s.out_h * line_strips;
  for (int task; draw_task(queue, &s, &task);) {
    const int first = share(task, s.tasks, strips), line = first / line_strips;
    int ox = first % line_strips * PIXELS, oy = line % s.out_h, image = line / s.out_h;
    NO_UNROLL for (int left = share(task + 1, s.tasks, strips) - first; left; left--) {
      list_pixels(&s, x + (size_t)image * s.in_h * s.in_w * s.in_channels, padding, oy, ox, pixels);
      const size_t at = (((size_t)image * s.out_h + oy) * s.out_w + ox) * s.out_channels;
      convolve_strip(&s, &out, pixels, SCRATCH(taps), tiles, at, MIN(PIXELS, s.out_w - ox));
      if ((ox += PIXELS) < s.out_w) continue;
      ox = 0;
      if (++oy == s.out_h) oy = 0, image++;
    }
  }
}
