"""The operators of MNN that `import_model` runs, a row each."""

import functools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._formats.graph import arithmetic, recurrent, shapes, windows
from mnnjax._formats.graph.arithmetic import binary, unary
from mnnjax._formats.graph.instructions import Operator, elementwise, on_images
from mnnjax._formats.graph.shapes import listed
from mnnjax._formats.graph.values import library
from mnnjax._formats.mnn import functions
from mnnjax._formats.mnn import integer_functions as integers
from mnnjax._formats.mnn.schema import NC4HW4, NCHW, NHWC
from mnnjax._formats.mnn.subgraphs import COPY

# By their number in the schema. Booleans and 64-bit numbers are held in 32 bits.
DATA_TYPES = {1: "f4", 2: "f4", 3: "i4", 4: "u1", 6: "i1", 9: "i4", 10: "i4"}
_BOOL = 10


def _truth(name: str) -> Callable[[Any, Any], Any]:
    return lambda a, b: binary(name)(a, b).astype(np.int32)


def _numbered(first: int, names: str, make: Callable[[str], Any]) -> dict[int, Any]:
    return {number: make(name) for number, name in enumerate(names.split(), first)}


_BINARY: dict[int, Callable[[Any, Any], Any]] = {
    **_numbered(0, "add subtract multiply", binary),
    **dict.fromkeys((3, 7), arithmetic.divide),
    6: arithmetic.power,
    **_numbered(8, "minimum maximum", binary),
    **_numbered(10, "greater greater_equal less", _truth),
    13: binary("floor_divide"),
    14: lambda a, b: (a - b) ** 2,
    **_numbered(15, "equal less_equal", _truth),
    17: functions.floor_mod,
    19: lambda a, b: binary("mod" if arithmetic.is_integer(a) else "fmod")(a, b),
    20: binary("atan2"),
    **_numbered(21, "logical_or not_equal", _truth),
    **_numbered(23, "bitwise_and bitwise_or bitwise_xor", binary),
    26: _truth("not_equal"),  # its logical xor compares all bits
}
_UNARY: dict[int, Callable[[Any], Any]] = {
    **_numbered(0, "abs negative floor ceil square sqrt", unary),
    6: lambda x: 1 / unary("sqrt")(x),
    **_numbered(7, "exp log sin cos tan asin acos atan reciprocal log1p", unary),
    17: jax.nn.softplus,
    **_numbered(18, "acosh sinh asinh atanh sign", unary),
    23: functions.round_away,
    24: unary("cosh"),
    25: jax.lax.erf,
    26: jax.lax.erfc,
    28: unary("expm1"),
    29: jax.nn.sigmoid,
    30: unary("tanh"),
    31: jax.nn.hard_swish,
    32: partial(arithmetic.gelu, approximate="tanh"),
    33: arithmetic.gelu,
    34: jax.nn.silu,
}
_ELTWISE = _numbered(0, "multiply add maximum subtract", binary)
_REDUCTIONS = dict(enumerate(("sum", "l1", "sum_square", "mean", "max", "min", "prod", "max", "min")))


def _binary(a: Any, b: Any, *, opType: int, activationType: int) -> Any:
    y = _BINARY[opType](a, b)
    return arithmetic.relu(y) if activationType else y


def _eltwise(*terms: Any, type: int, coeff: Any) -> Any:
    if set(coeff or ()) - {1}:
        raise ValueError(f"it has the coefficients {coeff}")
    return functools.reduce(_ELTWISE[type], terms)


def _reduce(x: Any, axes: Any = None, *, operation: int, dim: Any, keepDims: bool) -> Any:
    return arithmetic.reduce(_REDUCTIONS[operation], x, dim or axes, keepdims=keepDims)


def _matmul(a: Any, b: Any, addend: Any = None, *, transposeA: bool = False, transposeB: bool = False) -> Any:
    return arithmetic.gemm(a, b, addend, transA=transposeA, transB=transposeB)


