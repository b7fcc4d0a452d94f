// Turns a tile of integer sums into results: floats, or with WRITES_BYTES the codes of a grid.
//
// The epilogue's leading steps per channel, such as a batch norm, are folded into one scale and shift beforehand.
// When it writes bytes, a last clamp only narrows the range of codes.
//
// Defines  SCALE_STEPS, SHIFT_STEPS  those leading steps, as they act on the scale and on the shift
//          HAS_STEPS                 whether any are left for EPILOGUE_STEPS

#if WRITES_BYTES
typedef uchar result;
#else
typedef io result;
#endif

typedef struct {
  Epilogue e;
  global result* y;
  float inverse_step, lowest, highest;  // The bounds count steps from the zero point.
  int zero;
} Output;

#if WRITES_BYTES
#define NEW_OUTPUT output_of((Epilogue)NEW_EPILOGUE, y, y_grid + 2 * s.y_grid_index, low, high)
INLINE Output output_of(Epilogue e, global result* y, global const float* grid, float low, float high) {
  const float inverse = 1 / grid[0], zero = ZERO_POINT(grid), first = -zero, last = 255 - zero;
  return (Output){e, y, inverse, MIN(MAX(low * inverse, first), last), MAX(MIN(high * inverse, last), first), zero};
}
#else
#define NEW_OUTPUT {NEW_EPILOGUE, y}
#endif

typedef struct {
  float16 scale, shift;
} Affine;

// Gives what makes `sum * scale + bias`, and the leading steps after it, of a tile of which `count` lanes exist.
INLINE Affine affine_of(const Output out, float16 scale, float16 bias, int channel, int count) {
  const Epilogue e = out.e;
  float16 y = scale;
  SCALE_STEPS
  scale = y, y = bias;
  SHIFT_STEPS
  const float unit = WRITES_BYTES && !HAS_STEPS ? out.inverse_step : 1;
  return (Affine){scale * unit, y * unit};
}

// Ties go to an even count of steps. A NaN gives the lowest code.
INLINE uchar16 codes_of(const Output out, float16 steps) {
  steps = steps > out.lowest ? steps : (float16)out.lowest;
  steps = steps < out.highest ? steps : (float16)out.highest;
#if defined(__AVX2__) && !defined(__AVX512F__) && !PORTABLE
  const int8 low = __builtin_ia32_cvtps2dq256(steps.lo), high = __builtin_ia32_cvtps2dq256(steps.hi);
  const short16 codes = as_short16(__builtin_ia32_packssdw256(low, high)) + (short)out.zero;
  return as_uchar16(as_uint4(__builtin_ia32_packuswb128(codes.lo, codes.hi)).xzyw);
#else  // Adding 1.5 * 2^23 leaves the rounded number in the low bits.
  return CONVERT(as_int16(steps + 0x1.8p23f) + out.zero, uchar16);
#endif
}

// Writes lanes `first` to `stop` of the tile whose lane 0 is element `at` of the result and channel `channel`.
// `y` is a sum after its Affine.
INLINE void emit_bytes(const Output out, size_t at, int channel, float16 y, int first, int stop) {
  y = run_epilogue(out.e, y, at, channel, stop);
#if WRITES_BYTES
  const uchar16 codes = codes_of(out, HAS_STEPS ? y * out.inverse_step : y);
  if (first <= 0 && stop >= TILE) {
    BYTES_AT(out.y + at) = codes;
    return;
  }
  if (first <= 0 && stop >= 8) *(global loose_uchar8*)(out.y + at) = codes.lo, first = 8;
  uchar lanes[TILE];
  *(loose_uchar16*)lanes = codes;
  NO_UNROLL for (int lane = MAX(first, 0); lane < MIN(stop, TILE); lane++) out.y[at + lane] = lanes[lane];
#else
  write_tile(out.y + at, y, first, stop);
#endif
}
