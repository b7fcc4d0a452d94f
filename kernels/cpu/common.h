// What every CPU kernel shares: vector loads and stores, and the queue of tasks.
//
// A CPU kernel runs as one work-item per core. Each draws tasks until none is left, and has its own slice
// of the scratch buffer. The planner names the arguments and scratch arrays, and cpu/launch.py declares them.
// Sizes arrive at run time, so one build serves every layer. Clang's vector extensions stand in for the built-in
// functions, which PoCL does not always inline. A float16 holds one tile of channels in one, two or four registers.
//
// Defines  IO_TYPE  of the input and the result: 0 float32, 1 float16, 2 bfloat16

typedef struct {
  SIZES_FIELDS
} Sizes;

#define INLINE static inline __attribute__((always_inline))
#ifdef __AVX512F__  // left to itself, LLVM splits each float16 into two 256-bit halves
#define OUT_OF_LINE static __attribute__((noinline, min_vector_width(512)))
#else
#define OUT_OF_LINE static __attribute__((noinline))
#endif
// A plain "unroll" is spent before inlining makes the trip count a constant, and leaves sums in memory.
#define UNROLL _Pragma("clang loop unroll(full)")
#define NO_UNROLL _Pragma("clang loop unroll(disable) vectorize(disable)")
#define CONVERT __builtin_convertvector
#define SHUFFLE __builtin_shufflevector
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// For epilogue.h. A register tile has many vectors, which would each get a copy of a long activation.
typedef float16 real;
#define AS_REAL as_float16
#define AS_REAL_BITS as_uint16
#define ACTIVATION OUT_OF_LINE

#if defined(__x86_64__) || defined(__aarch64__)
#define PREFETCH(address) __builtin_prefetch((const void*)(size_t)(address))
#else
#define PREFETCH(address)
#endif

// Vectors at any address: XLA aligns whole buffers, but not rows or the layers of a stack.
typedef float8 loose_float8 __attribute__((aligned(4)));
typedef float16 loose_float16 __attribute__((aligned(4)));
typedef uint16 loose_uint16 __attribute__((aligned(4)));
typedef ushort8 loose_ushort8 __attribute__((aligned(2)));
typedef uchar8 loose_uchar8 __attribute__((aligned(1)));
typedef uchar16 loose_uchar16 __attribute__((aligned(1)));
#define BYTES_AT(address) (*(global loose_uchar16*)(address))
#define AT8(address) (*(global loose_float8*)(address))
#define AT16(address) (*(global loose_float16*)(address))

#if defined(__F16C__) || defined(__aarch64__)
typedef __fp16 half_vector __attribute__((ext_vector_type(8)));
INLINE float8 from_half(ushort8 bits) { return CONVERT(__builtin_astype(bits, half_vector), float8); }
#else
INLINE float8 from_half(ushort8 bits) { return vload_half8(0, (private const half*)&bits); }
#endif

#if IO_TYPE == 0
typedef float io;
INLINE float8 read8(global const io* x) { return AT8(x); }
INLINE float read1(global const io* x) { return *x; }
INLINE void write8(global io* y, float8 value) { AT8(y) = value; }
INLINE void write1(global io* y, float value) { *y = value; }
#else
typedef ushort io;
#if IO_TYPE == 1
#define widen from_half
INLINE ushort8 narrow(float8 value) {
#ifdef __F16C__
  return as_ushort8(__builtin_ia32_vcvtps2ph256(value, 0));
#else
  ushort8 bits;
  vstore_half8_rte(value, 0, (private half*)&bits);
  return bits;
#endif
}
#else
INLINE float8 widen(ushort8 bits) { return as_float8(CONVERT(bits, uint8) << 16); }
INLINE ushort8 narrow(float8 value) {
  const uint8 bits = as_uint8(value), nearest_even = bits + 0x7FFF + ((bits >> 16) & 1);
  return CONVERT((value != value ? (uint8)0x7FC00000 : nearest_even) >> 16, ushort8);
}
#endif
INLINE float8 read8(global const io* x) { return widen(*(global const loose_ushort8*)x); }
INLINE float read1(global const io* x) { return widen((ushort8)*x).s0; }
INLINE void write8(global io* y, float8 value) { *(global loose_ushort8*)y = narrow(value); }
INLINE void write1(global io* y, float value) { *y = narrow((float8)value).s0; }
#endif

