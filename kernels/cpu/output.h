// Runs the epilogue on a tile of sums, whose lane 0 is element `at` of the result and channel `channel`.

INLINE float16 read_floats(global const float* from, int count) {
  if (count >= TILE) return AT16(from);
  if (count == 8) return (float16)(AT8(from), (float8)0);
  float lanes[TILE] = {0};
  NO_UNROLL for (int lane = 0; lane < count; lane++) lanes[lane] = from[lane];
  return *(loose_float16*)lanes;
}

// The first `count` codes at `from`, then zeros.
INLINE uchar16 read_codes(global const uchar* from, int count) {
  if (count >= TILE) return BYTES_AT(from);
  if (count == 8) return (uchar16)(*(global const loose_uchar8*)from, (uchar8)0);
  uchar lanes[TILE] = {0};
  NO_UNROLL for (int lane = 0; lane < count; lane++) lanes[lane] = from[lane];
  return *(loose_uchar16*)lanes;
}

// Only `count` lanes of the operands exist.
INLINE float16 run_epilogue(const Epilogue e, float16 y, size_t at, int channel, int count) {
#define PER_CHANNEL(operand) read_floats(e.operand + channel, count)
#define PER_ELEMENT(operand) read_tile(e.operand + at, count)
#define PER_CODE(operand, grid) \
  ((CONVERT(CONVERT(read_codes(e.operand + at, count), int16), float16) - ZERO_POINT(grid)) * (grid)[0])
  EPILOGUE_STEPS
  return y;
}

INLINE void prefetch_operands(const Epilogue e, size_t at) {
#define FETCH_OPERAND(operand) PREFETCH(e.operand + at)
  FOR_EACH_PER_ELEMENT(FETCH_OPERAND)
}

// Writes lanes `first` to `stop`.
INLINE void emit_tile(const Epilogue e, global io* y, size_t at, int channel, float16 sum, int first, int stop) {
  write_tile(y + at, run_epilogue(e, sum, at, channel, stop), first, stop);
}
