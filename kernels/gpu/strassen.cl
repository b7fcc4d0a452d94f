// The sums of Strassen's recursion, a level to a launch. Between the last split and the first merge,
// product.cl multiplies all pairs of matrices as one batch.
//
// A split turns each matrix into seven sums of its quadrants; a merge turns seven into one. The outermost
// level reads the convolution's operands, with zeros past their edges, and writes its output.
//
// Buffers  sevens float[matrices, 7, quadrant_rows, quads * 4]; signs int[7, 4], as in the reference
// Grid     an item for four columns of one row of a quadrant

#define FIND_PLACE                                                       \
  const size_t area = (size_t)quadrant_rows * quads;                     \
  const size_t matrix = get_global_id(0) / area;                         \
  const size_t within = get_global_id(0) - matrix * area;                \
  if (matrix >= matrices) return;                                        \
  const int quadrant_row = within / quads, quad = within % quads;        \
  sevens += matrix * 7 * area + within

// The item's place in quadrant q of the whole matrix.
#define ROW(q) (quadrant_row + (q) / 2 * quadrant_rows)
#define QUAD(q) (quad + (q) % 2 * quads)
#define WHOLE(q) whole[matrix * 4 * area + (size_t)ROW(q) * 2 * quads + QUAD(q)]

// Terms with sign 0 are skipped, since 0 * infinity would be NaN.
INLINE void write_sums(global float4* sevens, size_t area, constant int* signs, const float4* quadrants) {
  for (int p = 0; p < 7; p++) {
    float4 sum = 0;
    UNROLL for (int q = 0; q < 4; q++)
      if (signs[p * 4 + q]) sum += (float)signs[p * 4 + q] * quadrants[q];
    sevens[p * area] = sum;
  }
}

INLINE void read_sums(global const float4* sevens, size_t area, constant int* signs, float4* quadrants) {
  UNROLL for (int q = 0; q < 4; q++) quadrants[q] = 0;
  UNROLL for (int p = 0; p < 7; p++) {
    const float4 term = sevens[p * area];
    UNROLL for (int q = 0; q < 4; q++)
      if (signs[p * 4 + q]) quadrants[q] += (float)signs[p * 4 + q] * term;
  }
}

#ifdef KERNEL_split_input
kernel void split_input(PARAMETERS) {
  FIND_PLACE;
  float4 quadrants[4];
  UNROLL for (int q = 0; q < 4; q++) {
    uint image = ROW(q);
    const int column = peel(&image, out_width) * stride_x - pad_x, row = peel(&image, out_height) * stride_y - pad_y;
    const int left = in_channels - QUAD(q) * 4;
    quadrants[q] = 0;
    if (ROW(q) >= rows || left <= 0 || !IS_INSIDE(row, column)) continue;
    global const io* p = x + (size_t)((image * height + row) * width + column) * in_channels + QUAD(q) * 4;
    quadrants[q] = in_channels % 4 == 0 ? load4(p)
                                        : (float4)(load1(p), left > 1 ? load1(p + 1) : 0, left > 2 ? load1(p + 2) : 0,
                                                   left > 3 ? load1(p + 3) : 0);
  }
  write_sums(sevens, area, signs, quadrants);
}
#endif

#ifdef KERNEL_split_weight
kernel void split_weight(PARAMETERS) {
  FIND_PLACE;
  float4 quadrants[4];
  UNROLL for (int q = 0; q < 4; q++) {
    const int channel = QUAD(q) * 4;
    quadrants[q] = 0;
    if (ROW(q) < depth && channel < channels)
      quadrants[q] = select((float4)0, weight4(WEIGHT, ROW(q), channel), channel + (int4)(0, 1, 2, 3) < channels);
  }
  write_sums(sevens, area, signs, quadrants);
}
#endif

#ifdef KERNEL_split
kernel void split(PARAMETERS) {
  FIND_PLACE;
  const float4 quadrants[4] = {WHOLE(0), WHOLE(1), WHOLE(2), WHOLE(3)};
  write_sums(sevens, area, signs, quadrants);
}
#endif

#ifdef KERNEL_merge
kernel void merge(PARAMETERS) {
  FIND_PLACE;
  float4 quadrants[4];
  read_sums(sevens, area, signs, quadrants);
  UNROLL for (int q = 0; q < 4; q++) WHOLE(q) = quadrants[q];
}
#endif

#ifdef KERNEL_merge_output
kernel void merge_output(PARAMETERS) {
  FIND_PLACE;
  float4 quadrants[4];
  read_sums(sevens, area, signs, quadrants);
  UNROLL for (int q = 0; q < 4; q++)
    if (ROW(q) < rows) emit4(OUTPUT, 0, ROW(q), QUAD(q) * 4, 0, channels, quadrants[q]);
}
#endif
