// Attention for many rows, with an online softmax over blocks of keys.
//
// A task is a block of rows of one unit. Each lane of a vector is a row, so the softmax needs no sum
// across lanes, and both products broadcast single elements of the keys and values:
//
//   scores[key, TILE] = keys[key, :] @ queries[:, TILE]      sums[feature, TILE] += values[:, feature] @ weights
//
// Scratch  keys and values [key_block, PITCH], scores [key_block, TILE], and for each tile of rows
//          a Tile, queries [features, TILE] and sums [value_features, TILE], all padded to 8 lines
// Defines  ROWS   vectors of sums in registers: 2, 6 or 12
//          PITCH  a multiple of 8, at least both numbers of features
//          STATE_FLOATS  the room for a Tile

typedef struct {
  float16 top, total;  // the largest score so far, and the sum of exp(score - top)
  int16 firsts, stops;
  long bias[TILE], second_bias[TILE], mask[TILE], result[TILE];
  Span any;  // the keys that some row sees
  Span all;  // and those that every row sees, if there are no holes
} Tile;
_Static_assert(sizeof(Tile) <= 4 * STATE_FLOATS, "the planner leaves too little room for a Tile");
#define LINES(address) ((global float16*)(address))

INLINE void transpose8(float8* v) {
  transpose_halves(v), transpose_halves(v + 4);
  UNROLL for (int i = 0; i < 4; i++) {
    const float8 upper = v[i], lower = v[i + 4];
    v[i] = SHUFFLE(upper, lower, 0, 1, 2, 3, 8, 9, 10, 11);
    v[i + 4] = SHUFFLE(upper, lower, 4, 5, 6, 7, 12, 13, 14, 15);
  }
}

// Runs `use` on each `column` of a matrix whose rows are a tile's, and whose 8 elements from `at` on in row
// `lane` are `read`. `line` is where that column belongs in the [count, TILE] matrix `lines`.
#define FOR_COLUMNS(lines, count, read, use)                      \
  NO_UNROLL for (int side = 0; side < TILE; side += 8)            \
    NO_UNROLL for (int at = 0; at < (count); at += 8) {           \
      float8 block[8];                                            \
      UNROLL for (int i = 0, lane = side; i < 8; i++, lane++) block[i] = (read); \
      transpose8(block);                                          \
      UNROLL for (int i = 0; i < 8; i++) {                        \
        global float* line = (lines) + (at + i) * TILE + side;    \
        const float8 column = block[i];                           \
        use;                                                      \
      }                                                           \
    }

#define PRODUCT_STEP(k)                                                                    \
  {                                                                                        \
    const float16 lanes = b[k];                                                            \
    UNROLL for (int r = 0; r < rows; r++) sum[r] += lanes * a[r * row_pitch + (k) * step]; \
  }

// With `keep`: out = out * keep + transpose(a) @ b. Without: out = a @ b.
INLINE void product_tile(global const float* a, global const float16* b, int depth, global float16* out,
                         const float16* keep, const int rows) {
  const int row_pitch = keep ? 1 : PITCH, step = keep ? PITCH : 1;
  float16 sum[ROWS];
  UNROLL for (int r = 0; r < rows; r++) sum[r] = 0;
  NO_UNROLL for (int left = depth >> 2; left; left--, a += 4 * step, b += 4) {
    PRODUCT_STEP(0) PRODUCT_STEP(1) PRODUCT_STEP(2) PRODUCT_STEP(3)
  }
  NO_UNROLL for (int left = depth & 3; left; left--, a += step, b++) PRODUCT_STEP(0)
  UNROLL for (int r = 0; r < rows; r++) out[r] = keep ? out[r] * *keep + sum[r] : sum[r];
}

INLINE void product(global const float* a, global const float16* b, int depth, global float16* out,
                    const float16* keep, int rows) {
#define TAKE(count) \
  product_tile(a, b, depth, out, keep, count), a += count * (keep ? 1 : PITCH), out += count, rows -= count
  NO_UNROLL while (rows >= ROWS && (ROWS != 6 || rows != 8)) TAKE(ROWS);  // 6 + 2 is slower than 4 + 4
  if (ROWS > 4) NO_UNROLL while (rows >= 4) TAKE(MIN(4, ROWS));
  NO_UNROLL while (rows) TAKE(1);
}

