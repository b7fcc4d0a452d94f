// What an OpenCL driver would declare for a kernel, for the built-in device. builtin.py puts it before a program.
//
// Items run one after another, so there is no local memory and no barrier. Of the built-in functions, there are the
// ids, the atomics on ints, and loads and stores of halves. A kernel that calls any other fails to compile, by its name.

#define kernel static
#define __kernel static
#define M_LOG2E_F 0x1.715476p0f
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define INT_MAX __INT_MAX__
#define INT_MIN (-INT_MAX - 1)

typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
VECTOR_TYPES

// handler.c answers for the item that this thread is running.
__attribute__((const)) size_t opencl_ffi_work_item(int question, uint axis);
#define get_global_id(axis) opencl_ffi_work_item(0, axis)
#define get_global_size(axis) opencl_ffi_work_item(1, axis)
#define get_local_size(axis) opencl_ffi_work_item(2, axis)
#define get_local_id(axis) (get_global_id(axis) % get_local_size(axis))
#define get_group_id(axis) (get_global_id(axis) / get_local_size(axis))
#define get_num_groups(axis) (get_global_size(axis) / get_local_size(axis))

// Kernels are written on x86, where every atomic also orders the accesses around it. These do so on Arm too.
#define atomic_add(address, value) __atomic_fetch_add(address, value, __ATOMIC_SEQ_CST)
#define atomic_xchg(address, value) __atomic_exchange_n(address, value, __ATOMIC_SEQ_CST)
#define atomic_inc(address) atomic_add(address, 1)

#if defined(__F16C__) || defined(__aarch64__)
typedef __fp16 builtin_half8 __attribute__((ext_vector_type(8)));
#define builtin_widen(bits) __builtin_convertvector(__builtin_astype(bits, builtin_half8), float8)
#define builtin_narrow(value) as_ushort8(__builtin_convertvector(value, builtin_half8))
#else
// The exponent's bias grows by 112. A subnormal half counts units of 2^-24.
static inline float8 builtin_widen(ushort8 bits) {
  const uint8 wide = __builtin_convertvector(bits, uint8), size = wide & 0x7FFF;
  const uint8 subnormal = as_uint8(__builtin_convertvector(as_int8(size), float8) * 0x1p-24f);
  const uint8 normal = (size << 13) + (size >= 0x7C00 ? (uint8)(224 << 23) : (uint8)(112 << 23));
  return as_float8((size < 0x400 ? subnormal : normal) | (wide & 0x8000) << 16);
}

// Rounds to the nearest even. Adding 0.5 does that for a subnormal, since the sum's last place is 2^-24.
static inline ushort8 builtin_narrow(float8 value) {
  const uint8 size = as_uint8(value) & 0x7FFFFFFF, subnormal = as_uint8(as_float8(size) + 0.5f) - as_uint(0.5f);
  const uint8 normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  const uint8 large = size > 0x7F800000 ? (uint8)0x7E00 : (uint8)0x7C00;
  const uint8 bits = size >= as_uint(65536.0f) ? large : size < as_uint(0x1p-14f) ? subnormal : normal;
  return __builtin_convertvector(bits | (as_uint8(value) >> 16 & 0x8000), ushort8);
}
#endif

typedef ushort8 builtin_loose_ushort8 __attribute__((aligned(2)));
#define BUILTIN_HALVES(space)                                                                        \
  static inline __attribute__((overloadable)) float8 vload_half8(size_t at, space const half* from) { \
    return builtin_widen(((space const builtin_loose_ushort8*)from)[at]);                            \
  }                                                                                                  \
  static inline __attribute__((overloadable)) void vstore_half8_rte(float8 value, size_t at, space half* to) { \
    ((space builtin_loose_ushort8*)to)[at] = builtin_narrow(value);                                  \
  }
BUILTIN_HALVES(global)
BUILTIN_HALVES(private)
