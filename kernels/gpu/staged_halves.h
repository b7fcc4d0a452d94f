// The arithmetic of staged_gemv.cl in 16-bit floats. A code becomes the float (code + RAISE) * CODE_STEP, exactly.
//
// A field that is set into the mantissa of 1024, or of 128 in bfloat16, adds itself to that number. So one mask
// makes a pair, of the fields that lie 16 bits apart. Levels come from a table of all pairs instead, by the byte.
// The inputs are put into the same pairs, in place. A row is one *column* of the product, and a row of float32 is two,
// whose bfloat16 add up to 16 of its bits.
//
// bfloat16 would round a level more coarsely than TF32 does. So float32 meets levels in float16, once each span is
// *normalized* to that type's range. Levels need no sums of inputs, so the span's step takes the place of its sum.

#define BFLOAT (OPERAND_TYPE == 2)
#define CODE_STEPS (BFLOAT ? 0x31803180u : 0x3C003C00u)  // a pair of CODE_STEP
#define BASES (BFLOAT ? 0x35003500u : 0x64006400u)       // a pair of 128 steps, or of 1024
#define PARTS (IO_TYPE ? 1 : 2)
#define COLUMNS (ROWS * PARTS)
#define COLUMN_TILES CEIL_DIV(COLUMNS, 8)
#define WORD_PAIRS (PER_WORD / 2)
#define NORMALIZES (IO_TYPE == 0 && !BFLOAT)
#define NEEDS_SUMS (!SYMMETRIC || RAISE != 0)
// Which of a share's units has these eight inputs of a column. Neighbours alternate, to lie in different banks.
#define UNIT_OF(eighth, row, part) (((eighth) ^ (SHARE == 8 ? 0 : PARTS == 2 ? LANE % 4 / 2 : (row) % 2)) * PARTS + (part))
// Beside the inputs lie the table of levels, and then each span's sums as float[spans][COLUMNS].
#define STAGED_UNITS (TABLE_UNITS + SPLIT_SPANS * COLUMNS / 4 + 1)

#ifdef LEVELS

#define RAISE 0.0f
// The inputs that meet pair i, counted from a word's first.
#define FIRST_OF_PAIR(i) (2 * (i))
#define SECOND_OF_PAIR(i) (2 * (i) + 1)
// Each item of a warp has its own copy of the table, in its own bank.
#define TABLE_UNITS (256 * 8)

INLINE void make_table(local uint4* table) {
  for (uint byte = get_local_id(0); byte < 256; byte += get_local_size(0)) {
    const float2 levels = (float2)(SELECT_LEVELS(float, byte), SELECT_LEVELS(float, byte >> 4)) * (BFLOAT ? CODE_STEP : 1);
    UNROLL for (int i = 0; i < 8; i++) table[byte * 8 + (byte + i) % 8] = to_pair(levels.x, levels.y);
  }
}

INLINE uint pair_of_codes(uint word, int pair, local const uint4* table) {
  const uint at = mask_and_set(pair ? word >> (8 * pair - 7) : word << 7, 0xFF << 7, get_local_id(0) % 32 * 4);
  return *(local const uint*)((local const char*)table + at);
}

#else

#define RAISE (!BFLOAT ? 1024.0f + CODE_BIAS : BITS < 8 ? 128.0f + CODE_BIAS : 0.0f)
#define FIRST_OF_PAIR(i) ((i) / (PER_WORD / 2) * PER_WORD + (i) % (PER_WORD / 2))
#define SECOND_OF_PAIR(i) (FIRST_OF_PAIR(i) + PER_WORD / 2)
#define TABLE_UNITS 0

INLINE void make_table(local uint4* table) {}

INLINE uint pair_of_codes(uint word, int pair, local const uint4* table) {
  const uint fields = word >> CODE_SHIFT(pair);
  if (BITS < 8 || !BFLOAT) return mask_and_set(fields, CODE_MASK * 0x10001u, BASES);
  // The eighth bit lands in bfloat16's exponent, where it makes 256 of 128. Inverted, it says which to subtract.
  const uint low = mask_and_set(fields, 0x007F007F, BASES), top = mask_and_set(~fields, 0x00800080, BASES | 0x80008000);
  return pair_fma(low, 0x3F803F80, top);
}

#endif

