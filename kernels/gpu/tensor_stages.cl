// Lays out the input for tensor_gemm. A stage is one unit of ROWS rows as the warps read it, then those rows' sums.
//
// Writes uint4[row blocks, units, STAGE]. Rows past the last repeat it. An item takes one unit of one row.
kernel void tensor_stages(PARAMETERS) {
  const size_t stage = get_global_id(0) / ROWS, units = inputs / UNIT;
  const int row = get_global_id(0) % ROWS, row_block = stage / units;
  if (row_block >= CEIL_DIV(rows, ROWS)) return;
  x += (size_t)min(row_block * ROWS + row, rows - 1) * inputs + (stage - row_block * units) * UNIT;
  stages += stage * STAGE;
  uint4 eights[STEPS * 4];
  UNROLL for (int i = 0; i < STEPS * 4; i++) eights[i] = load_eight(x + i * 8);
  float4 sum = 0;
  UNROLL for (int i = 0; i < STEPS * 4; i++) {
#if WARPGROUPS  // they read matrices of eight rows by the same pair of all four items
    const uint4 a = in_pair_order(eights[i & ~3]), b = in_pair_order(eights[i & ~3 | 1]);
    const uint4 c = in_pair_order(eights[i & ~3 | 2]), d = in_pair_order(eights[i | 3]);
    stages[i * ROWS + row] = i % 4 == 0   ? (uint4)(a.x, b.x, c.x, d.x)
                             : i % 4 == 1 ? (uint4)(a.y, b.y, c.y, d.y)
                             : i % 4 == 2 ? (uint4)(a.z, b.z, c.z, d.z)
                                          : (uint4)(a.w, b.w, c.w, d.w);
#else
    stages[(i / 4 * ROWS + row) * 4 + i % 4] = in_pair_order(eights[i]);
#endif
    sum += BFLOAT ? as_float4(eights[i] << 16) * CODE_STEP + as_float4(eights[i] & 0xFFFF0000) * CODE_STEP
                  : from_halves(eights[i].xy) + from_halves(eights[i].zw);
  }
  ((global float*)(stages + STEPS * ROWS * 4))[row] = sum.x + sum.y + sum.z + sum.w;
}