OUT_OF_LINE void score(global const float* keys, global const float16* queries, int features, global float16* scores,
                       int count) {
  product(keys, queries, features, scores, 0, count);
}

OUT_OF_LINE void add_bias(global const float* bias, global const long* rows, global float* scores, int count) {
  FOR_COLUMNS(scores, count, read_floats(bias + rows[lane] + at, count - at), AT8(line) += column)
}

OUT_OF_LINE void hide(const Operands* o, bool adds_fill, global const Tile* tile, global float* scores, int first,
                      int count) {
  const float fill = o->fill;
  const int16 firsts = tile->firsts, stops = tile->stops;
#define HIDE(score, visible, hidden) score = (visible) ? score : (hidden)
#define FLAGS as_float8(read_flags(o->mask + tile->mask[lane] + first + at, count - at))
#define SEES(key) ((firsts <= (key)) & (stops > (key)))
  if (tile->any.has_holes && adds_fill) {  // One pass, or a key that both tests hide would get the fill twice.
    FOR_COLUMNS(scores, count, FLAGS,
                HIDE(AT8(line), as_int8(column) & (side ? SEES(first + at + i).hi : SEES(first + at + i).lo),
                     AT8(line) + fill))
    return;
  }
  NO_UNROLL for (int i = 0, key = first; i < count; i++, key++)
    if (key < tile->all.first || key >= tile->all.stop)
      HIDE(LINES(scores)[i], SEES(key), adds_fill ? LINES(scores)[i] + fill : (float16)fill);
  if (tile->any.has_holes) FOR_COLUMNS(scores, count, FLAGS, HIDE(AT8(line), as_int8(column), (float8)fill))
}

// FINISH_SCORE, a step at a time for `count` keys from `first` on.
OUT_OF_LINE void finish_scores(const Operands* o, const Sizes* s, global const Tile* tile, global float* scores,
                               int first, int count) {
  const bool hides_some = tile->any.has_holes || first < tile->all.first || first + count > tile->all.stop;
  if (hides_some && s->biases_before_mask == 0) hide(o, s->adds_fill, tile, scores, first, count);
  if (s->has_bias) add_bias(o->bias + first, tile->bias, scores, count);
  if (hides_some && s->biases_before_mask == 1) hide(o, s->adds_fill, tile, scores, first, count);
  if (s->has_second_bias) add_bias(o->second_bias + first, tile->second_bias, scores, count);
  if (hides_some && s->biases_before_mask == 2) hide(o, s->adds_fill, tile, scores, first, count);
}

INLINE float16 exp16(float16 x) { return (float16)(exp8(x.lo), exp8(x.hi)); }

// Turns half a tile's scores into weights, and returns their sum. Each step starts the next exp() before it
// ends this one, since a whole one is too long a chain for the processor to overlap.
INLINE float8 exponentiate(global float* scores, int count, float8 top) {
  float8 total = 0;
  Reduced next = reduce(AT8(scores) - top);
  NO_UNROLL for (; --count; scores += TILE) {
    const Reduced own = next;
    next = reduce(AT8(scores + TILE) - top);
    total += AT8(scores) = expand(own);
  }
  return total + (AT8(scores) = expand(next));
}

// Replaces scores by weights, and updates the tile's top and total. `keep` gets the factor for its earlier sums.
OUT_OF_LINE void update_softmax(global Tile* tile, global float* scores, int count, float16* keep) {
  float16 top = tile->top, other = LINES(scores)[count - 1];
  NO_UNROLL for (int i = 0; i + 1 < count; i += 2)
    top = MAX(LINES(scores)[i], top), other = MAX(LINES(scores)[i + 1], other);
  top = MAX(other, top);
  *keep = exp16(tile->top - top);
  tile->top = top;
  tile->total = tile->total * *keep +
                (float16)(exponentiate(scores, count, top.lo), exponentiate(scores + 8, count, top.hi));
}

