// y[n, i] = w[ids[n], i]. A negative id counts from the end, and one outside the table gives NaN.
//
// A task is a range of ids. A row's words lie a cache line apart, so the next row's are fetched early.
//
// Defines  PAST_CACHE  the result is float32, larger than L2, and written in aligned vectors

// A store that skips the cache need not read its line first. The atomic in draw_task orders such stores.
INLINE void write_row8(global io* y, float8 value) {
#if PAST_CACHE && defined(__x86_64__)
  __builtin_nontemporal_store(value, (global float8*)y);
#else
  write8(y, value);
#endif
}

INLINE int wrap(int id, int count) { return id < 0 ? id + count : id; }

INLINE uint channel_word(global const uint* words, uint word) {
#define OF_CHANNEL(stored) words[(GROUP_START(word) + (stored)) * TILE]
  RETURN_WORD(uint, OF_CHANNEL, PLACE_OF(word))
}

INLINE float8 steps_of(uint8 fields) {
#ifdef LEVELS
  return levels8(fields);
#else
  return CONVERT(as_int8(fields & CODE_MASK) - CODE_BIAS, float8);
#endif
}

// Step i starts a word, or the second half of one of 16 codes.
INLINE float8 eight_codes(global const uint* words, uint i) {
  const uint first = channel_word(words, i / PER_WORD) >> (PER_WORD > 8 ? CODE_SHIFT(i % PER_WORD) : 0);
  const uint second = PER_WORD < 8 ? channel_word(words, i / PER_WORD + 1) : first;
  const uint8 fields = (uint8)((uint4)first, (uint4)second) >> CODE_SHIFT((uint8)(0, 1, 2, 3, 4, 5, 6, 7) % PER_WORD);
  return steps_of(fields);
}

kernel void gather(PARAMETERS) {
  START_WORKER;
  const Weights w = {WEIGHT};
  for (int task; draw_task(queue, &s, &task);)
    for (int n = share(task, s.tasks, s.rows), stop = share(task + 1, s.tasks, s.rows); n < stop; n++) {
      global io* out = y + (size_t)n * s.depth;
      const uint id = wrap(ids[n], s.out_channels), next = wrap(ids[MIN(n + 1, s.rows - 1)], s.out_channels);
      if (id >= s.out_channels) {
        for (int i = 0; i < s.depth; i++) write1(out + i, NAN);
        continue;
      }
      global const uint* words = w.codes + (size_t)(id / TILE) * s.words * TILE + id % TILE;
      const size_t ahead = panel_address(&w, &s, next / TILE, 0);
      const float coefficient = w.coefficient[id];
      for (uint block = 0, i = 0; block < s.blocks; block++) {
        const size_t at = ((size_t)(id / TILE) * s.blocks + block) * TILE + id % TILE;
        const size_t next_at = ((size_t)(next / TILE) * s.blocks + block) * TILE;
        PREFETCH(w.scale + next_at);
        if (!s.symmetric) PREFETCH(w.offset + next_at);
        const float scale = read_scale(w.scale + at) * coefficient;
        const float offset = s.symmetric ? 0 : read_scale(w.offset + at) * coefficient;
        for (const uint end = MIN(i + s.block_size, s.depth); i < end;) {
          if (i % MIN(PER_WORD, 8) == 0)
            NO_UNROLL for (; i + 8 <= end; i += 8) {
              UNROLL for (int line = 0; line < (BITS + 3) / 4; line++) PREFETCH(ahead + i * STEP_BYTES + line * 64);
              write_row8(out + i, eight_codes(words, i) * scale + offset);
            }
          if (i == end) break;
          const float code = steps_of((uint8)(channel_word(words, i / PER_WORD) >> CODE_SHIFT(i % PER_WORD))).s0;
          write1(out + i++, code * scale + offset);
        }
      }
    }
}
