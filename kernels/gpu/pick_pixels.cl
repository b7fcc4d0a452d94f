// Applies the stride and padding of a 1x1 convolution, so that what is left is a plain product.
//
// Buffers  picked io[rows, in_channels]
// Grid     an item for each element

kernel void pick_pixels(PARAMETERS) {
  const size_t item = get_global_id(0), pixel = item / in_channels;
  if (pixel >= rows) return;
  uint image = pixel;
  const int column = peel(&image, out_width) * stride_x - pad_x, row = peel(&image, out_height) * stride_y - pad_y;
  const size_t from = (size_t)(uint)((image * height + row) * width + column) * in_channels;
  picked[item] = IS_INSIDE(row, column) ? x[from + (item - pixel * in_channels)] : 0;
}
