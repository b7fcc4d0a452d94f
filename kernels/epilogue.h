// The steps of an epilogue, for both families. mnnjax/_ops/epilogue.py chains them into EPILOGUE_STEPS.
//
// `real` is the family's vector of output channels. No built-in function is used: PoCL does not inline them,
// and every driver rounds them differently. All keep a NaN.

typedef struct {
  int unused;  // an epilogue may have no arguments
  EPILOGUE_FIELDS
} Epilogue;
#define NEW_EPILOGUE {0, EPILOGUE}

INLINE real apply_clamp(real y, float low, float high) {
  y = ((real)low > y ? (real)low : y) + (low == 0 ? low : -0.0f);  // the maximum of -0 and 0 is 0, as in XLA
  return (real)high < y ? (real)high : y;
}

// `grid` has the step and the zero point.
INLINE real apply_round(real y, global const float* grid) {
  const real steps = apply_clamp(y * (1 / grid[0]), -ZERO_POINT(grid), 255 - ZERO_POINT(grid));
  return NEAREST_INTEGER(steps) * grid[0];
}

INLINE real magnitude_of(real y) { return AS_REAL(AS_REAL_BITS(y) & 0x7FFFFFFF); }

// 2^t for t <= 0, to 2e-7, and 0 from -126.5 down.
INLINE real power_of_two(real t) {
  t = (real)-127.0f > t ? (real)-127.0f : t;
  // The low bits of `shifted` hold the nearest integer, plus the bias of a float's exponent.
  const real shifted = t + (ROUNDING_BIAS + 127), f = t - (shifted - (ROUNDING_BIAS + 127));
  const real tail = 0.0555073358f + f * (0.00967151765f + f * 0.00132647424f);
  return (1 + f * (0.693147004f + f * (0.240222424f + f * tail))) * AS_REAL(AS_REAL_BITS(shifted) << 23);
}

INLINE real logistic(real y) {
#if NATIVE_MATH  // A kernel for NVIDIA's GPUs alone asks for their instructions, which are as accurate.
  return native_recip(1 + native_exp2(y * -M_LOG2E_F));
#endif
  const real small = power_of_two(magnitude_of(y) * -M_LOG2E_F);
  return (y < 0 ? small : (real)1) / (1 + small);
}

ACTIVATION real apply_sigmoid(real y) { return logistic(y); }

ACTIVATION real apply_silu(real y) { return y * logistic(y); }

ACTIVATION real apply_gelu_tanh(real y) { return y * logistic(y * (1.59576912f + 0.0713548163f * y * y)); }

// log2 of the normal distribution's tail is close to a polynomial. This minimax fit leaves an error of 7e-7.
ACTIVATION real apply_gelu(real y) {
  const real t = magnitude_of(y), cubic = -0.0523880646f + t * (0.00730068004f + t * -0.000502870826f);
  const real tail = power_of_two(-1 + t * (-1.15107012f + t * (-0.459368199f + t * cubic)));
  return y * (y < 0 ? tail : 1 - tail);
}

// Near zero, 1 - e^(-2|y|) would cancel, so the Taylor series serves.
ACTIVATION real apply_tanh(real y) {
  const real small = power_of_two(magnitude_of(y) * (-2 * M_LOG2E_F)), far = (1 - small) / (1 + small), q = y * y;
  const real near = y + y * q * (-1.0f / 3 + q * (2.0f / 15 + q * (-17.0f / 315 + q * (62.0f / 2835))));
  return q < 0.0625f ? near : y < 0 ? -far : far;
}

INLINE real apply_hard_swish(real y) { return y * (apply_clamp(y + 3, 0, 6) * (1.0f / 6)); }
