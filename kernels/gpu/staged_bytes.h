// The arithmetic of staged_gemv.cl in bytes, for one or two rows. A mask then makes four codes.
//
// A span of a row becomes integers of 21 bits beside its largest input, which is finer than a float32 sum with that
// input would be. Each integer is three signed bytes, its *limbs*, and each limb is a column of the product. A field
// that lies higher in its byte counts for more, so its input counts for that much less.
//
// A row has four columns, of which the last repeats the third. So an even item holds the two low limbs of a row,
// and the next item the top one.

#if ROWS > 2 || defined(LEVELS) || OPERAND_TYPE != 2
#error "Bytes take one or two rows of evenly spaced codes, with bfloat16's CODE_STEP"
#endif

#define SHARE_REGISTERS (SHARE / 4)
// How high a register's fields lie in their bytes. The top two of 2 bits are brought down, or their inputs would be coarse.
#define HEIGHT(index) ((index) % PER_BYTE * BITS % (BITS == 2 ? 4 : 8))
// A span of a row has its limbs as char[3][4][SHARE]. Then come two floats for the even items and two for the odd
// ones: what their integers count for, and their part of the span's sum.
#define SPAN_UNITS (3 * SPAN / 16 + 1)
#define STAGED_UNITS (SPLIT_SPANS * ROWS * SPAN_UNITS)
#if SPAN == 64
typedef uint4 Limbs;
#define LIMBS_OF(words) (uint4)(words[0], words[1], words[2], words[3])
#else
typedef uint2 Limbs;
#define LIMBS_OF(words) (uint2)(words[0], words[1])
#endif

INLINE void make_table(local uint4* staged) {}

// An item takes a share of one row.
INLINE void stage_inputs(EXCHANGE_PARAMETER local uint4* inputs, local uint4* staged, uint spans) {
  _Pragma("unroll 1") for (uint first = 0; first < SPLIT_SPANS * ROWS; first += WARPS * 8) {
    const uint own = first + ITEM / 4;  // It counts spans and rows.
    if (IS_IDLE_WARP(first + ITEM / 32 * 8 >= spans * ROWS)) break;
    uint4 loaded[SHARE_UNITS];
    UNROLL for (int i = 0; i < SHARE_UNITS; i++) loaded[i] = own < spans * ROWS ? SHARE_AT(inputs, own / ROWS, own % ROWS)[i] : 0;
    float sum = 0;  // It also carries a NaN or an infinity to the result.
    UNROLL for (int i = 0; i < SHARE; i++) sum += input_at(loaded, i) * CODE_STEP;
    UNROLL for (int flipped = 1; flipped < 4; flipped *= 2) sum += of_lane(sum, flipped);
    const uint power = largest_power(EXCHANGE_ARGUMENT loaded);
    const float per_step = inverse_of(power, 20), step = as_float(power) * (0x1p-20f * CODE_STEP);

    uint limbs[3][SHARE_REGISTERS];
    UNROLL for (int i = 0; i < SHARE_REGISTERS; i++) {
      // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits. The rest makes each byte unsigned.
      uint bits[4];
      const float factor = per_step * (1.0f / (1 << HEIGHT(i)));
      UNROLL for (int byte = 0; byte < 4; byte++)
        bits[byte] = as_uint(input_at(loaded, i / PER_BYTE * PER_WORD + byte * PER_BYTE + i % PER_BYTE) * factor + (0x1.8p23f + 0x8080));
      const uint2 low = zip_bytes(bits[0], bits[1]), high = zip_bytes(bits[2], bits[3]), low_limbs = zip_halves(low.x, high.x);
      limbs[0][i] = low_limbs.x ^ 0x80808080, limbs[1][i] = low_limbs.y ^ 0x80808080;
      limbs[2][i] = zip_halves(low.y, high.y).x + 0x40404040 ^ 0x80808080;
    }
    if (own >= spans * ROWS) continue;
    UNROLL for (int limb = 0; limb < 3; limb++) ((local Limbs*)(staged + own * SPAN_UNITS))[limb * 4 + LANE % 4] = LIMBS_OF(limbs[limb]);
    if (LANE % 4 == 0) staged[own * SPAN_UNITS + SPAN_UNITS - 1] = as_uint4((float4)(step, 0, step * 0x1p16f, sum));
  }
}

typedef struct {
  Limbs limbs;
  float step, sum;
} SpanInputs;

INLINE void read_span(SpanInputs* x, local const uint4* inputs, local const uint4* staged, uint first_span, int span) {
  staged += first_span * (ROWS * SPAN_UNITS);
  local const uint4 *of_column = staged + (ROWS > 1 ? LANE / 16 : 0) * SPAN_UNITS, *of_sum = staged + (ROWS > 1 ? LANE % 4 / 2 : 0) * SPAN_UNITS;
  x->limbs = ((local const Limbs*)of_column + min(LANE / 4 % 4, 2u) * 4 + LANE % 4)[span * ROWS * SPAN_UNITS * (64 / SPAN)];
  const float2 both = ((local const float2*)(of_sum + SPAN_UNITS - 1) + LANE % 2)[span * ROWS * SPAN_UNITS * 2];
  x->step = both.x, x->sum = both.y;
}

typedef struct {
  float2 channels;
} TileSums;

INLINE uint2 register_of_codes(local const uint4* codes, int index) {
  return word_of_share(codes, index / PER_BYTE) >> (index % PER_BYTE * BITS - HEIGHT(index)) & (CODE_MASK << HEIGHT(index)) * 0x01010101u;
}

INLINE void add_span(EXCHANGE_PARAMETER TileSums* sums, const SpanInputs* x, local const uint4* codes, float2 scales,
                     float2 offsets, local const uint4* staged) {
  int4 products = mma_bytes((uint4)(register_of_codes(codes, 0), register_of_codes(codes, 1)), x->limbs.xy, (int4)0);
#if SPAN == 64
  products = mma_bytes((uint4)(register_of_codes(codes, 2), register_of_codes(codes, 3)), x->limbs.zw, products);
#endif
  const int2 joined = products.xz + products.yw * (LANE % 2 ? 0 : 256);
  sums->channels += scales * ((float2)((float)joined.x, (float)joined.y) * x->step - CODE_BIAS * x->sum);
  if (!SYMMETRIC) sums->channels += offsets * x->sum;
}

// Writes the item's two channels to `to[row * SUM_PITCH * 2]`, for the row that it holds.
INLINE void leave_sums(EXCHANGE_PARAMETER local float2* to, const TileSums* sums) {
  const float2 whole = sums->channels + (float2)(of_lane(sums->channels.x, 1), of_lane(sums->channels.y, 1));
  if (LANE % 2 == 0 && LANE % 4 / 2 < ROWS) to[LANE % 4 / 2 * SUM_PITCH * 2] = whole;
}
