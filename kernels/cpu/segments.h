// The reduction of a quantized matrix, cut into segments: runs of words that lie in one block.
//
// Sums are scaled once a segment, which is short enough for 16-bit sums of int8 inputs.
// A word that two blocks share is in a segment of each, with zeros for the inputs of the other.

#if SEGMENT > 64
#error "16-bit sums hold at most 64 products of a segment"
#endif

#define PREFETCH_WORDS 1024  // how far ahead the codes are fetched

typedef struct {
  SEGMENT_FIELDS
} Segment;

// As word_at, for a loop that streams through the codes.
INLINE uint16 next_word(global const uint* codes, int word) {
  if (PLACE_OF(word) < GROUP_STORED) PREFETCH(codes + (GROUP_START(word) + PLACE_OF(word)) * TILE + PREFETCH_WORDS);
  return word_at(codes, word);
}

// The eight inputs from `slot` of a segment's words.
INLINE float8 read_slots(global const io* x, const Segment segment, int slot) {
  const int channel = segment.first_word * PER_WORD + slot;
  const float8 inputs = read_some(x + channel, segment.stop_channel - channel);
  return channel + (int8)(0, 1, 2, 3, 4, 5, 6, 7) >= segment.first_channel ? inputs : 0;
}

INLINE float sum_lanes(float8 values) {
  const float4 four = values.lo + values.hi;
  return (four.x + four.z) + (four.y + four.w);
}

// The bits of the largest magnitude. Compared as integers, a NaN is the largest, and so is not lost.
INLINE int largest_magnitude(global const io* x, int count) {
  int8 largest = 0;
  for (int i = 0; i < count; i += 8) {
    const int8 magnitude = as_int8(read_some(x + i, count - i)) & 0x7FFFFFFF;
    largest = MAX(largest, magnitude);
  }
  const int4 four = MAX(largest.lo, largest.hi);
  const int2 two = MAX(four.lo, four.hi);
  return MAX(two.x, two.y);
}
