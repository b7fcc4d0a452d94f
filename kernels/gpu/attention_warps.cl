// Attention for few rows on tensor cores, as in decoding. A work-group takes one unit, or a split of its keys, and all
// its rows share that one read. Each warp loads a *step* of keys and values straight into the operands' registers,
// and keeps a softmax of its own. The warps meet only at the end, as *states* like those of attention.cl.
//
// The queries, and then the weights, are the 16-row operand. Its last 8 rows hold what rounding the first 8 has lost,
// and float32 keys and values are split in two as well. So nothing is rounded that the error bound would notice.
// Of a warp's items, the four with one `lane / 4` hold one row.
//
// Grid     units, then splits, or one group for each unit to merge their states
// Defines  WARPS, ROWS                 in a work-group; ROWS are all that a unit has, and at most 8
//          FEATURES, VALUE_FEATURES    multiples of 8, which lie side by side
//          ROW_PLACE(unit, row)        the `Place` of a row, with constants for its strides
//          QUERY_ELEMENT, UPDATE_KEY, UPDATE_VALUE   optional prologues, as mnnjax/_ops/gpu/prologue.py describes

#define ITEMS (WARPS * 32)
#define PER_LOAD (4 * PER_REGISTER)
#define STEP_KEYS (8 * PER_REGISTER)
#define OWN_KEYS (2 * PER_REGISTER)  // of a step, whose scores and values an item holds
#define OWN_KEY(i) ((i) / 2 * 8 + lane % 4 * 2 + (i) % 2)
#define KEY_LOADS CEIL_DIV(FEATURES, 4 * PER_LOAD)
#define VALUE_LOADS CEIL_DIV(VALUE_FEATURES, 8 * PER_LOAD)
#define QUADS (VALUE_FEATURES / 4)
#define WEIGHT_OF_TOP (OPERAND_TYPE == 1 ? 0x1p14f : 1.0f)  // It keeps small weights within float16's range.

// Loads past the last feature repeat its 16 bytes, and meet zeros or are dropped.
#define KEY_ADDRESS(index, load) \
  ((global const uint4*)(key + own.key + (long)(index) * key_pitch) + min((load) * 4 + lane % 4, FEATURES / PER_LOAD - 1))
#define VALUE_ADDRESS(index, load) \
  ((global const uint4*)(value + own.value + (long)(index) * value_pitch) + min((load) * 8 + lane / 4, VALUE_FEATURES / PER_LOAD - 1))

// The tensor cores cut a float32 to TF32. This is what that loses.
INLINE uint cut_off(uint bits) { return as_uint(as_float(bits) - as_float(bits & 0xFFFFE000)); }

// The 16-row operand of two registers in their first 8 rows.
INLINE uint4 query_operand(uint2 pair) {
  return OPERAND_TYPE ? (uint4)(pair.x, 0, pair.y, 0) : (uint4)(pair.x, cut_off(pair.x), pair.y, cut_off(pair.y));
}

INLINE uint4 weight_operand(const float* weights) {
#if OPERAND_TYPE
  return (uint4)(split_pair(weights[0], weights[1]), split_pair(weights[2], weights[3]));
#else
  return query_operand((uint2)(as_uint(weights[0]), as_uint(weights[1])));
#endif
}

// One feature of the item's keys, from a load of each.
INLINE uint2 value_operand(uint4 loaded[OWN_KEYS], int feature) {
#if OPERAND_TYPE
  const uint2 first = zip_halves(word_at(loaded, feature / 2), word_at(loaded + 1, feature / 2));
  const uint2 second = zip_halves(word_at(loaded + 2, feature / 2), word_at(loaded + 3, feature / 2));
  return feature % 2 ? (uint2)(first.y, second.y) : (uint2)(first.x, second.x);
#else
  return (uint2)(word_at(loaded, feature), word_at(loaded + 1, feature));
#endif
}

#define CUT_OFF_BOTH(pair) (uint2)(cut_off((pair).x), cut_off((pair).y))

// Writes the unit's part of a cache's new entry, in the one split that owns its key. It starts at `first_item`,
// since the first items are still making queries.
#define REMEMBER(UPDATE, features, unit_start, pitch, first_item)                                            \
  for (int feature = (item + ITEMS - first_item) % ITEMS; feature < features; feature += ITEMS) {                    \
    const int at = unit_start / ((long)keys * pitch) * pitch + unit_start % pitch + feature;                 \
    const uint key_step = pitch;                                                                             \
    UPDATE                                                                                                   \
  }
#define IS_OWN(position) \
  ((split == 0 || (int)((position) / key_step % keys) >= begin) && (split == splits - 1 || (int)((position) / key_step % keys) < limit))

