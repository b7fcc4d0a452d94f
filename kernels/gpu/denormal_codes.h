// The faster sum of gemv.cl, at two instructions a weight instead of three, and the test of its accuracy.
//
// Read as a float, a masked field is the denormal field * 2^(shift - 149). Such fields are not counted from
// their origin, so a large input that meets a weight of zero leaves two *parts* that cancel. A work-group
// whose parts dwarf its outputs therefore sums again, the exact way. A part's size is the middle field's
// weight times the root of the inputs' *sum of squares*: sum(x^2), plus sum(x)^2 for each chain. Repeated
// inputs round alike in every chain, so that the errors add up: in a long sum, the latter term counts for more.

#define CHAIN 32  // the most products in a row before the middle field comes off them

typedef struct {
  float4 products;
  float x_sum;
} Chain;

// Added to each word's squares. It makes the parts cover whatever tiny inputs lose to underflow.
#define LEAST_SQUARES 0x1p-100f

// For one `quad` of a word's inputs. This makes every product 2^-39 of its worth. An input past 2^17 may overflow,
// which fails the test.
INLINE float4 scaled_input(float4 x, int quad) {
  return x * as_float4((127 + 110 - CODE_SHIFT(4 * quad + (int4)(0, 1, 2, 3)) % 16) << 23);
}

INLINE void end_chain(Chain* chain, float4* code_sum, float* x_sum, float* square_sum, int inputs) {
  *code_sum += chain->products * 0x1p39f - (1 << (BITS - 1)) * chain->x_sum;
  *x_sum += chain->x_sum;
  *square_sum += chain->x_sum * chain->x_sum * (max(inputs, 4096) * 0x1p-12f);
  chain->products = 0, chain->x_sum = 0;
}

// A chain whose every step rounds the same way loses 2.5e-6 of its part, which is the bound at 8 times the largest
// output. NaN and infinity fail, as do outputs whose squares may underflow, and a device that flushes `denormal`.
INLINE bool is_accurate(float output, float squared_part, float denormal) {
  const float allowed = output * (8.0f / (1 << (BITS - 1)));
  return squared_part <= allowed * allowed && output > 0x1p-50f && output < 0x1p50f && denormal * 0x1p110f != 0;
}
