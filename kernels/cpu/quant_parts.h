// Up to three quantized weights with the same inputs and blocks, whose outputs lie side by side. Tasks number
// their tiles in one sequence.
//
// Defines  WEIGHTS  1 or 3

typedef struct {
  Weights leaves;
  global const float* bias;
  int channels;
} Part;

#if WEIGHTS == 3
#define NEW_PARTS {{{WEIGHT}, bias, s.channels}, {{WEIGHT1}, bias1, s.channels1}, {{WEIGHT2}, bias2, s.channels2}}
#elif WEIGHTS == 1
#define NEW_PARTS {{{WEIGHT}, bias, s.channels}}
#else
#error "WEIGHTS is 1 or 3"
#endif
