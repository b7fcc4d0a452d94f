// Notices where quant_rows.cl has lost digits or overflowed, and computes those outputs again.
//
// Unless it counts codes FROM_ORIGIN, it multiplies them apart from what *shifts* them to the weights: the offset,
// and LATE_BIAS(rows) times the scale where the stored codes' bias comes off after the sum. If a large input meets
// a weight of zero, both parts are far larger than the output. Their squared size is about the squared shift times
// the `squared_size` of the segment's inputs, which is sum(x^2) + sum(x)^2.

#if HALF_SCALES
typedef short16 scale_bits __attribute__((aligned(2)));
#define MAGNITUDES(at) (*(global const scale_bits*)(at) & (short16)0x7FFF)
#define FROM_BITS(bits) (float16)(from_half(as_ushort8(bits.lo)), from_half(as_ushort8(bits.hi)))
#else
typedef int16 scale_bits __attribute__((aligned(4)));
#define MAGNITUDES(at) (*(global const scale_bits*)(at) & 0x7FFFFFFF)
#define FROM_BITS as_float16
#endif

// Gives each lane's largest magnitude among `blocks` scales or offsets. Magnitudes compare as their bits do.
INLINE float16 largest_of(global const scale_type* at, int blocks) {
  scale_bits first = MAGNITUDES(at), second = first;
  NO_UNROLL for (int block = blocks % 2; block < blocks; block += 2) {
    first = MAX(first, MAGNITUDES(at + block * TILE));
    second = MAX(second, MAGNITUDES(at + block * TILE + TILE));
  }
  first = MAX(first, second);
  return FROM_BITS(first);
}

// No shift in these blocks of a tile is larger.
INLINE float16 largest_shift(const Sizes* s, const Weights* w, int tile, int first_block, int blocks, int late_bias) {
  const size_t at = ((size_t)tile * s->blocks + first_block) * TILE;
  float16 shift = s->symmetric ? 0 : largest_of(w->offset + at, blocks);
  if (late_bias) shift += late_bias * largest_of(w->scale + at, blocks);
  return shift * AT16(w->coefficient + tile * TILE);
}

INLINE float8 paired_squares(float16 values) { return values.lo * values.lo + values.hi * values.hi; }

// Rounding costs about 2e-7 of the parts, so at 32 times a tile's outputs the error is a third of its bound.
// After an overflow, the margin is infinite or NaN.
INLINE bool is_accurate(float16 outputs, float8 squared_parts) {
  const float margin = sum_lanes(32 * 32 * paired_squares(outputs) - squared_parts);
  return margin >= 0 && margin < INFINITY;
}

// Handles one row of a pass of `rows`. It first weighs each segment by its own shift, since the largest shift
// and the largest input seldom meet. If the doubt remains, it dequantizes each weight before multiplying.
OUT_OF_LINE void recompute_if_inaccurate(const Sizes* s, const Weights* w, int tile, global const float* bias,
                                         global const Segment* segments, global const Prepared* x, int rows,
                                         float16* outputs) {
  float8 parts = 0;
  NO_UNROLL for (int i = 0; i < s->segments; i++)
    parts +=
        paired_squares(largest_shift(s, w, tile, segments[i].block, 1, LATE_BIAS(rows))) * x[i * rows].squared_size;
  if (is_accurate(*outputs, parts)) return;

  const float16 coefficient = AT16(w->coefficient + tile * TILE);
  *outputs = AT16(bias + tile * TILE);
  NO_UNROLL for (int i = 0; i < s->segments; i++, x += rows) {
    global const uint* codes = w->codes + (size_t)tile * s->words * TILE;
    const size_t at = ((size_t)tile * s->blocks + segments[i].block) * TILE;
    const float16 scale = read_scales(w->scale + at) * coefficient;
    const float16 offset = s->symmetric ? 0 : read_scales(w->offset + at) * coefficient;
    float16 sum = 0;
    NO_UNROLL for (int word = 0; word < segments[i].words; word++) {
      const uint16 packed = word_at(codes, segments[i].first_word + word);
      UNROLL for (int j = 0; j < PER_WORD; j++)
        sum += dequantize(packed, j, scale, offset) * input_at(x, word * PER_WORD + j);
    }
    *outputs += sum;
  }
}
