// A grid is its step and then its zero point, as in mnnjax/_ops/byte_grid.py.

// Floats near 1.5 * 2^23 are one apart. So adding this to a number below 2^22 in magnitude rounds it to the nearest
// integer, with ties to even, and leaves that integer in the low bits of the sum.
#define ROUNDING_BIAS 0x1.8p23f
#define NEAREST_INTEGER(x) ((x) + ROUNDING_BIAS - ROUNDING_BIAS)

// An optimizer's weight decay can leave a zero point a little off its whole number.
#define ZERO_POINT(grid) NEAREST_INTEGER((grid)[1])
