// Ends a split-K product: y = epilogue(sum of the parts + bias). The order of the sum is fixed.
//
// Buffers  partial float[splits, rows, channels - first_channel]. The channels before those are left as they are
// Grid     an item for four channels of one row

#define TAKE_LATER_WEIGHT(n)  // only the biases are left

kernel void finish(PARAMETERS) {
  const int width = channels - first_channel, quads = CEIL_DIV(width, 4);
  const size_t row = get_global_id(0) / quads;
  const int channel = first_channel + (get_global_id(0) - row * quads) * 4;
  if (row >= rows) return;
  TAKE_WEIGHT_OF(channel)
  float4 sum = 0;
  for (int split = 0; split < splits; split++) {
    global const float* p = partial + ((size_t)split * rows + row) * width + channel - first_channel;
    const int last = channels - 1 - channel;
    sum += channels % 4 ? (float4)(p[0], p[min(1, last)], p[min(2, last)], p[min(3, last)]) : *(global const float4*)p;
  }
  emit4(OUTPUT, 0, row, channel, 0, channels, sum);
}
