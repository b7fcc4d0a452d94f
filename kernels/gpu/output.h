// Adds the bias to sums, runs the epilogue and writes y[rows, channels]. With `is_partial`, y is instead
// float[splits, rows, channels] and takes the bare split-K sums, for a later kernel to finish.
//
// Defines  WHOLE_QUADS  optional: 1 promises that the output channels of a group are a multiple of 4

// On element `at` of the result, which is in `channel`: with `is_quad` on the three after it too.
INLINE float4 run_epilogue(OUTPUT_PARAMETERS, float4 value, size_t at, int channel, bool is_quad) {
#define PER_CHANNEL(operand) (is_quad ? *(global const float4*)(e.operand + channel) : (float4)e.operand[channel])
#define PER_ELEMENT(operand) (is_quad ? load4(e.operand + at) : (float4)load1(e.operand + at))
  const Epilogue e = NEW_EPILOGUE;
  {
    float4 y = value;
    EPILOGUE_STEPS
    return y;
  }
}

INLINE void emit1(OUTPUT_PARAMETERS, int split, int row, int channel, float sum) {
  const size_t at = ((size_t)split * rows + row) * channels + channel;
  if (is_partial)
    ((global float*)y)[at] = sum;
  else
    store1(y + at, run_epilogue(OUTPUT, sum + bias[channel], at, channel, false).x);
}

// Writes those of the four channels from `channel` on that lie in [first, end).
INLINE void emit4(OUTPUT_PARAMETERS, int split, int row, int channel, int first, int end, float4 sum) {
#if WHOLE_QUADS
  if (channel >= end) return;
#else
  if (channel < first || channel + 4 > end || (channel | channels) & 3) {
    _Pragma("unroll 1") for (int c = channel; c < min(channel + 4, end); c++, sum = sum.yzwx)
      if (c >= first) emit1(OUTPUT, split, row, c, sum.x);
    return;
  }
#endif
  const size_t at = ((size_t)split * rows + row) * channels + channel;
  if (is_partial)
    *(global float4*)((global float*)y + at) = sum;
  else
    store4(y + at, run_epilogue(OUTPUT, sum + *(global const float4*)(bias + channel), at, channel, true));
}
