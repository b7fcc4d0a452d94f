"""The ONNX operators that `import_model` runs, a row each."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from onnx import TensorProto

from mnnjax._formats.graph import arithmetic, control_flow, number_types, recurrent, shapes, windows
from mnnjax._formats.graph.arithmetic import binary, unary, variadic
from mnnjax._formats.graph.instructions import MOST_NODES, Operator, elementwise, on_images, parameters_of
from mnnjax._formats.onnx import functions
from mnnjax._formats.onnx import fused_functions as fused
from mnnjax._formats.onnx import integer_functions as integers
from mnnjax._formats.onnx.constants import dtype_of
from mnnjax._formats.onnx.nodes import RUNTIME

_INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
TYPES = ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "BOOL", *_INTEGERS, "INT4", "UINT4"]
_TYPE_NUMBERS = [TensorProto.DataType.Value(name) for name in TYPES]
_CAST_TYPES = set(_TYPE_NUMBERS) - {TensorProto.INT4, TensorProto.UINT4}

_NAMED_ALIKE = "Abs Ceil Exp Floor Log Reciprocal Round Sign Sqrt"
_TRIGONOMETRIC = "Cos Sin Tan Cosh Sinh Tanh Acos Asin Atan Acosh Asinh Atanh"
_UNARY = {
    **{name: name.lower() for name in f"{_NAMED_ALIKE} {_TRIGONOMETRIC}".split()},
    **{"BitwiseNot": "invert", "IsNaN": "isnan", "Neg": "negative", "Not": "logical_not"},
}
_BINARY = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Equal": "equal"},
    **{"Less": "less", "LessOrEqual": "less_equal", "Greater": "greater", "GreaterOrEqual": "greater_equal"},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_REDUCTIONS = {
    **{name: name.lower() for name in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")},
    **{"LogSum": "log_sum", "LogSumExp": "log_sum_exp", "SumSquare": "sum_square"},
}
_INDEX, _STATISTIC = np.dtype("i8"), np.dtype("f4")
_GROWING = [
    *("Abs", "Add", "BitwiseNot", "CumSum", "Div", "Einsum", "Gemm", "MatMul", "Mul", "Neg", "Pow", "PRelu"),
    *("ScatterElements", "ScatterND", "Sub", "Sum", *(f"Reduce{name}" for name in _REDUCTIONS)),
]
KEEPING_GRIDS = ("Flatten", "Identity", "MaxPool", "Reshape", "Squeeze", "Transpose")
_AUTO_PAD: dict[str, Any] = {"auto_pad": ("", "NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID")}
_CODES: dict[str, Any] = {"output_dtype": (0, *_TYPE_NUMBERS)}
_PLAIN_ATTENTION = {"do_rotary": (0,), "past_present_share_buffer": (0,)}
# These attributes repeat what shapes say, or matter only in training, in what is refused, or to rounding.
IGNORED = {
    *("extrapolation_value", "hidden_size", "is_test", "mask_index_type", "momentum", "num_outputs"),
    *("qk_matmul_output_mode", "rotary_embedding_dim", "round_mode", "saturate", "seed", "softmax_precision"),
    *("spatial", "stash_type", "storage_order"),
}
_SCATTERS = {"reduction": ("none", "add", "mul", "max", "min")}
_SAMPLINGS = {
    "mode": ("nearest", "linear", "bilinear", "cubic", "bicubic"),
    "padding_mode": ("zeros", "border", "reflection"),
}
_RESIZES = {
    "antialias": (0,),
    "coordinate_transformation_mode": functions.COORDINATES,
    "keep_aspect_ratio_policy": ("stretch",),
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": functions.ROUNDINGS,
}


def _upsample(x: Any, scales: Any, *, mode: str = "nearest") -> Any:
    return functions.resize(x, None, scales, opset=10, mode=mode)


_ELEMENTWISE: dict[str, Any] = {
    **{name: unary(function) for name, function in _UNARY.items()},
    **{name: binary(function) for name, function in _BINARY.items()},
    "Celu": lambda x, alpha=1.0: jax.nn.celu(x, alpha),
    "Clip": lambda x, min=None, max=None: arithmetic.clip(x, min, max),
    "Div": arithmetic.divide,
    "Elu": arithmetic.elu,
    "Erf": lambda x: jax.lax.erf(x),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: jnp.clip(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: jax.nn.hard_swish(x),
    "Identity": lambda x: x,
    "IsInf": functions.is_infinite,
    "LeakyRelu": lambda x, alpha=0.01: arithmetic.leaky_relu(x, alpha),
    "Max": variadic("maximum"),
    "Mean": lambda *terms: variadic("add")(*terms) / len(terms),
    "Min": variadic("minimum"),
    "Mish": lambda x: jax.nn.mish(x),
    "Mod": functions.modulo,
    "Pow": arithmetic.power,
    "PRelu": arithmetic.leaky_relu,
    "Relu": arithmetic.relu,
    "Selu": arithmetic.selu,
    "Sigmoid": lambda x: jax.nn.sigmoid(x),
    "Softplus": lambda x: jax.nn.softplus(x),
    "Softsign": lambda x: jax.nn.soft_sign(x),
    "Sum": variadic("add"),
    "Swish": lambda x, alpha=1.0: x * jax.nn.sigmoid(alpha * x),
    "ThresholdedRelu": lambda x, alpha=1.0: jnp.where(x > alpha, x, 0),
    "Where": arithmetic.where,
}

_GATES = {name.lower(): function for name, function in _ELEMENTWISE.items()} | {
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "scaledtanh": lambda x, alpha=1.0, beta=1.0: alpha * jnp.tanh(beta * x),
}


def _recurrent(layer: Callable[..., Any], usual: list[str], results: int) -> Operator:
    def run(
        *operands: Any,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        direction: str = "forward",
        layout: int = 0,
        **options: Any,
    ) -> Any:
        """Each activation that has an alpha or a beta takes the next from those lists."""
        unused, gates = {"alpha": list(activation_alpha), "beta": list(activation_beta)}, []
        for name in activations or usual * len(operands[1]):
            taken = parameters_of(function := _GATES[name.lower()]).parameters
            numbers = {key: left.pop(0) for key, left in unused.items() if left and key in taken}
            gates.append(partial(function, **numbers))
        return layer(*operands, activations=gates, direction=direction, layout=layout, **options)

    return Operator(run, results=results, only={"direction": recurrent.DIRECTIONS, "layout": (0, 1)})


# Each function takes the bodies that these attributes hold, and then the node's inputs.
CONTROL_FLOW: dict[str, tuple[Callable[..., Any], list[str]]] = {
    "If": (control_flow.branch, ["then_branch", "else_branch"]),
    "Loop": (control_flow.loop, ["body"]),
    "Scan": (control_flow.scan, ["body"]),
}

_STANDARD = {
    **{name: elementwise(function) for name, function in _ELEMENTWISE.items()},
    **{f"Reduce{name}": on_images(partial(arithmetic.reduce, kind), 1) for name, kind in _REDUCTIONS.items()},
    "ArgMax": Operator(partial(arithmetic.arg_extreme, "argmax"), result_types=(_INDEX,)),
    "ArgMin": Operator(partial(arithmetic.arg_extreme, "argmin"), result_types=(_INDEX,)),
    "Attention": Operator(functions.attention),
    "AveragePool": on_images(partial(functions.pool, "mean"), only=_AUTO_PAD),
    "BatchNormalization": on_images(functions.batch_norm, only={"training_mode": (0,)}),
    "Cast": Operator(
        lambda x, *, to: number_types.cast(x, dtype_of(to)), takes_typed=True, only={"to": _CAST_TYPES}
    ),
    "CastLike": Operator(functions.cast_like, takes_typed=True),
    "Concat": on_images(shapes.concat),
    "ConstantOfShape": Operator(functions.constant_of_shape, (0,)),
    "Conv": on_images(functions.conv, only=_AUTO_PAD),
    "ConvInteger": on_images(integers.conv_integer, only=_AUTO_PAD),
    "ConvTranspose": on_images(functions.conv_transpose, only=_AUTO_PAD),
    "CumSum": Operator(arithmetic.cumulative_sum, (1,)),
    "DepthToSpace": on_images(shapes.depth_to_space, only={"mode": ("DCR", "CRD")}),
    "DequantizeLinear": on_images(integers.dequantize_node, takes_grids=(0,), only=_CODES),
    "Dropout": on_images(functions.dropout, 2),
    "DynamicQuantizeLinear": on_images(integers.dynamic_quantize, results=3),
    "Einsum": Operator(lambda *operands, equation: jnp.einsum(equation, *operands)),
    "Expand": Operator(shapes.expand, (1,)),
    "Flatten": Operator(shapes.flatten),
    "Gather": on_images(shapes.gather),
    "GatherElements": Operator(shapes.gather_elements),
    "GatherND": Operator(shapes.gather_nd),
    "Gelu": elementwise(arithmetic.gelu, only={"approximate": ("none", "tanh")}),
    "Gemm": Operator(arithmetic.gemm),
    "GlobalAveragePool": on_images(partial(windows.global_pool, "mean")),
    "GlobalMaxPool": on_images(partial(windows.global_pool, "max")),
    "GridSample": on_images(functions.grid_sample, only=_SAMPLINGS),
    "GRU": _recurrent(recurrent.gru, ["Sigmoid", "Tanh"], 2),
    "GroupNormalization": on_images(functions.group_norm),
    "InstanceNormalization": on_images(functions.instance_norm),
    "LayerNormalization": Operator(functions.layer_norm, results=3, result_types=(0, _STATISTIC, _STATISTIC)),
    "LogSoftmax": on_images(partial(functions.softmax, jax.nn.log_softmax)),
    "LpNormalization": Operator(functions.lp_norm, only={"p": (1, 2)}),
    "LRN": on_images(arithmetic.local_response_norm),
    "LSTM": _recurrent(recurrent.lstm, ["Sigmoid", "Tanh", "Tanh"], 3),
    "MatMul": Operator(lambda a, b: jnp.matmul(a, b)),
    "MatMulInteger": Operator(integers.matmul_integer),
    "MaxPool": on_images(partial(functions.pool, "max"), only=_AUTO_PAD),
    "OneHot": Operator(functions.one_hot, (1,), result_types=(-1,)),
    "Pad": on_images(functions.pad, 1, 3, only={"mode": ("constant", "reflect", "edge", "wrap")}),
    "QLinearConv": on_images(integers.linear_conv, takes_grids=(0,), only=_AUTO_PAD),
    "QLinearMatMul": Operator(integers.linear_matmul, takes_grids=(0, 3)),
    "QuantizeLinear": Operator(
        integers.quantize_node, takes_typed=True, takes_grids=(0,), only=_CODES | {"precision": (0, 1)}
    ),
    "Range": Operator(shapes.arange, (0, 1, 2), keeps_types=True),
    "Reshape": Operator(shapes.reshape, (1,)),
    "Resize": on_images(functions.resize, 1, 2, 3, only=_RESIZES),
    "RMSNormalization": Operator(functions.rms_norm, result_types=(1,)),
    "RNN": _recurrent(recurrent.rnn, ["Tanh"], 2),
    "ScatterElements": Operator(shapes.scatter_elements, only=_SCATTERS),
    "ScatterND": Operator(shapes.scatter_nd, only=_SCATTERS),
    "Shape": on_images(shapes.shape, reads_values=False),
    "Size": on_images(lambda x: np.prod(x.shape, dtype=np.int64), reads_values=False),
    "Slice": on_images(functions.slices, 1, 2, 3, 4),
    "Softmax": on_images(partial(functions.softmax, jax.nn.softmax)),
    "SpaceToDepth": on_images(shapes.space_to_depth, only={"mode": ("DCR", "CRD")}),
    "Split": on_images(functions.split, 1, results=None),
    "Squeeze": Operator(shapes.squeeze, (1,)),
    "STFT": Operator(functions.short_time_fourier, (1, 3)),
    "Tile": Operator(shapes.tile, (1,)),
    "TopK": Operator(arithmetic.top_k, (1,), results=2, result_types=(0, _INDEX)),
    "Transpose": on_images(shapes.transpose),
    "Trilu": Operator(functions.triangle, (1,)),
    "Unsqueeze": Operator(shapes.unsqueeze, (1,)),
    "Upsample": on_images(_upsample, 1, only=_RESIZES),
}
_STANDARD |= {name: _STANDARD[name]._replace(can_grow=True) for name in _GROWING}
_STANDARD |= {name: _STANDARD[name]._replace(keeps_grid=True) for name in KEEPING_GRIDS}
_STANDARD["SimplifiedLayerNormalization"] = _STANDARD["RMSNormalization"]  # ONNX Runtime's earlier name


def _between_codes(kind: str, count: int = 1, first: int = 0) -> Operator:
    row = _STANDARD[kind]
    return on_images(
        integers.between_codes(row.function, count, first),
        takes_grids=range(first, first + 3 * count, 3),
        only={**row.only, "channels_last": (0,)},
    )


_RUNTIME = {
    **{name: _STANDARD[name] for name in ("DequantizeLinear", "Gelu")},
    "QuantizeLinear": on_images(integers.quantize, takes_grids=(0,), only=_CODES),
    "BiasGelu": elementwise(lambda x, bias: arithmetic.gelu(x + bias)),
    "DynamicQuantizeMatMul": Operator(integers.dynamic_matmul),
    "FastGelu": elementwise(lambda x, bias=None: jax.nn.gelu(x if bias is None else x + bias)),
    "Attention": Operator(fused.attention, only=_PLAIN_ATTENTION),
    "EmbedLayerNormalization": Operator(fused.embed_layer_norm, results=3),
    "FusedConv": on_images(partial(fused.conv, _ELEMENTWISE), only=_AUTO_PAD | {"activation": _ELEMENTWISE}),
    "FusedGemm": Operator(partial(fused.gemm, _ELEMENTWISE), only={"activation": _ELEMENTWISE}),
    "FusedMatMul": Operator(fused.matmul),
    "MultiHeadAttention": Operator(fused.multi_head_attention),
    "QAttention": Operator(fused.quantized_attention, takes_grids=(0,), only=_PLAIN_ATTENTION),
    "QEmbedLayerNormalization": Operator(fused.quantized_embed_layer_norm, results=2),
    "SkipLayerNormalization": Operator(fused.skip_layer_norm, results=4),
    "SkipSimplifiedLayerNormalization": Operator(fused.skip_rms_norm, results=4),
    "TransposeMatMul": Operator(fused.matmul),
    "GatherBlockQuantized": Operator(integers.gather_blocks, result_types=(2,)),
    "MatMulIntegerToFloat": Operator(integers.matmul_to_float, takes_grids=(0, 1)),
    "MatMulNBits": Operator(integers.matmul_nbits),
    "QGemm": Operator(integers.linear_gemm, takes_grids=(0, 3)),
    "QLinearAdd": _between_codes("Add", 2),
    "QLinearAveragePool": _between_codes("AveragePool"),
    "QLinearConcat": on_images(integers.linear_concat, takes_grids=range(2, MOST_NODES, 3)),
    "QLinearGlobalAveragePool": _between_codes("GlobalAveragePool"),
    "QLinearLeakyRelu": _between_codes("LeakyRelu"),
    "QLinearMul": _between_codes("Mul", 2),
    "QLinearSigmoid": _between_codes("Sigmoid"),
    "QLinearSoftmax": _between_codes("Softmax"),
    "QLinearWhere": _between_codes("Where", 2, first=1),
    "QuickGelu": elementwise(lambda x, alpha=1.702: x * jax.nn.sigmoid(alpha * x)),
}

# These stand for an integer product of a DynamicQuantizeLinear's result and a resource, and apply its scales.
SCALED_PRODUCTS = {
    "ConvInteger": on_images(integers.scaled_conv, takes_grids=(0,), only=_AUTO_PAD),
    "MatMulInteger": Operator(integers.scaled_matmul, takes_grids=(0,)),
}

OPERATORS = {("", kind): row for kind, row in _STANDARD.items()}
OPERATORS |= {(RUNTIME, kind): row for kind, row in _RUNTIME.items()}
