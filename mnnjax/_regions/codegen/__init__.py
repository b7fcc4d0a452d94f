"""Turns a region into a plan of launches, and writes the kernels that run between its ops.

Every value is a formula for one of its elements, and stays one until something needs it in memory. Take a
norm of `x`, which an op has just written, with 4 rows of 512:

    y = x * rsqrt(mean(x * x, axis=1, keepdims=True) + 1e-6) * gain

1. `elementwise.py` makes `x * x` the formula `x[at] * x[at]`. Nothing is launched.
2. `reductions.py` makes the sum a `Reduction` with 4 totals of 512 terms. It does not run yet, but is
   *pending* in every formula that uses it.
3. The division, the `rsqrt` and the broadcast of `moves.py` only lengthen the formula. `rows.py` sees that
   each row of their results uses its own total alone. Had `y` been transposed, it would be stored first.
4. The next op reads `y`, so `planner.py` asks for it in memory, and `kernels.py` writes one kernel:

       lane = get_global_id(0) % 128, row = get_global_id(0) / 128
       for (step = lane; step < 512; step += 128) total += x[row, step] * x[row, step]
       total = the sum of the 128 lanes' totals, through local memory
       for (step = lane; step < 512; step += 128)
         y[row, step] = x[row, step] * rsqrt(total / 512 + 1e-6) * gain[step]

5. `op_launches.py` adds that op's own launches, and `slots.py` lets `y` share memory with any value whose
   life does not overlap its own.

A new primitive is a row in the tables of `elementwise.py`, `moves.py` or `reductions.py`.
"""
