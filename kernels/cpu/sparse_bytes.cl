// A block-sparse convolution of codes with an input in bytes. Its sums are integers, and each is scaled once.
//
// Tasks and the packed input [channel, slot] are as in sparse.cl. A task takes its output channels a *panel* at a time,
// which is a cache line of each pixel's bytes. It lists a panel's joins, as sparse_joins.h describes, and multiplies
// them by each vector of positions. With `holds_weight`, a panel that a worker has listed stays for its later tasks.
//
// Buffers  phases, row_offsets  as in sparse.cl
// Scratch  padding   a pixel of zero points
//          edge      a copy of the input's last 16 bytes, after which more may be read
//          affines   [panels, 2, PANEL]: each channel's scale, and then its shift
//          places    long[block_slots]: where each position's pixel starts in y
//          listed    int[panels]: whether the panel's joins are at hand
//          sums      float[PANEL, LANES], scaled and shifted
//          words, offsets, spans, first_sums  the arrays of Joins
// Defines  PANEL  output channels in a panel

typedef uchar bytes32 __attribute__((ext_vector_type(32)));
typedef short16 loose_short16 __attribute__((aligned(2)));

// Writes 16 slots of the first `count` of 16 channels, from the pixels at `from[i] + channel`.
INLINE void pack_square(global const uchar* const* from, size_t channel, const int count, int zero, global input* to,
                        size_t pitch) {
  bytes32 v[8], merged[8];
  UNROLL for (int i = 0; i < 8; i++)
    v[i] = SHUFFLE(BYTES_AT(from[i] + channel), BYTES_AT(from[i + 8] + channel), LIST32(ITSELF, 0));
  // After three rounds, each half of v[i] has eight pixels of channel 2 * i, and then of the next.
  UNROLL for (int i = 0; i < 4; i++)
    merged[i] = MERGE32(v[2 * i], v[2 * i + 1], 1, 0), merged[i + 4] = MERGE32(v[2 * i], v[2 * i + 1], 1, 1);
  UNROLL for (int i = 0; i < 4; i++) {
    v[i / 2 * 4 + i % 2] = MERGE32(merged[2 * i], merged[2 * i + 1], 2, 0);
    v[i / 2 * 4 + i % 2 + 2] = MERGE32(merged[2 * i], merged[2 * i + 1], 2, 1);
  }
  UNROLL for (int i = 0; i < 8; i++) {
    const bytes32 a = v[i / 2 * 2], b = v[i / 2 * 2 + 1], pair = i % 2 ? MERGE32(a, b, 4, 1) : MERGE32(a, b, 4, 0);
    UNROLL for (int second = 0; second < 2; second++, to += pitch) {
      if (2 * i + second >= count) return;
#if JOIN == 4
      BYTES_AT(to) = AS(second ? AS(pair, ulong4).odd : AS(pair, ulong4).even, uchar16) ^ (uchar)INPUT_OFFSET;
#else
      const bytes32 widened = second ? MERGE32(pair, (bytes32)0, 1, 1) : MERGE32(pair, (bytes32)0, 1, 0);
      *(global loose_short16*)to = AS(widened, short16) - (short)zero;
#endif
    }
  }
}

typedef struct {
  global const uchar *first, *end, *padding, *edge;  // `first` is the first channel of the current group
  int zero;
} Source;

OUT_OF_LINE void pack_phase(const Sizes* sizes, const Source* source, Position at, int dy, int dx, int slots,
                            global input* packed) {
  const Sizes s = *sizes;
  const Source x = *source;
  for (int slot = 0; slot < slots; slot += 16) {
    global const uchar* from[16];
    // Pixels within one line of the image are evenly spaced, which matters for an image of few channels.
    bool is_near_end = true;
    const Position last = {at.image, at.y, at.x + 15};
    const long start = input_offset(&s, &at, dy, dx);
    if (last.x + 1 < s.grid_w && start >= 0 && input_offset(&s, &last, dy, dx) >= 0) {
      UNROLL for (long i = 0; i < 16; i++) from[i] = x.first + start + i * s.stride_w * s.in_channels;
      at.x += 16;
      is_near_end = x.end - from[15] < s.group_inputs + 16;
    } else {
      NO_UNROLL for (int i = 0; i < 16; i++, advance(&s, &at)) {
        const long offset = input_offset(&s, &at, dy, dx);
        from[i] = offset >= 0 ? x.first + offset : x.padding;
      }
    }
    size_t channel = 0;
    NO_UNROLL for (; channel + 16 <= s.group_inputs; channel += 16)
      pack_square(from, channel, 16, x.zero, packed + channel * s.pitch + slot, s.pitch);
    if (channel == s.group_inputs) continue;
    NO_UNROLL for (int i = 0; is_near_end && i < 16; i++) {
      const size_t left = (size_t)x.end - (size_t)(from[i] + channel);
      if (left - 1 < 15) from[i] = x.edge + 16 - left - channel;
    }
    pack_square(from, channel, s.group_inputs - channel, x.zero, packed + channel * s.pitch + slot, s.pitch);
  }
}

