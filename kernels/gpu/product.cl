// A convolution as a tiled product: y[m, o] = sum over k of unfolded x[m, k] * w[k, o]
//
// A work-group computes ROWS x COLUMNS outputs. It unfolds the input and dequantizes the weight STEP
// steps at a time into one half of its local memory, while it multiplies from the other half.
//
// Grid     column blocks, then row blocks, then `parts`, then `splits`. Parts are channel groups. Splits
//          are stretches of `split_depth` steps of one sum, or, with BATCHED, separate products.
// Defines  ROWS, COLUMNS            the group's tile
//          ITEM_ROWS, ITEM_COLUMNS  an item's share of it
//          STEP                     the k-tile
//          VECTOR                   4 if it divides a part's input channels, else 1
//          UNFOLD                   0 if output pixel m reads input pixel m alone
//          BATCHED                  x is [splits, rows, depth] and the weight [splits, depth, step_stride]
//          LONG_SUM                 1 moves the sums to totals after every CHAIN steps

#define ACROSS (COLUMNS / ITEM_COLUMNS)
#define DOWN (ROWS / ITEM_ROWS)
#define ITEMS (ACROSS * DOWN)
#define X_ACROSS (STEP / VECTOR)
#define X_DOWN (ITEMS / X_ACROSS)
#define X_LOADS CEIL_DIV(ROWS, X_DOWN)
#define W_ACROSS (COLUMNS / 4)
#define W_DOWN (ITEMS / W_ACROSS)
#define W_LOADS CEIL_DIV(STEP, W_DOWN)
#define X_PITCH (ROWS / 4 + 1)  // padded, so that the transposing stores spread over the banks

#if ITEM_ROWS % 4 || ITEM_COLUMNS % 4 || ROWS % ITEM_ROWS || COLUMNS % ITEM_COLUMNS
#error "An item's share is a multiple of 4 each way, and divides the group's tile"
#endif
#if STEP % VECTOR || ITEMS % X_ACROSS || ITEMS % W_ACROSS
#error "VECTOR divides STEP, and the group's items load whole rows of both k-tiles"
#endif

