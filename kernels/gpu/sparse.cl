// y[m, band's channels] = sum over the band's kept blocks of values[block] * unfolded x[m, k of the block]
//
// There is no im2col: sparse/taps.py explains positions and phases. A work-group holds CHUNK channels of a stretch
// of one phase in local memory, with the blocks that read them, while it fetches the next chunk. A *team* of LANES
// items walks the blocks of BANDS bands, each item for PIXELS positions. Teams need not be warps.
//
// Grid     column blocks, then stretches of positions, then channel groups, then splits of chunks
// Buffers  origins int2[]: each phase's first input pixel; values, offsets and ends from sparse_order.cl
// Defines  BLOCK   output channels in a band
//          LANES, TEAMS, BANDS, PIXELS
//          CHUNK   the k-tile
//          VECTOR  4 if it divides a group's input channels, else 1
//          LOADS   of the input by an item for a chunk: enough for the stretch and the largest shift
//          HELD    blocks that local memory holds for a chunk; any more are read where they lie
//          PAIRED  1 to walk two blocks at a time, which hides more latency and takes more registers
//          UNFOLD  0 if positions are pixels, of the input and of the output
//          LONG_SUM  1 moves the sums to totals after every CHAIN chunks

#define ITEMS (LANES * TEAMS)
#define COLUMNS (TEAMS * BANDS * BLOCK)
#define X_ACROSS (CHUNK / VECTOR)
#define X_DOWN (ITEMS / X_ACROSS)
#define PITCH (CHUNK + 1)  // odd, so that a team's items read different banks
#define X_FLOATS (LOADS * X_DOWN * PITCH)
#define BLOCK_LOADS CEIL_DIV(HELD, ITEMS)
#define OUT_PITCH (COLUMNS / 4 + 1)
#define OUT_FLOATS (LANES * OUT_PITCH * 4)

#if BANDS * BLOCK % 4 || CHUNK % VECTOR || ITEMS % X_ACROSS
#error "4 divides BANDS * BLOCK, VECTOR divides CHUNK, and CHUNK / VECTOR divides the group's size"
#endif

// Not a struct: PoCL 3.0 gives all items one copy of a struct that is assigned across a barrier.
#if BLOCK == 1
typedef float Block;
#elif BLOCK == 2
typedef float2 Block;
#elif BLOCK == 4
typedef float4 Block;
#else
typedef float8 Block;
#endif

INLINE void add_block(float sums[PIXELS][BANDS * BLOCK], int band, Block block, local const float* input, int offset) {
  input = (local const float*)((local const char*)input + offset);
  UNROLL for (int p = 0; p < PIXELS; p++) {
    const float value = input[p * LANES * PITCH];
    UNROLL for (int c = 0; c < BLOCK; c++) sums[p][band * BLOCK + c] += value * ((float*)&block)[c];
  }
}

