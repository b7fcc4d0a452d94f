// The instructions of NVIDIA GPUs, from compute capability 8.0 on, that tensor.cl needs.
//
// Defines  BFLOAT      1 if pairs hold bfloat16, 0 if they hold float16
//          WARPGROUPS  1 for the asynchronous products of compute capability 9.0, which take 64 rows

#if BFLOAT
#define MMA_TYPES "f32.bf16.bf16.f32"
#define WGMMA_TYPES "f32.bf16.bf16"
#define PAIR_TYPE "bf16x2"
#else
#define MMA_TYPES "f32.f16.f16.f32"
#define WGMMA_TYPES "f32.f16.f16"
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

INLINE void await_copies(void) {
  asm volatile("cp.async.wait_all;" : : : "memory");
#if WARPGROUPS
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
#endif
}

#if WARPGROUPS

// The OpenCL compiler cannot target sm_90a, so these pass through it as comments. The host then edits
// the PTX, and has the driver build that.
#define SM_90A "//sm_90a "

#define FOUR(v, at) "+f"(v[at]), "+f"(v[at + 1]), "+f"(v[at + 2]), "+f"(v[at + 3])
#define ALL_32(v) FOUR(v, 0), FOUR(v, 4), FOUR(v, 8), FOUR(v, 12), FOUR(v, 16), FOUR(v, 20), FOUR(v, 24), FOUR(v, 28)

// Starts what mma does for two pairs of operands and all 64 rows, on four warps at once. `b` is
// uint4[4, 64]: eight of the 32 inputs, for each row.
INLINE void start_products(float4 d[2][8], uint4 a[2][2], local const uint4* b, int adds) {
  asm volatile(SM_90A "wgmma.fence.sync.aligned;" : : : "memory");
  UNROLL for (int part = 0; part < 2; part++)
    UNROLL for (int i = 0; i < 2; i++) {
      // In units of 16 bytes: the address, the step to the next eight inputs, and that to the next eight rows.
      const ulong descriptor = (uint)(size_t)(b + part * 128) >> 4 & 0x3FFF | 64 << 16 | 8ul << 32;
      float* sums = (float*)d[i];
      asm volatile(SM_90A "{ .reg .pred adds; setp.ne.b32 adds, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16." WGMMA_TYPES
                   " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,"
                   "%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, adds, 1, 1, 0; }"
                   : ALL_32(sums)
                   : "r"(a[i][part].x), "r"(a[i][part].y), "r"(a[i][part].z), "r"(a[i][part].w), "l"(descriptor),
                     "r"(adds | part));
    }
  asm volatile(SM_90A "wgmma.commit_group.sync.aligned;" : : : "memory");
}

INLINE void await_products(float4 d[2][8]) {
  asm volatile(SM_90A "wgmma.wait_group.sync.aligned 0;" : : : "memory");
  UNROLL for (int i = 0; i < 2; i++) asm volatile("" : ALL_32(((float*)d[i])));  // no read may move above the wait
}

#endif
