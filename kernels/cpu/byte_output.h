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
  uchar lowest_code;
} Output;

#if WRITES_BYTES
#define NEW_OUTPUT output_of((Epilogue)NEW_EPILOGUE, y, y_grid + 2 * s.y_grid_index, low, high)
INLINE Output output_of(Epilogue e, global result* y, global const float* grid, float low, float high) {
  const float inverse = 1 / grid[0], zero = ZERO_POINT(grid), first = -zero, last = 255 - zero;
  const float lowest = MIN(MAX(low * inverse, first), last), highest = MAX(MIN(high * inverse, last), first);
  return (Output){e, y, inverse, lowest, highest, zero, NEAREST_INTEGER(lowest) + zero};
}
#else
#define NEW_OUTPUT {NEW_EPILOGUE, y}
#endif

typedef struct {
  float16 scale, shift;
} Affine;

// Folds the epilogue's leading steps into the scale and the bias of a tile, of which `count` lanes exist.
INLINE Affine affine_of(const Output out, float16 scale, float16 bias, int channel, int count) {
  const Epilogue e = out.e;
  float16 y = scale;
  SCALE_STEPS
  scale = y, y = bias;
  SHIFT_STEPS
  const float unit = WRITES_BYTES && !HAS_STEPS ? out.inverse_step : 1;
  return (Affine){scale * unit, y * unit};
}

#if defined(__AVX2__) && !defined(__AVX512F__) && !PORTABLE
#define PACKS 1  // AVX2 narrows only by packing two registers into one.
#else
#define PACKS 0
#endif

// Ties go to an even count of steps. A NaN gives the lowest code.
INLINE uchar16 codes_of(const Output out, float16 steps) {
  steps = steps > out.lowest ? steps : (float16)out.lowest;
  steps = steps < out.highest ? steps : (float16)out.highest;
#if PACKS
  const int8 low = __builtin_ia32_cvtps2dq256(steps.lo), high = __builtin_ia32_cvtps2dq256(steps.hi);
  const short16 codes = as_short16(__builtin_ia32_packssdw256(low, high)) + (short)out.zero;
  return as_uchar16(as_uint4(__builtin_ia32_packuswb128(codes.lo, codes.hi)).xzyw);
#else
  return CONVERT(as_int16(steps + ROUNDING_BIAS) + out.zero, uchar16);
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

// Writes two whole tiles of one channel. Packing them together takes a third fewer instructions.
INLINE void emit_two(const Output out, size_t at, size_t pitch, int channel, float16 first, float16 second) {
#if PACKS && WRITES_BYTES
  short16 codes[2];
  UNROLL for (int i = 0; i < 2; i++) {
    float16 steps = run_epilogue(out.e, i ? second : first, at + i * pitch, channel, TILE);
    steps = HAS_STEPS ? steps * out.inverse_step : steps;
    steps = steps < out.highest ? steps : (float16)out.highest;
    const int8 low = __builtin_ia32_cvtps2dq256(steps.lo), high = __builtin_ia32_cvtps2dq256(steps.hi);
    codes[i] = as_short16(__builtin_ia32_packssdw256(low, high)) + (short)out.zero;
  }
  typedef uchar uchar32 __attribute__((ext_vector_type(32)));
  const uchar32 packed = __builtin_astype(__builtin_ia32_packuswb256(codes[0], codes[1]), uchar32);
  const uchar32 lowest = out.lowest_code;
  const uint8 both = __builtin_astype(packed > lowest ? packed : lowest, uint8).s04152637;
  BYTES_AT(out.y + at) = as_uchar16(both.lo), BYTES_AT(out.y + at + pitch) = as_uchar16(both.hi);
#else
  emit_bytes(out, at, channel, first, 0, TILE);
  emit_bytes(out, at + pitch, channel, second, 0, TILE);
#endif
}

// Writes the first `lanes` of the tiles VALUE(0) to VALUE(rows - 1), which lie `pitch` apart from element `first` on.
#define EMIT_ROWS(out, first, pitch, channel, VALUE, rows, lanes)                                     \
  do {                                                                                                \
    size_t r = 0, at = first;                                                                         \
    NO_UNROLL for (; PACKS && WRITES_BYTES && lanes >= TILE && r + 1 < rows; r += 2, at += 2 * pitch) \
      emit_two(out, at, pitch, channel, VALUE(r), VALUE(r + 1));                                      \
    NO_UNROLL for (; r < rows; r++, at += pitch) emit_bytes(out, at, channel, VALUE(r), 0, lanes);    \
  } while (0)