// The first `count` values at x, then zeros.
INLINE float8 read_some(global const io* x, int count) {
  if (count >= 8) return read8(x);
  if (count <= 0) return 0;
  float lanes[8] = {0};
  NO_UNROLL for (int lane = 0; lane < count; lane++) lanes[lane] = read1(x + lane);
  return *(loose_float8*)lanes;
}

INLINE float16 read_tile(global const io* x, int count) {
  return (float16)(read_some(x, count), read_some(x + 8, count - 8));
}

// Writes lanes `first` to `stop` of a tile whose lane 0 belongs at y.
INLINE void write_tile(global io* y, float16 value, int first, int stop) {
  if (first <= 0 && stop >= TILE) {
    write8(y, value.lo);
    write8(y + 8, value.hi);
    return;
  }
  if (first <= 0 && stop >= 8) write8(y, value.lo), first = 8;
  float lanes[TILE];
  *(loose_float16*)lanes = value;
  NO_UNROLL for (int lane = MAX(first, 0); lane < MIN(stop, TILE); lane++) write1(y + lane, lanes[lane]);
}

typedef float4 loose_float4 __attribute__((aligned(4)));
#define AT4(address) (*(global const loose_float4*)(address))

// Transposes the low 4x4 halves of four vectors, and the high ones. Shuffles across halves are slow, so
// callers load each half from where it lies.
INLINE void transpose_halves(float8* v) {
#define INTERLEAVE(a, b, at) SHUFFLE(a, b, at, at + 8, at + 1, at + 9, at + 4, at + 12, at + 5, at + 13)
#define PAIR(a, b, at) SHUFFLE(a, b, at, at + 1, at + 8, at + 9, at + 4, at + 5, at + 12, at + 13)
  const float8 low01 = INTERLEAVE(v[0], v[1], 0), high01 = INTERLEAVE(v[0], v[1], 2);
  const float8 low23 = INTERLEAVE(v[2], v[3], 0), high23 = INTERLEAVE(v[2], v[3], 2);
  v[0] = PAIR(low01, low23, 0);
  v[1] = PAIR(low01, low23, 2);
  v[2] = PAIR(high01, high23, 0);
  v[3] = PAIR(high01, high23, 2);
}

// Where part `index` of `parts` nearly equal parts of `count` starts.
INLINE int share(int index, int parts, int count) { return (long)index * count / parts; }

// A thread is the same worker from launch to launch, so its scratch and its rows of the last result are in its own
// core's cache. Taking a line from another core can cost as much as reading it from memory.
INLINE int own_index(const Sizes* s) { return (uint)get_global_id(0) % s->workers; }

// Every kernel starts with this. It declares `s`, the sizes, and `own`, this worker's scratch. A launch with null
// buffers does nothing, but makes the driver finish compiling the kernel while JAX traces.
#define START_WORKER      \
  if (!sizes) return;     \
  const Sizes s = *sizes; \
  global float* own = scratch + (size_t)own_index(&s) * s.worker_floats

// One of a worker's arrays.
#define SCRATCH(name) (own + s.name##_offset)

// Each worker has a range of the tasks, and then helps the next few with theirs. `queue` counts the workers that have
// finished, and then the draws from each range, QUEUE_PITCH apart. The last to finish gets a `task` of
// tasks + workers - 1, and puts the counts back to zero.
INLINE bool draw_task(global int* queue, const Sizes* s, int* task) {
  NO_UNROLL for (int tried = 0, range = own_index(s); tried < MIN(s->workers, 8); tried++) {
    *task = share(range, s->workers, s->tasks) + atomic_inc(queue + (range + 1) * QUEUE_PITCH);
    if (*task < share(++range, s->workers, s->tasks)) return true;
    if (range == s->workers) range = 0;
  }
  *task = s->tasks + atomic_inc(queue);
  if (*task == s->tasks + s->workers - 1)
    NO_UNROLL for (int i = 0; i <= s->workers; i++) atomic_xchg(queue + i * QUEUE_PITCH, 0);
  return false;
}
