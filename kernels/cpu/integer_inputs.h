// Rounds the input pixels of a block of rows to int8, each once, in the form that integer.cl multiplies.
//
// The sum of two products of whole bytes can saturate a short, so 8-bit codes without VNNI take one of two forms.
// All forms give the same exact sums.

typedef enum {
  BYTES,     // unsigned codes by signed inputs: for 4 bits, or with VNNI
  POSITIVE,  // signed codes by inputs of 0 to 127, as after a ReLU. Two products are at most 2 * 128 * 127
  SHORTS,    // both widened, for any inputs
} Form;

#if BITS == 8 && !HAS_VNNI
#define IN_FORM(form, function, ...) (form == POSITIVE ? function(__VA_ARGS__, POSITIVE) : function(__VA_ARGS__, SHORTS))
#define FIRST_FORM POSITIVE
#else
#define IN_FORM(form, function, ...) function(__VA_ARGS__, BYTES)
#define FIRST_FORM BYTES
#endif

// One segment of one pixel. Only SHORTS needs the second half of `input`, and the other forms leave it out.
typedef struct {
  uint start;  // what a channel's sum starts from
  float step, sum, unused;
  uint input[SEGMENT / 2];  // in the order of the unpacked codes
} Rounded;

typedef short16 loose_short16 __attribute__((aligned(16)));

INLINE int rounded_bytes(Form form) { return sizeof(Rounded) - (form == SHORTS ? 0 : SEGMENT); }

typedef struct {
  global int2* seen;     // [seen_mask + 1]: pixels and their slots, by the low bits of the pixel
  global int* pixels;    // [slots]
  global uint* table;    // [taps, block_rows]: the byte offset of the slot that a tap of a row reads
  global char* rounded;  // Rounded [segments, slots]. Slot 0 is the padding
  Form form;
} Inputs;

// Gives each pixel that the rows read a slot, and returns the number of slots. Rows past the last read padding.
INLINE int assign_slots(const Sizes* s, const Inputs* inputs, int first_row, int rows) {
  for (int i = 0; i <= s->seen_mask; i++) inputs->seen[i] = -1;
  int ox = first_row % s->out_w, oy = first_row / s->out_w % s->out_h, image = first_row / s->out_w / s->out_h, used = 1;
  for (int r = 0; r < s->block_rows; r++) {
    global uint* slot = inputs->table + r;
    for (int ky = 0; ky < s->kernel_h; ky++)
      for (int kx = 0; kx < s->kernel_w; kx++, slot += s->block_rows) {
        const int iy = oy * s->stride_h + ky * s->dilation_h - s->pad_top;
        const int ix = ox * s->stride_w + kx * s->dilation_w - s->pad_left;
        *slot = 0;
        if (r >= rows || (uint)iy >= (uint)s->in_h || (uint)ix >= (uint)s->in_w) continue;
        const int pixel = (image * s->in_h + iy) * s->in_w + ix;
        global int2* entry = inputs->seen + (pixel & s->seen_mask);  // pixels that share one are only rounded more often
        if (entry->x != pixel) inputs->pixels[used] = pixel, *entry = (int2)(pixel, used++);
        *slot = entry->y;
      }
    if (++ox == s->out_w) {
      ox = 0;
      if (++oy == s->out_h) oy = 0, image++;
    }
  }
  return used;
}

// Lane p of the result combines the lanes of v[p]. That takes a third of the steps of eight separate reductions.
INLINE int8 combine(int8 a, int8 b, const bool is_max) { return is_max ? MAX(a, b) : a + b; }
INLINE int8 combine_pairs(int8 a, int8 b, const bool is_max) {
  return combine(SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14), SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15), is_max);
}
INLINE int8 reduce_eight(const int8 v[8], const bool is_max) {
  const int8 a = combine_pairs(combine_pairs(v[0], v[1], is_max), combine_pairs(v[2], v[3], is_max), is_max);
  const int8 b = combine_pairs(combine_pairs(v[4], v[5], is_max), combine_pairs(v[6], v[7], is_max), is_max);
  return combine((int8)(a.lo, b.lo), (int8)(a.hi, b.hi), is_max);
}

INLINE float8 block_steps(global const io* const pixel[8], int first, int stop) {
  int8 largest[8] = {0};
  NO_UNROLL for (; first + 8 <= stop; first += 8)
    UNROLL for (int p = 0; p < 8; p++) largest[p] = MAX(largest[p], as_int8(read8(pixel[p] + first)) & 0x7FFFFFFF);
  int8 all = reduce_eight(largest, true);
  NO_UNROLL for (; first < stop; first++) {
    int8 last;
    UNROLL for (int p = 0; p < 8; p++) last[p] = as_int(read1(pixel[p] + first)) & 0x7FFFFFFF;
    all = MAX(all, last);
  }
  // A block with an infinity rounds to NaN, as infinity / infinity does in the reference.
  return as_float8(all == as_int(INFINITY) ? (int8)as_int(NAN) : all) / 127;
}

typedef struct {
  short16 sum, signs;
  uint8 cross;  // for SHORTS: each input times the one that shares its place in the next lane
} Tally;

// The shorts of `a` times those of `b`, added in pairs.
INLINE uint8 pair_products(short16 a, short16 b) { return multiply_shorts(as_uint8(a).s0123456701234567, as_uint8(b).s0123456701234567).lo; }

