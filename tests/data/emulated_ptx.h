// ptx.h in portable C, for Oclgrind. Warps exchange their operands through local memory, with barriers,
// so all warps of a group must make the same calls.

INLINE float half_of(uint pair, int which) {
  const ushort bits = pair >> 16 * which;
  return OPERAND_TYPE == 2 ? as_float((uint)bits << 16) : vload_half(0, (const half*)&bits);
}

INLINE uint pair_fma(uint a, uint b, uint c) {
  uint pair = 0;
  for (int i = 0; i < 2; i++) {
    const float value = half_of(a, i) * half_of(b, i) + half_of(c, i);
    ushort bits = as_uint(value) >> 16;
    if (OPERAND_TYPE != 2) vstore_half(value, 0, (half*)&bits);
    pair |= (uint)bits << 16 * i;
  }
  return pair;
}

INLINE uint to_pair(float low, float high) {
  uint pair = 0;
  for (int i = 0; i < 2; i++) {
    const float value = i ? high : low;
    ushort bits = isnan(value) ? 0x7FFF : (as_uint(value) + 0x7FFF + (as_uint(value) >> 16 & 1)) >> 16;
    if (OPERAND_TYPE != 2) vstore_half_rte(value, 0, (half*)&bits);
    pair |= (uint)bits << 16 * i;
  }
  return pair;
}

INLINE uint float16_bits(float value) {
  ushort bits;
  vstore_half_rte(value, 0, (half*)&bits);
  return bits;
}

INLINE uint mask_and_set(uint a, uint mask, uint bits) { return a & mask | bits; }
INLINE uint rotated_left(uint bits, uint count) { return rotate(bits, count); }
INLINE uint pick_bytes(uint a, uint b, uint choice) {
  return as_uint(shuffle(as_uchar8((uint2)(a, b)), convert_uchar4((uint4)(choice) >> (uint4)(0, 4, 8, 12) & 7)));
}
INLINE uint2 dots_of_bytes(uint factors, uint bytes, uint base) {
  const uint4 each = convert_uint4(as_uchar4(bytes));
  return base + (factors & 0xFFFF) * each.even + (factors >> 16) * each.odd;
}
INLINE uint4 load_now(global const uint4* from) { return *from; }
INLINE uint4 load_written(global const uint4* from) { return *from; }
INLINE void touch(local uint* unread, global const void* at) { *unread = *(global const uint*)at; }
INLINE void prefetch_to_l2(global const void* at) {}
INLINE uint warp_uniform(uint value) { return value; }
INLINE void compute_now(float4 value) {}
INLINE void start_copy(local uint4* to, global const uint4* from) { *to = *from; }
INLINE void await_copies(void) {}
INLINE void end_copy_group(void) {}
#define await_warp() barrier(CLK_LOCAL_MEM_FENCE)
#define await_copy_groups(pending) await_warp()

INLINE float4 floats_of(uint low, uint high) {
  if (OPERAND_TYPE == 0) return as_float4((uint4)(low, high, 0, 0) & 0xFFFFE000);
  return (float4)(half_of(low, 0), half_of(low, 1), half_of(high, 0), half_of(high, 1));
}

// An item gives four steps of two rows of a and of one column of b, and gets two rows by two columns.
__attribute__((noinline)) float4 exchanged_mma(local float4* exchange, uint4 a, uint2 b, float4 c) {
  const int item = get_local_id(0), warp = item & ~31;
  exchange[item * 3] = floats_of(a.x, a.z);
  exchange[item * 3 + 1] = floats_of(a.y, a.w);
  exchange[item * 3 + 2] = floats_of(b.x, b.y);
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int part = 0; part < 4; part++) {
    local float4 *rows = exchange + ((item & ~3) + part) * 3, *columns = exchange + (warp + item % 4 * 8 + part) * 3 + 2;
    c += (float4)(dot(rows[0], columns[0]), dot(rows[0], columns[12]), dot(rows[1], columns[0]), dot(rows[1], columns[12]));
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return c;
}