kernel GROUP_OF(ITEMS) void attention_warps(PARAMETERS) {
  local uint4 queries[ROWS][KEY_LOADS * 4 + 4];  // The padding puts neighbouring rows in different banks.
  local float4 warp_states[WARPS][ROWS][QUADS + 1];  // The last quad has the top score and the total weight.
  local int needs_hidden, masked_span[2];
  EXCHANGE(ITEMS)
  const int item = get_local_id(0), lane = item % 32, warp = item / 32, row = min(lane / 4, ROWS - 1);
  const uint unit = get_group_id(0) % (uint)units;
  const int split = get_group_id(0) / (uint)units;
  const Place own = ROW_PLACE(unit, row);
#define START(at) (has_starts ? clamp(starts[(at).starts], 0, keys) : 0)
#define STOP(at) (has_stops ? clamp(stops[(at).stops], 0, keys) : keys)
  const int start = START(own), stop = STOP(own);
  const float own_scale = scale[own.scale];

  int first_seen = skips_hidden ? keys : 0, stop_seen = skips_hidden ? 0 : keys;
  UNROLL for (int r = 0; r < ROWS; r++) {
    const Place other = ROW_PLACE(unit, r);
    first_seen = min(first_seen, START(other)), stop_seen = max(stop_seen, STOP(other));
  }
  if (has_mask && skips_hidden && !merges) {
    if (item == 0) masked_span[0] = keys, masked_span[1] = 0;
    int first = keys, last = -1;
    UNROLL for (int r = 0; r < ROWS; r++) {
      const Place other = ROW_PLACE(unit, r), first_row = ROW_PLACE(unit, 0);
      for (int i = first_seen + item; (r == 0 || other.mask != first_row.mask) && i < stop_seen; i += ITEMS)
        if (mask[other.mask + i]) first = min(first, i), last = max(last, i);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (last >= 0) atomic_min(masked_span, first), atomic_max(masked_span + 1, last + 1);
    barrier(CLK_LOCAL_MEM_FENCE);
    first_seen = masked_span[0], stop_seen = masked_span[1];
  }
  const int steps = CEIL_DIV(max(stop_seen - first_seen, 0), STEP_KEYS);
  int begin = first_seen + (long)split * steps / splits * STEP_KEYS;
  const int limit = first_seen + (split + 1L) * steps / splits * STEP_KEYS;
  int end = min(limit, stop_seen);
  // The first step comes from memory while the queries are made. With many groups, it would hold up their loads.
  if (!merges && units * splits <= 32 && begin + warp * STEP_KEYS + lane % STEP_KEYS < end) {
    const long index = begin + warp * STEP_KEYS + lane % STEP_KEYS;
    for (int i = lane / STEP_KEYS * 8 * PER_LOAD; i < FEATURES; i += 128) prefetch_to_l2(key + own.key + index * key_pitch + i);
    for (int i = lane / STEP_KEYS * 8 * PER_LOAD; i < VALUE_FEATURES; i += 128) prefetch_to_l2(value + own.value + index * value_pitch + i);
  }

  if (item == 0) needs_hidden = 0;
  for (int i = item; i < ROWS * KEY_LOADS * 4 * PER_LOAD; i += ITEMS) {
    const int r = i / (KEY_LOADS * 4 * PER_LOAD), feature = i % (KEY_LOADS * 4 * PER_LOAD);
    const Place other = ROW_PLACE(unit, r);
    const int at = other.query + min(feature, FEATURES - 1);
#define KEEP(at, element) ((local io*)queries[r])[feature] = feature < FEATURES ? io_bits(element) : 0;
#ifdef QUERY_ELEMENT
    QUERY_ELEMENT
#else
    KEEP(at, load1(query + at))
#endif
  }
#ifdef UPDATE_KEY
  if (!merges) REMEMBER(UPDATE_KEY, FEATURES, own.key, key_pitch, ITEMS / 3 / 32 * 32)
#endif
#ifdef UPDATE_VALUE
  if (!merges) REMEMBER(UPDATE_VALUE, VALUE_FEATURES, own.value, value_pitch, ITEMS * 2 / 3 / 32 * 32)
#endif
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);

  // The last launch goes round again, through all the keys, if the top scores show that hidden ones count.
  for (bool has_states = merges, may_repeat = skips_hidden && (merges || splits == 1);; has_states = may_repeat = false) {
    if (!has_states) {
      // An item's `total` is that of its own keys' weights. A sum's two components lie PER_LOAD features apart.
      float top = -FLT_MAX, total = 0;
      float2 sums[VALUE_LOADS][PER_LOAD];
      UNROLL for (int i = 0; i < VALUE_LOADS * PER_LOAD; i++) sums[i / PER_LOAD][i % PER_LOAD] = 0;
      _Pragma("unroll 1") for (int base = begin; base < end; base += WARPS * STEP_KEYS) {
        // Keys past the last repeat it, with a weight of zero.
        const int first_key = base + warp * STEP_KEYS;
        uint4 key_bits[PER_REGISTER][KEY_LOADS], value_bits[VALUE_LOADS][OWN_KEYS];
        UNROLL for (int i = 0; i < PER_REGISTER; i++)
          UNROLL for (int load = 0; load < KEY_LOADS; load++)
            key_bits[i][load] = load_written(KEY_ADDRESS(min(first_key + i * 8 + lane / 4, end - 1), load));
        UNROLL for (int i = 0; i < OWN_KEYS; i++)
          UNROLL for (int load = 0; load < VALUE_LOADS; load++)
            value_bits[load][i] = load_written(VALUE_ADDRESS(min(first_key + OWN_KEY(i), end - 1), load));
        await_warp();  // The compiler moves no load past this, so all are on their way at once.

        float weights[OWN_KEYS], highest = top;
        UNROLL for (int i = 0; i < PER_REGISTER; i++) {
          float4 products = 0, rests = 0;
          UNROLL for (int j = 0; j < 2 * KEY_LOADS; j++) {
            const uint4 q = queries[row][j / 2 * 4 + lane % 4], a = query_operand(j % 2 ? q.zw : q.xy);
            const uint2 b = j % 2 ? key_bits[i][j / 2].zw : key_bits[i][j / 2].xy;
            products = mma(a, b, products);
            if (!OPERAND_TYPE) rests = mma(a, CUT_OFF_BOTH(b), rests);
          }
          const float2 scores = (OPERAND_TYPE ? products.xy : products.xy + (products.zw + rests.xy)) * own_scale;
          UNROLL for (int j = 2 * i; j < 2 * i + 2; j++) {
            const int index = min(first_key + OWN_KEY(j), end - 1);
            const bool is_hidden = index < start || index >= stop || (has_mask && !mask[own.mask + index]);
            float score = j % 2 ? scores.y : scores.x;
            FINISH_SCORE(score, (has_bias ? bias[own.bias + index] : 0), (has_second_bias ? second_bias[own.second_bias + index] : 0),
                         is_hidden, fill, adds_fill, biases_before_mask)
            weights[j] = first_key + OWN_KEY(j) < end ? score : -INFINITY;
            highest = fmax(highest, weights[j]);
          }
        }
        highest = fmax(highest, of_lane(highest, 1));
        highest = fmax(highest, of_lane(highest, 2));
        const float keep = native_exp(top - highest);
        top = highest, total *= keep;
        UNROLL for (int j = 0; j < OWN_KEYS; j++) total += weights[j] = native_exp(weights[j] - top) * WEIGHT_OF_TOP;

        const uint4 a = weight_operand(weights);
        UNROLL for (int load = 0; load < VALUE_LOADS; load++)
          UNROLL for (int feature = 0; feature < PER_LOAD; feature++) {
            const uint2 b = value_operand(value_bits[load], feature);
            const float4 products = mma(a, b, OPERAND_TYPE ? (float4)0 : mma(a, CUT_OFF_BOTH(b), (float4)0));
            sums[load][feature] = sums[load][feature] * keep + (products.xy + products.zw);
          }
      }
      total += of_lane(total, 1);
      total += of_lane(total, 2);
      if (lane / 4 < ROWS) {
        UNROLL for (int load = 0; load < VALUE_LOADS; load++)
          UNROLL for (int i = 0; i < 2 * PER_REGISTER; i++) {
            const float2* four = sums[load] + i % PER_REGISTER * 4;
            const float8 both = (float8)(four[0], four[1], four[2], four[3]);
            const int quad = (load * 4 + lane % 4) * 2 * PER_REGISTER + i;
            if (quad < QUADS) warp_states[warp][row][quad] = i < PER_REGISTER ? both.even : both.odd;
          }
        if (lane % 4 == 0) warp_states[warp][row][QUADS] = (float4)(top, total, 0, 0);
      }
      barrier(CLK_LOCAL_MEM_FENCE);
    }

    for (int i = item; i < ROWS * QUADS; i += ITEMS) {
      const int r = i / QUADS, quad = i % QUADS;
      float top = -FLT_MAX, total = 0;
      float4 sum = 0;
#define SPLIT_STATE(index) (states + (((size_t)unit * splits + (index)) * ROWS + r) * (QUADS + 1))
#define WARP_STATE(index) warp_states[index][r]
#define COMBINE(STATE, count)                                                                       \
  UNROLL_BY_8 for (int j = 0; j < count; j++) top = fmax(top, STATE(j)[QUADS].x);            \
  UNROLL_BY_8 for (int j = 0; j < count; j++) {                                              \
    const float take = native_exp(STATE(j)[QUADS].x - top);                                         \
    total += take * STATE(j)[QUADS].y, sum += take * STATE(j)[quad];                                \
  }
      if (has_states) {
        COMBINE(SPLIT_STATE, splits)
      } else {
        COMBINE(WARP_STATE, WARPS)
      }
      if (may_repeat && quad == 0 && HIDDEN_KEYS_COUNT(top, fill)) atomic_or(&needs_hidden, 1);
      if (merges || splits == 1) {
        const Place other = ROW_PLACE(unit, r);
        store4(result + other.result + 4 * quad, sum / total);
      } else {
        SPLIT_STATE(split)[quad] = sum;
        if (quad == 0) SPLIT_STATE(split)[QUADS] = (float4)(top, total, 0, 0);
      }
    }
    if (!may_repeat) return;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!needs_hidden) return;
    begin = 0, end = keys;
  }
}
