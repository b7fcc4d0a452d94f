// Attention for a few rows, as in decoding: it streams the keys and values from where they are.
//
// A task is one of `splits` parts of the keys that a unit's rows see. If there are several, the worker
// that finishes last merges them, in order. Features are contiguous, and a multiple of 8.
//
// Defines  ROWS  rows that share a load of keys or values: 1, 2 or 3
//          FEW   the most rows, rounded up to ROWS
// Scratch  weights [ROWS, KEY_BLOCK], queries [FEW, features], and a state
// States   one for each task if `splits` > 1: [PADDED(rows), value_features + TILE],
//          the sums, 8 parts of the total, and the top

#define KEY_BLOCK 8  // small, so that keys and values stream side by side
#define TOTAL(state) AT8((state) + features)
#define TOP(state) ((state)[features + 8])
#define PADDED(rows) (((rows) + ROWS - 1) / ROWS * ROWS)

typedef struct {
  Place unit, rows[FEW];
  Span spans[FEW], any;
  Span plain;  // the keys that every row sees, with no bias
  global float *weights, *queries;
} Job;

// Fetches keys or values in the order of memory, which is much faster than in the order of their use.
typedef struct {
  global const io* row;
  long at, features, pitch;
} Cursor;

INLINE void fetch32(Cursor* next) {
  UNROLL for (int i = 0; i < 32; i += 64 / sizeof(io)) PREFETCH(next->row + next->at + i);
  if ((next->at += 32) >= next->features) next->at = 0, next->row += next->pitch;
}