INLINE int dot_of_bytes(uint2 unsigned_bytes, uint2 signed_bytes) {
  const int8 products = convert_int8(as_uchar8(unsigned_bytes)) * convert_int8(as_char8(signed_bytes));
  const int4 halves = products.lo + products.hi;
  return halves.x + halves.y + halves.z + halves.w;
}

__attribute__((noinline)) int4 exchanged_mma_bytes(local float4* exchange, uint4 a, uint2 b, int4 c) {
  const int item = get_local_id(0), warp = item & ~31;
  local uint4* words = (local uint4*)exchange;
  words[item * 2] = a, words[item * 2 + 1] = b.xyxy;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int part = 0; part < 4; part++) {
    const uint4 rows = words[((item & ~3) + part) * 2];
    const uint2 even = words[(warp + item % 4 * 8 + part) * 2 + 1].xy, odd = words[(warp + item % 4 * 8 + 4 + part) * 2 + 1].xy;
    c += (int4)(dot_of_bytes(rows.xz, even), dot_of_bytes(rows.xz, odd), dot_of_bytes(rows.yw, even), dot_of_bytes(rows.yw, odd));
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  return c;
}

__attribute__((noinline)) float exchanged(local float4* exchange, float value, int flipped) {
  exchange[get_local_id(0)] = value;
  barrier(CLK_LOCAL_MEM_FENCE);
  value = exchange[get_local_id(0) ^ flipped].x;
  barrier(CLK_LOCAL_MEM_FENCE);
  return value;
}

#define of_lane(value, flipped) exchanged(exchange, value, flipped)
#define mma_bytes(a, b, c) exchanged_mma_bytes(exchange, a, b, c)
#define IS_IDLE_WARP(condition) false
#define LOCAL_MEMORY(name, units) local uint4 name[units]
#define EXCHANGE_PARAMETER local float4* exchange,
#define EXCHANGE_ARGUMENT exchange,
#define EXCHANGE(items) local float4 exchange[(items) * 3];
// No items are set aside for filling, and the first 128 do so before all else. So the ring must hold every k-tile.
#define RING(name, stage_bytes) local uint4 name[STAGES * (stage_bytes) / 16]
// They go on to multiply, so they point only their own copies of the arguments at a later weight.
#define FOR_EACH_POINTER(f) f(codes) f(scale) f(offset) f(coefficient) f(bias)
#define KEEP_POINTER(name) __typeof__(name + 0) kept_##name = name;
#define SHADOW_POINTER(name) __typeof__(kept_##name) name = kept_##name;
#define AS_FILLERS(work)                                                 \
  FOR_EACH_POINTER(KEEP_POINTER)                                         \
  if (get_local_id(0) < 128) { FOR_EACH_POINTER(SHADOW_POINTER) work; } \
  barrier(CLK_LOCAL_MEM_FENCE)
#define mark_full_once_copied(slot)
#define await_full(slot, lap)
#define mark_empty(slot)
#define await_empty(slot)
#define await_slices() barrier(CLK_LOCAL_MEM_FENCE)
#define await_earlier_wide_products()
#define await_wide_products(sums)
#define hand_over(a, count)
#define start_wide_product(sums, a, b, step)                                                              \
  for (int tile = 0; tile < ROWS / 8; tile++) {                                                           \
    local const uint* row = (local const uint*)(b + (tile * 8 + lane / 4) * 8) + lane % 4;                \
    const uint2 inputs = (uint2)(row[(2 * (step) ^ lane / 4) * 4], row[(2 * (step) + 1 ^ lane / 4) * 4]); \
    vstore4(mma(a, inputs, vload4(tile, sums)), tile, sums);                                              \
  }
#define mma(a, b, c) exchanged_mma(exchange, a, b, c)
#define await_products(d)
#define start_products(d, a, b, adds)                                                            \
  for (int n = 0; n < 32; n++) {                                                                 \
    const int part = n / 16, i = n / 8 % 2, tile = n % 8;                                        \
    local const uint* pairs = (local const uint*)(b + part * 128 + tile * 8) + lane;             \
    d[i][tile] = mma(a[i][part], (uint2)(pairs[0], pairs[256]), adds || part ? d[i][tile] : 0);  \
  }
