// y[m, band's channels] = sum over the band's kept blocks of values[block] * x[m, k of the block], for few rows
//
// Each kept block is read once, where it lies. A team of TEAM items takes one band, and each item every TEAM-th
// of its blocks, so that neighbours' loads coalesce. The items of a team meet in local memory.
//
// Grid     row blocks, then a work-group for ITEMS / TEAM bands
// Defines  ROWS, TEAM  a multiple of 4 that divides ITEMS
//          IN_FLIGHT   the blocks that an item asks for before it needs any

#define TEAMS (ITEMS / TEAM)

kernel GROUP_OF(ITEMS) void sparse_rows(PARAMETERS) {
  local float item_sums[TEAMS * BLOCK][TEAM + 1];
  local uint earlier_blocks;
  const int item = get_local_id(0), team = item / TEAM, bands = CEIL_DIV(channels, BLOCK);
  uint place = get_group_id(0);
  const int first_row = peel(&place, CEIL_DIV(rows, ROWS)) * ROWS, first_band = place * TEAMS;
  uint start = 0, count = 0;
  UNROLL for (int other = 0; other < TEAMS; other++) {
    const uint own = first_band + other < bands ? COUNT_OF(first_band + other) : 0;
    if (other < team) start = min(start + own, (uint)block_count);
    if (other == team) count = own;
  }
  start = min(start + blocks_before(first_band, nnz_map, block_count, &earlier_blocks), (uint)block_count);
  const uint stop = min(start + count, (uint)block_count);
  float sums[ROWS][BLOCK];
  UNROLL for (int i = 0; i < ROWS * BLOCK; i++) sums[i / BLOCK][i % BLOCK] = 0;
  // Each value is scaled before it is multiplied, since a sum of bare codes could overflow where the result does not.
  float scales[BLOCK];
  UNROLL for (int c = 0; c < BLOCK; c++)
    scales[c] = WEIGHT_OF(1.0f, min((first_band + team) * BLOCK + c, channels - 1));

  _Pragma("unroll 1") for (uint first = start + item % TEAM; first < stop; first += IN_FLIGHT * TEAM) {
    Block fetched[IN_FLIGHT];
    int steps[IN_FLIGHT];
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const uint block = min(first + i * TEAM, stop - 1);
      steps[i] = data_offset_map[block], fetched[i] = ((global const Block*)values)[block];
    }
    UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
      const uint step = step_of(steps[i], depth);
      const bool is_kept = first + i * TEAM < stop && step < depth;
      UNROLL for (int r = 0; r < ROWS; r++) {
        const float input = is_kept ? load1(x + (size_t)min(first_row + r, rows - 1) * depth + step) : 0;
        UNROLL for (int c = 0; c < BLOCK; c++) sums[r][c] += input * (fetched[i].of[c] * scales[c]);
      }
    }
  }

  UNROLL for (int r = 0; r < ROWS; r++) {
    if (r) barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int c = 0; c < BLOCK; c++) item_sums[team * BLOCK + c][item % TEAM] = sums[r][c];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item >= TEAMS * BLOCK || first_band * BLOCK + item >= channels || first_row + r >= rows) continue;
    float chains[4] = {0, 0, 0, 0};
    UNROLL for (int other = 0; other < TEAM; other++) chains[other % 4] += item_sums[item][other];
    emit1(OUTPUT, 0, first_row + r, first_band * BLOCK + item, chains[0] + chains[1] + (chains[2] + chains[3]));
  }
}
