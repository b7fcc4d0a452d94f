// A kernel that mnnjax/_regions has written. It computes 16-bit floats as floats, and rounds after each step.
//
// Defines  BODY  its statements

// Adding a float whose last place is the half's rounds to that place.
INLINE float round_float16(float v) {
  const float size = fabs(v), magic = fmax(as_float(as_uint(size) & 0x7F800000), 0x1p-14f) * 0x1p13f;
  return copysign(size >= 65520.0f ? INFINITY : size + magic - magic, v);
}

INLINE float round_bfloat16(float v) {
  return isnan(v) ? v : as_float((as_uint(v) + 0x7FFF + (as_uint(v) >> 16 & 1)) & 0xFFFF0000);
}

kernel void generated(PARAMETERS) { BODY }
