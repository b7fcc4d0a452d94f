// Turns quantized weights into floats: all of a matrix, or the rows of a table that ids name.

// Writes float[inputs, quads * 4]. An item takes four channels of one input.
kernel void dequantize(WEIGHT_PARAMETERS, global float4* restrict matrix, int quads) {
  const size_t item = get_global_id(0), input = item / quads;
  if (input < inputs) matrix[item] = weight4(WEIGHT, input, (item - input * quads) * 4);
}

// y[row, i] = w[ids[row], i]. As in jnp.take, a negative id wraps once, and the rest give NaN.
// An item takes one element.
kernel void gather(global const int* restrict ids, WEIGHT_PARAMETERS, global io* restrict y, int rows, int channels) {
  const size_t item = get_global_id(0), row = item / inputs;
  if (row >= rows) return;
  const uint id = ids[row] < 0 ? ids[row] + channels : ids[row];
  store1(y + item, id < channels ? lane_of(weight4(WEIGHT, item - row * inputs, id & ~3), id & 3) : NAN);
}