// Writes `count` channels from `channel` on, at those of four positions that are pixels.
OUT_OF_LINE void finish_some(const Output* out, global const float* sums, global const long* places, int channel,
                             int count) {
  float16 tiles[4];
  transpose_sums(sums, LANES, tiles);
  UNROLL for (int i = 0; i < 4; i++)
    if (places[i] >= 0) emit_bytes(*out, places[i] + channel, channel, tiles[i], 0, count);
}

// Writes a whole tile of four pixels. Taking each step for all four at once hides the steps' latencies.
INLINE void finish_four(const Output out, global const float* sums, const long* places, size_t channel) {
  float16 y[4];
  transpose_sums(sums, LANES, y);
  UNROLL for (int i = 0; i < 4; i++) y[i] = run_epilogue(out.e, y[i], places[i] + channel, channel, TILE);
#if WRITES_BYTES
  UNROLL for (int i = 0; i < 4; i++) y[i] *= HAS_STEPS ? out.inverse_step : 1;
  UNROLL for (int i = 0; i < 4; i += 2) {
#if defined(X86) && !defined(__AVX512F__)  // Two pixels share the instructions that pack them.
    short16 codes[2];
    UNROLL for (int j = 0; j < 2; j++) {
      float16 steps = y[i + j] > out.lowest ? y[i + j] : (float16)out.lowest;
      steps = steps < out.highest ? steps : (float16)out.highest;
      const int8 low = __builtin_ia32_cvtps2dq256(steps.lo), high = __builtin_ia32_cvtps2dq256(steps.hi);
      codes[j] = as_short16(__builtin_ia32_packssdw256(low, high)) + (short)out.zero;
    }
    const uint8 both = AS(__builtin_ia32_packuswb256(codes[0], codes[1]), uint8).s04152637;
    BYTES_AT(out.y + places[i] + channel) = as_uchar16(both.lo);
    BYTES_AT(out.y + places[i + 1] + channel) = as_uchar16(both.hi);
#else
    UNROLL for (int j = i; j < i + 2; j++) BYTES_AT(out.y + places[j] + channel) = codes_of(out, y[j]);
#endif
  }
#else
  UNROLL for (int i = 0; i < 4; i++) write_tile(out.y + places[i] + channel, y[i], 0, TILE);
#endif
}

OUT_OF_LINE void finish_panel(const Output* output, global const float* sums, global const long* all_places, int first,
                              int channels) {
  const Output out = *output;
  NO_UNROLL for (uint run = 0; run < LANES / 4; run++, all_places += 4) {
    long places[4] = {all_places[0], all_places[1], all_places[2], all_places[3]};
    if ((places[0] & places[1] & places[2] & places[3]) < 0) continue;
    global const float* own = sums + PLACE_OF_RUN(run);
    size_t channel = 0;
    if ((places[0] | places[1] | places[2] | places[3]) >= 0)
      NO_UNROLL for (; channel + TILE <= channels; channel += TILE)
        finish_four(out, own + channel * LANES, places, first + channel);
    NO_UNROLL for (; channel < channels; channel += TILE)
      finish_some(output, own + channel * LANES, all_places, first + channel, MIN(TILE, channels - channel));
  }
}

OUT_OF_LINE void list_affines(const Output* out, global const float* scale, global const float* bias, float step,
                              int first, int channels, global float* affines) {
  for (int channel = first; channel < first + channels; channel += TILE, affines += TILE) {
    const int count = MIN(TILE, first + channels - channel);
    const Affine affine =
        affine_of(*out, read_floats(scale + channel, count) * step, read_floats(bias + channel, count), channel, count);
    AT16(affines) = affine.scale, AT16(affines + PANEL) = affine.shift;
  }
}

