"""Restates codes that index integer levels as the 8-bit codes that they equal."""

from typing import Any

import jax
import numpy as np

from mnnjax._ops.quant.grid import Grid, QuantRows
from mnnjax._ops.quant.levels import are_integers, as_byte_codes
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.rearrange import stack, unstack
from mnnjax._ops.resource import is_resource


def _in_bytes(resource: Any) -> Any:
    if not isinstance(resource, QuantResource) or not (resource.levels and are_integers(resource.levels)):
        return resource
    if resource.stack_shape:
        return stack([_in_bytes(layer) for layer in unstack(resource)])
    arrays = resource._all_arrays()
    codes, scale, offset, coefficient = (arrays[name] for name in QuantRows._fields)
    if (coefficient != 1).any():  # It only served to hold the scales in 16 bits.
        scale, coefficient = scale.astype(np.float32) * coefficient[:, None], np.ones_like(coefficient)
    rows = QuantRows(as_byte_codes(codes, resource.levels), scale, offset, coefficient)
    grid = Grid(8, resource.block_size, True, scale.dtype)
    widened = QuantResource._from_rows(resource.spec, grid, [rows], arrays.get("bias"))
    return widened._with_rounding(resource.input_rounding, resource.byte_grids)


def without_levels(tree: Any) -> Any:
    """Holds the weights that have "iq4" or "fp4" levels as 8-bit codes of the very same values.

    That doubles their codes' bytes, and opens to them the kernels for evenly spaced codes.

    Example:
        >>> from mnnjax import pack_quant
        >>> without_levels(pack_quant(np.ones((64, 4), np.float32), bits=4, levels="iq4")).bits
        8
    """
    return jax.tree.map(_in_bytes, tree, is_leaf=is_resource)