OUT_OF_LINE void add_values(global const float* values, global const float16* weights, int count, const float16* keep,
                            global float16* sums, int features) {
  const float16 own = *keep;  // The compiler knows that a copy's address is not null.
  product(values, weights, count, sums, &own, features);
}

// Keys or values to fetch in the course of the arithmetic: `bytes` of each, until `stop`.
typedef struct {
  size_t next, stop, pitch, bytes;
} Ahead;

INLINE Ahead ahead_of(global const io* first, long pitch, int count, int features) {
  return (Ahead){(size_t)first, (size_t)(first + MAX(count, 0) * pitch), pitch * sizeof(io), features * sizeof(io)};
}

INLINE void fetch(Ahead* ahead, int count) {
  NO_UNROLL for (; count && ahead->next < ahead->stop; count--, ahead->next += ahead->pitch)
    NO_UNROLL for (size_t at = 0; at < ahead->bytes; at += 64) PREFETCH(ahead->next + at);
}

// Copies keys or values, since at their own pitch they would share a few sets of the cache.
OUT_OF_LINE void pack(global const io* from, long pitch, long step, int count, int features, global float* to) {
  const int whole = step == 1 ? features & -8 : 0;
  NO_UNROLL for (int key = 0; key < count; key++) {
    NO_UNROLL for (int i = 0; i < whole; i += 16) PREFETCH(from + (key + 8) * pitch + i);
    NO_UNROLL for (int i = 0; i < whole; i += 8) AT8(to + key * PITCH + i) = read8(from + key * pitch + i);
  }
  NO_UNROLL for (int i = whole; i < features; i++)
    NO_UNROLL for (int key = 0; key < count; key++) to[key * PITCH + i] = read1(from + key * pitch + i * step);
}

// Lanes past the last row repeat it.
OUT_OF_LINE void start_tile(Operands* o, const Sizes* s, const Place* unit, int first_row, global Tile* tile,
                            global float* queries, global float16* sums) {
  global const io* rows[TILE];
  float scales[TILE];
  Span any = first_keys_to_read(s), all = {0, s->keys, 0};
  NO_UNROLL for (int lane = 0; lane < TILE; lane++) {
    Place at;
    const Span span = find_row(o, s, unit, MIN(first_row + lane, s->rows - 1), &at);
    rows[lane] = o->query + at.query;
    NO_UNROLL for (int i = 0; i < s->features; i += 16) PREFETCH(rows[lane] + i);
    scales[lane] = o->scale[at.scale];
    tile->bias[lane] = at.bias, tile->second_bias[lane] = at.second_bias;
    tile->mask[lane] = at.mask, tile->result[lane] = at.result;
    ((global int*)&tile->firsts)[lane] = span.first, ((global int*)&tile->stops)[lane] = span.stop;
    any = (Span){MIN(any.first, span.first), MAX(any.stop, span.stop), any.has_holes | span.has_holes};
    all = (Span){MAX(all.first, span.first), MIN(all.stop, span.stop), 0};
  }
  any.stop = MAX(any.first, any.stop);
  tile->any = any, tile->all = all, tile->top = -FLT_MAX, tile->total = 0;
  FOR_COLUMNS(queries, s->features, read_some(rows[lane] + at, s->features - at),
              AT8(line) = column * *(loose_float8*)(scales + side))
  NO_UNROLL for (int i = 0; i < (s->value_features + 7 & -8); i++) sums[i] = 0;
}

OUT_OF_LINE void finish_tile(const Operands* o, global const Tile* tile, global const float* sums, int rows,
                             int features) {
  NO_UNROLL for (int side = 0; side < MIN(rows, TILE); side += 8) {
    const float8 inverse = 1 / AT8((global float*)&tile->total + side);
    NO_UNROLL for (int at = 0; at < features; at += 8) {
      float8 block[8];
      UNROLL for (int i = 0; i < 8; i++) block[i] = AT8(sums + (at + i) * TILE + side) * inverse;
      transpose8(block);
      if (at + 8 <= features) {  // a repeated row is written again
        UNROLL for (int i = 0; i < 8; i++) write8(o->result + tile->result[side + i] + at, block[i]);
        continue;
      }
      float rest[8][8];
      UNROLL for (int i = 0; i < 8; i++) *(loose_float8*)rest[i] = block[i];
      NO_UNROLL for (int i = 0; i < 8 * (features - at); i++)
        write1(o->result + tile->result[side + i % 8] + at + i / 8, rest[i % 8][i / 8]);
    }
  }
}

