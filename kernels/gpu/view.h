// Reads a view of a weight through the header before this one, as cpu/view.h does.

INLINE float4 view_weight4(WEIGHT_PARAMETERS, uint k, uint channel) {
  const uint start = taps[k / (uint)view_inputs] * stored_inputs, input = k % (uint)view_inputs;
#if SWAPS_CHANNELS
#define SWAPPED(i) lane_of(weight4(WEIGHT, start + min(channel + i, (uint)stored_inputs - 1), input & ~3), input & 3)
  return (float4)(SWAPPED(0), SWAPPED(1), SWAPPED(2), SWAPPED(3));
#else
  return weight4(WEIGHT, start + input, channel);
#endif
}

#define weight4 view_weight4