// An item takes a share of one row. The 8 quads of a warp meet ones on the tensor cores, which gives their sums.
INLINE void stage_inputs(EXCHANGE_PARAMETER local uint4* inputs, local uint4* staged, uint spans) {
  _Pragma("unroll 2") for (uint first = 0; first < SPLIT_SPANS * ROWS; first += WARPS * 8) {
    const uint own = first + ITEM / 4, summed = first + ITEM / 32 * 8 + LANE % 4 * 2;  // Each counts spans and rows.
    local uint4* share = SHARE_AT(inputs, own / ROWS, own % ROWS);
    uint4 loaded[SHARE_UNITS];
    UNROLL for (int i = 0; i < SHARE_UNITS; i++) loaded[i] = own < spans * ROWS ? share[i] : 0;
#if NORMALIZES
    const uint power = largest_power(EXCHANGE_ARGUMENT loaded);
    UNROLL for (int i = 0; i < SHARE_UNITS; i++) loaded[i] = as_uint4(as_float4(loaded[i]) * inverse_of(power, 14));
    if (LANE % 4 == 0 && own < spans * ROWS) ((local float2*)(staged + TABLE_UNITS))[own] = as_float(power) * (0x1p-14f * CODE_STEP);
#endif
    UNROLL for (int part = 0; part < PARTS; part++) {
      float4 sums = 0;
      UNROLL for (int eighth = 0; eighth < SHARE / 8; eighth++) {
        uint pairs[4];
        UNROLL for (int i = 0; i < 4; i++) {
          const int low = FIRST_OF_PAIR(4 * eighth + i), high = SECOND_OF_PAIR(4 * eighth + i);
          const uint2 both = IO_TYPE ? zip_halves(word_at(loaded, low / 2), word_at(loaded, high / 2))
                                     : split_pair(as_float(word_at(loaded, low)), as_float(word_at(loaded, high)));
          pairs[i] = IO_TYPE && high == low + 1 ? word_at(loaded, low / 2) : (IO_TYPE ? low % 2 : part) ? both.y : both.x;
        }
        const uint4 four = (uint4)(pairs[0], pairs[1], pairs[2], pairs[3]);
        if (own < spans * ROWS) share[UNIT_OF(eighth, own % ROWS, part)] = four;
        if (NEEDS_SUMS) sums = mma(CODE_STEPS, four.zw, mma(CODE_STEPS, four.xy, sums));
      }
      UNROLL for (int i = 0; i < 2; i++)
        if (NEEDS_SUMS && LANE < 4 && summed + i < spans * ROWS)
          ((local float*)(staged + TABLE_UNITS))[(summed + i) * PARTS + part] = i ? sums.y : sums.x;
    }
  }
}

// What an item reads of one span's inputs. Columns past the last repeat it.
typedef struct {
  uint4 columns[COLUMN_TILES][SHARE / 8];
  float2 sums[COLUMN_TILES];
} SpanInputs;

INLINE void read_span(SpanInputs* x, local const uint4* inputs, local const uint4* staged, uint first_span, int span) {
  UNROLL for (int c = 0; c < COLUMN_TILES; c++) {
    const uint column = min(c * 8 + LANE / 4, COLUMNS - 1u);
    UNROLL for (int i = 0; i < SHARE / 8; i++)
      x->columns[c][i] = (SHARE_AT(inputs, first_span, column / PARTS) + UNIT_OF(i, column / PARTS, column % PARTS))[span * 4 * SHARE_UNITS];
    local const float* sums = (local const float*)(staged + TABLE_UNITS) + min(c * 8 + LANE % 4 * 2, (COLUMNS - 1u) & ~1);
    sums = sums + first_span * COLUMNS + span * COLUMNS;
    x->sums[c] = !NEEDS_SUMS && !NORMALIZES ? 0 : COLUMNS % 2 ? (float2)(sums[0], sums[COLUMNS > 1]) : *(local const float2*)sums;
  }
}

// The components are two neighbouring columns of the item's first channel, and then of its second.
typedef struct {
  float4 columns[COLUMN_TILES];
} TileSums;

INLINE void add_span(EXCHANGE_PARAMETER TileSums* sums, const SpanInputs* x, local const uint4* codes, float2 scales,
                     float2 offsets, local const uint4* staged) {
  float4 products[COLUMN_TILES];
  UNROLL for (int c = 0; c < COLUMN_TILES; c++) products[c] = RAISE != 0 ? -RAISE * x->sums[c].xyxy : 0;
  UNROLL for (int step = 0; step < SHARE / 4; step++) {
    const uint2 fields = word_of_share(codes, 2 * step / WORD_PAIRS);
#define PAIR(word, pair) pair_of_codes(word, (2 * step + pair) % WORD_PAIRS, staged)
    const uint4 a = (uint4)(PAIR(fields.x, 0), PAIR(fields.y, 0), PAIR(fields.x, 1), PAIR(fields.y, 1));
    UNROLL for (int c = 0; c < COLUMN_TILES; c++)
      products[c] = mma(a, step % 2 ? x->columns[c][step / 2].zw : x->columns[c][step / 2].xy, products[c]);
  }
  UNROLL for (int c = 0; c < COLUMN_TILES; c++) {
    sums->columns[c] += (NORMALIZES ? scales * x->sums[c].x : scales).xxyy * products[c];
    if (!SYMMETRIC) sums->columns[c] += offsets.xxyy * x->sums[c].xyxy;
  }
}

// Writes the item's two channels to `to[row * SUM_PITCH * 2]`, for the rows that it holds.
INLINE void leave_sums(EXCHANGE_PARAMETER local float2* to, const TileSums* sums) {
  UNROLL for (int c = 0; c < COLUMN_TILES; c++)
    UNROLL for (int i = 0; i < (COLUMNS > 1 ? 2 / PARTS : 1); i++) {
      const uint row = (c * 8 + LANE % 4 * 2 + i) / PARTS;
      const float2 even = sums->columns[c].xz, odd = sums->columns[c].yw;
      if (row < ROWS) to[row * SUM_PITCH * 2] = PARTS == 2 ? even + odd : i ? odd : even;
    }
}
