// Where attention's operands are, and which keys a row sees. Both families of kernels share this.
//
//   result[row] = sum over keys of softmax(scores[row])[key] * value[key]
//   scores[row, key] = visible ? scale[row] * dot(query[row], key[key]) + bias[row, key] : fill
//
// A unit is one matrix of keys and values, and its rows are the queries of all heads that share it.
// Both are counted over any number of axes, which the table `axes` lists: the units', then the rows',
// each fastest first. A row's features, and its biases and mask by key, are contiguous.

// The offset into each operand and the result, in elements, and the row's position for the causal mask.
typedef struct {
#define PLACE(name) long name;
  PLACES
#undef PLACE
} Place;

typedef struct {
  long size;
  Place stride;
} Axis;

// The keys that a row may see. With holes, its mask hides some of them too.
typedef struct {
  int first, stop, has_holes;
} Span;

// exp() of less than this is taken as 0. So hidden keys count only if the row's top score is within this
// of `fill`, as in a row that sees none.
#define NEGLIGIBLE -80.0f
#define HIDDEN_KEYS_COUNT(top, fill) ((top) + NEGLIGIBLE <= (fill))

INLINE void step_along(Place* at, global const Axis* axes, int count, uint index) {
  for (global const Axis* axis = axes; axis < axes + count; axis++) {
    const uint size = axis->size, steps = index % size;
    index /= size;
#define PLACE(name) at->name += steps * axis->stride.name;
    PLACES
#undef PLACE
  }
}
