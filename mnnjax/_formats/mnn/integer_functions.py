"""MNN's operators on int8 tensors. Each works on *counts*: float32 codes, less their zero point.

Counts lie on a grid whose step is 1, so `accelerate` can hold them in bytes.
"""

from typing import Any

import numpy as np

from mnnjax._formats.graph import arithmetic
from mnnjax._formats.graph.grids import OnGrid, on_grid
from mnnjax._formats.graph.values import pixelwise
from mnnjax._formats.mnn import functions
from mnnjax._formats.mnn.schema import NHWC, Record
from mnnjax._formats.mnn.tensor_grids import FLOAT, HIGHEST, LOWEST, TensorGrid
from mnnjax._formats.mnn.weights import counts_in_codes

_CODE = np.dtype("i1")


def _counts(codes: Any, zero: int) -> Any:
    """Gives the counts from a zero point. They are at hand if the operator before counted from the same."""
    if codes.dtype != _CODE:
        raise ValueError(f"it takes int8, but its input is {codes.dtype}")
    grid, own_zero = TensorGrid(1, zero).code_grid, 0
    if isinstance(codes, OnGrid):
        if codes.grid.is_same(grid):
            return codes.floats
        codes, own_zero = codes.floats, int(codes.grid.zero)
    return on_grid(pixelwise(lambda x: x.astype(np.float32) + (own_zero - zero))(codes), grid).floats


def _scaled(x: Any, layout: int, grid: Record, offsets: np.ndarray | None = None) -> Any:
    """Computes (x + offsets) * scales, with one of each for the tensor or for each channel."""
    channels = x.shape[-1 if layout == NHWC else 1]
    if offsets is not None and offsets.any():
        x = functions.scale(x, None, offsets[:channels], layout=layout)
    return functions.scale(x, grid["tensorScale"].read()[:channels], None, layout=layout)


def _zero_points(grid: Record) -> tuple[int, np.ndarray]:
    """A zero point may have a fraction, or differ by channel. Gives a code near the first, and the rests."""
    zeros = np.array(grid.numbers("floatzeros") or [grid["zeroPoint"]], np.float32)
    code = int(zeros[0].clip(LOWEST, HIGHEST))
    return code, zeros - np.float32(code)


def to_int8(x: Any, *, layout: int, parameter: Record) -> OnGrid:
    (zero, rests), counts = _zero_points(parameter), _scaled(x, layout, parameter)
    counts = pixelwise(arithmetic.scaled)(counts, None, rests[0] or None)
    return TensorGrid(1, zero, parameter["clampMin"], parameter["clampMax"]).round(counts, _CODE)


def from_int8(x: Any, *, layout: int, parameter: Record) -> Any:
    zero, rests = _zero_points(parameter)
    return _scaled(_counts(x, zero), layout, parameter, -rests)


def add(a: Any, b: Any, *, layout: int, parameter: Record) -> OnGrid:
    a, b = (_scaled(_counts(x, 0), layout, parameter[f"inputQuan{at}"]) for at, x in enumerate((a, b)))
    total = _scaled(pixelwise(arithmetic.scaled)(a, None, b), layout, parameter["outputQuan"])
    return TensorGrid(1, 0, low=-HIGHEST).round(total, _CODE)


def conv(
    x: Any, weight: Any, bias: Any, *, layout: int, groups: int, options: dict[str, Any], parameter: Record
) -> Any:
    grid, quan = parameter["symmetricQuan"] or Record("QuantizedFloatParam"), parameter["quanParameter"]
    x_step = None if counts_in_codes(parameter) else np.float32(quan["scaleIn"])
    x, bare = _counts(x, grid["zeroPoint"]), options | {"activation": None}
    y = functions.conv(x, weight, layout=layout, groups=groups, options=bare)
    y = functions.activated(functions.scale(y, x_step, bias, layout=layout), options["activation"])
    if grid["outputDataType"] == FLOAT:
        return y
    if x_step is not None:
        y = functions.scale(y, 1 / np.float32(quan["scaleOut"]), None, layout=layout)
    return TensorGrid(1, grid["outputZeroPoint"], grid["clampMin"], grid["clampMax"]).round(y, _CODE)
