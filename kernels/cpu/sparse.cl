// A block-sparse convolution, whose time falls with the number of kept blocks.
//
// Vectors run along positions: sparse/taps.py explains those, and phases. A task takes a run of blocks of positions.
// It packs a block's input as [channel, slot], with the slots of each phase in turn. Then each block of the weight
// costs one row of that times BLOCK_OC values.
//
// Buffers  phases       int[phase_count, 3]: the origin's row and column, and the slots beyond the block's own
//          row_offsets  int[K rounded up to a power of two]: where reduction step k starts in the packed input
// Scratch  zeros, the starts of the bands, sums [TILE, VECTORS, LANES], packed [inputs, pitch]
//          widened      with HAS_CODES, the float values of all bands if `holds_weight`, or else of one
// Defines  BLOCK_OC     output channels in a block
//          LANES        pixels in a vector
//          VECTORS      vectors in registers for each of up to 4 channels
//          FETCH_AHEAD  whether to prefetch pixels, which pays when few blocks are kept for each
//          LONG_SUM     whether to sum a band in chains of CHAIN blocks

#if 8 % BLOCK_OC || (LANES != 8 && LANES != 16) || VECTORS > 8
#error "BLOCK_OC divides 8, LANES is 8 or 16, and VECTORS is at most 8"
#endif

#define HEIGHT MIN(BLOCK_OC, 4)  // blocks of 8 are walked twice
#if LANES == 16
typedef float16 pixels;
#define PIXELS_AT AT16
#else
typedef float8 pixels;
#define PIXELS_AT AT8
#endif

// Four of the eight values at x: the first or the last.
INLINE float4 read_half(global const io* x, const int which) {
#if IO_TYPE == 0
  return AT4(x + 4 * which);
#else
  return which ? read8(x).hi : read8(x).lo;
#endif
}

OUT_OF_LINE void pack_phase(const Sizes* s, global const io* x, global const io* zeros, Position at, int dy, int dx,
                            int slots, global float* packed) {
  const int channels = s->group_inputs;
  const size_t pitch = s->pitch;
  for (int slot = 0; slot < slots; slot += 8) {
    global const io* from[8];
    for (int i = 0; i < 8; i++, advance(s, &at)) {
      const long offset = input_offset(s, &at, dy, dx);
      from[i] = offset >= 0 ? x + offset : zeros;
    }
    global float* to = packed + slot;
    int c = 0;
    NO_UNROLL for (; c + 8 <= channels; c += 8)
      UNROLL for (int which = 0; which < 2; which++) {
        float8 v[4];
        UNROLL for (int i = 0; i < 4; i++)
          v[i] = (float8)(read_half(from[i] + c, which), read_half(from[i + 4] + c, which));
        transpose_halves(v);
        UNROLL for (int i = 0; i < 4; i++, to += pitch) AT8(to) = v[i];
      }
    NO_UNROLL for (; c < channels; c++, to += pitch) UNROLL for (int i = 0; i < 8; i++) to[i] = read1(from[i] + c);
  }
}

typedef struct {
  global const float* values;
  global const uint* steps;
  global const int* starts;
  global const uint* row_offsets;
  uint step_mask;
  // The next positions' input and output are fetched a little with each block, behind the arithmetic.
  global const char *next_input, *next_output;
  int input_step, output_step;
#if HAS_CODES
  global const char* codes;
  global const float *all_scales, *scale;  // the second is the current tile's
  int kept, holds_weight;
#endif
} Blocks;

#if HAS_CODES
typedef char8 loose_char8 __attribute__((aligned(1)));

// Writes a band's values as floats, and up to 15 more after them. Only `count` scales exist at `scale`.
INLINE void widen_band(const Blocks* w, int band, global const float* scale, int count, global float* to) {
  float8 scales;
  UNROLL for (int i = 0; i < 8; i++) scales[i] = scale[MIN(i % BLOCK_OC, count - 1)];
  global const char *from = w->codes + (size_t)w->starts[band] * BLOCK_OC,
                    *end = w->codes + (size_t)w->starts[band + 1] * BLOCK_OC;
  if (w->codes + (size_t)w->kept * BLOCK_OC - end < 16) {
    NO_UNROLL for (int i = 0; i < end - from; i++) to[i] = from[i] * scale[MIN(i % BLOCK_OC, count - 1)];
    return;
  }
  NO_UNROLL for (; from < end; from += 16, to += 16)
    UNROLL for (int i = 0; i < 16; i += 8)
      AT8(to + i) = CONVERT(CONVERT(*(global const loose_char8*)(from + i), int8), float8) * scales;
}
#endif