INLINE float8 add_pairs(float8 a, float8 b) {
  return SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

// The scores of ROWS queries by 4 keys, of which those past `count` repeat the last.
INLINE void score(global const float* queries, global const io* keys, long pitch, long features, int count,
                  float4* scores, Cursor* next) {
  global const io* each[4];
  float8 sum[ROWS][4];
  UNROLL for (int i = 0; i < 4; i++) {
    each[i] = keys + MIN(i, count - 1) * pitch;
    UNROLL for (int r = 0; r < ROWS; r++) sum[r][i] = 0;
  }
  NO_UNROLL for (long at = 0; at < features; at += 8) {
    fetch32(next);
    UNROLL for (int i = 0; i < 4; i++) {
      const float8 lanes = read8(each[i] + at);
      UNROLL for (int r = 0; r < ROWS; r++) sum[r][i] += lanes * AT8(queries + r * features + at);
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++) {
    const float8 halves = add_pairs(add_pairs(sum[r][0], sum[r][1]), add_pairs(sum[r][2], sum[r][3]));
    scores[r] = halves.lo + halves.hi;
  }
}

OUT_OF_LINE void mask_scores(const Operands* o, const Sizes* s, const Job* job, int row, int key, int count,
                             float8* scores) {
  const Span span = job->spans[row];
  const int8 each = key + (int8)(0, 1, 2, 3, 4, 5, 6, 7);
  int8 visible = (each >= span.first) & (each < span.stop);
  const Place* at = job->rows + row;
  const float8 bias = s->has_bias ? read_floats(o->bias + at->bias + key, count) : 0;
  const float8 second_bias = s->has_second_bias ? read_floats(o->second_bias + at->second_bias + key, count) : 0;
  if (span.has_holes) visible &= read_flags(o->mask + at->mask + key, count);
  FINISH_SCORE(*scores, bias, second_bias, ~visible, (float8)(o->fill), s->adds_fill, s->biases_before_mask)
  *scores = each >= key + count ? (float8)-INFINITY : *scores;
}

// Restates a row's state for the largest of these scores.
OUT_OF_LINE void raise_top(global float* state, int features, const float8* scores) {
  float8 top = MAX(*scores, (float8)(TOP(state)));
  top = MAX(top, top.s45670123), top = MAX(top, top.s23016745), top = MAX(top, top.s10325476);
  const float8 keep = exp8(TOP(state) - top);
  NO_UNROLL for (int at = 0; at < features + 8; at += 8) AT8(state + at) *= keep;
  TOP(state) = top.s0;
}

INLINE void add_values(global const float* weights, global const io* values, long pitch, int count,
                       global float* sums, int state_pitch, Cursor* next, const int vectors) {
  float8 sum[ROWS][4];
  UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int i = 0; i < vectors; i++) sum[r][i] = 0;
  NO_UNROLL for (int key = 0; key < count; key++, values += pitch) {
    if (vectors == 4) fetch32(next);
    UNROLL for (int i = 0; i < vectors; i++) {
      const float8 lanes = read8(values + 8 * i);
      UNROLL for (int r = 0; r < ROWS; r++) sum[r][i] += lanes * weights[r * KEY_BLOCK + key];
    }
  }
  UNROLL for (int r = 0; r < ROWS; r++, sums += state_pitch)
    UNROLL for (int i = 0; i < vectors; i++) AT8(sums + 8 * i) += sum[r][i];
}

// Takes the keys from `first` to `stop` into the state. While it reads keys it fetches values, and while it
// reads values, later keys.
OUT_OF_LINE void attend(const Operands* o, const Sizes* s, const Job* job, int first, int stop, global float* state) {
  const int features = s->value_features, state_pitch = features + TILE;
  const long key_pitch = s->key_pitch, value_pitch = s->value_pitch;
  global const io* keys = o->key + job->unit.key + first * key_pitch;
  global const io* values = o->value + job->unit.value + first * value_pitch;
  NO_UNROLL for (; first < stop; first += KEY_BLOCK, keys += KEY_BLOCK * key_pitch, values += KEY_BLOCK * value_pitch) {
    const int count = MIN(KEY_BLOCK, stop - first);
    const bool is_plain = first >= job->plain.first && first + KEY_BLOCK <= MIN(stop, job->plain.stop);
    NO_UNROLL for (int row = 0; row < s->rows; row += ROWS) {
      global float *own = state + row * state_pitch, *queries = job->queries + row * s->features;
      Cursor next = {values + KEY_BLOCK * value_pitch, 0, features, value_pitch};
      float4 low[ROWS], high[ROWS];
      score(queries, keys, key_pitch, s->features, count, low, &next);
      score(queries, keys + 4 * key_pitch, key_pitch, s->features, count - 4, high, &next);
      UNROLL for (int r = 0; r < ROWS; r++) {
        global float* sums = own + r * state_pitch;
        float8 scores = (float8)(low[r], high[r]);
        if (!is_plain) mask_scores(o, s, job, row + r, first, count, &scores);
        if (any_of(scores > TOP(sums))) raise_top(sums, features, &scores);
        TOTAL(sums) += AT8(job->weights + r * KEY_BLOCK) = exp8(scores - TOP(sums));
      }
      next = (Cursor){keys + 2 * KEY_BLOCK * key_pitch, 0, s->features, key_pitch};
      int at = 0;
      NO_UNROLL for (; at + 32 <= features; at += 32)
        add_values(job->weights, values + at, value_pitch, count, own + at, state_pitch, &next, 4);
      NO_UNROLL for (; at < features; at += 8)
        add_values(job->weights, values + at, value_pitch, count, own + at, state_pitch, &next, 1);
    }
  }
}

OUT_OF_LINE void start(Operands* o, const Sizes* s, Job* job, int unit) {
  job->unit = (Place){0};
  step_along(&job->unit, o->axes, s->unit_axes, unit);
  Span any = first_keys_to_read(s), plain = {0, s->has_bias ? 0 : s->keys, 0};
  NO_UNROLL for (int row = 0; row < PADDED(s->rows); row++) {
    const Span span = job->spans[row] = find_row(o, s, &job->unit, MIN(row, s->rows - 1), job->rows + row);
    any = (Span){MIN(any.first, span.first), MAX(any.stop, span.stop), 0};
    plain = (Span){MAX(plain.first, span.first), span.has_holes ? 0 : MIN(plain.stop, span.stop), 0};
    const float scale = o->scale[job->rows[row].scale];
    NO_UNROLL for (int at = 0; at < s->features; at += 8)
      AT8(job->queries + row * s->features + at) = read8(o->query + job->rows[row].query + at) * scale;
  }
  job->any = (Span){any.first, MAX(any.first, any.stop), 0};
  job->plain = plain;
}

// Merges the states that follow the first into it, takes in the hidden keys if they count, and writes.
OUT_OF_LINE void finish(const Operands* o, const Sizes* s, const Job* job, global float* state) {
  const int features = s->value_features, state_pitch = features + TILE;
  bool hidden_keys_count = false;
  NO_UNROLL for (global float* own = state; own < state + s->rows * state_pitch; own += state_pitch) {
    NO_UNROLL for (int split = 1; split < s->splits; split++) {
      global const float* other = own + split * PADDED(s->rows) * state_pitch;
      const float top = MAX(TOP(own), TOP(other));
      const float8 keep = exp8(TOP(own) - top), take = exp8(TOP(other) - top);
      NO_UNROLL for (int at = 0; at < features + 8; at += 8)
        AT8(own + at) = AT8(own + at) * keep + AT8(other + at) * take;
      TOP(own) = top;
    }
    hidden_keys_count |= HIDDEN_KEYS_COUNT(TOP(own), o->fill);
  }
  if (hidden_keys_count) {
    attend(o, s, job, 0, job->any.first, state);
    attend(o, s, job, job->any.stop, s->keys, state);
  }
  NO_UNROLL for (int row = 0; row < s->rows; row++, state += state_pitch) {
    const float4 quarters = TOTAL(state).lo + TOTAL(state).hi;
    const float total = (quarters.x + quarters.y) + (quarters.z + quarters.w);
    NO_UNROLL for (int at = 0; at < features; at += 8)
      write8(o->result + job->rows[row].result + at, AT8(state + at) / total);
  }
}

kernel void attention_stream(PARAMETERS) {
  START_WORKER;
  Operands o = {ATTENTION, 0, {0, s.keys, 0}};
  Job job;
  job.weights = SCRATCH(weights), job.queries = SCRATCH(queries);
  const int features = s.value_features, state_pitch = features + TILE, state_floats = PADDED(s.rows) * state_pitch;
  int task;
  while (draw_task(queue, &s, &task)) {
    global float* state = s.splits > 1 ? states + (size_t)task * state_floats : SCRATCH(state);
    start(&o, &s, &job, task / s.splits);
    NO_UNROLL for (int at = 0; at < state_floats; at += 8) AT8(state + at) = 0;
    NO_UNROLL for (int row = 0; row < PADDED(s.rows); row++) TOP(state + row * state_pitch) = -FLT_MAX;
    const int eights = (job.any.stop - job.any.first + 7) / 8, split = task % s.splits;
    attend(&o, &s, &job, job.any.first + 8 * share(split, s.splits, eights),
           MIN(job.any.first + 8 * share(split + 1, s.splits, eights), job.any.stop), state);
    if (s.splits == 1) finish(&o, &s, &job, state);
  }
  // A worker's last draw fails, and tells it whether it was the last to finish.
  if (s.splits > 1 && task == s.tasks + s.workers - 1)
    NO_UNROLL for (int unit = 0; unit < s.units; unit++) {
      start(&o, &s, &job, unit);
      finish(&o, &s, &job, states + (size_t)unit * s.splits * state_floats);
    }
}