// To the nearest even integers. Adding 1.5 * 2^23 leaves that in the low bits.
INLINE short16 round_to_shorts(float8 low, float8 high) {
#ifdef X86
  const ulong4 packed = AS(__builtin_ia32_packssdw256(__builtin_ia32_cvtps2dq256(low), __builtin_ia32_cvtps2dq256(high)), ulong4);
  return as_short16(packed.xzyw);
#else
  return CONVERT(as_int16((float16)(low, high) + 0x1.8p23f), short16);
#endif
}

INLINE void round_sixteen(float8 low, float8 high, float divisor, global Rounded* to, int at, Tally* tally, const Form form) {
  short16 rounded = round_to_shorts(low / divisor, high / divisor);
  if (form == SHORTS) {
    rounded = rounded.s021346578a9bcedf;
    tally->cross += pair_products(rounded, as_short16(as_ulong4(rounded) >> 32));
    *(global loose_short16*)((global short*)to->input + at) = rounded;
  } else {
    if (BITS == 4) rounded = rounded.s024613578ace9bdf;
    *(global char16*)((global char*)to->input + at) = CONVERT(rounded, char16);
  }
  tally->sum += rounded;
  tally->signs |= rounded;
}

// One segment of eight pixels. Returns whether it fits the form.
INLINE bool round_segment(global const io* const pixel[8], const size_t ahead, const Segment segment, float8 steps,
                          global char* rounded, const Form form) {
  const int first = segment.first_word * PER_WORD, count = segment.words * PER_WORD;
  const int whole = first == segment.first_channel ? (segment.stop_channel - first) & -16 : 0;
  const float8 divisors = steps > 0 ? steps : 1;
  int8 sums[8], crosses[8];
  Tally tally = {0};
  NO_UNROLL for (int p = 0; p < 8; p++) {
    global Rounded* to = (global Rounded*)(rounded + p * rounded_bytes(form));
    global const io* x = pixel[p] + first;
    const float divisor = ((const float*)&divisors)[p];
    tally.sum = 0, tally.cross = 0;
    int at = 0;
    NO_UNROLL for (; at < whole; at += 16) {
      PREFETCH(x + ahead + at);
      round_sixteen(read8(x + at), read8(x + at + 8), divisor, to, at, &tally, form);
    }
    NO_UNROLL for (; at < count; at += 16)
      round_sixteen(read_slots(pixel[p], segment, at), read_slots(pixel[p], segment, at + 8), divisor, to, at, &tally, form);
    // The sums of the low and the high half of the lanes travel together.
    sums[p] = as_int8(pair_products(tally.sum, 1) << (uint8)(0, 16, 0, 16, 0, 16, 0, 16));
    crosses[p] = as_int8(tally.cross);
  }
  const int8 both = reduce_eight(sums, false), low = as_int8(as_uint8(both) << 16) >> 16, high = (both - low) >> 16;
  const int8 cross = form == SHORTS ? reduce_eight(crosses, false) : 0;
  UNROLL for (int p = 0; p < 8; p++) {
    global Rounded* to = (global Rounded*)(rounded + p * rounded_bytes(form));
    if (form != POSITIVE) to->start = (form == SHORTS ? as_uint8(-CODE_BIAS * (low + high) - cross) : start_of(CODE_BIAS, low, high))[p];
    to->step = steps[p], to->sum = CONVERT(low + high, float8)[p];
  }
  const ulong4 signs = as_ulong4(tally.signs);
  return form != POSITIVE || !((signs.x | signs.y | signs.z | signs.w) & 0x8000800080008000);
}

// Returns whether the pixels fit the form. It fills whole eights of slots.
INLINE bool round_pixels(const Sizes* s, global const io* x, global const Segment* segments, const Inputs* inputs,
                         int slots, const Form form) {
  const size_t pitch = (size_t)s->slots * rounded_bytes(form);
  NO_UNROLL for (int i = 0; i < s->segments; i++)
    UNROLL for (int at = 0; at < rounded_bytes(form); at += 16) *(global int4*)(inputs->rounded + i * pitch + at) = 0;
  NO_UNROLL for (int slot = 1; slot < slots; slot += 8) {
    global const io* pixel[8];
    UNROLL for (int p = 0; p < 8; p++) pixel[p] = x + (size_t)inputs->pixels[MIN(slot + p, slots - 1)] * s->in_channels;
    const size_t ahead = x + (size_t)inputs->pixels[MIN(slot + 8, slots - 1)] * s->in_channels - pixel[0];
    float8 steps;
    NO_UNROLL for (int i = 0; i < s->segments; i++) {
      const Segment segment = segments[i];
      if (segment.first_channel == segment.block * s->block_size)
        steps = block_steps(pixel, segment.first_channel, MIN(segment.first_channel + s->block_size, s->group_inputs));
      if (!round_segment(pixel, ahead, segment, steps, inputs->rounded + i * pitch + slot * rounded_bytes(form), form)) return false;
    }
  }
  return true;
}

OUT_OF_LINE void round_rows(const Sizes* sizes, global const io* x, global const Segment* segments, int first_row,
                            int rows, Inputs* result) {
  const Sizes s = *sizes;
  const Inputs inputs = *result;
  const int slots = assign_slots(&s, &inputs, first_row, rows);
  Form form = FIRST_FORM;
  NO_UNROLL while (!IN_FORM(form, round_pixels, &s, x, segments, &inputs, slots)) form = SHORTS;
  for (int i = 0; i < s.kernel_h * s.kernel_w * s.block_rows; i++) inputs.table[i] *= rounded_bytes(form);
  result->form = form;
}
