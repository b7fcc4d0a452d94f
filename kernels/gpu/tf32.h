// The tensor cores cut off a float's last 13 bits, which would shrink every product. Adding this share of a
// value first adds 0.35 to 0.7 of the last place that is kept, and half of it on average.
INLINE uint4 to_tf32(float4 values) { return as_uint4(values * (1 + M_LN2_F * 0x1p-11f)); }
