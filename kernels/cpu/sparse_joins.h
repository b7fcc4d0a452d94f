// Exact integer sums over a band of sparse codes, JOIN blocks at a time.
//
// An instruction adds JOIN products into each 32-bit lane, so that many blocks form a *join*. Take blocks of two
// channels with the codes (1, 2) at step 5 and (3, 4) at step 9, and JOIN = 2. Their join has the words (1, 3) for the
// first channel and (2, 4) for the second. Rows 5 and 9 of the input are interleaved, so that a lane holds one
// position's two inputs, and each word multiplies all lanes. A band's last join is filled up with codes of zero.
//
//   JOIN  instruction       a row of the input holds
//   4     vpdpbusd, sdot    bytes, and the sums start at minus the zero point times the sum of the codes
//   2     pmaddwd           shorts less the zero point. Unlike pmaddubsw, it cannot saturate.
//   1     any widening one  the same
//
// Defines  BLOCK_OC  output channels in a block
//          LANES     positions in a row's register
//          HEIGHT    channels whose sums are in registers together. A taller block is walked several times.

#define REGISTER_BYTES (JOIN == 4 ? LANES : 2 * LANES)
#if 8 % BLOCK_OC || BLOCK_OC % HEIGHT || (LANES != 16 && LANES != 32 && LANES != 64) || REGISTER_BYTES > 64
#error "HEIGHT divides BLOCK_OC, which divides 8, and LANES is 16, 32 or 64 in at most 64 bytes"
#endif

#if JOIN == 4
typedef uchar input;
typedef char field;
#elif JOIN == 2
typedef short input, field;
#else
typedef short input;
typedef int field;
#endif
typedef uchar row __attribute__((ext_vector_type(REGISTER_BYTES)));
typedef row loose_row __attribute__((aligned(1)));

// Arm multiplies signed bytes, so there a row holds its codes less 128.
#if JOIN == 4 && defined(ARM)
#define INPUT_OFFSET 128
#else
#define INPUT_OFFSET 0
#endif

#define LIST4(f, i) f(i), f(i + 1), f(i + 2), f(i + 3)
#define LIST16(f, i) LIST4(f, i), LIST4(f, i + 4), LIST4(f, i + 8), LIST4(f, i + 12)
#define LIST32(f, i) LIST16(f, i), LIST16(f, i + 16)

// Interleaves the low or the high halves of every 16 bytes of two vectors, in pieces of `size` bytes. That is one
// instruction on x86 and on Arm. MERGED is the byte of the two that comes i-th.
#define MERGED(i, bytes, size, high) \
  ((i) / size % 2 * bytes + (i) / 16 * 16 + high * 8 + (i) % 16 / (2 * size) * size + (i) % size)
#define MERGED16(i, ...)                                                                                          \
  MERGED(i, __VA_ARGS__), MERGED(i + 1, __VA_ARGS__), MERGED(i + 2, __VA_ARGS__), MERGED(i + 3, __VA_ARGS__),     \
  MERGED(i + 4, __VA_ARGS__), MERGED(i + 5, __VA_ARGS__), MERGED(i + 6, __VA_ARGS__), MERGED(i + 7, __VA_ARGS__), \
  MERGED(i + 8, __VA_ARGS__), MERGED(i + 9, __VA_ARGS__), MERGED(i + 10, __VA_ARGS__),                            \
  MERGED(i + 11, __VA_ARGS__), MERGED(i + 12, __VA_ARGS__), MERGED(i + 13, __VA_ARGS__),                          \
  MERGED(i + 14, __VA_ARGS__), MERGED(i + 15, __VA_ARGS__)
