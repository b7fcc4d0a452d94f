// Attention for few rows, as in decoding, where the time is that of waiting for keys and values. So a
// work-group asks for a block of ITEMS keys at once, and then for their values. Its ROWS rows, such as the query
// heads of a group, share that one read. They go through every key that any of them sees.
//
// A *team* of items shares a key, so that their loads coalesce. For the values, an item takes four features
// of every SLICES-th key. Splits, states and `merges` are as in attention.cl.
//
// Grid     ITEMS * (splits, or 1 to merge) * rows / ROWS * units
// Defines  ITEMS               a multiple of TEAM * TEAM, and at least VALUE_QUADS
//          ROWS                divides the rows of a unit
//          QUADS, VALUE_QUADS  a quarter of the features, which lie side by side

#define TEAM 8
#define SLICES (ITEMS / VALUE_QUADS)
#define IN_FLIGHT (ROWS > 2 ? 8 : 16)  // values that an item asks for before it needs any

// Key i of the block of `count` at `begin`, which counts from the first key seen, span[0], and on from key 0.
// Those past the block repeat its last.
#define COUNTED(i) (span[0] + begin + min(i, count - 1))
#define KEY_AT(i) (COUNTED(i) - (COUNTED(i) < keys ? 0 : keys))
#define STATE(split) (states + (((size_t)place * ROWS + r) * splits + (split)) * (value_features + 2))
#define FOR_EACH_ROW UNROLL for (int r = 0; r < ROWS; r++)

