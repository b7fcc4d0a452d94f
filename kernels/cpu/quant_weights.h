// The leaves of a QuantResource, and panels dequantized from them. See dense_weights.h.
//
// Defines  HALF_SCALES  whether scales and offsets are float16
//          LEVELS       if it is defined, a code stands for one of them, and there are no offsets

#define STEP_BYTES (TILE * BITS / 8)

#if HALF_SCALES
typedef ushort scale_type;
INLINE float8 read_scales8(global const scale_type* at) { return from_half(*(global const loose_ushort8*)at); }
INLINE float read_scale(global const scale_type* at) { return from_half((ushort8)*at).s0; }
#else
typedef float scale_type;
INLINE float8 read_scales8(global const scale_type* at) { return AT8(at); }
INLINE float read_scale(global const scale_type* at) { return *at; }
#endif
INLINE float16 read_scales(global const scale_type* at) { return (float16)(read_scales8(at), read_scales8(at + 8)); }

#define WORDS_AT(address) (*(global const loose_uint16*)(address))

INLINE uint16 word_of_group(global const uint* group, int place) {
#define OF_TILE(stored) WORDS_AT(group + (stored) * TILE)
  RETURN_WORD(uint16, OF_TILE, place)
}

// One word of each channel of a tile, counted from the start of a group.
INLINE uint16 word_at(global const uint* codes, int word) {
  return word_of_group(codes + GROUP_START(word) * TILE, PLACE_OF(word));
}

typedef struct {
  WEIGHT_FIELDS
} Weights;

INLINE size_t panel_address(const Weights* w, const Sizes* s, int tile, int first_step) {
  return (size_t)(w->codes + ((size_t)tile * s->words + GROUP_START(first_step / PER_WORD)) * TILE);
}

INLINE float16 dequantize(uint16 words, int position, float16 scale, float16 offset) {
#ifdef LEVELS
  return levels16(words >> CODE_SHIFT(position)) * scale;
#else
  return CONVERT(as_int16((words >> CODE_SHIFT(position)) & CODE_MASK) - CODE_BIAS, float16) * scale + offset;
#endif
}

OUT_OF_LINE global const float* panel(const Weights* w, const Sizes* s, int tile, int first_step, int steps,
                                      global float* scratch) {
  global const uint* codes = w->codes + (size_t)tile * s->words * TILE;
  const float16 coefficient = AT16(w->coefficient + tile * TILE);
  global float* to = scratch;
  int channel = first_step % s->group_inputs, block = channel / s->block_size;
  for (uint k = first_step, stop = first_step + steps; k < stop;) {
    const size_t at = ((size_t)tile * s->blocks + block) * TILE;
    const float16 scale = read_scales(w->scale + at) * coefficient;
    const float16 offset = s->symmetric ? 0 : read_scales(w->offset + at) * coefficient;
    const int block_end = MIN((block + 1) * s->block_size, s->group_inputs);
    const uint run_end = MIN(stop, k + block_end - channel);
    while (k < run_end) {
      const uint16 words = word_at(codes, k / PER_WORD);
      if (k % PER_WORD == 0 && k + PER_WORD <= run_end) {
        UNROLL for (int j = 0; j < PER_WORD; j++) AT16(to + j * TILE) = dequantize(words, j, scale, offset);
        k += PER_WORD, to += PER_WORD * TILE;
      } else {
        AT16(to) = dequantize(words, k % PER_WORD, scale, offset);
        k++, to += TILE;
      }
    }
    channel = block_end, block++;
    if (channel == s->group_inputs) channel = block = 0;
  }
  return scratch;
}