#define MERGE32(a, b, ...) SHUFFLE(a, b, MERGED16(0, 32, __VA_ARGS__), MERGED16(16, 32, __VA_ARGS__))
#if REGISTER_BYTES == 16
#define MERGE(a, b, ...) SHUFFLE(a, b, MERGED16(0, 16, __VA_ARGS__))
#define TILE_OF(rows, t) (uint16)(AS(rows[0], uint4), AS(rows[1], uint4), AS(rows[2], uint4), AS(rows[3], uint4))
#elif REGISTER_BYTES == 32
#define MERGE MERGE32
#define TILE_OF(rows, t) (uint16)(AS(rows[2 * t], uint8), AS(rows[2 * t + 1], uint8))
#else
#define MERGE(a, b, ...)                                                                             \
  SHUFFLE(a, b, MERGED16(0, 64, __VA_ARGS__), MERGED16(16, 64, __VA_ARGS__), MERGED16(32, 64, __VA_ARGS__), \
          MERGED16(48, 64, __VA_ARGS__))
#define TILE_OF(rows, t) AS(rows[t], uint16)
#endif

// Interleaving keeps runs of four positions together, but shuffles the runs. This is where run `run` ends up.
#define PLACE_OF_RUN(run) ((run) % JOIN * (LANES / JOIN) + (run) / JOIN * 4)

// Gives the LANES / TILE vectors of inputs for the join whose rows are at `offsets`.
INLINE void interleave(global const input* packed, global const uint* offsets, uint16* tiles) {
  row rows[JOIN];
  UNROLL for (int j = 0; j < JOIN; j++) rows[j] = *(global const loose_row*)(packed + offsets[j]);
#if JOIN == 4
  const row low01 = MERGE(rows[0], rows[1], 1, 0), high01 = MERGE(rows[0], rows[1], 1, 1);
  const row low23 = MERGE(rows[2], rows[3], 1, 0), high23 = MERGE(rows[2], rows[3], 1, 1);
  const row merged[4] = {MERGE(low01, low23, 2, 0), MERGE(low01, low23, 2, 1), MERGE(high01, high23, 2, 0),
                         MERGE(high01, high23, 2, 1)};
#elif JOIN == 2
  const row merged[2] = {MERGE(rows[0], rows[1], 2, 0), MERGE(rows[0], rows[1], 2, 1)};
#endif
#if JOIN == 1
  tiles[0] = CONVERT(AS(rows[0], short16), uint16);
#else
  UNROLL for (int t = 0; t < LANES / TILE; t++) tiles[t] = TILE_OF(merged, t);
#endif
}

INLINE uint16 add_join(uint16 sums, uint16 inputs, uint word) {
#if JOIN == 4 && HAS_VNNI
  return DOT_BYTES(sums, inputs, (uint16)word);
#elif JOIN == 4 && HAS_DOT
  return ARM(sdot, sums, (uint4)word, inputs);
#elif JOIN == 4  // The driver's compiler may not know all that the CPU can do.
  const uint even = as_uint(as_short2(word << 8) >> (short2)8), odd = as_uint(as_short2(word) >> (short2)8);
  return sums + multiply_shorts(inputs & 0x00FF00FF, even) + multiply_shorts(inputs >> 8 & 0x00FF00FF, odd);
#elif JOIN == 2
  return sums + multiply_shorts(inputs, word);
#else
  return sums + inputs * (uint)(short)word;
#endif
}

// The joins of some bands, in the order in which they were listed.
typedef struct {
  global uint* words;       // [joins, BLOCK_OC]
  global uint* offsets;     // [joins, JOIN]: where each block's row starts in the packed input
  global uint* spans;       // [bands, 2]: each band's first join, and the one after its last
  global uint* first_sums;  // [bands, BLOCK_OC], with JOIN = 4
  uint count;
} Joins;

typedef char codes32 __attribute__((ext_vector_type(32)));
typedef codes32 loose_codes32 __attribute__((aligned(1)));
typedef field fields32 __attribute__((ext_vector_type(32)));
typedef fields32 loose_fields32 __attribute__((aligned(4)));
typedef int sums32 __attribute__((ext_vector_type(32)));
#define BATCH (32 / BLOCK_OC)  // the blocks that are listed at a time
#define ITSELF(i) (i)
#define JOINED(i) (((i) / (JOIN * BLOCK_OC) * JOIN + (i) % JOIN) * BLOCK_OC + (i) / JOIN % BLOCK_OC)

