// Prepares float32 inputs for the warpgroups, which read them from local memory as they are. An item takes four.
kernel void round_to_tf32(PARAMETERS) {
  if (get_global_id(0) < quads) rounded[get_global_id(0)] = to_tf32(x[get_global_id(0)]);
}
