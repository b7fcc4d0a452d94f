"""ONNX's and ONNX Runtime's quantized operators: each dequantizes, works in float32, and rounds its result.

A weight may come as its codes. If it has become a resource, it comes as the floats that they stand for.
So does an activation with one grid of 8 bits, as an `OnGrid`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._formats.graph import arithmetic, shapes
from mnnjax._formats.graph.arithmetic import is_integer
from mnnjax._formats.graph.grids import CodeGrid, OnGrid, as_declared, floats_of, on_grid
from mnnjax._formats.graph.number_types import Typed, cast, for_computing
from mnnjax._formats.graph.values import along, as_held, is_known, library, pixelwise, plain
from mnnjax._formats.onnx import functions
from mnnjax._formats.onnx.constants import dtype_of
from mnnjax._formats.onnx.functions import Window
from mnnjax._ops.byte_grid import round_to_measured_grid


def padded(inputs: Sequence[Any], count: int) -> list[Any]:
    """Fills in the optional inputs that a node leaves out at its end."""
    return [*inputs, *[None] * (count - len(inputs))]


def _spread(part: Any, x: Any, axis: int, block_size: int) -> Any:
    """A scale or a zero point, shaped to broadcast against `x`."""
    if part is None:
        return None
    if block_size and part.size > 1:
        return shapes.gather(plain(part), np.arange(x.shape[axis]) // block_size, axis=axis)
    return part if part.ndim > 1 and part.size > 1 else along(axis, part, x)


@pixelwise
def _centred(codes: Any, zero: Any, *, is_float: bool) -> Any:
    dtype = np.float32 if is_float else np.int32
    return codes.astype(dtype) if zero is None else codes.astype(dtype) - zero.astype(dtype)


def dequantize_node(
    x: Any, scale: Any, zero: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Any:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    if not is_integer(x):
        return x
    grid = CodeGrid(scale, np.zeros((), x.dtype) if zero is None else zero)
    if isinstance(x, OnGrid) and x.grid.is_same(grid) and dtype == np.float32:
        return on_grid(x, grid)
    x = as_declared(x)
    scale, zero = (_spread(part, x, axis, block_size) for part in (scale, zero))
    y = pixelwise(lambda steps, scale: (steps * scale).astype(dtype))(_centred(x, zero, is_float=True), scale)
    # Rounding these changes none of them, but lets the next layer read bytes.
    shows_grid = grid.suits_bytes and grid.zero.dtype == x.dtype and dtype == np.float32 and not is_known(x)
    return on_grid(y, grid) if shows_grid else y


def dequantize(x: Any, scale: Any, zero: Any = None, *, axis: int = 1) -> Any:
    return floats_of(dequantize_node(x, scale, zero, axis=axis))


def quantize(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    quotient_type: Any = np.float32,
) -> Any:
    dtype = dtype_of(output_dtype or "UINT8") if zero is None else zero.dtype
    grid = CodeGrid(scale, np.zeros((), dtype) if zero is None else zero)
    if grid.suits_bytes and x.dtype == quotient_type == np.float32 and not is_known(x):
        return on_grid(x, grid, dtype)
    x = as_declared(x)

    @pixelwise
    def rounded(x: Any, scale: Any, zero: Any) -> Any:
        xp = library(x, scale)
        steps = xp.round(xp.divide(x, scale).astype(quotient_type).astype(np.float32))
        steps = steps if zero is None else steps + zero.astype(np.float32)
        return steps.clip(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max).astype(dtype)

    return rounded(x, *(_spread(part, x, axis, block_size) for part in (scale, zero)))


def quantize_node(
    *operands: Typed, opset: int, output_dtype: int = 0, precision: int = 0, **blocks: Any
) -> Typed:
    """From operator set 23, the division is in the type of the scale, unless `precision` names another."""
    quotient_type = operands[1].dtype if opset >= 23 and not precision else np.float32
    if operands[0].dtype != np.float32:
        operands = (operands[0]._replace(held=as_declared(operands[0].held)), *operands[1:])
    held = [for_computing(cast(operand, operand.dtype), False) for operand in operands]
    return Typed.of(quantize(*held, output_dtype=output_dtype, quotient_type=quotient_type, **blocks))


def dynamic_quantize(x: Any) -> tuple[OnGrid, Any, Any]:
    """The grid spans the whole tensor, so the items of a batch affect each other."""
    array, _, rebuild = as_held(x)
    # On a CPU, XLA's separate minimum and maximum are slower than this, and pass over a NaN.
    low, high = jax.lax.reduce(
        (jax.lax.stop_gradient(array),) * 2,
        (np.array(np.inf, array.dtype), np.array(-np.inf, array.dtype)),
        lambda first, second: (jax.lax.min(first[0], second[0]), jax.lax.max(first[1], second[1])),
        range(array.ndim),
    )
    low, high = jnp.minimum(low, 0), jnp.maximum(high, 0)
    scale = (high - low) / 255
    scale = jnp.where(scale == 0, 1, scale)
    zero = jnp.round(-low / scale).clip(0, 255).astype(np.uint8)
    grid = CodeGrid(scale, zero)
    return OnGrid(rebuild(round_to_measured_grid(array, grid.pair)), grid, zero.dtype), scale, zero


def scaled_matmul(a: OnGrid, b: Any, *zeros: Any) -> Any:
    """Runs a MatMulInteger with a resource, and the Cast and the Mul by both scales that follow it."""
    return jnp.matmul(a.floats, b)


def scaled_conv(x: OnGrid, weight: Any, *zeros: Any, window: Window) -> Any:
    """Runs a ConvInteger as `scaled_matmul` runs a MatMulInteger."""
    return functions.conv(x.floats, weight, window=window)


def matmul_integer(a: Any, b: Any, a_zero: Any = None, b_zero: Any = None, *, unit: Any = None) -> Any:
    """With a resource, whose scale is `unit`, the result still counts in steps of the two scales."""
    a = _centred(a, _spread(a_zero, a, -2, 0), is_float=unit is not None)
    if unit is None:
        return jnp.matmul(a, _centred(b, _spread(b_zero, b, -1, 0), is_float=False))
    return jnp.matmul(a, b) / along(-1, unit, b)


def conv_integer(
    x: Any, weight: Any, x_zero: Any = None, weight_zero: Any = None, *, unit: Any = None, window: Window
) -> Any:
    x = _centred(x, _spread(x_zero, x, 1, 0), is_float=unit is not None)
    if unit is None:
        weight = _centred(weight, _spread(weight_zero, weight, 0, 0), is_float=False)
    y = functions.conv(x, weight, window=window)
    return y if unit is None else arithmetic.scaled_channels(y, 1 / unit)


def linear_conv(x: Any, x_scale: Any, x_zero: Any, *inputs: Any, window: Window) -> Any:
    weight, scale, zero, y_scale, y_zero, bias = padded(inputs, 6)
    bias = None if bias is None else bias.astype(np.float32) * (x_scale * scale)
    x, weight = dequantize(x, x_scale, x_zero), dequantize(weight, scale, zero, axis=0)
    return quantize(functions.conv(x, weight, bias, window=window), y_scale, y_zero)


def matmul_to_float(
    a: Any, b: Any, a_scale: Any, b_scale: Any, a_zero: Any = None, b_zero: Any = None, bias: Any = None
) -> Any:
    a, b = dequantize(a, a_scale, a_zero, axis=-2), dequantize(b, b_scale, b_zero, axis=-1)
    return arithmetic.gemm(a, b, bias)


def dynamic_matmul(a: Any, b: Any, b_scale: Any, b_zero: Any = None, bias: Any = None) -> Any:
    codes, scale, zero = dynamic_quantize(a)
    return matmul_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


def linear_matmul(
    a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any, y_scale: Any, y_zero: Any
) -> Any:
    y = matmul_to_float(a, b, a_scale, b_scale, a_zero, b_zero)
    return quantize(y, y_scale, y_zero, axis=-2)


def linear_gemm(*inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, c, y_scale, y_zero = padded(inputs, 9)
    c = None if c is None else c.astype(np.float32) * (a_scale * b_scale)
    a, b = dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero, axis=0 if transB else 1)
    y = arithmetic.gemm(a, b, c, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if y_scale is None else quantize(y, y_scale, y_zero)


def between_codes(function: Callable[..., Any], count: int = 1, first: int = 0) -> Callable[..., Any]:
    """Makes a function's QLinear form.

    That takes `first` plain inputs, then `count` triples of codes, scale and zero point, and then the scale
    and zero point of its result.
    """

    def linear(*inputs: Any, **attributes: Any) -> Any:
        triples = [inputs[at : at + 3] for at in range(first, first + 3 * count, 3)]
        y_scale, y_zero = padded(inputs[first + 3 * count :], 2)
        y = function(*inputs[:first], *(dequantize(*triple) for triple in triples), **attributes)
        dtype = next(x.dtype for x in inputs[first:] if x is not None and is_integer(x))
        return quantize(y, y_scale, np.zeros((), dtype) if y_zero is None else y_zero)

    return linear


def linear_concat(y_scale: Any, y_zero: Any, *inputs: Any, axis: int) -> Any:
    parts = [dequantize(*inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return quantize(shapes.concat(*parts, axis=axis), y_scale, y_zero)


def matmul_nbits(a: Any, b: Any, scales: Any, zeros: Any = None, g_idx: Any = None, bias: Any = None) -> Any:
    return arithmetic.gemm(a, b, bias)


def gather_blocks(table: Any, indices: Any, scales: Any, zeros: Any = None) -> Any:
    return shapes.gather(table, indices)
