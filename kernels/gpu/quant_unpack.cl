// Writes a QuantResource's weight as io[channels, depth], for XLA's own product.
//
// Grid     an item for 16 bytes of each of four channels. Those of a tile come first, and then the steps
// Defines  STEPS                    the elements in 16 bytes, which divide a block and the inputs
//          HALF_SCALES, SYMMETRIC   the arguments of those names, as constants

INLINE void store_steps(global io* p, const float* steps) {
  const float4 first = (float4)(steps[0], steps[1], steps[2], steps[3]);
  const float4 last = (float4)(steps[STEPS - 4], steps[STEPS - 3], steps[STEPS - 2], steps[STEPS - 1]);
#if STEPS == 8 && defined(OPERAND_TYPE)  // NVIDIA's GPUs round a pair in one instruction.
  *(global uint4*)p = (uint4)(to_pair(first.x, first.y), to_pair(first.z, first.w), to_pair(last.x, last.y), to_pair(last.z, last.w));
#elif STEPS == 4 || defined(ON_CPU)
  store4(p, first);
  if (STEPS == 8) store4(p + 4, last);
#else
  *(global uint4*)p = (uint4)(to_io4(first), to_io4(last));
#endif
}

kernel void quant_unpack(PARAMETERS) {
  const size_t item = get_global_id(0), tile = item / 4 / (depth / STEPS);
  const uint k = (item / 4 - tile * (depth / STEPS)) * STEPS, channel = tile * TILE + item % 4 * 4;
  if (tile >= CEIL_DIV(channels, TILE)) return;
  const int block = k % (uint)inputs / (uint)block_size;
  const float4 factor = *(global const float4*)(coefficient + channel);
  const float4 step = load_block(scale, HALF_SCALES, blocks, block, channel) * factor;
  const float4 shift = SYMMETRIC ? 0 : load_block(offset, HALF_SCALES, blocks, block, channel) * factor;
  const uint4 first = load_codes(codes, words, k / PER_WORD, channel) >> CODE_SHIFT(k % PER_WORD);
  const uint4 second = STEPS > PER_WORD ? load_codes(codes, words, k / PER_WORD + 1, channel) : first >> CODE_SHIFT(4) % 32;
  float weights[4][STEPS];
  UNROLL for (int i = 0; i < STEPS; i++) {
    const uint4 field = (i < 4 ? first : second) >> CODE_SHIFT(i % 4) & CODE_MASK;
#ifdef LEVELS
    const float4 code = SELECT_LEVELS(float4, field);
#else
    const float4 code = as_float4(field | as_uint(0x1p23f)) - MIDDLE_ORIGIN;
#endif
    const float4 weight = code * step + shift;
    UNROLL for (int c = 0; c < 4; c++) weights[c][i] = lane_of(weight, c);
  }
  UNROLL for (int c = 0; c < 4; c++)
    if (channel + c < channels) store_steps(matrix + (size_t)(channel + c) * depth + k, weights[c]);
}
