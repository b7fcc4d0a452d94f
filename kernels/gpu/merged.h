// Lets one launch multiply by several weights, as if their tiles lay side by side in one.
//
// Weight n starts at output channel `first_<n>`. TAKE_WEIGHT_OF(channel) points the usual arguments at the
// weight that has this channel, less that start, so that they are indexed by the channel of the whole.
// The weight's reader defines TAKE_LATER_WEIGHT(n), which does so for its own arguments.

#define TAKE_IF_STARTED(n)       \
  if (wanted >= first_##n) {     \
    TAKE_LATER_WEIGHT(n)         \
    bias = bias_##n - first_##n; \
  }

#define TAKE_WEIGHT_OF(channel)            \
  {                                        \
    const int wanted = channel;            \
    FOR_EACH_LATER_WEIGHT(TAKE_IF_STARTED) \
  }
