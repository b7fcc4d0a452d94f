// What every GPU kernel shares: the input and output types, and a few helpers.
//
// All grids are one-dimensional. Sizes are arguments, so one build serves every layer. The planner names
// the arguments, and gpu/launch.py declares them.
//
// Defines  IO_TYPE  0 float32, 1 float16, 2 bfloat16. Arithmetic is float32, so no extension is needed

#define INLINE static inline __attribute__((always_inline))
#define GROUP_OF(items) __attribute__((reqd_work_group_size(items, 1, 1)))
#define CEIL_DIV(count, size) (((count) + (size) - 1) / (size))

#if defined(__x86_64__) || defined(__aarch64__)  // a CPU runs these kernels only in tests, where builds dominate
#define ON_CPU
#define UNROLL _Pragma("unroll 1")
#define UNROLL_BY_8 UNROLL
#else
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_8 _Pragma("unroll 8")
#endif
#ifdef __SPIR__  // Oclgrind lacks the intrinsic that inlining makes of restrict
#define restrict
#endif

INLINE float lane_of(float4 v, int lane) { return lane == 0 ? v.x : lane == 1 ? v.y : lane == 2 ? v.z : v.w; }

// Peels the fastest axis off a flat index.
INLINE int peel(uint* index, uint size) {
  const uint position = *index % size;
  *index /= size;
  return position;
}

INLINE float4 from_halves(uint2 bits) { return vload_half4(0, (const half*)&bits); }
INLINE float4 from_bfloats(uint2 bits) {
  return as_float4((uint4)(bits.x << 16, bits.x & 0xFFFF0000, bits.y << 16, bits.y & 0xFFFF0000));
}

// load4 and store4 need addresses that are multiples of four elements.
#if IO_TYPE == 0
typedef float io;
INLINE float load1(global const io* p) { return *p; }
INLINE float4 load4(global const io* p) { return *(global const float4*)p; }
INLINE void store1(global io* p, float v) { *p = v; }
INLINE void store4(global io* p, float4 v) { *(global float4*)p = v; }
#elif IO_TYPE == 1
typedef ushort io;
INLINE float load1(global const io* p) { return vload_half(0, (global const half*)p); }
INLINE float4 load4(global const io* p) { return from_halves(*(global const uint2*)p); }
INLINE void store1(global io* p, float v) { vstore_half_rte(v, 0, (global half*)p); }
INLINE uint2 to_io4(float4 v) {
  uint2 bits;
  vstore_half4_rte(v, 0, (half*)&bits);
  return bits;
}
INLINE void store4(global io* p, float4 v) {
#ifdef ON_CPU  // PoCL 3.0 can give all items of a group one copy of a variable whose address a built-in takes
  vstore_half4_rte(v, 0, (global half*)p);
#else  // one wide store, which the built-in's loose alignment would not allow
  *(global uint2*)p = to_io4(v);
#endif
}
#else
typedef ushort io;
INLINE uint to_bfloat(float v) {
  return isnan(v) ? 0x7FC0 : (as_uint(v) + 0x7FFF + (as_uint(v) >> 16 & 1)) >> 16;
}
INLINE float load1(global const io* p) { return as_float((uint)*p << 16); }
INLINE float4 load4(global const io* p) { return from_bfloats(*(global const uint2*)p); }
INLINE void store1(global io* p, float v) { *p = to_bfloat(v); }
INLINE uint2 to_io4(float4 v) {
  return (uint2)(to_bfloat(v.x) | to_bfloat(v.y) << 16, to_bfloat(v.z) | to_bfloat(v.w) << 16);
}
INLINE void store4(global io* p, float4 v) { *(global uint2*)p = to_io4(v); }
#endif

// For epilogue.h.
typedef float4 real;
#define AS_REAL as_float4
#define AS_REAL_BITS as_uint4
#define ACTIVATION INLINE

#define IS_INSIDE(row, column) ((uint)(row) < (uint)height && (uint)(column) < (uint)width)
