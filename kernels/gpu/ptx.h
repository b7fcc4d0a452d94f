// The instructions of NVIDIA GPUs, from compute capability 8.0 on, that the tensor-core kernels need.
//
// Defines  OPERAND_TYPE  what a register holds, numbered as IO_TYPE: one TF32, two float16 or two bfloat16
//          FOR_SM_90A    1 if the host edits the PTX for compute capability 9.0
//          WARPGROUPS    1 for the asynchronous products of compute capability 9.0, which take 64 rows

#if OPERAND_TYPE == 0
#define MMA_SHAPE "m16n8k8"
#define MMA_TYPES "f32.tf32.tf32.f32"
#define PAIR_TYPE "f16x2"  // No pair is used, but the functions for pairs must compile.
#elif OPERAND_TYPE == 2
#define MMA_SHAPE "m16n8k16"
#define MMA_TYPES "f32.bf16.bf16.f32"
#define WGMMA_TYPES "f32.bf16.bf16"
#define PAIR_TYPE "bf16x2"
#else
#define MMA_SHAPE "m16n8k16"
#define MMA_TYPES "f32.f16.f16.f32"
#define WGMMA_TYPES "f32.f16.f16"
#define PAIR_TYPE "f16x2"
#endif

// c + a * b for a 16 x 16 and a 16 x 8 matrix, both spread over the 32 items of a warp. TF32 sums 8 steps.
INLINE float4 mma(uint4 a, uint2 b, float4 c) {
  float d0, d1, d2, d3;
  asm volatile("mma.sync.aligned." MMA_SHAPE ".row.col." MMA_TYPES " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
               : "=f"(d0), "=f"(d1), "=f"(d2), "=f"(d3)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "f"(c.x), "f"(c.y), "f"(c.z), "f"(c.w));
  return (float4)(d0, d1, d2, d3);
}

// The same for 32 steps of unsigned bytes in a, and of signed ones in b.
INLINE int4 mma_bytes(uint4 a, uint2 b, int4 c) {
  int d0, d1, d2, d3;
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
               : "=r"(d0), "=r"(d1), "=r"(d2), "=r"(d3)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "r"(c.x), "r"(c.y), "r"(c.z), "r"(c.w));
  return (int4)(d0, d1, d2, d3);
}

