// Where codes of 2 to 8 bits lie, as mnnjax/_ops/quant/planes.py packs them.
//
// A word has PER_BYTE codes in the low PLANES bits of each byte. Of each GROUP_WORDS words, the first GROUP_STORED
// are stored. Each of the others is *joined*: it is the xor of shifted stored words, whose spare planes see to that.
// A reader must mask each code.
//
// Defines  BITS  as stored

#if BITS < 2 || BITS > 8
#error "BITS is 2 to 8"
#endif

#define PER_BYTE (8 / BITS)
#define PER_WORD (4 * PER_BYTE)
#define PLANES (PER_BYTE * BITS)
#define SPARE_PLANES (8 - PLANES)
#define GROUP_WORDS (PLANES == 8 ? 1 : PLANES == 6 ? 4 : 8)
#define GROUP_STORED (GROUP_WORDS * PLANES / 8)

#define CODE_MASK ((1u << BITS) - 1)
#define CODE_BIAS (1 << (BITS - 1))
#define CODE_SHIFT(position) ((position) * BITS + (position) / PER_BYTE * SPARE_PLANES)

// The stored word at which a word's group starts, and the word's place in that group.
#define GROUP_START(word) (GROUP_WORDS == 1 ? (word) : (int)((uint)(word) / GROUP_WORDS * GROUP_STORED))
#define PLACE_OF(word) ((int)((uint)(word) % GROUP_WORDS))

// The shift that brings a stored word's spare planes to those of the word at `place`. They reach it if it is 1 to 7.
#define JOIN_SHIFT(place, stored) (((place) - GROUP_STORED + 1) * PLANES - (stored) * SPARE_PLANES)

// Returns the word at `place` of a group whose stored words are STORED(0), STORED(1), and so on.
#define RETURN_WORD(type, STORED, place)                                                     \
  if (GROUP_WORDS == 1 || (place) < GROUP_STORED) return STORED(place);                      \
  type joined = 0;                                                                           \
  UNROLL for (int i = 0; i < GROUP_STORED; i++) {                                            \
    const int shift = JOIN_SHIFT(GROUP_WORDS - GROUP_STORED == 1 ? GROUP_STORED : place, i); \
    if (shift > 0 && shift < 8) joined ^= STORED(i) >> shift;                                \
  }                                                                                          \
  return joined;
