"""Lets a CPU without VNNI run the kernels' loops for it."""

# vpdpbusd as Intel's manual defines it: unsigned bytes of `a` by signed bytes of `b`, four to a lane.
EMULATED_VNNI = """
#define __AVXVNNI__ 1
#define __builtin_ia32_vpdpbusd256(sum, a, b) vpdpbusd(AS(sum, int8), AS(a, uint8), AS(b, uint8))
#define AS __builtin_astype
OUT_OF_LINE int8 vpdpbusd(int8 sum, uint8 a, uint8 b) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += as_int8(a >> shift & 255) * (as_int8(b << 24 - shift) >> 24);
  return sum;
}
"""
