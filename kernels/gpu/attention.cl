// Attention, with an online softmax over blocks of keys that pass through local memory.
//
// A work-group takes ROW_BLOCK rows of one unit, and one of `splits` parts of the keys that they see. An item
// holds ROWS rows by 4 keys of the scores, and by 2 features in each CHUNK of the sums. With several splits
// the groups only leave their states, and a second launch, with `merges`, starts from those.
//
// Grid     ITEMS * (splits, or 1 to merge) * row blocks * units
// States   [units, rows, splits, value_features + 2]: the sums, the top score and the total weight
// Defines  ITEMS   a power of two, from CHUNK to 1024
//          ROWS    rows of an item
//          CHUNKS  value_features / CHUNK, rounded up

#define COLUMNS 16
#define ROW_BLOCK (ITEMS / COLUMNS * ROWS)
#define KEY_BLOCK (4 * COLUMNS)
#define CHUNK (2 * COLUMNS)
#define LINES (ITEMS / CHUNK)

// Inlined, PoCL would put barriers into each loop and build for a minute. Static, it would crash on `group`.
#if defined(__x86_64__) || defined(__aarch64__)
#define PHASE __attribute__((noinline))
#else
#define PHASE INLINE
#endif

typedef struct {
  Place places[ROW_BLOCK];
  float queries[ROW_BLOCK][CHUNK + 1], tile[KEY_BLOCK][CHUNK + 1], weights[ROW_BLOCK][KEY_BLOCK + 1];
  float parts[ROW_BLOCK][COLUMNS];  // of each row's top, and at the end of its total
  int starts[ROW_BLOCK], stops[ROW_BLOCK], first_seen, stop_seen, hidden_keys_count;
} Shared;

typedef struct {
  ATTENTION_FIELDS
  int id, unit, first_row;
  int first, count;  // the block of keys. It may run past the last key, and on from key 0
  float scores[ROWS][4], top[ROWS], total[ROWS], sums[ROWS][2 * CHUNKS];  // `total` is this column's part
} Item;

#define COLUMN (it->id % COLUMNS)
#define FOR_ROWS UNROLL for (int r = 0, row = it->id / COLUMNS * ROWS; r < ROWS; r++, row++)
#define FOR_KEYS UNROLL for (int k = 0, i = COLUMN; k < 4; k++, i += COLUMNS)
#define FOR_SUMS UNROLL for (int j = 0, feature = COLUMN; j < 2 * CHUNKS; j++, feature += COLUMNS)

INLINE int key_at(const Item* it, int i) { return (it->first + i) - (it->first + i < it->keys ? 0 : it->keys); }

// Rows past the last repeat it.
PHASE void find_rows(const Item* it, local Shared* group) {
  if (it->id == 0) group->first_seen = it->keys, group->stop_seen = group->hidden_keys_count = 0;
  if (it->id >= ROW_BLOCK) return;
  Place at = {0};
  step_along(&at, it->axes, it->unit_axes, it->unit);
  step_along(&at, it->axes + it->unit_axes, it->row_axes, min(it->first_row + it->id, it->rows - 1));
  group->places[it->id] = at;
  group->starts[it->id] = it->has_starts ? clamp(it->starts[at.starts], 0, it->keys) : 0;
  group->stops[it->id] = it->has_stops ? clamp(it->stops[at.stops], 0, it->keys) : it->keys;
}

PHASE void find_seen_keys(const Item* it, local Shared* group) {
  int first = it->keys, stop = 0;
  for (int row = 0; row < ROW_BLOCK; row++)
    first = min(first, group->starts[row]), stop = max(stop, group->stops[row]);
  if (!it->skips_hidden) {
    first = 0, stop = it->keys;
  } else if (it->has_mask) {
    const int begin = first + it->id, end = stop;
    first = it->keys, stop = 0;
    for (int row = 0; row < ROW_BLOCK; row++) {
      const long mask = group->places[row].mask;
      if (row == 0 || mask != group->places[row - 1].mask)
        for (int key = begin; key < end; key += ITEMS)
          if (it->mask[mask + key]) first = min(first, key), stop = max(stop, key + 1);
    }
  }
  atomic_min(&group->first_seen, first);
  atomic_max(&group->stop_seen, stop);
}

