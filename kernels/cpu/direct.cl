// y[m, o] = epilogue(sum over k of unfolded x[m, k] * w[o, k] + bias[o]), for any w that has panels.
//
// A task is a block of output pixels by a range of channel tiles, in one group. It walks the reduction
// in chunks: the pixels' chunk is unfolded once, then multiplied by each tile's panel, which stays in L1.
// A tile that a group shares with its neighbour is computed by both, and each keeps its own lanes.
//
// Scratch  panels [TILES, PITCH, TILE], inputs [block_rows, PITCH], partial [tiles of a task, block_rows, TILE]
// Defines  IN_PLACE  x is float32 and its own im2col, and is read where it lies

kernel void direct(PARAMETERS) {
  START_WORKER;
  const Weights w = {WEIGHT};
  const Epilogue e = NEW_EPILOGUE;
  global float *panels = SCRATCH(panels), *inputs = SCRATCH(inputs), *partial = SCRATCH(partial);

  for (int task; draw_task(queue, &s, &task);) {
    const int part = task % s.tile_parts, group = task / s.tile_parts % s.groups;
    const int first_row = task / s.tile_parts / s.groups * s.block_rows;
    const int rows = MIN(s.block_rows, s.rows - first_row);
    const int first_channel = group * s.group_outputs, stop_channel = first_channel + s.group_outputs;
    const int first_tile = first_channel / TILE + part * s.part_tiles;
    const int stop_tile = MIN(first_tile + s.part_tiles, (stop_channel + TILE - 1) / TILE);
    const int passes = (rows + ROWS - 1) / ROWS;

    for (int k = 0; k < s.depth && first_tile < stop_tile; k += s.chunk) {
      const int steps = MIN(s.chunk, s.depth - k);
      const bool is_last = k + steps == s.depth;
      if (!IN_PLACE) unfold(&s, x, group, first_row, rows, k, k + steps, inputs, PITCH);

      for (int tile = first_tile, tiles; tile < stop_tile; tile += tiles) {
        tiles = tile + TILES <= stop_tile ? TILES : 1;
        const int channel = tile * TILE, width = tiles * TILE;
        global float* sums = partial + (tile - first_tile) * s.block_rows * TILE;
        const size_t at = (size_t)first_row * s.out_channels + channel;
        const bool is_whole = IO_TYPE == 0 && channel >= first_channel && channel + width <= stop_channel;

        Product p;
        p.a = IN_PLACE ? (global const float*)x + (size_t)first_row * s.in_channels + k : inputs;
        p.a_pitch = s.in_channels;
        p.depth = steps;
        p.b = panel(&w, &s, tile, k, steps, panels);
        p.b_gap = 0;
        UNROLL for (int t = 1; t < TILES; t++)
          if (t < tiles) p.b_gap = (panel(&w, &s, tile + t, k, steps, panels + t * PITCH * TILE) - p.b) / t;
        p.start = k ? sums : bias + channel;
        p.start_pitch = k ? width : 0;
        p.out = is_last && is_whole ? (global float*)y + at : sums;
        p.out_pitch = is_last && is_whole ? s.out_channels : width;
        p.is_result = is_last && is_whole;
        p.epilogue = e, p.at = at, p.channel = channel;
        // The next panel is fetched in the course of this one's passes.
        const bool wraps = tile + tiles == stop_tile;
        p.ahead = panel_address(&w, &s, wraps ? first_tile : tile + tiles, wraps ? k + steps : k);
        p.ahead_gap = TILES > 1 ? panel_address(&w, &s, 1, 0) - panel_address(&w, &s, 0, 0) : steps * STEP_BYTES / 2;
        p.ahead_step = MIN(64, (TILES > 1 ? 4 : 2) * STEP_BYTES / passes + 1);
        multiply(&p, rows, tiles);

        if (is_last && !is_whole)
          for (int r = 0; r < rows; r++)
            for (int lane = 0; lane < width; lane += TILE)
              emit_tile(e, y, at + (size_t)r * s.out_channels + lane, channel + lane, AT16(sums + r * width + lane),
                        first_channel - channel - lane, stop_channel - channel - lane);
      }
    }
  }
}
