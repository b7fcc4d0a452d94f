// y[row, i] = w[ids[row], i]. As in jnp.take, a negative id wraps once, and the rest give NaN.
// An item takes one element.
kernel void gather(PARAMETERS) {
  const size_t item = get_global_id(0), row = item / inputs;
  if (row >= rows) return;
  const uint id = ids[row] < 0 ? ids[row] + channels : ids[row];
  store1(y + item, id < channels ? lane_of(weight4(WEIGHT, item - row * inputs, id & ~3), id & 3) : NAN);
}
