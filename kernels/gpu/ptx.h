// The instructions of NVIDIA GPUs, from compute capability 8.0 on, that tensor.cl needs.
//
// Defines  BFLOAT  1 if pairs hold bfloat16, 0 if they hold float16

#if BFLOAT
#define MMA_TYPES "f32.bf16.bf16.f32"
#define PAIR_TYPE "bf16x2"
#else
#define MMA_TYPES "f32.f16.f16.f32"
#define PAIR_TYPE "f16x2"
#endif

// c + a * b for a 16 x 16 and a 16 x 8 matrix, both spread over the 32 items of a warp.
INLINE float4 mma(uint4 a, uint2 b, float4 c) {
  float d0, d1, d2, d3;
  asm volatile("mma.sync.aligned.m16n8k16.row.col." MMA_TYPES " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
               : "=f"(d0), "=f"(d1), "=f"(d2), "=f"(d3)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "f"(c.x), "f"(c.y), "f"(c.z), "f"(c.w));
  return (float4)(d0, d1, d2, d3);
}

// a * b + c on pairs of 16-bit floats.
INLINE uint pair_fma(uint a, uint b, uint c) {
  uint d;
  asm("fma.rn." PAIR_TYPE " %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// a & mask | bits
INLINE uint mask_and_set(uint a, uint mask, uint bits) {
  uint d;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(d) : "r"(a), "r"(mask), "r"(bits));
  return d;
}

// The low halves of a and b, and their high halves.
INLINE uint2 zip_halves(uint a, uint b) {
  uint low, high;
  asm("prmt.b32 %0, %1, %2, 0x5410;" : "=r"(low) : "r"(a), "r"(b));
  asm("prmt.b32 %0, %1, %2, 0x7632;" : "=r"(high) : "r"(a), "r"(b));
  return (uint2)(low, high);
}

INLINE void start_copy(local uint4* to, global const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"((uint)(size_t)to), "l"((ulong)from) : "memory");
}

INLINE void await_copies(void) { asm volatile("cp.async.wait_all;" : : : "memory"); }
