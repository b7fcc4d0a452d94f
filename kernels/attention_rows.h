// Where attention's operands are, and which keys a row sees. Both families of kernels share this.
//
//   result[row] = sum over keys of softmax(scores[row])[key] * value[key]
//   scores[row, key] = scale[row] * dot(query[row], key[key]) + bias[row, key] + second_bias[row, key]
//
// A row sees the keys from starts[row] up to stops[row] that its mask allows. The score of any other key is
// replaced by `fill`, or with `adds_fill` has it added, after the first `biases_before_mask` of the biases.
// A large bias rounds away the digits of a score, so these steps keep the model's own order.
//
// A unit is one matrix of keys and values, and its rows are the queries of all heads that share it.
// Both are counted over any number of axes, which the table `axes` lists: the units', then the rows',
// each fastest first. A row's features, and its biases and mask by key, are contiguous.

// The offset into each operand and the result, in elements.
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

// exp() of less than this is taken as 0. With `skips_hidden`, no hidden score is above `fill`, so hidden keys
// count only if the row's top score is within this of `fill`, as in a row that sees none. Without it, all are read.
#define NEGLIGIBLE -80.0f
#define HIDDEN_KEYS_COUNT(top, fill) ((top) + NEGLIGIBLE <= (fill))

// exp(x) for x <= 0 on a GPU. A hidden score makes x huge, which some drivers' exp() turns into NaN.
#define WEIGHT_OF(x) exp((x) < -200.0f ? -200.0f : (x))

// Takes a scaled product, or a vector of them, to its score. A bias that is not given is passed as 0.
#define FINISH_SCORE(score, bias, second_bias, is_hidden, fill, adds_fill, biases_before_mask) \
  {                                                                                            \
    if (biases_before_mask > 0) score += bias;                                                 \
    if (biases_before_mask > 1) score += second_bias;                                          \
    score = (is_hidden) ? (adds_fill ? score + fill : fill) : score;                           \
    if (biases_before_mask < 1) score += bias;                                                 \
    if (biases_before_mask < 2) score += second_bias;                                          \
  }

INLINE void step_along(Place* at, global const Axis* axes, int count, uint index) {
  for (global const Axis* axis = axes; axis < axes + count; axis++) {
    const uint size = axis->size, steps = index % size;
    index /= size;
#define PLACE(name) at->name += steps * axis->stride.name;
    PLACES
#undef PLACE
  }
}