OUT_OF_LINE void list_panel(const Sizes* s, Joins* all_joins, int first_band, int bands, global const int* starts,
                            global const char* values, global const uint* steps, global const uint* row_offsets,
                            int zero) {
  Joins joins = *all_joins;
  for (int band = first_band; band < first_band + bands; band++)
    list_band(s, &joins, band, starts[band], starts[band + 1], values, steps, row_offsets, zero);
  if (s->holds_weight) all_joins->count = joins.count;
}

kernel void sparse_bytes(PARAMETERS) {
  START_WORKER;
  const Output out = NEW_OUTPUT;
  const float step = x_grid[2 * s.x_grid_index];
  const int zero = ZERO_POINT(x_grid + 2 * s.x_grid_index), group_panels = (s.group_outputs + PANEL - 1) / PANEL;
  global int *starts = (global int*)SCRATCH(starts), *listed = (global int*)SCRATCH(listed);
  global uchar *padding = (global uchar*)SCRATCH(padding), *edge = (global uchar*)SCRATCH(edge);
  global long* places = (global long*)SCRATCH(places);
  global input* packed = (global input*)SCRATCH(packed);
  global float* sums = SCRATCH(sums);
  const size_t size = (size_t)s.batch * s.in_h * s.in_w * s.in_channels;
  find_starts(&s, nnz_map, starts);
  for (int i = 0; i < s.groups * group_panels; i++) listed[i] = 0;
  for (int i = 0; i < s.group_inputs; i += 16) BYTES_AT(padding + i) = (uchar)zero;
  if (s.group_inputs % 16)
    for (int i = 1; i <= MIN(size, 16); i++) edge[16 - i] = x[size - i];
  Joins joins = {(global uint*)SCRATCH(words), (global uint*)SCRATCH(offsets), (global uint*)SCRATCH(spans),
                 (global uint*)SCRATCH(first_sums), 0};

  for (int task, ready = -1; draw_task(queue, &s, &task);) {
    const int part = task % s.tile_parts, group = task / s.tile_parts % s.groups, run = task / s.tile_parts / s.groups;
    const int first_panel = share(part, s.tile_parts, group_panels);
    const int stop_panel = share(part + 1, s.tile_parts, group_panels);
    const int stop_block = share(run + 1, s.runs, s.position_blocks);
    const Source source = {x + group * s.group_inputs, x + size, padding, edge, zero};
    for (int block = share(run, s.runs, s.position_blocks); block < stop_block; block++) {
      const int first = share(block, s.position_blocks, s.vectors) * LANES;
      const int slots = share(block + 1, s.position_blocks, s.vectors) * LANES - first;
      if (ready != block * s.groups + group) {
        Position at = POSITION_AT(s, first);
        for (int phase = 0, slot = 0; phase < s.phase_count; slot += s.block_slots + phases[3 * phase++ + 2])
          pack_phase(&s, &source, at, phases[3 * phase], phases[3 * phase + 1], slots + phases[3 * phase + 2],
                     packed + slot);
        for (int slot = 0; slot < slots; slot++, advance(&s, &at)) places[slot] = output_offset(&s, &at);
        ready = block * s.groups + group;
      }
      for (int panel = first_panel; panel < stop_panel; panel++) {
        const int channel = group * s.group_outputs + panel * PANEL, index = group * group_panels + panel;
        const int channels = MIN(PANEL, s.group_outputs - panel * PANEL);
        const int band = group * s.group_bands + panel * (PANEL / BLOCK_OC);
        global float* affines = SCRATCH(affines) + (size_t)index * 2 * PANEL;
        if (!listed[index]) {
          list_panel(&s, &joins, band, (channels + BLOCK_OC - 1) / BLOCK_OC, starts, values, data_offset_map,
                     row_offsets, zero);
          list_affines(&out, scale, bias, step, channel, channels, affines);
          listed[index] = s.holds_weight;
        }
        for (int slot = 0; slot < slots; slot += LANES) {
          UNROLL for (int i = 0; i < LANES; i++) {
            PREFETCH(y + places[slot + i] + channel);
            prefetch_operands(out.e, places[slot + i] + channel);
          }
          multiply_bands(&joins, band, channels, packed + slot, affines, sums);
          finish_panel(&out, sums, places + slot, channel, channels);
        }
      }
    }
  }
}