INLINE global float* state_of(const Item* it, global float* states, int splits, int row, int split) {
  const size_t index = ((size_t)it->unit * it->rows + min(it->first_row + row, it->rows - 1)) * splits + split;
  return states + index * (it->value_features + 2);
}

// Starts from the states of `splits` parts, which may be none.
PHASE void resume(Item* it, global float* states, int splits) {
  const int features = it->value_features;
  FOR_ROWS {
    it->top[r] = -FLT_MAX, it->total[r] = 0;
    FOR_SUMS it->sums[r][j] = 0;
    for (int split = 0; split < splits; split++)
      it->top[r] = fmax(it->top[r], state_of(it, states, splits, row, split)[features]);
    for (int split = 0; split < splits; split++) {
      global const float* state = state_of(it, states, splits, row, split);
      const float take = WEIGHT_OF(state[features] - it->top[r]);
      if (COLUMN == 0) it->total[r] += take * state[features + 1];
      FOR_SUMS if (feature < features) it->sums[r][j] += take * state[feature];
    }
  }
}

// An item's share of `count` lines of a chunk. It asks for all of them before it stores any, so the waits overlap.
#define FOR_LINES(count) UNROLL for (int n = 0, line = it->id / CHUNK; n < (count) / LINES; n++, line += LINES)

// Copies the block's keys or values from the feature `start` on, and zeros where there are none.
INLINE void stage(const Item* it, local Shared* group, global const io* from, long pitch, long step, int start,
                  int features) {
  const int feature = start + it->id % CHUNK;
  float fetched[KEY_BLOCK / LINES];
  from += min(feature, features - 1) * step;
  FOR_LINES(KEY_BLOCK) fetched[n] = load1(from + (line < it->count ? key_at(it, line) : 0) * pitch);
  FOR_LINES(KEY_BLOCK) group->tile[line][it->id % CHUNK] = line < it->count && feature < features ? fetched[n] : 0;
}

PHASE void stage_keys(const Item* it, local Shared* group, int start) {
  const int feature = start + it->id % CHUNK;
  float fetched[ROW_BLOCK / LINES];
  FOR_LINES(ROW_BLOCK) {
    local const Place* at = group->places + line;
    fetched[n] = load1(it->query + at->query + min(feature, it->features - 1)) * it->scale[at->scale];
  }
  stage(it, group, it->key + group->places[0].key, it->key_pitch, it->key_step, start, it->features);
  FOR_LINES(ROW_BLOCK) group->queries[line][it->id % CHUNK] = feature < it->features ? fetched[n] : 0;
}

PHASE void score(Item* it, local Shared* group, int start) {
  if (start == 0) FOR_ROWS FOR_KEYS it->scores[r][k] = 0;
  UNROLL for (int f = 0; f < CHUNK; f++)
    FOR_ROWS FOR_KEYS it->scores[r][k] += group->queries[row][f] * group->tile[i][f];
  if (start + CHUNK < it->features) return;
  FOR_ROWS {
    float top = it->top[r];
    FOR_KEYS {
      const int key = key_at(it, i);
      if (i < it->count) {
        local const Place* at = group->places + row;
        const bool is_hidden =
            key < group->starts[row] || key >= group->stops[row] || (it->has_mask && !it->mask[at->mask + key]);
        const float bias = it->has_bias ? it->bias[at->bias + key] : 0;
        const float second_bias = it->has_second_bias ? it->second_bias[at->second_bias + key] : 0;
        FINISH_SCORE(it->scores[r][k], bias, second_bias, is_hidden, it->fill, it->adds_fill, it->biases_before_mask)
      } else {
        it->scores[r][k] = -INFINITY;
      }
      top = fmax(top, it->scores[r][k]);
    }
    group->parts[row][COLUMN] = top;
  }
}

