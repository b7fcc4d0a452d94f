// Rounds the input pixels of a block of rows to int8, each once, in the form that integer.cl multiplies.
//
// Without VNNI, bytes are multiplied in pairs, unsigned by signed, into a short that saturates. Signed codes by inputs
// of 0 to 127 give at most 2 * 128 * 127, which fits. So wider codes than 4 bits meet only the inputs' magnitudes:
//
//   x0 w0 + x1 w1 = s (|x0| w0 + |x1| w1)           with s the sign of x0, if x1 has that sign too
//                 = s (|x0| w0 + |x1| ~w1) - x1     if not, since -w1 = ~w1 + 1
//
// The instruction that widens the shorts multiplies by s at no cost, and a panel holds both w1 and ~w1.

// The forms, which all give the same exact sums.
typedef int Form;
#define BYTES 0     // unsigned codes by signed inputs: for up to 4 bits, or with VNNI or sdot
#define POSITIVE 1  // signed codes by inputs that are not negative, as after a ReLU
#define SIGNED 2    // as above

#if VALUE_BITS > 4 && !HAS_DOT
#define IN_FORM(form, function, ...) \
  (form == POSITIVE ? function(__VA_ARGS__, POSITIVE) : function(__VA_ARGS__, SIGNED))
#define FIRST_FORM POSITIVE
#else
#define IN_FORM(form, function, ...) function(__VA_ARGS__, BYTES)
#define FIRST_FORM BYTES
#endif

// One segment of one pixel. Only SIGNED has the last two arrays.
typedef struct {
  uint start;  // what a channel's sum starts from
  float step, sum, unused;
  uint input[SEGMENT / 4];     // in the order of the unpacked codes
  uint signs[SEGMENT / 4];     // each pair's s, as a short
  uchar variant[SEGMENT / 4];  // which of a panel's four variants a lane meets, as an offset in units of 8 bytes
} Rounded;

INLINE int rounded_bytes(Form form) { return sizeof(Rounded) - (form == SIGNED ? 0 : SEGMENT + SEGMENT / 4); }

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
  int ox = first_row % s->out_w, oy = first_row / s->out_w % s->out_h, image = first_row / s->out_w / s->out_h;
  int used = 1;
  for (int r = 0; r < s->block_rows; r++) {
    global uint* slot = inputs->table + r;
    for (int ky = 0; ky < s->kernel_h; ky++)
      for (int kx = 0; kx < s->kernel_w; kx++, slot += s->block_rows) {
        const int iy = oy * s->stride_h + ky * s->dilation_h - s->pad_top;
        const int ix = ox * s->stride_w + kx * s->dilation_w - s->pad_left;
        *slot = 0;
        if (r >= rows || (uint)iy >= (uint)s->in_h || (uint)ix >= (uint)s->in_w) continue;
        const int pixel = (image * s->in_h + iy) * s->in_w + ix;
        // Pixels that share an entry are only rounded more often.
        global int2* entry = inputs->seen + (pixel & s->seen_mask);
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

typedef struct {
  short16 sum, signs;  // the inputs added up, and ored
  int8 start;
} Tally;

// Ties go to even.
INLINE short16 round_to_shorts(float8 low, float8 high) {
#ifdef X86
  const int8 first = __builtin_ia32_cvtps2dq256(low), second = __builtin_ia32_cvtps2dq256(high);
  return as_short16(AS(__builtin_ia32_packssdw256(first, second), ulong4).xzyw);
#else
  return CONVERT(as_int16((float16)(low, high) + ROUNDING_BIAS), short16);
#endif
}

INLINE void round_sixteen(float8 low, float8 high, float divisor, global Rounded* to, int at, Tally* tally,
                          const Form form) {
  short16 rounded = round_to_shorts(low / divisor, high / divisor);
  if (PER_BYTE == 2) rounded = rounded.s024613578ace9bdf;
  if (PER_BYTE == 4) rounded = rounded.s048c159d26ae37bf;
  const short16 bytes = form == SIGNED ? MAX(rounded, -rounded) : rounded;
  *(global char16*)(to->input + at / 4) = CONVERT(bytes, char16);
  if (form == SIGNED) {
    const int8 pairs = as_int8(rounded), is_negative = as_int8(as_uint8(pairs) << 16) >> 31;
    const int8 differs = is_negative ^ pairs >> 31;
    const ulong4 variants = as_ulong4(differs & (int8)(1, 2, 1, 2, 1, 2, 1, 2) * 8 * TILES);
    *(global short8*)(to->signs + at / 4) = CONVERT(is_negative | 1, short8);
    *(global uchar4*)(to->variant + at / 4) = CONVERT(variants | variants >> 32, uchar4);
    tally->start -= pairs >> 16 & differs;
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
  int8 sums[8], starts[8];
  Tally tally = {0};
  NO_UNROLL for (int p = 0; p < 8; p++) {
    global Rounded* to = (global Rounded*)(rounded + p * rounded_bytes(form));
    global const io* x = pixel[p] + first;
    const float divisor = ((const float*)&divisors)[p];
    tally.sum = 0, tally.start = 0;
    int at = 0;
    NO_UNROLL for (; at < whole; at += 16) {
      PREFETCH(x + ahead + at);
      round_sixteen(read8(x + at), read8(x + at + 8), divisor, to, at, &tally, form);
    }
    NO_UNROLL for (; at < count; at += 16)
      round_sixteen(read_slots(pixel[p], segment, at), read_slots(pixel[p], segment, at + 8), divisor, to, at,
                    &tally, form);
    // The sums of the low and the high half of the lanes travel together.
    sums[p] = as_int8(add_halves((uint16)(as_uint8(tally.sum), (uint8)0)).lo << (uint8)(0, 16, 0, 16, 0, 16, 0, 16));
    starts[p] = tally.start;
  }
  const int8 both = reduce_eight(sums, false), low = as_int8(as_uint8(both) << 16) >> 16, high = (both - low) >> 16;
  const uint8 start = form == SIGNED ? as_uint8(reduce_eight(starts, false)) : start_of(FIELD_BIAS, low, high);
  UNROLL for (int p = 0; p < 8; p++) {
    global Rounded* to = (global Rounded*)(rounded + p * rounded_bytes(form));
    if (form != POSITIVE) to->start = start[p];
    to->step = steps[p], to->sum = CONVERT(low + high, float8)[p];
  }
  const ulong4 signs = as_ulong4(tally.signs);
  return form != POSITIVE || !((signs.x | signs.y | signs.z | signs.w) & 0x8000800080008000);
}

// Returns whether the pixels fit the form. It fills eight slots at a time.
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
      global char* to = inputs->rounded + i * pitch + slot * rounded_bytes(form);
      if (!round_segment(pixel, ahead, segment, steps, to, form)) return false;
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
  NO_UNROLL while (!IN_FORM(form, round_pixels, &s, x, segments, &inputs, slots)) form = SIGNED;
  for (int i = 0; i < s.kernel_h * s.kernel_w * s.block_rows; i++) inputs.table[i] *= rounded_bytes(form);
  result->form = form;
}