// a * b + c on pairs of 16-bit floats.
INLINE uint pair_fma(uint a, uint b, uint c) {
  uint d;
  asm("fma.rn." PAIR_TYPE " %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// Two floats, rounded to the nearest pair.
INLINE uint to_pair(float low, float high) {
  uint d;
  asm("cvt.rn." PAIR_TYPE ".f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}

#define HAS_ROUNDING_INSTRUCTIONS
INLINE float round_bfloat16(float value) {
  uint bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(bits) : "f"(value));
  return as_float(bits);
}

INLINE uint float16_bits(float value) {
  uint bits;
  asm("cvt.rn.f16x2.f32 %0, 0f00000000, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

INLINE float round_float16(float value) { return from_halves((uint2)(float16_bits(value), 0)).x; }

// a & mask | bits
INLINE uint mask_and_set(uint a, uint mask, uint bits) {
  uint d;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(d) : "r"(a), "r"(mask), "r"(bits));
  return d;
}

INLINE uint rotated_left(uint bits, uint count) {
  uint d;
  asm("shf.l.wrap.b32 %0, %1, %1, %2;" : "=r"(d) : "r"(bits), "r"(count));
  return d;
}

// Each of the four low hexadecimal digits of `choice` picks a byte: 0 to 3 from a, and 4 to 7 from b.
INLINE uint pick_bytes(uint a, uint b, uint choice) {
  uint d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(choice));
  return d;
}

// base, plus the two 16-bit factors times the two low bytes. Then the same with the two high bytes.
INLINE uint2 dots_of_bytes(uint factors, uint bytes, uint base) {
  uint low, high;
  asm("dp2a.lo.u32.u32 %0, %1, %2, %3;" : "=r"(low) : "r"(factors), "r"(bytes), "r"(base));
  asm("dp2a.hi.u32.u32 %0, %1, %2, %3;" : "=r"(high) : "r"(factors), "r"(bytes), "r"(base));
  return (uint2)(low, high);
}

// A load that the compiler does not put off until its value is needed.
INLINE uint4 load_now(global const uint4* from) {
  uint x, y, z, w;
  asm volatile("ld.global.nc.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"((ulong)from));
  return (uint4)(x, y, z, w);
}

// The same for memory that the kernel may have written.
INLINE uint4 load_written(global const uint4* from) {
  uint x, y, z, w;
  asm volatile("ld.global.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"((ulong)from) : "memory");
  return (uint4)(x, y, z, w);
}

// Brings a word into the first cache, by a copy that nothing waits for. A prefetch would stop at the second.
INLINE void touch(local uint* unread, global const void* at) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" : : "r"((uint)(size_t)unread), "l"((ulong)at) : "memory");
}

INLINE void prefetch_to_l2(global const void* at) { asm volatile("prefetch.global.L2 [%0];" : : "l"((ulong)at)); }

// The value of the item whose lane differs from this one's in the bits `flipped`.
INLINE float of_lane(float value, int flipped) {
  float other;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xFFFFFFFF;" : "=f"(other) : "f"(value), "r"(flipped));
  return other;
}

// Tells the compiler that a warp's items all have this value, so that it keeps what follows from it once a warp.
INLINE uint warp_uniform(uint value) {
  uint first;
  asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, 0xFFFFFFFF;" : "=r"(first) : "r"(value));
  return first;
}

// Keeps the compiler from moving the making of `value` into a later branch.
INLINE void compute_now(float4 value) { asm volatile("" : : "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)); }

INLINE void start_copy(local uint4* to, global const uint4* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"((uint)(size_t)to), "l"((ulong)from) : "memory");
}

// The copies that an item has started since the last call form a group.
INLINE void end_copy_group(void) { asm volatile("cp.async.commit_group;" : : : "memory"); }

INLINE void await_warp(void) { asm volatile("bar.warp.sync 0xFFFFFFFF;" : : : "memory"); }

// Waits for all but the latest `pending` groups of the whole warp.
#define await_copy_groups(pending)                                         \
  asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory"); \
  await_warp()

INLINE void await_copies(void) {
  asm volatile("cp.async.wait_all;" : : : "memory");
#if WARPGROUPS
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
#endif
}

// The OpenCL compiler cannot target sm_90a, so these pass through it as comments. The host then edits
// the PTX, and has the driver build that.
#define SM_90A "//sm_90a "

// Declares `units` of 16 bytes. Only a kernel that is built for sm_90a may have more than 48 kB.
#if FOR_SM_90A
#define LOCAL_MEMORY(name, units)                                                                 \
  uint name##_address;                                                                            \
  asm volatile(SM_90A ".shared .align 1024 .b8 " #name "_bytes[%1]; mov.u32 %0, " #name "_bytes;" \
               : "=r"(name##_address)                                                             \
               : "n"((units) * 16));                                                              \
  local uint4* const name = (local uint4*)(size_t)name##_address
#else
#define LOCAL_MEMORY(name, units) local uint4 name[units]
#endif

#if WARPGROUPS

// A ring of STAGES stages in local memory, which the last 128 items of a group fill and SLICE_ITEMS of the others empty.
// A barrier in memory says when a stage is full, and the numbered one `1 + slot` when it is empty again.
#define RING(name, stage_bytes)                                                                              \
  LOCAL_MEMORY(name, STAGES * ((stage_bytes) / 16 + 1));                                                     \
  const uint full_barriers = name##_address + STAGES * (stage_bytes);                                        \
  if (get_local_id(0) < STAGES)                                                                              \
    asm volatile("mbarrier.init.shared.b64 [%0], 128;" : : "r"(FULL_BARRIER(get_local_id(0))) : "memory");   \
  barrier(CLK_LOCAL_MEM_FENCE)
#define FULL_BARRIER(slot) (full_barriers + 8 * (uint)(slot))

// The filling items run `work` and end. With many sums, they first give most of their registers to the others.
#define AS_FILLERS(work)                                                                \
  if (get_local_id(0) >= ITEMS) {                                                       \
    if (SUM_REGISTERS) asm volatile(SM_90A "setmaxnreg.dec.sync.aligned.u32 56;");      \
    work;                                                                               \
    return;                                                                             \
  }                                                                                     \
  if (SUM_REGISTERS) asm volatile(SM_90A "setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(SUM_REGISTERS))

#define mark_full_once_copied(slot) \
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" : : "r"(FULL_BARRIER(slot)) : "memory")
// `lap` counts the times that the slot has been emptied. The fence lets the tensor cores see the copies.
#define await_full(slot, lap)                                                                             \
  asm volatile(SM_90A "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; "    \
                      "@!done bra again; } fence.proxy.async.shared::cta;"                                \
               :                                                                                          \
               : "r"(FULL_BARRIER(slot)), "r"((lap) % 2)                                                  \
               : "memory")
#define mark_empty(slot) asm volatile("bar.arrive %0, %1;" : : "r"(1 + (slot)), "n"(SLICE_ITEMS + 128) : "memory")
#define await_empty(slot) asm volatile("bar.sync %0, %1;" : : "r"(1 + (slot)), "n"(SLICE_ITEMS + 128) : "memory")
#define await_slices() asm volatile("bar.sync 15, %0;" : : "n"(ITEMS) : "memory")

// Lets the products that follow read these operands, which no instruction may still be making.
#define hand_over(a, count)                                            \
  UNROLL for (int i = 0; i < (count); i++) compute_now(as_float4((a)[i])); \
  asm volatile(SM_90A "wgmma.fence.sync.aligned;")

// Starts sums += a * b on four warps at once, for the 32 bytes of each row of `b` that `step` counts. `b` has
// rows of 128 bytes, in which the 16 bytes at place p lie at p ^ row % 8. The planner spells out the instruction
// as WIDE_PRODUCT, and its operands as WIDE_SUMS, since their number varies with the rows.
#define start_wide_product(sums, a, b, step)             \
  asm volatile(SM_90A WIDE_PRODUCT                       \
               : WIDE_SUMS(sums)                         \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), \
                 "l"((((uint)(size_t)(b) >> 4) + 2 * (step) & 0x3FFF) | 1 << 16 | 64ul << 32 | 1ul << 62))

// The products that were started since the last call form a group. This waits for all groups before that one.
#define await_earlier_wide_products() asm volatile(SM_90A "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;")

// No read of a sum may move above the wait.
#define await_wide_products(sums)                           \
  asm volatile(SM_90A "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"); \
  UNROLL for (int i = 0; i < 2; i++) asm volatile("" : WIDE_SUMS(sums[i]))

#define FOUR(v, at) "+f"(v[at]), "+f"(v[at + 1]), "+f"(v[at + 2]), "+f"(v[at + 3])
#define ALL_32(v) FOUR(v, 0), FOUR(v, 4), FOUR(v, 8), FOUR(v, 12), FOUR(v, 16), FOUR(v, 20), FOUR(v, 24), FOUR(v, 28)

#if OPERAND_TYPE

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
#endif

// The tests' portable twin of this file declares here the local memory through which its warps exchange operands.
#define EXCHANGE(items)
#define EXCHANGE_PARAMETER
#define EXCHANGE_ARGUMENT
// There, no warp may skip an exchange that others make.
#define IS_IDLE_WARP(condition) (condition)