// The sums of `channels` channels from the first of `band` on.
INLINE void walk_bands(Blocks* w, int band, int channels, global const float* packed, global float* sums,
                       const int vectors) {
  global const uint* row_offsets = w->row_offsets;
  const uint step_mask = w->step_mask;
  const size_t input_step = w->input_step, output_step = w->output_step;
  global const char *next_input = w->next_input, *next_output = w->next_output;
  NO_UNROLL for (uint channel = 0; channel < channels; channel += HEIGHT, sums += HEIGHT * VECTORS * LANES) {
    const int first = w->starts[band + channel / BLOCK_OC], stop = w->starts[band + channel / BLOCK_OC + 1];
    global const float* values = w->values + (size_t)first * BLOCK_OC + channel % BLOCK_OC;
#if HAS_CODES
    if (!w->holds_weight) {
      values = w->values + channel % BLOCK_OC;
      if (channel % BLOCK_OC == 0)
        widen_band(w, band + channel / BLOCK_OC, w->scale + channel, channels - channel, (global float*)w->values);
    }
#endif
    int block = first;
    NO_UNROLL do {
      const int chain_end = LONG_SUM ? MIN(stop, block + CHAIN) : stop;
      pixels sum[HEIGHT][VECTORS];
      UNROLL for (int o = 0; o < HEIGHT; o++) UNROLL for (int v = 0; v < vectors; v++) sum[o][v] = 0;
      NO_UNROLL for (global const uint *step = w->steps + block, *end = w->steps + chain_end; step != end; step++) {
        // The mask keeps a map that tree_map has mangled from reading outside the scratch.
        global const float* row = packed + row_offsets[*step & step_mask];
        UNROLL for (int o = 0; o < HEIGHT; o++)
          UNROLL for (int v = 0; v < vectors; v++) sum[o][v] += PIXELS_AT(row + v * LANES) * values[o];
        values += BLOCK_OC;
        if (FETCH_AHEAD) {
          PREFETCH(next_input += input_step);
          PREFETCH(next_output += output_step);
        }
      }
      if (block != first)
        UNROLL for (int o = 0; o < HEIGHT; o++)
          UNROLL for (int v = 0; v < vectors; v++) sum[o][v] += PIXELS_AT(sums + (o * VECTORS + v) * LANES);
      UNROLL for (int o = 0; o < HEIGHT; o++)
        UNROLL for (int v = 0; v < vectors; v++) PIXELS_AT(sums + (o * VECTORS + v) * LANES) = sum[o][v];
      block = chain_end;
    } while (block < stop);
  }
  w->next_input = next_input, w->next_output = next_output;
}

OUT_OF_LINE void multiply_bands(Blocks* w, int band, int channels, global const float* packed,
                                global float* sums, int vectors) {
#define WITH(n) if (n <= VECTORS && vectors == n) walk_bands(w, band, channels, packed, sums, MIN(n, VECTORS));
  WITH(1) WITH(2) WITH(3) WITH(4) WITH(5) WITH(6) WITH(7) WITH(8)
}

// Turns the sums back into pixels. `offsets` has each position's place in y, or -1 for a spare one.
INLINE void finish(global const float* sums, float16 bias, const long* offsets, int positions,
                   int channel, const int channels, const Epilogue e, global io* y) {
  NO_UNROLL for (int p = 0; p < positions; p += 4, sums += 4) {
    float16 tiles[4];
    transpose_sums(sums, VECTORS * LANES, tiles);
    UNROLL for (int i = 0; i < 4; i++)
      if (offsets[p + i] >= 0)
        emit_tile(e, y, offsets[p + i] + channel, channel, tiles[i] + bias, 0, channels);
  }
}

