// The int8 steps of one block of channels, for eight pixels at once.

// Lane p of the result combines the lanes of v[p]. That takes a third of the steps of eight separate reductions.
INLINE int8 combine(int8 a, int8 b, const bool is_max) { return is_max ? MAX(a, b) : a + b; }
INLINE int8 combine_pairs(int8 a, int8 b, const bool is_max) {
  return combine(SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14), SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15), is_max);
}
INLINE int8 reduce_eight(const int8 v[8], const bool is_max) {
  const int8 a = combine_pairs(combine_pairs(v[0], v[1], is_max), combine_pairs(v[2], v[3], is_max), is_max);
  const int8 b = combine_pairs(combine_pairs(v[4], v[5], is_max), combine_pairs(v[6], v[7], is_max), is_max);
  return combine((int8)(a.lo, b.lo), (int8)(a.hi, b.hi), is_max);
}

INLINE float8 block_steps(global const io* const pixel[8], int first, int stop) {
  int8 largest[8] = {0};
  NO_UNROLL for (; first + 8 <= stop; first += 8)
    UNROLL for (int p = 0; p < 8; p++) largest[p] = MAX(largest[p], as_int8(read8(pixel[p] + first)) & 0x7FFFFFFF);
  int8 all = reduce_eight(largest, true);
  NO_UNROLL for (; first < stop; first++) {
    int8 last;
    UNROLL for (int p = 0; p < 8; p++) last[p] = as_int(read1(pixel[p] + first)) & 0x7FFFFFFF;
    all = MAX(all, last);
  }
  // A block with an infinity rounds to NaN, as infinity / infinity does in the reference.
  return as_float8(all == as_int(INFINITY) ? (int8)as_int(NAN) : all) / 127;
}
