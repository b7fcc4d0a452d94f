// Signed sums of quadrants, for both of Strassen's kernels.
//
// A table of terms is a list of lists: entries i and i + 1 bound list i. A term is 2 * index + is_negative.

#define LARGEST_SIDE 32

INLINE float sign_of(int term) { return as_float(as_uint(1.0f) | (uint)term << 31); }

INLINE void add_terms(global float* to, global const float* const* quadrants,
                      global const int* terms, int floats, const int count, bool is_first) {
  global const float* from[4];
  float sign[4];
  UNROLL for (int t = 0; t < count; t++) from[t] = quadrants[terms[t] >> 1], sign[t] = sign_of(terms[t]);
  NO_UNROLL for (int i = 0; i < floats; i += TILE) {
    float16 sum = AT16(from[0] + i) * sign[0];
    UNROLL for (int t = 1; t < count; t++) sum += AT16(from[t] + i) * sign[t];
    AT16(to + i) = is_first ? sum : sum + AT16(to + i);
  }
}

// A product's list has a power of two of terms.
OUT_OF_LINE void sum_quadrants(global float* to, global const float* const* quadrants,
                               global const int* lists, int product, int floats) {
  global const int* terms = lists + lists[product];
  const int count = lists[product + 1] - lists[product];
  if (count == 1) add_terms(to, quadrants, terms, floats, 1, true);
  if (count == 2) add_terms(to, quadrants, terms, floats, 2, true);
  if (count >= 4) add_terms(to, quadrants, terms, floats, 4, true);
  for (int t = 4; t < count; t += 4) add_terms(to, quadrants, terms + t, floats, 4, false);
}