kernel GROUP_OF(ITEMS) void attention_stream(PARAMETERS) {
  local float4 scaled_query[ROWS][QUADS], slice_sums[ROWS][SLICES][VALUE_QUADS];
  local float parts[ROWS][ITEMS][TEAM + 1], scores[ROWS][ITEMS], tops[ROWS][TEAM];
  local float weights[ITEMS][ROWS] __attribute__((aligned(16)));
  local int span[2];
  const int item = get_local_id(0), quad = item % VALUE_QUADS, slice = item / VALUE_QUADS;
  uint place = get_group_id(0);
  const int split = peel(&place, merges ? 1 : splits);
  const bool is_last_launch = splits == 1 || merges, scans_mask = skips_hidden && has_mask;
  Place at[ROWS];
  int start[ROWS], stop[ROWS], first_seen = keys, stop_seen = 0;
  if (item == 0) span[0] = keys, span[1] = 0;
  FOR_EACH_ROW {
    Place own = {0};
    step_along(&own, axes, unit_axes, place / (rows / ROWS));
    step_along(&own, axes + unit_axes, row_axes, place % (rows / ROWS) * ROWS + r);
    at[r] = own;
    start[r] = has_starts ? clamp(starts[own.starts], 0, keys) : 0;
    stop[r] = has_stops ? clamp(stops[own.stops], 0, keys) : keys;
    if (!scans_mask && item == 0) {
      first_seen = min(first_seen, skips_hidden ? start[r] : 0);
      stop_seen = max(stop_seen, skips_hidden ? stop[r] : keys);
    }
    const bool has_own_mask = r == 0 || own.mask != at[0].mask || start[r] != start[0] || stop[r] != stop[0];
    for (int i = start[r] + item; scans_mask && has_own_mask && i < stop[r]; i += ITEMS)
      if (mask[own.mask + i]) first_seen = min(first_seen, i), stop_seen = max(stop_seen, i + 1);
    for (int i = item; i < QUADS; i += ITEMS) scaled_query[r][i] = load4(query + own.query + 4 * i) * scale[own.scale];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (stop_seen) atomic_min(span, first_seen), atomic_max(span + 1, stop_seen);
  barrier(CLK_LOCAL_MEM_FENCE);

  // An item's `total` is that of its own keys' weights.
  float top[ROWS], total[ROWS];
  float4 sum[ROWS];
  bool needs_hidden = false;
  FOR_EACH_ROW {
    top[r] = -FLT_MAX, total[r] = 0, sum[r] = 0;
    for (int i = 0; merges && i < splits; i++) top[r] = fmax(top[r], STATE(i)[value_features]);
    for (int i = slice; merges && slice < SLICES && i < splits; i += SLICES) {
      const float take = WEIGHT_OF(STATE(i)[value_features] - top[r]);
      if (quad == 0) total[r] += take * STATE(i)[value_features + 1];
      sum[r] += take * vload4(quad, STATE(i));
    }
    needs_hidden |= HIDDEN_KEYS_COUNT(top[r], fill);
  }

  const int seen = max(span[1] - span[0], 0), blocks = CEIL_DIV(seen, ITEMS);
  int begin = merges ? seen : (long)split * blocks / splits * ITEMS;
  int end = merges ? seen : min((int)((split + 1L) * blocks / splits) * ITEMS, seen);
  // Once all that are seen have been read, the top scores tell whether the others must be too.
  if (is_last_launch && begin == seen && needs_hidden) end = keys;
  while (begin < end) {
    const int count = min(ITEMS, end - begin), own = KEY_AT(item);
    bool is_hidden[ROWS];
    float own_bias[ROWS], own_second_bias[ROWS], score[ROWS], keep[ROWS];
    FOR_EACH_ROW {
      is_hidden[r] = own < start[r] || own >= stop[r] || (has_mask && !mask[at[r].mask + own]);
      own_bias[r] = has_bias ? bias[at[r].bias + own] : 0;
      own_second_bias[r] = has_second_bias ? second_bias[at[r].second_bias + own] : 0;
    }
    UNROLL for (int turn = 0; turn < TEAM; turn++) {
      const int i = turn * (ITEMS / TEAM) + item / TEAM;
      global const io* row = key + at[0].key + (long)KEY_AT(i) * key_pitch;
      float4 part[ROWS];
      FOR_EACH_ROW part[r] = 0;
      UNROLL for (int q = 0; q < QUADS; q += TEAM)
        if (QUADS % TEAM == 0 || q + item % TEAM < QUADS) {
          const float4 features = load4(row + 4 * (q + item % TEAM));
          FOR_EACH_ROW part[r] += scaled_query[r][q + item % TEAM] * features;
        }
      FOR_EACH_ROW parts[r][i][item % TEAM] = part[r].x + part[r].y + (part[r].z + part[r].w);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    FOR_EACH_ROW {
      float product = 0;
      UNROLL for (int i = 0; i < TEAM; i++) product += parts[r][item][i];
      FINISH_SCORE(product, own_bias[r], own_second_bias[r], is_hidden[r], fill, adds_fill, biases_before_mask)
      scores[r][item] = score[r] = item < count ? product : -INFINITY;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < ROWS * TEAM) {
      float highest = -FLT_MAX;
      UNROLL for (int i = 0; i < ITEMS; i += TEAM) highest = fmax(highest, scores[item / TEAM][i + item % TEAM]);
      tops[item / TEAM][item % TEAM] = highest;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    needs_hidden = false;
    FOR_EACH_ROW {
      const float earlier = top[r];
      UNROLL for (int i = 0; i < TEAM; i++) top[r] = fmax(top[r], tops[r][i]);
      const float weight = WEIGHT_OF(score[r] - top[r]);
      weights[item][r] = weight, keep[r] = WEIGHT_OF(earlier - top[r]);
      total[r] = total[r] * keep[r] + (item < count ? weight : 0);
      needs_hidden |= HIDDEN_KEYS_COUNT(top[r], fill);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    float4 block_sum[ROWS];
    FOR_EACH_ROW block_sum[r] = 0;
    for (int first = slice; first < count; first += IN_FLIGHT * SLICES) {
      float4 values[IN_FLIGHT];
      UNROLL for (int j = 0; j < IN_FLIGHT; j++)
        values[j] = load4(value + at[0].value + (long)KEY_AT(first + j * SLICES) * value_pitch + 4 * quad);
      UNROLL for (int j = 0; j < IN_FLIGHT; j++)
        if (first + j * SLICES < count) FOR_EACH_ROW block_sum[r] += weights[first + j * SLICES][r] * values[j];
    }
    FOR_EACH_ROW sum[r] = sum[r] * keep[r] + block_sum[r];
    begin += count;
    if (is_last_launch && begin == seen && needs_hidden) end = keys;
  }

  FOR_EACH_ROW {
    if (slice < SLICES) slice_sums[r][slice][quad] = sum[r];
    scores[r][item] = total[r];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (item < ROWS * TEAM) {
    float part = 0;
    UNROLL for (int i = 0; i < ITEMS; i += TEAM) part += scores[item / TEAM][i + item % TEAM];
    tops[item / TEAM][item % TEAM] = part;
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  if (slice) return;
  FOR_EACH_ROW {
    float whole = 0;
    UNROLL for (int i = 0; i < TEAM; i++) whole += tops[r][i];
    for (int other = 1; other < SLICES; other++) sum[r] += slice_sums[r][other][quad];
    if (is_last_launch) {
      store4(result + at[r].result + 4 * quad, sum[r] / whole);
    } else {
      vstore4(sum[r], quad, STATE(split));
      if (quad == 0) STATE(split)[value_features] = top[r], STATE(split)[value_features + 1] = whole;
    }
  }
}
