// A grid is its step and then its zero point, as in mnnjax/_ops/byte_grid.py.

// Adding 1.5 * 2^23 rounds to the nearest even integer. A zero point needs that after an optimizer's weight decay.
#define ZERO_POINT(grid) ((grid)[1] + 0x1.8p23f - 0x1.8p23f)