def _cast(x: Any, *, dstT: int) -> Any:
    return (x != 0 if dstT == _BOOL else x).astype(DATA_TYPES[dstT])


def _scatter_elements(x: Any, indices: Any, updates: Any, axis: Any = 0, *, opType: int = -1) -> Any:
    reduction = functions.SCATTER_REDUCTIONS[opType]
    return shapes.scatter_elements(x, indices, updates, axis=listed(axis)[0], reduction=reduction)


def _top_k(x: Any, k: Any, axis: Any = -1, *, largest: bool = True) -> Any:
    return arithmetic.top_k(x, k, axis=listed(axis)[0], largest=largest)


_LAYOUTS, _IMAGES = (NCHW, NHWC, NC4HW4), (NCHW, NC4HW4)
_SCATTERS = {"opType": functions.SCATTER_REDUCTIONS}
_NOT_CAFFE = {"layout": (NCHW, NHWC)}  # In Caffe's layout, ArgMax computes something else.

ROWS = {
    "ArgMax": Operator(partial(functions.arg_extreme, "argmax"), only=_NOT_CAFFE),
    "ArgMin": Operator(partial(functions.arg_extreme, "argmin"), only=_NOT_CAFFE),
    "BatchMatMul": Operator(lambda a, b, *, adjX, adjY: arithmetic.gemm(a, b, transA=adjX, transB=adjY)),
    "BinaryOp": elementwise(_binary, only={"opType": _BINARY, "activationType": (0, 1)}),
    "BroadcastTo": Operator(shapes.expand, (1,), only={"parameter": ()}),
    "Cast": elementwise(_cast, only={"dstT": DATA_TYPES}),
    "CastLike": Operator(lambda x, like: x.astype(like.dtype)),
    "Concat": on_images(shapes.concat),
    "ConvertTensor": on_images(functions.convert, only={"dest": _LAYOUTS}),
    "ConvInt8": on_images(integers.conv, takes_grids=(0,)),
    "Convolution": on_images(functions.conv),
    "ConvolutionDepthwise": on_images(functions.conv),
    "CumSum": Operator(arithmetic.cumulative_sum, (1,)),
    "Deconvolution": on_images(functions.deconv),
    "DeconvolutionDepthwise": on_images(functions.deconv),
    "DepthToSpace": on_images(partial(functions.blocks, shapes.depth_to_space)),
    "DepthwiseConvInt8": on_images(integers.conv, takes_grids=(0,)),
    "Eltwise": elementwise(_eltwise, only={"type": _ELTWISE}),
    "EltwiseInt8": on_images(integers.add, takes_grids=(0, 1)),  # whatever its type says
    "ELU": elementwise(arithmetic.elu),
    "ExpandDims": Operator(
        lambda x, at=None, *, axis=0: shapes.unsqueeze(x, axis if at is None else at), (1,)
    ),
    "Fill": Operator(lambda sizes, value: shapes.expand(value.reshape(()), sizes), (0,)),
    "Flatten": Operator(functions.flatten),
    "FloatToInt8": on_images(integers.to_int8),
    "Gather": on_images(functions.gather, 2),
    "GatherElements": Operator(
        lambda x, at, axis=0: shapes.gather_elements(x, at, axis=listed(axis)[0]), (2,)
    ),
    "GatherND": Operator(lambda x, at, *, axis=0: shapes.gather_nd(x, at, batch_dims=axis)),
    "GatherV2": on_images(functions.gather, 2),
    "GridSample": on_images(
        functions.grid_sample,
        only={"mode": (0,), "paddingMode": (0, 1), "backward": (False,), "layout": _IMAGES},
    ),
    "Identity": COPY,
    "Int8ToFloat": on_images(integers.from_int8, takes_grids=(0,)),
    "Interp": on_images(
        functions.interpolate, 1, only={"resizeType": functions.RESIZE_MODES, "ctm": range(6)}
    ),
    "LayerNorm": Operator(functions.layer_norm, only={"own_layout": (NCHW, NHWC)}),
    "LSTM": Operator(
        partial(functions.recurrent_layer, recurrent.lstm, [jax.nn.sigmoid, jnp.tanh, jnp.tanh]), results=3
    ),
    "MatMul": Operator(_matmul),
    "OneHot": Operator(lambda at, depth, on, off, *, axis: shapes.one_hot(at, depth, off, on, axis), (1,)),
    "Pack": Operator(lambda *parts, axis: library(*parts).stack(parts, axis)),
    "Padding": on_images(functions.pad, 1, only={"mode": range(4)}),
    "Permute": on_images(lambda x, *, dims: shapes.transpose(x, dims)),
    "Pooling": on_images(functions.pool, only={"type": (0, 1), "padType": range(3)}),
    "Pooling3D": on_images(
        lambda x, *, type: windows.global_pool("mean" if type else "max", x), only={"isGlobal": (True,)}
    ),
    "PReLU": on_images(functions.prelu),
    "Range": Operator(functions.arange, (0, 1, 2), keeps_types=True),
    "Rank": on_images(lambda x: np.array(x.ndim, np.int32), reads_values=False),
    "Reduction": on_images(_reduce, 1, only={"operation": _REDUCTIONS}),
    "ReLU": elementwise(
        lambda x, *, slope=0: arithmetic.leaky_relu(x, slope) if slope else arithmetic.relu(x)
    ),
    "ReLU6": elementwise(lambda x, *, minValue=0, maxValue=6: arithmetic.clip(x, minValue, maxValue)),
    "Reshape": on_images(functions.reshape, 1),
    "Reverse": Operator(lambda x, axis: library(x).flip(x, listed(axis)[0]), (1,)),
    "RNN": Operator(partial(functions.recurrent_layer, recurrent.rnn, [jnp.tanh]), results=2),
    "Scale": on_images(functions.scale),
    "ScatterElements": Operator(_scatter_elements, (3,), only=_SCATTERS),
    "ScatterNd": Operator(functions.scatter_nd, (2,), only=_SCATTERS),
    "Select": elementwise(lambda flag, a, b: arithmetic.where(flag != 0, a, b)),
    "Selu": elementwise(lambda x, *, scale, alpha: arithmetic.selu(x, alpha=alpha, gamma=scale)),
    "Shape": on_images(functions.shape, reads_values=False),
    "Sigmoid": elementwise(lambda x: jax.nn.sigmoid(x)),
    "Size": on_images(lambda x: np.prod(x.shape, dtype=np.int32), reads_values=False),
    "Slice": on_images(functions.split, 1, results=None),
    "SliceTf": on_images(functions.slice_by_size, 2, constants=(1,)),
    "Softmax": on_images(lambda x, *, axis: arithmetic.softmax(x, axis)),
    "SpaceToDepth": on_images(partial(functions.blocks, shapes.space_to_depth)),
    "Squeeze": Operator(
        lambda x, axes=None, *, squeezeDims=None: shapes.squeeze(x, squeezeDims or axes), (1,)
    ),
    "StridedSlice": on_images(functions.strided_slice, 1, 2, 3, 4),
    "TanH": elementwise(lambda x: jnp.tanh(x)),
    "Tile": Operator(shapes.tile, (1,)),
    "TopKV2": Operator(_top_k, (1, 2), results=2),
    "Transpose": on_images(shapes.transpose, 1),
    "UnaryOp": elementwise(lambda x, *, opType: _UNARY[opType](x), only={"opType": _UNARY}),
    "Unpack": Operator(lambda x, *, axis: library(x).unstack(x, axis=axis), results=None),
    "Unsqueeze": Operator(
        lambda x, axes=None, *, squeezeDims=None: shapes.unsqueeze(x, squeezeDims or axes), (1,)
    ),
    "ZerosLike": Operator(lambda x: shapes.expand(np.zeros((), x.dtype), x.shape), reads_values=False),
}