// Lists the joins of the blocks from `first` to `stop`, as those of `band`. It writes up to BATCH blocks further.
INLINE void list_band(const Sizes* s, Joins* joins, int band, int first, int stop, global const char* values,
                      global const uint* steps, global const uint* row_offsets, int zero) {
  global field* fields = (global field*)(joins->words + (size_t)joins->count * BLOCK_OC);
  global uint* offsets = joins->offsets + (size_t)joins->count * JOIN;
  joins->spans[2 * band] = joins->count;
  joins->spans[2 * band + 1] = joins->count += (uint)(stop - first + JOIN - 1) / JOIN;
  const uint kept = s->kept, step_mask = s->step_mask;
  sums32 totals = 0;
  NO_UNROLL for (size_t block = first; block < stop; block += BATCH, fields += 32, offsets += BATCH) {
    codes32 codes;
    // The mask keeps a map that tree_map has mangled from reading outside the scratch.
    if (block + BATCH <= kept) {
      codes = *(global const loose_codes32*)(values + block * BLOCK_OC);
      UNROLL for (int i = 0; i < BATCH; i++) offsets[i] = row_offsets[steps[block + i] & step_mask];
    } else {
      char last[32] = {0};
      NO_UNROLL for (int i = 0; i < (kept - block) * BLOCK_OC; i++) last[i] = values[block * BLOCK_OC + i];
      NO_UNROLL for (int i = 0; i < BATCH; i++) offsets[i] = row_offsets[steps[MIN(block + i, kept - 1)] & step_mask];
      codes = *(loose_codes32*)last;
    }
    codes &= (codes32){LIST32(ITSELF, 0)} < (codes32)(char)(MIN(stop - block, BATCH) * BLOCK_OC);
    *(global loose_fields32*)fields = CONVERT(SHUFFLE(codes, codes, LIST32(JOINED, 0)), fields32);
    totals += CONVERT(codes, sums32);
  }
#if JOIN == 4
  const int8 folded = totals.lo.lo + totals.lo.hi + totals.hi.lo + totals.hi.hi;
  UNROLL for (int o = 0; o < BLOCK_OC; o++) {
    uint total = 0;
    UNROLL for (int i = o; i < 8; i += BLOCK_OC) total += folded[i];
    joins->first_sums[band * BLOCK_OC + o] = total * (INPUT_OFFSET - zero);
  }
#endif
}

// Writes the sums [channel, LANES] of `channels` channels, from the first of `band` on, each scaled and shifted.
OUT_OF_LINE void multiply_bands(const Joins* joins, int band, int channels, global const input* packed,
                                global const float* affines, global float* sums) {
  const Joins own = *joins;
  NO_UNROLL for (uint channel = 0; channel < channels; channel += HEIGHT, affines += HEIGHT, sums += HEIGHT * LANES) {
    global const uint* span = own.spans + 2 * (size_t)(band + channel / BLOCK_OC);
    global const uint* words = own.words + (size_t)span[0] * BLOCK_OC + channel % BLOCK_OC;
    global const uint *offsets = own.offsets + (size_t)span[0] * JOIN, *end = own.offsets + (size_t)span[1] * JOIN;
    uint16 sum[HEIGHT][LANES / TILE];
    UNROLL for (int o = 0; o < HEIGHT; o++)
      UNROLL for (int t = 0; t < LANES / TILE; t++)
        sum[o][t] = JOIN == 4 ? own.first_sums[band * BLOCK_OC + channel + o] : 0;
    NO_UNROLL for (; offsets != end; offsets += JOIN, words += BLOCK_OC) {
      uint16 inputs[LANES / TILE];
      interleave(packed, offsets, inputs);
      UNROLL for (int o = 0; o < HEIGHT; o++)
        UNROLL for (int t = 0; t < LANES / TILE; t++) sum[o][t] = add_join(sum[o][t], inputs[t], words[o]);
    }
    UNROLL for (int o = 0; o < HEIGHT; o++)
      UNROLL for (int t = 0; t < LANES / TILE; t++)
        AT16(sums + o * LANES + t * TILE) = CONVERT(as_int16(sum[o][t]), float16) * affines[o] + affines[PANEL + o];
  }
}
