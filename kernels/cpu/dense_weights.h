// Panels of a float weight. quant_weights.h offers the same names, so one kernel serves both.
// A panel is float[steps, TILE]: some reduction steps of one tile of output channels.
//
// Defines  WEIGHT_TYPE  as IO_TYPE

#if WEIGHT_TYPE == 0
typedef float weight_type;
INLINE float16 read_weights(global const weight_type* at) { return AT16(at); }
#else
typedef ushort weight_type;
INLINE float8 read_weights8(global const weight_type* at) {
  const ushort8 bits = *(global const loose_ushort8*)at;
  return WEIGHT_TYPE == 1 ? from_half(bits) : as_float8(CONVERT(bits, uint8) << 16);
}
INLINE float16 read_weights(global const weight_type* at) { return (float16)(read_weights8(at), read_weights8(at + 8)); }
#endif

#define STEP_BYTES (TILE * (int)sizeof(weight_type))

typedef struct {
  WEIGHT_FIELDS
} Weights;

INLINE global const weight_type* stored_panel(const Weights* w, const Sizes* s, int tile, int first_step) {
  return w->weight + ((size_t)tile * s->depth + first_step) * TILE;
}

INLINE size_t panel_address(const Weights* w, const Sizes* s, int tile, int first_step) {
  return (size_t)stored_panel(w, s, tile, first_step);
}

// A float32 panel is read where it lies. Others are widened into `scratch`.
INLINE global const float* panel(const Weights* w, const Sizes* s, int tile, int first_step, int steps,
                                 global float* scratch) {
  global const weight_type* stored = stored_panel(w, s, tile, first_step);
  if (WEIGHT_TYPE == 0) return (global const float*)stored;
  NO_UNROLL for (int i = 0; i < steps * TILE; i += TILE) AT16(scratch + i) = read_weights(stored + i);
  return scratch;
}
