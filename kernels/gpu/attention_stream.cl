// Attention for few rows, as in decoding, where the time is that of waiting for keys and values. So a
// work-group takes one row, and asks for a block of ITEMS keys at once, and then for their values.
//
// A *team* of items shares a key, so that their loads coalesce. For the values, an item takes four features
// of every SLICES-th key. Splits, states and `merges` are as in attention.cl.
//
// Grid     ITEMS * (splits, or 1 to merge) * rows * units
// Defines  ITEMS               a multiple of TEAM * TEAM, and at least VALUE_QUADS
//          QUADS, VALUE_QUADS  a quarter of the features, which lie side by side

#define TEAM 8
#define SLICES (ITEMS / VALUE_QUADS)
#define IN_FLIGHT 16  // values that an item asks for before it needs any

// Key i of the block of `count` at `begin`, which counts from the first key seen, span[0], and on from key 0.
// Those past the block repeat its last.
#define COUNTED(i) (span[0] + begin + min(i, count - 1))
#define KEY_AT(i) (COUNTED(i) - (COUNTED(i) < keys ? 0 : keys))
#define STATE(split) (states + ((size_t)place * splits + (split)) * (value_features + 2))

kernel GROUP_OF(ITEMS) void attention_stream(PARAMETERS) {
  local float4 scaled_query[QUADS], slice_sums[SLICES][VALUE_QUADS];
  local float parts[ITEMS][TEAM + 1], scores[ITEMS], weights[ITEMS], tops[TEAM], slice_totals[SLICES];
  local int span[2];
  const int item = get_local_id(0), quad = item % VALUE_QUADS, slice = item / VALUE_QUADS;
  uint place = get_group_id(0);
  const int split = peel(&place, merges ? 1 : splits);
  const bool is_last_launch = splits == 1 || merges;
  Place at = {0};
  step_along(&at, axes, unit_axes, place / rows);
  step_along(&at, axes + unit_axes, row_axes, place % rows);
  const int start = has_starts ? clamp(starts[at.starts], 0, keys) : 0;
  const int stop = has_stops ? clamp(stops[at.stops], 0, keys) : keys;

  const bool scans_mask = skips_hidden && has_mask;
  if (item == 0) span[0] = scans_mask ? keys : skips_hidden ? start : 0;
  if (item == 0) span[1] = scans_mask ? 0 : skips_hidden ? stop : keys;
  int first_seen = keys, stop_seen = 0;
  for (int i = start + item; scans_mask && i < stop; i += ITEMS)
    if (mask[at.mask + i]) first_seen = min(first_seen, i), stop_seen = i + 1;
  for (int i = item; i < QUADS; i += ITEMS) scaled_query[i] = load4(query + at.query + 4 * i) * scale[at.scale];
  barrier(CLK_LOCAL_MEM_FENCE);
  if (stop_seen) atomic_min(span, first_seen), atomic_max(span + 1, stop_seen);
  barrier(CLK_LOCAL_MEM_FENCE);

  float top = -FLT_MAX, total = 0;
  float4 sum = 0;
  for (int i = 0; merges && i < splits; i++) top = fmax(top, STATE(i)[value_features]);
  for (int i = slice; merges && i < splits; i += SLICES) {
    const float take = WEIGHT_OF(STATE(i)[value_features] - top);
    total += take * STATE(i)[value_features + 1], sum += take * vload4(quad, STATE(i));
  }

  const int seen = max(span[1] - span[0], 0), blocks = CEIL_DIV(seen, ITEMS);
  int begin = merges ? seen : (long)split * blocks / splits * ITEMS;
  int end = merges ? seen : min((int)((split + 1L) * blocks / splits) * ITEMS, seen);
  // Once all that are seen have been read, the top score tells whether the others must be too.
  if (is_last_launch && begin == seen && HIDDEN_KEYS_COUNT(top, fill)) end = keys;
  while (begin < end) {
    const int count = min(ITEMS, end - begin), own = KEY_AT(item);
    const bool is_hidden = own < start || own >= stop || (has_mask && !mask[at.mask + own]);
    const float own_bias = has_bias ? bias[at.bias + own] : 0;
    const float own_second_bias = has_second_bias ? second_bias[at.second_bias + own] : 0;
    UNROLL for (int turn = 0; turn < TEAM; turn++) {
      const int i = turn * (ITEMS / TEAM) + item / TEAM;
      global const io* row = key + at.key + (long)KEY_AT(i) * key_pitch;
      float4 part = 0;
      UNROLL for (int q = 0; q < QUADS; q += TEAM)
        if (QUADS % TEAM == 0 || q + item % TEAM < QUADS)
          part += scaled_query[q + item % TEAM] * load4(row + 4 * (q + item % TEAM));
      parts[i][item % TEAM] = part.x + part.y + (part.z + part.w);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    float score = 0;
    UNROLL for (int i = 0; i < TEAM; i++) score += parts[item][i];
    FINISH_SCORE(score, own_bias, own_second_bias, is_hidden, fill, adds_fill, biases_before_mask)
    scores[item] = score = item < count ? score : -INFINITY;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < TEAM) {
      float highest = top;
      UNROLL for (int i = 0; i < ITEMS; i += TEAM) highest = fmax(highest, scores[i + item]);
      tops[item] = highest;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const float earlier = top;
    UNROLL for (int i = 0; i < TEAM; i++) top = fmax(top, tops[i]);
    weights[item] = WEIGHT_OF(score - top);
    barrier(CLK_LOCAL_MEM_FENCE);

    float4 block_sum = 0;
    float block_total = 0;
    for (int first = slice; first < count; first += IN_FLIGHT * SLICES) {
      float4 values[IN_FLIGHT];
      UNROLL for (int j = 0; j < IN_FLIGHT; j++)
        values[j] = load4(value + at.value + (long)KEY_AT(first + j * SLICES) * value_pitch + 4 * quad);
      UNROLL for (int j = 0; j < IN_FLIGHT; j++)
        if (first + j * SLICES < count)
          block_sum += weights[first + j * SLICES] * values[j], block_total += weights[first + j * SLICES];
    }
    const float keep = WEIGHT_OF(earlier - top);
    sum = sum * keep + block_sum, total = total * keep + block_total;
    begin += count;
    if (is_last_launch && begin == seen && HIDDEN_KEYS_COUNT(top, fill)) end = keys;
  }

  if (slice < SLICES) slice_sums[slice][quad] = sum;
  if (slice < SLICES && quad == 0) slice_totals[slice] = total;
  barrier(CLK_LOCAL_MEM_FENCE);
  if (slice) return;
  for (int other = 1; other < SLICES; other++) sum += slice_sums[other][quad], total += slice_totals[other];
  if (is_last_launch) {
    store4(result + at.result + 4 * quad, sum / total);
  } else {
    vstore4(sum, quad, STATE(split));
    if (quad == 0) STATE(split)[value_features] = top, STATE(split)[value_features + 1] = total;
  }
}