kernel GROUP_OF(ITEMS) void sparse(PARAMETERS) {
  local float4 shared[CEIL_DIV(X_FLOATS > OUT_FLOATS ? X_FLOATS : OUT_FLOATS, 4)];
  local Block held_values[HELD];
  local int held_offsets[HELD + 1];  // the walk reads one ahead
  const uint item = get_local_id(0), lane = item % LANES, team = item / LANES;
  uint place = get_group_id(0);
  const int column_block = peel(&place, column_blocks);
  const uint first_position = peel(&place, stretches) * (uint)(PIXELS * LANES);
  const int part = parts > 1 ? peel(&place, parts) : 0, split = place;
  const int phase_chunks = CEIL_DIV((uint)part_inputs, CHUNK);
  const int start = split * split_chunks, stop = min(chunks, start + split_chunks);
  global const int* offsets = (global const int*)(values + block_count);
  global const int* ends = offsets + block_count + ((part * column_blocks + column_block) * chunks + start) * TEAMS * BANDS;
  const int x_input = item % X_ACROSS * VECTOR, x_position = item / X_ACROSS;
  x += part * part_inputs + x_input;

  int phase = UNFOLD ? start / phase_chunks : 0, input = (start - phase * phase_chunks) * CHUNK;
  int pixel[LOADS], bounds[BANDS + 1], held_first = 0, next_first = ends[0];
#if UNFOLD
  local int out_rows[PIXELS * LANES];
  UNROLL for (int i = 0; i < PIXELS * LANES; i += ITEMS)
    if (i + item < PIXELS * LANES) {
      uint image = first_position + i + item;
      const int column = peel(&image, grid_width), row = peel(&image, grid_height);
      const bool is_output = image < images && row < out_height && column < out_width;
      out_rows[i + item] = is_output ? (image * out_height + row) * out_width + column : rows;
    }
#endif

  float sums[PIXELS][BANDS * BLOCK];
  UNROLL for (int p = 0; p < PIXELS; p++)
    UNROLL for (int c = 0; c < BANDS * BLOCK; c++) sums[p][c] = 0;
#if LONG_SUM
  volatile float totals[PIXELS][BANDS * BLOCK] = {0};  // volatile, to take no registers
#endif

  // The first pass only loads, and the last only multiplies.
  for (int chunk = start; chunk <= stop; chunk++, ends += TEAMS * BANDS) {
    float4 x_next[LOADS];
    Block next_values[BLOCK_LOADS];
    int next_offsets[BLOCK_LOADS], next_bounds[BANDS + 1], next_end = 0;
    if (chunk < stop) {
#if UNFOLD
      if (chunk == start || input == 0)
        UNROLL for (int i = 0; i < LOADS; i++) {
          const int position = x_position + i * X_DOWN;
          uint image = first_position + position;
          const int column = peel(&image, grid_width) * stride_x + origins[phase].y;
          const int row = peel(&image, grid_height) * stride_y + origins[phase].x;
          const bool is_real = position < PIXELS * LANES + largest_shift && image < images && IS_INSIDE(row, column);
          pixel[i] = is_real ? (image * height + row) * width + column : -1;
        }
#endif
      // No block reads a channel past the last, so it does not matter what stands in for those.
      global const io* chunk_x = x + min(input, part_inputs - VECTOR - x_input);
      UNROLL for (int i = 0; i < LOADS; i++) {
        const int own = UNFOLD ? pixel[i] : min((int)first_position + x_position + i * X_DOWN, rows - 1);
        global const io* p = chunk_x + (size_t)(uint)own * (uint)in_channels;
        x_next[i] = 0;
        if (!UNFOLD || own >= 0) x_next[i] = VECTOR == 4 ? load4(p) : (float4)(load1(p));
      }
      UNROLL for (int i = 0; i < BLOCK_LOADS; i++)
        if (item + i * ITEMS < HELD) {
          const int at = min(next_first + (int)item + i * ITEMS, block_count - 1);
          next_values[i] = values[at];
          next_offsets[i] = offsets[at];
        }
      UNROLL for (int b = 0; b <= BANDS; b++) next_bounds[b] = ends[team * BANDS + b];
      next_end = ends[TEAMS * BANDS];
      input += CHUNK;
      if (UNFOLD && input >= part_inputs) input = 0, phase++;
    }

    if (chunk > start) {
      local const float* own_input = (local float*)shared + lane * PITCH;
      int at = bounds[0];
      if (bounds[BANDS] <= HELD) {
        int offset = held_offsets[at];
        UNROLL for (int b = 0; b < BANDS; b++) {
#if PAIRED
          _Pragma("unroll 1") for (; at + 1 < bounds[b + 1]; at += 2) {
            const int second = held_offsets[at + 1], third = held_offsets[at + 2];
            add_block(sums, b, held_values[at], own_input, offset);
            add_block(sums, b, held_values[at + 1], own_input, second);
            offset = third;
          }
          if (at < bounds[b + 1]) {
            add_block(sums, b, held_values[at], own_input, offset);
            offset = held_offsets[++at];
          }
#else
          _Pragma("unroll 1") for (; at < bounds[b + 1]; at++) {
            const int following = held_offsets[at + 1];
            add_block(sums, b, held_values[at], own_input, offset);
            offset = following;
          }
#endif
        }
      } else {
        UNROLL for (int b = 0; b < BANDS; b++)
          _Pragma("unroll 1") for (; at < bounds[b + 1]; at++)
            add_block(sums, b, values[held_first + at], own_input, offsets[held_first + at]);
      }
#if LONG_SUM
      if ((chunk - start) % CHAIN == 0 || chunk == stop)
        UNROLL for (int p = 0; p < PIXELS; p++)
          UNROLL for (int c = 0; c < BANDS * BLOCK; c++) {
            const float total = totals[p][c] + sums[p][c];
            totals[p][c] = total;
            sums[p][c] = chunk == stop ? total : 0;
          }
#endif
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    if (chunk < stop) {
      local float* x_tile = (local float*)shared + x_position * PITCH + x_input;
      UNROLL for (int i = 0; i < LOADS; i++)
        UNROLL for (int j = 0; j < VECTOR; j++) x_tile[i * X_DOWN * PITCH + j] = lane_of(x_next[i], j);
      UNROLL for (int i = 0; i < BLOCK_LOADS; i++)
        if (item + i * ITEMS < HELD) {
          held_values[item + i * ITEMS] = next_values[i];
          held_offsets[item + i * ITEMS] = next_offsets[i];
        }
      UNROLL for (int b = 0; b <= BANDS; b++) bounds[b] = next_bounds[b] - next_first;
      held_first = next_first;
      next_first = next_end;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
  }

  // An item holds few channels of many pixels. Passing them through local memory makes the stores coalesce.
  const int first = part * part_channels;
  UNROLL for (int p = 0; p < PIXELS; p++) {
    if (p) barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int c = 0; c < BANDS * BLOCK; c += 4)
      shared[lane * OUT_PITCH + (team * BANDS * BLOCK + c) / 4] =
          (float4)(sums[p][c], sums[p][c + 1], sums[p][c + 2], sums[p][c + 3]);
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int i = 0; i < BANDS * BLOCK / 4; i++) {
      const int position = (item + i * ITEMS) / (COLUMNS / 4), quad = (item + i * ITEMS) % (COLUMNS / 4);
#if UNFOLD
      const int row = out_rows[p * LANES + position];
#else
      const int row = first_position + p * LANES + position;
#endif
      const int channel = first + column_block * COLUMNS + quad * 4;
      if (row < rows) emit4(OUTPUT, split, row, channel, first, first + part_channels, shared[position * OUT_PITCH + quad]);
    }
  }
}