OUT_OF_LINE void multiply_positions(const Sizes* s, Blocks* w, Position at, int vectors, int group, int part,
                                    global const float* packed, global float* sums, global const float* bias,
                                    const Epilogue* e, global io* y) {
  const int passes = (vectors + VECTORS - 1) / VECTORS, group_tiles = (s->group_outputs + TILE - 1) / TILE;
  const int first_tile = share(part, s->tile_parts, group_tiles);
  const int stop_tile = share(part + 1, s->tile_parts, group_tiles);
  for (int pass = 0, count; pass < passes; pass++, vectors -= count, packed += count * LANES) {
    count = vectors / (passes - pass);
    long offsets[VECTORS * LANES];
    for (int p = 0; p < count * LANES; p++, advance(s, &at)) offsets[p] = output_offset(s, &at);
    for (int tile = first_tile; tile < stop_tile; tile++) {
      const int channel = group * s->group_outputs + tile * TILE, channels = MIN(TILE, s->group_outputs - tile * TILE);
#if HAS_CODES
      w->scale = w->all_scales + channel;
#endif
      multiply_bands(w, group * s->group_bands + tile * (TILE / BLOCK_OC), channels, packed, sums, count);
      if (channels == TILE) {
        finish(sums, AT16(bias + channel), offsets, count * LANES, channel, TILE, *e, y);
      } else {
        float lanes[TILE];
        for (int lane = 0; lane < TILE; lane++) lanes[lane] = bias[channel + MIN(lane, channels - 1)];
        finish(sums, *(loose_float16*)lanes, offsets, count * LANES, channel, channels, *e, y);
      }
    }
  }
}

kernel void sparse(PARAMETERS) {
  START_WORKER;
  const Epilogue e = NEW_EPILOGUE;
  global float *zeros = SCRATCH(zeros), *sums = SCRATCH(sums), *packed = SCRATCH(packed);
  global int* starts = (global int*)SCRATCH(starts);
  for (int i = 0; i < s.zero_floats; i += TILE) AT16(zeros + i) = 0;
  find_starts(&s, nnz_map, starts);
  Blocks w = {0, data_offset_map, starts, row_offsets, s.step_mask, 0, 0, s.input_step, s.output_step};
#if HAS_CODES
  w.values = SCRATCH(widened), w.codes = values, w.all_scales = scale, w.kept = s.kept, w.holds_weight = s.holds_weight;
  for (int group = 0, band = 0; s.holds_weight && group < s.groups; group++)
    for (int channel = 0; channel < s.group_outputs; channel += BLOCK_OC, band++)
      widen_band(&w, band, scale + group * s.group_outputs + channel, s.group_outputs - channel,
                 SCRATCH(widened) + starts[band] * BLOCK_OC);
#else
  w.values = values;
#endif

  for (int task, ready = -1; draw_task(queue, &s, &task);) {
    const int part = task % s.tile_parts, group = task / s.tile_parts % s.groups, run = task / s.tile_parts / s.groups;
    const int stop_block = share(run + 1, s.runs, s.position_blocks);
    for (int block = share(run, s.runs, s.position_blocks); block < stop_block; block++) {
      const int first = share(block, s.position_blocks, s.vectors);
      const int stop = share(block + 1, s.position_blocks, s.vectors);
      // The block after a run is probably another worker's, who would have to take its lines back.
      const int ahead = block + 1 < stop_block ? stop : first;
      const Position at = POSITION_AT(s, first * LANES), next = POSITION_AT(s, ahead * LANES);
      if (ready != block * s.groups + group)
        for (int phase = 0, slot = 0; phase < s.phase_count; slot += s.block_slots + phases[3 * phase++ + 2])
          pack_phase(&s, x + group * s.group_inputs, (global const io*)zeros, at, phases[3 * phase],
                     phases[3 * phase + 1], (stop - first) * LANES + phases[3 * phase + 2], packed + slot);
      ready = block * s.groups + group;
      const int lowest_row = next.y * s.stride_h + (s.kernel_h - 1) * s.dilation_h - s.pad_top;
      const long input_pixel = ((long)next.image * s.in_h + lowest_row) * s.in_w + next.x * s.stride_w;
      const long output_pixel = ((long)next.image * s.out_h + next.y) * s.out_w + next.x;
      w.next_input = (global const char*)(x + input_pixel * s.in_channels);
      w.next_output = (global const char*)(y + output_pixel * s.out_channels);
      multiply_positions(&s, &w, at, stop - first, group, part, packed, sums, bias, &e, y);
    }
  }
}
