"""Which products stay with XLA when JAX is on CUDA.

There a model's own products run on tensor cores, in 16 bits or TF32. An op is exact in float32, and cannot.
With enough rows, it is faster to unpack the weight and run the equation as it was written.
"""

import math

import jax
import jax.numpy as jnp

from mnnjax._graph.axes import is_symbolic
from mnnjax._graph.uses import Use
from mnnjax._ops.convolution.call import Kernels
from mnnjax._ops.resource import Resource
from mnnjax._ops.weight_format import format_of

_LEAST_WORK = 1 << 28  # multiply-adds; below it, launches and the fused epilogue count for more
_EVEN_DENSITY = 0.25  # at which the sparse kernels take as long as the dense ones
_LEAST_DENSITY = 0.04  # they win below it at any size
_FEWEST_INPUTS = 16  # and with fewer input channels, which leave tensor cores mostly idle
_FEWEST_ROWS = 64  # that repay unpacking
_FEWEST_ROWS_AGAINST_CODES = 512  # where the op's kernels use tensor cores too, on the exact codes


def stays_with_xla(use: Use, resource: Resource, kernels: Kernels) -> bool:
    if jax.default_backend() != "gpu" or kernels.backend != "auto" or use.kind not in ("linear", "conv"):
        return False
    weight_format, spec = format_of(resource), use.spec
    is_coded, density = weight_format.is_table, weight_format.density(resource)
    if is_symbolic(*use.y_axes.shape) or (is_coded and kernels.compute_dtype is not None):
        return False
    if density < (_EVEN_DENSITY if spec.group_inputs < _FEWEST_INPUTS else _LEAST_DENSITY):
        return False
    is_short = jnp.dtype(use.dtype).itemsize == 2
    # Sparse rows count for less, as they cost the kernels less.
    rows = math.prod(use.y_axes.shape) // spec.out_channels * min(1, density / _EVEN_DENSITY)
    fewest = _FEWEST_ROWS_AGAINST_CODES if is_coded and is_short and spec.is_pointwise else _FEWEST_ROWS
    return rows >= fewest and rows * spec.depth * spec.out_channels >= _LEAST_WORK
