// Turns a quantized matrix into float[inputs, quads * 4]. An item takes four channels of one input.
kernel void dequantize(PARAMETERS) {
  const size_t item = get_global_id(0), input = item / quads;
  if (input < inputs) matrix[item] = weight4(WEIGHT, input, (item - input * quads) * 4);
}