// A tile's keys in each pass: those that it sees, then, only if they count, those before and after them.
INLINE Span keys_of(global Tile* tile, int keys, float fill, int pass) {
  if (pass == 0) return tile->any;
  const int16 counts = HIDDEN_KEYS_COUNT(tile->top, fill);
  if (!any_of(counts.lo | counts.hi)) return (Span){0, 0, 0};
  return pass == 1 ? (Span){0, tile->any.first, 0} : (Span){tile->any.stop, keys, 0};
}

kernel void attention_tiles(PARAMETERS) {
  START_WORKER;
  Operands o = {ATTENTION, 0, {0, s.keys, 0}};
  global float *keys = SCRATCH(keys), *values = SCRATCH(values), *scores = SCRATCH(scores);
#define FOR_TILES NO_UNROLL for (int row = first_row; row < stop_row; row += TILE)
#define TILE_START (SCRATCH(tiles) + (row - first_row) / TILE * s.tile_floats)
#define STATE ((global Tile*)TILE_START)
#define QUERIES (TILE_START + STATE_FLOATS)
#define SUMS (QUERIES + (s.features + 7 & -8) * TILE)

  for (int task; draw_task(queue, &s, &task);) {
    // The last rows come first: under a causal mask they take longest.
    const int first_row = (s.tasks - 1 - task) / s.units * s.row_block;
    const int stop_row = MIN(first_row + s.row_block, s.rows);
    Place unit = {0};
    step_along(&unit, axes, s.unit_axes, task % s.units);
    FOR_TILES start_tile(&o, &s, &unit, row, STATE, QUERIES, LINES(SUMS));

    NO_UNROLL for (int pass = 0; pass < 3; pass++) {
      int first = s.keys, stop = 0;
      FOR_TILES {
        const Span span = keys_of(STATE, s.keys, fill, pass);
        if (span.first < span.stop) first = MIN(first, span.first), stop = MAX(stop, span.stop);
      }
      NO_UNROLL for (int block = first; block < stop; block += s.key_block) {
        const int block_keys = MIN(s.key_block, stop - block);
        global const io* own_keys = key + unit.key + (long)block * s.key_pitch;
        global const io* own_values = value + unit.value + (long)block * s.value_pitch;
        pack(own_keys, s.key_pitch, s.key_step, block_keys, s.features, keys);
        pack(own_values, s.value_pitch, s.value_step, block_keys, s.value_features, values);
        const int later = MIN(s.key_block, stop - block - block_keys), pace = later * TILE / (stop_row - first_row) + 1;
        Ahead next_keys = ahead_of(own_keys + (long)block_keys * s.key_pitch, s.key_pitch, later, s.features);
        Ahead next_values =
            ahead_of(own_values + (long)block_keys * s.value_pitch, s.value_pitch, later, s.value_features);
        FOR_TILES {
          const Span span = keys_of(STATE, s.keys, fill, pass);
          const int from = MAX(block, span.first), count = MIN(block + block_keys, span.stop) - from;
          if (count <= 0) continue;
          fetch(&next_keys, pace);
          score(keys + (from - block) * PITCH, LINES(QUERIES), s.features, LINES(scores), count);
          finish_scores(&o, &s, STATE, scores, from, count);
          float16 keep;
          update_softmax(STATE, scores, count, &keep);
          fetch(&next_values, pace);
          add_values(values + (from - block) * PITCH, LINES(scores), count, &keep, LINES(SUMS), s.value_features);
        }
      }
    }
    FOR_TILES finish_tile(&o, STATE, SUMS, stop_row - row, s.value_features);
  }
}