// Before the first chunk, it turns scores into weights. After the last keys seen, it asks if the others count.
PHASE void stage_values(Item* it, local Shared* group, int chunk, bool asks) {
  stage(it, group, it->value + group->places[0].value, it->value_pitch, it->value_step, chunk * CHUNK,
        it->value_features);
  if (chunk == 0) FOR_ROWS {
    const float earlier = it->top[r];
    UNROLL for (int i = 0; i < COLUMNS; i++) it->top[r] = fmax(it->top[r], group->parts[row][i]);
    const float keep = WEIGHT_OF(earlier - it->top[r]);
    float total = 0;
    FOR_KEYS total += group->weights[row][i] = WEIGHT_OF(it->scores[r][k] - it->top[r]);
    it->total[r] = it->total[r] * keep + total;
    FOR_SUMS it->sums[r][j] *= keep;
    if (asks && HIDDEN_KEYS_COUNT(it->top[r], it->fill)) atomic_max(&group->hidden_keys_count, 1);
  }
}

PHASE void add_values(Item* it, local Shared* group, int chunk) {
  float2 sum[ROWS];
  FOR_ROWS sum[r] = 0, group->parts[row][COLUMN] = it->total[r];
  UNROLL for (int i = 0; i < KEY_BLOCK; i++)
    FOR_ROWS sum[r] += group->weights[row][i] * (float2)(group->tile[i][COLUMN], group->tile[i][COLUMN + COLUMNS]);
  UNROLL for (int c = 0; c < CHUNKS; c++)  // constant indices keep the sums in registers
    if (c == chunk) FOR_ROWS it->sums[r][2 * c] += sum[r].x, it->sums[r][2 * c + 1] += sum[r].y;
}

// Writes the result, or with `splits`, this split's state.
PHASE void finish(const Item* it, local Shared* group, global float* states, int splits, int split) {
  FOR_ROWS if (it->first_row + row < it->rows) {
    float total = 0;
    UNROLL for (int i = 0; i < COLUMNS; i++) total += group->parts[row][i];
    global float* state = state_of(it, states, splits, row, split);
    if (splits && COLUMN == 0) state[it->value_features] = it->top[r], state[it->value_features + 1] = total;
    FOR_SUMS if (feature < it->value_features) {
      if (splits)
        state[feature] = it->sums[r][j];
      else
        store1(it->result + group->places[row].result + feature, it->sums[r][j] / total);
    }
  }
}

kernel GROUP_OF(ITEMS) void attention(PARAMETERS) {
  local Shared group;
  uint index = get_group_id(0);
  const int split = peel(&index, merges ? 1 : splits), row_block = peel(&index, CEIL_DIV(rows, ROW_BLOCK));
  const bool is_last_launch = splits == 1 || merges;
  Item it = {ATTENTION, get_local_id(0), index, row_block * ROW_BLOCK};
  find_rows(&it, &group);
  resume(&it, states, merges ? splits : 0);
  barrier(CLK_LOCAL_MEM_FENCE);
  find_seen_keys(&it, &group);
  barrier(CLK_LOCAL_MEM_FENCE);

  // Keys are counted from the first that is seen. Each turn takes one chunk of a block, which may be empty.
  const int seen = max(group.stop_seen - group.first_seen, 0), blocks = CEIL_DIV(seen, KEY_BLOCK);
  const int key_chunks = CEIL_DIV(features, CHUNK);
  int begin = merges ? seen : (long)split * blocks / splits * KEY_BLOCK, chunk = 0;
  int end = merges ? seen : min((int)((split + 1L) * blocks / splits) * KEY_BLOCK, seen);
  do {
    if (chunk == 0) it.first = group.first_seen + begin, it.count = min(KEY_BLOCK, end - begin);
    if (chunk < key_chunks)
      stage_keys(&it, &group, chunk * CHUNK);
    else
      stage_values(&it, &group, chunk - key_chunks, is_last_launch && begin + it.count == seen);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (chunk < key_chunks)
      score(&it, &group, chunk * CHUNK);
    else
      add_values(&it, &group, chunk - key_chunks);
    end = group.hidden_keys_count ? keys : end;
    chunk = (chunk + 1) % (key_chunks + CHUNKS);
    begin += chunk ? 0 : it.count;
    barrier(CLK_LOCAL_MEM_FENCE);
  } while (chunk || begin < end);
  finish(&it, &group, states, is_last_launch ? 0 : splits, split);
}
