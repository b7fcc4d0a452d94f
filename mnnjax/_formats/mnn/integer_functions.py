"""MNN's operators for int8 activations: each works in float32, and rounds its result as MNN does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mnnjax._formats.graph import arithmetic
from mnnjax._formats.graph.values import pixelwise
from mnnjax._formats.mnn import functions
from mnnjax._formats.mnn.functions import round_away
from mnnjax._formats.mnn.schema import NHWC, Record
from mnnjax._formats.mnn.weights import counts_in_codes


@pixelwise
def _codes(steps: Any, *, low: float, high: float) -> Any:
    return round_away(steps).clip(low, high).astype(np.int8)


def _by_channel(x: Any, layout: int, grid: Record, zeros: Sequence[float] = (0,)) -> Any:
    """Computes (x - zeros) * scales, with one of each for the tensor or for each channel."""
    channels = x.shape[-1 if layout == NHWC else 1]
    x = pixelwise(lambda x: x.astype(np.float32))(x)
    x = functions.scale(x, None, -np.array(zeros[:channels], np.float32), layout=layout)
    return functions.scale(x, grid["tensorScale"].read()[:channels], None, layout=layout)


def _zeros(grid: Record) -> list[float]:
    return grid.numbers("floatzeros") or [grid["zeroPoint"]]


def to_int8(x: Any, *, layout: int, parameter: Record) -> Any:
    steps = arithmetic.scaled(_by_channel(x, layout, parameter), None, np.float32(_zeros(parameter)[0]))
    return _codes(steps, low=parameter["clampMin"], high=parameter["clampMax"])


def from_int8(x: Any, *, layout: int, parameter: Record) -> Any:
    return _by_channel(x, layout, parameter, _zeros(parameter))


def add(a: Any, b: Any, *, layout: int, parameter: Record) -> Any:
    a, b = (_by_channel(x, layout, parameter[f"inputQuan{at}"]) for at, x in enumerate((a, b)))
    return _codes(
        _by_channel(arithmetic.scaled(a, None, b), layout, parameter["outputQuan"]), low=-127, high=127
    )


def conv(
    x: Any, weight: Any, bias: Any, *, layout: int, groups: int, options: dict[str, Any], parameter: Record
) -> Any:
    grid, quan = parameter["symmetricQuan"] or Record("QuantizedFloatParam"), parameter["quanParameter"]
    x_step, y_step = (1, 1) if counts_in_codes(parameter) else (quan["scaleIn"], quan["scaleOut"])
    x = pixelwise(lambda x: (x.astype(np.float32) - grid["zeroPoint"]) * x_step)(x)
    y = functions.conv(x, weight, bias, layout=layout, groups=groups, options=options)
    y = pixelwise(lambda y: y / y_step + grid["outputZeroPoint"])(y)
    return _codes(y, low=grid["clampMin"], high=grid["clampMax"])


@pixelwise
def on_grid(x: Any, *, grid: Record) -> Any:
    """Returns what is left of a float that MNN holds as int8."""
    codes = round_away(x / grid["scale"] + grid["zero"]).clip(grid["min"], grid["max"])
    return (codes - grid["zero"]) * grid["scale"]
