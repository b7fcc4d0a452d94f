// Panels of a float weight. quant_weights.h offers the same names, so one kernel serves both.
// A panel is float[steps, TILE]: some reduction steps of one tile of output channels.

#define STEP_BYTES (4 * TILE)

typedef struct {
  WEIGHT_FIELDS
} Weights;

INLINE size_t panel_address(const Weights* w, const Sizes* s, int tile, int first_step) {
  return (size_t)(w->weight + ((size_t)tile * s->depth + first_step) * TILE);
}

// The panel is read where it lies, and `scratch` is not needed.
INLINE global const float* panel(const Weights* w, const Sizes* s, int tile, int first_step, int steps,
                                 global float* scratch) {
  return w->weight + ((size_t)tile * s->depth + first_step) * TILE;
}
