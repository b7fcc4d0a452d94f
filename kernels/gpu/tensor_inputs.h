// How the tensor-core kernels read their input. tensor.cl explains the defines.

#if (STEPS != 1 && STEPS != 2 && STEPS != 4) || (WARPGROUPS && (ROW_TILES != 8 || WARPS % 4))
#error "STEPS is 1, 2 or 4. WARPGROUPS needs 8 ROW_TILES and a multiple of 4 WARPS"
#endif

#define BFLOAT (OPERAND_TYPE == 2)
// What one step of a code counts for. With this, no sum of a unit's products exceeds its largest input.
#define CODE_STEP (BFLOAT ? 0x1p-16f : 1.0f)
#define ROWS (ROW_TILES * 8)
#define UNIT (STEPS * 32)

// Eight inputs as they lie in memory, rounded to 16 bits if they are float32.
INLINE uint4 load_eight(global const io* p) {
#if IO_TYPE == 0 || (IO_TYPE == 2 && !BFLOAT)
  uint4 bits;
  vstore_half8_rte((float8)(load4(p), load4(p + 4)), 0, (half*)&bits);
  return bits;
#else
  return load_now((global const uint4*)p);
#endif
}

INLINE uint4 in_pair_order(uint4 eight) { return (uint4)(zip_halves(eight.x, eight.z), zip_halves(eight.y, eight.w)); }