kernel GROUP_OF(ITEMS) void product(PARAMETERS) {
  local float4 x_tile[2][STEP][X_PITCH], w_tile[2][STEP][W_ACROSS];
  const uint item = get_local_id(0);
  uint place = get_group_id(0);
  const int column_block = peel(&place, column_blocks);
  const int first_row = peel(&place, CEIL_DIV(rows, ROWS)) * ROWS;
  const int part = peel(&place, parts), split = place;
  const int part_inputs = in_channels / parts;
  const int first = part * (channels / parts), end = first + channels / parts;
  // Weights are read four channels at a time, so a part may begin with channels that it does not write.
  const int first_column = (first & ~3) + column_block * COLUMNS;
#if BATCHED
  x += (size_t)split * rows * depth;
  weight += (size_t)split * depth * step_stride;
  const int start = 0, stop = depth;
#else
  TAKE_WEIGHT_OF(first_column)
  const int start = split * split_depth, stop = min(depth, start + split_depth);
#endif
  x += part * part_inputs;

  // Rows and columns past the edge repeat the last one, and are dropped at the end.
  const int x_step = item % X_ACROSS * VECTOR, x_row = item / X_ACROSS;
  const int w_step = item / W_ACROSS, w_channel = min(first_column + (int)(item % W_ACROSS) * 4, (end - 1) & ~3);
  int pixel[X_LOADS];
#if UNFOLD
  int top[X_LOADS], left[X_LOADS];
  UNROLL for (int i = 0; i < X_LOADS; i++) {
    uint row = min(first_row + x_row + i * X_DOWN, rows - 1);
    left[i] = peel(&row, out_width) * stride_x - pad_x;
    top[i] = peel(&row, out_height) * stride_y - pad_y;
    pixel[i] = row * height;
  }
  uint tap = start + x_step;
  int input = peel(&tap, part_inputs), tap_x = peel(&tap, kernel_width), tap_y = tap;
#else
  UNROLL for (int i = 0; i < X_LOADS; i++) pixel[i] = min(first_row + x_row + i * X_DOWN, rows - 1);
#endif

  float4 sums[ITEM_ROWS][ITEM_COLUMNS / 4];
  UNROLL for (int r = 0; r < ITEM_ROWS; r++)
    UNROLL for (int c = 0; c < ITEM_COLUMNS / 4; c++) sums[r][c] = 0;
#if LONG_SUM
  volatile float4 totals[ITEM_ROWS][ITEM_COLUMNS / 4] = {0};  // volatile, to take no registers
#endif

  // The first pass only loads, and the last only multiplies.
  int side = 0;
  for (int k = start; k < stop + STEP; k += STEP, side ^= 1) {
    float4 x_next[X_LOADS], w_next[W_LOADS];
    UNROLL for (int i = 0; i < X_LOADS; i++) {
#if UNFOLD
      const int row = top[i] + tap_y * dilation_y, column = left[i] + tap_x * dilation_x;
      const bool is_real = k + x_step < stop && IS_INSIDE(row, column);
      const size_t at = (size_t)((uint)(pixel[i] + row) * width + column) * (uint)in_channels + input;
#else
      const bool is_real = k + x_step < stop;
      const size_t at = (size_t)pixel[i] * in_channels + k + x_step;
#endif
      x_next[i] = 0;
      if (is_real) x_next[i] = VECTOR == 4 ? load4(x + at) : (float4)(load1(x + at));
    }
#if UNFOLD
    for (input += STEP; input >= part_inputs; input -= part_inputs)
      if (++tap_x == kernel_width) tap_x = 0, tap_y++;
#endif
    UNROLL for (int i = 0; i < W_LOADS; i++) {
      const int step = k + w_step + i * W_DOWN;
      w_next[i] = 0;
      if (step < stop) w_next[i] = weight4(WEIGHT, step, w_channel);
    }

    if (k > start) {
      UNROLL for (int step = 0; step < STEP; step++) {
        float4 a[ITEM_ROWS / 4], b[ITEM_COLUMNS / 4];
        UNROLL for (int r = 0; r < ITEM_ROWS / 4; r++) a[r] = x_tile[side ^ 1][step][item / ACROSS + r * DOWN];
        UNROLL for (int c = 0; c < ITEM_COLUMNS / 4; c++) b[c] = w_tile[side ^ 1][step][item % ACROSS + c * ACROSS];
        UNROLL for (int r = 0; r < ITEM_ROWS; r++)
          UNROLL for (int c = 0; c < ITEM_COLUMNS / 4; c++) sums[r][c] += lane_of(a[r / 4], r % 4) * b[c];
      }
#if LONG_SUM
      if ((k - start) % CHAIN == 0 || k >= stop)
        UNROLL for (int r = 0; r < ITEM_ROWS; r++)
          UNROLL for (int c = 0; c < ITEM_COLUMNS / 4; c++) {
            const float4 total = totals[r][c] + sums[r][c];
            totals[r][c] = total;
            sums[r][c] = k >= stop ? total : 0;
          }
#endif
    }

    UNROLL for (int i = 0; i < X_LOADS; i++)
      if (ROWS % X_DOWN == 0 || x_row + i * X_DOWN < ROWS)
        UNROLL for (int j = 0; j < VECTOR; j++)
          ((local float*)x_tile[side][x_step + j])[x_row + i * X_DOWN] = lane_of(x_next[i], j);
    UNROLL for (int i = 0; i < W_LOADS; i++)
      if (STEP % W_DOWN == 0 || w_step + i * W_DOWN < STEP)
        w_tile[side][w_step + i * W_DOWN][item % W_ACROSS] = w_next[i];
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  UNROLL for (int r = 0; r < ITEM_ROWS; r++) {
    const int row = first_row + (item / ACROSS + r / 4 * DOWN) * 4 + r % 4;
    if (row < rows)
      UNROLL for (int c = 0; c < ITEM_COLUMNS / 4; c++)
        emit4(OUTPUT, split, row, first_column + (item % ACROSS + c * ACROSS) * 4, first, end, sums[r][c]);
  }
}
