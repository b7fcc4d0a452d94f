// Lets one launch multiply by several quantized weights, as if their tiles lay side by side in one.
//
// Weight n starts at output channel `first<n>`. TAKE_WEIGHT_OF(channel) points the usual arguments at the
// weight that has this channel, less that start, so that they are indexed by the channel of the whole.

#define TAKE_IF_STARTED(n)                                                               \
  if (wanted >= first##n) {                                                              \
    const long tiles = first##n / TILE, scales = tiles * blocks * (HALF_SCALES ? 4 : 8); \
    codes = codes##n - tiles * words * 4;                                                \
    scale = scale##n - scales;                                                           \
    offset = offset##n - scales;                                                         \
    coefficient = coefficient##n - first##n;                                             \
    bias = bias##n - first##n;                                                           \
  }

#define TAKE_WEIGHT_OF(channel)            \
  {                                        \
    const int wanted = channel;            \
    FOR_EACH_LATER_WEIGHT(TAKE_IF_STARTED) \
  }
