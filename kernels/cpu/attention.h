// What the two attention kernels share: the operands, the keys that a row sees, and exp().

typedef struct {
  ATTENTION_FIELDS
  global const uchar* scanned;  // the last row of the mask that was scanned: heads usually share it
  Span span;                    // and its span
} Operands;

typedef ulong loose_ulong __attribute__((aligned(1)));
typedef ulong4 loose_ulong4 __attribute__((aligned(1)));

// The first key from `key` on whose flag is not `flag`.
OUT_OF_LINE int skip(global const uchar* mask, int key, int stop, uchar flag) {
  const ulong run = flag * 0x0101010101010101UL;
  NO_UNROLL for (; key + 64 <= stop; key += 64) {
    global const loose_ulong4* words = (global const loose_ulong4*)(mask + key);
    const ulong4 differs = (words[0] ^ run) | (words[1] ^ run);
    if (differs.x | differs.y | differs.z | differs.w) break;
  }
  NO_UNROLL while (key + 8 <= stop && *(global const loose_ulong*)(mask + key) == run) key += 8;
  NO_UNROLL while (key < stop && mask[key] == flag) key++;
  return key;
}

INLINE Span scan(global const uchar* mask, int keys) {
  const int first = skip(mask, 0, keys, 0);
  Span span = {first, skip(mask, first, keys, 1), 0};
  if (skip(mask, span.stop, keys, 0) == keys) return span;
  span.has_holes = 1;
  span.stop = keys;
  NO_UNROLL while (span.stop >= 8 && !*(global const loose_ulong*)(mask + span.stop - 8)) span.stop -= 8;
  return span;
}

// Finds a row of a unit. A row that sees nothing gets the span from `keys` to 0, which widens no other.
OUT_OF_LINE Span find_row(Operands* o, const Sizes* s, const Place* unit, int row, Place* at) {
  *at = *unit;
  step_along(at, o->axes + s->unit_axes, s->row_axes, row);
  if (s->has_mask && o->scanned != o->mask + at->mask) o->span = scan(o->scanned = o->mask + at->mask, s->keys);
  Span span = o->span;
  if (s->has_starts) span.first = MAX(span.first, o->starts[at->starts]);
  if (s->has_stops) span.stop = MIN(span.stop, o->stops[at->stops]);
  if (span.stop <= span.first) span = (Span){s->keys, 0, 0};
  return span;
}

// The keys to read whatever the rows see. The rows' own spans then widen this one.
INLINE Span first_keys_to_read(const Sizes* s) { return s->skips_hidden ? (Span){s->keys, 0, 0} : (Span){0, s->keys, 0}; }

// exp(x) for x <= 0, to 2e-7, as power * 2^fraction. It keeps a NaN.
typedef struct {
  float8 power, fraction;
} Reduced;

INLINE Reduced reduce(float8 x) {
  const float bias = ROUNDING_BIAS + 127;  // Adding it leaves the power's biased exponent in the lowest bits.
  x = (float8)-88 > x ? (float8)-88 : x;   // At -88 that exponent is 0, and so is the power.
  const float8 rounded = x * M_LOG2E_F + bias;
  return (Reduced){as_float8(as_uint8(rounded) << 23), x * M_LOG2E_F + (bias - rounded)};
}

INLINE float8 expand(Reduced x) {
  const float8 f = x.fraction, square = f * f;
  const float8 high = (1.32647272e-3f * f + 9.67151299e-3f) * square + (5.55073358e-2f * f + 0.240222424f);
  return (high * square + (0.693147004f * f + 1)) * x.power;
}

INLINE float8 exp8(float8 x) { return expand(reduce(x)); }

INLINE bool any_of(int8 flags) {
  const ulong4 words = as_ulong4(flags);
  return words.x | words.y | words.z | words.w;
}

// The first `count` of a row's flags, as -1 or 0.
INLINE int8 read_flags(global const uchar* mask, int count) {
  uchar8 flags = 0;
  if (count >= 8)
    flags = *(global const loose_uchar8*)mask;
  else
    NO_UNROLL for (int lane = 0; lane < count; lane++) ((uchar*)&flags)[lane] = mask[lane];
  return -CONVERT(flags, int8);
}

INLINE float8 read_floats(global const float* x, int count) {
  if (count >= 8) return AT8(x);
  float8 lanes = 0;
  NO_UNROLL for (int lane = 0; lane < count; lane++) ((float*)&lanes)[lane] = x[lane];
  return lanes;
}
