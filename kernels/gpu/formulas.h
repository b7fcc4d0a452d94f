// The functions that generated formulas call beside OpenCL's. They compute 16-bit floats as floats, and round after each step.

#if NATIVE_MATH  // It is what XLA's own kernels use on NVIDIA's GPUs.
#define exp native_exp
#endif

#ifndef HAS_ROUNDING_INSTRUCTIONS
// Adding a float whose last place is the half's rounds to that place.
INLINE float round_float16(float v) {
  const float size = fabs(v), magic = fmax(as_float(as_uint(size) & 0x7F800000), 0x1p-14f) * 0x1p13f;
  return copysign(size >= 65520.0f ? INFINITY : size + magic - magic, v);
}

INLINE float round_bfloat16(float v) {
  return isnan(v) ? v : as_float((as_uint(v) + 0x7FFF + (as_uint(v) >> 16 & 1)) & 0xFFFF0000);
}
#endif

// These keep a NaN and put -0 below 0, as XLA's do. fmax() and fmin() promise neither.
INLINE float maximum(float a, float b) { return a == b ? as_float(as_uint(a) & as_uint(b)) : a > b || a != a ? a : b; }
INLINE float minimum(float a, float b) { return a == b ? as_float(as_uint(a) | as_uint(b)) : a < b || a != a ? a : b; }

INLINE float within(float v, float limit) { return v > limit ? limit : v < -limit ? -limit : v; }

// A driver may square the argument, which overflows. From 2^30 on, both are log(2 * v).
INLINE float large_asinh(float v) { return fabs(v) > 0x1p30f ? copysign(log(fabs(v)) + M_LN2_F, v) : asinh(v); }
INLINE float large_acosh(float v) { return v > 0x1p30f ? log(v) + M_LN2_F : acosh(v); }
