"""Draws a random, valid node of each ONNX operator: its ranks, types, signs, attributes and operator set."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOATS = ("f4", "f4", "f2")
SIGNED = (*FLOATS, "i4", "i8", "i8", "i1")
NUMBERS = (*SIGNED, "u1")
INTEGERS = ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
ANY = (*NUMBERS, "?")
BYTES = ("u1", "i1")


class Draw:
    """One node in the making. An operand is an input, a constant, or an image that a pool has passed on."""

    def __init__(self, domain, kind, rng):
        self.domain, self.kind, self.rng = domain, kind, rng
        self.opset = self.pick(9, 10, 11, 13, 17, 18, 19, 21, 22, 23, 24)
        self.nodes, self.constants, self.inputs, self.outputs = [], [], {}, []
        self.rounds_to_codes = False

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high, count=None):
        return self.rng.integers(low, high + 1, count).tolist()

    def flag(self):
        return self.between(0, 1)

    def maybe(self, value):
        return self.pick(value, None)

    def real(self, low=0.2, high=2.0):
        return float(np.float32(self.rng.uniform(low, high)))

    def shape(self, least_rank=0, most_rank=4):
        return self.between(1, 5, self.between(least_rank, most_rank))

    def broadcastable(self, shape):
        return [self.pick(size, size, 1) for size in shape[self.pick(0, self.between(0, len(shape))) :]]

    def axis(self, rank):
        return self.between(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank):
        chosen = self.rng.permutation(rank)[: self.between(1, rank)].tolist()
        return [axis - rank * self.flag() if self.opset >= 11 else axis for axis in chosen]

    def array(self, shape, dtype, low=-4, high=4):
        """Some floats are halves of whole numbers, so that there are ties and zeros."""
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            values = self.rng.uniform(low, high, shape)
            ties = np.clip(np.round(values * 2) / 2, low, high)
            return np.where(self.rng.random(shape) < 0.3, ties, values).astype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.5)
        limits = np.iinfo(dtype)
        return self.rng.integers(max(int(low), limits.min), min(int(high), limits.max) + 1, shape, dtype)

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def given(self, value):
        value, way = np.asarray(value), self.pick("input", "input", "constant", "image")
        if way == "constant":
            return self.constant(value)
        self.inputs[name := f"x{len(self.inputs)}"] = value
        if way == "input" or value.dtype != np.float32 or value.ndim not in (3, 4, 5) or not value.size:
            return name
        kernel = [1] * (value.ndim - 2)
        self.nodes.append(helper.make_node("MaxPool", [name], [f"{name}_image"], kernel_shape=kernel))
        return f"{name}_image"

    def x(self, shape, dtype="f4", low=-4, high=4):
        return self.given(self.array(shape, dtype, low, high))

    def codes(self, shape, dtype):
        return self.x(shape, dtype, -128, 255)

    def weight_codes(self, shape, dtype):
        """They have seven bits, since without VNNI the runtime's sums of 8-bit products saturate."""
        return self.pick(self.given, self.constant)(self.array(shape, dtype, -63, 63))

    def scale(self, *shape, dtype="f4"):
        return self.constant(self.rng.uniform(0.01, 0.05, shape).astype(dtype))

    def zero(self, dtype, *shape):
        return self.constant(self.array(shape, dtype, -20, 20))

    def grid(self, dtype):
        return self.scale(), self.zero(dtype)

    def result_grid(self, dtype, scale=0.1):
        self.rounds_to_codes = True
        return np.float32(scale * self.real()), np.array(3 if dtype == "i1" else 120, dtype)

    def node(self, *operands, outputs=1, **attributes):
        """An operand that is no name is a constant. `outputs` is a count, or says which ones are wanted."""
        names = [x if isinstance(x, str) else "" if x is None else self.constant(x) for x in operands]
        while names and not names[-1]:
            names.pop()
        wanted = [True] * outputs if isinstance(outputs, int) else outputs
        results = [f"y{place}" if is_wanted else "" for place, is_wanted in enumerate(wanted)]
        self.nodes.append(helper.make_node(self.kind, names, results, domain=self.domain, **attributes))
        self.outputs = list(filter(None, results))

    def moved_to_inputs(self, since, *operands, moved, **attributes):
        """A node whose attributes `moved` became inputs with the operator set `since`."""
        if self.opset >= since:
            return self.node(*operands, *moved.values(), **attributes)
        return self.node(*operands, **moved, **attributes)

    def model(self):
        inputs = [
            helper.make_tensor_value_info(name, type_number(value.dtype), value.shape)
            for name, value in self.inputs.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self.outputs]
        graph = helper.make_graph(self.nodes, "draw", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def type_number(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


DRAWS = {}


def draws(kinds, domain=""):
    def register(function):
        DRAWS.update({(domain, kind): function for kind in kinds.split()})
        return function

    return register


def runtime_draws(kinds):
    return draws(kinds, "com.microsoft")


def _reach(d, dtype):
    """How large the numbers are. Products of the wider integers overflow 32 bits."""
    return d.pick(4, 30) if np.dtype(dtype).kind == "f" else d.pick(4, 200, 2**30)


def _unary(types, low=None, high=None, attributes=()):
    def draw(d):
        reach = _reach(d, dtype := d.pick(*types))
        x = d.x(d.shape(), dtype, -reach if low is None else low, high or reach)
        d.node(x, **{name: d.maybe(d.real()) for name in attributes})

    return draw


draws("Abs Neg Relu Sign")(_unary(SIGNED))
draws("Identity Size")(_unary(ANY))
draws("Asinh Atan Ceil Cos Erf Floor HardSwish Mish Round Sigmoid Sin Softplus Softsign Tanh")(_unary(FLOATS))
draws("Cosh Exp IsNaN Log Reciprocal Sinh Sqrt Tan")(_unary(FLOATS, -4, 4))
draws("Acos Asin Atanh")(_unary(FLOATS, -1, 1))
draws("Acosh")(_unary(FLOATS, 1))
draws("Not")(_unary("?"))
draws("BitwiseNot")(_unary(INTEGERS))
draws("Celu Elu LeakyRelu Swish ThresholdedRelu")(_unary(FLOATS, attributes=["alpha"]))
draws("HardSigmoid")(_unary(FLOATS, attributes=["alpha", "beta"]))
draws("Selu")(_unary(FLOATS, attributes=["alpha", "gamma"]))
runtime_draws("Gelu")(_unary(FLOATS))
runtime_draws("QuickGelu")(_unary(FLOATS, attributes=["alpha"]))


def _broadcasting(types, counts=(2,)):
    def draw(d):
        shape, reach = d.shape(), _reach(d, dtype := d.pick(*types))
        d.node(*(d.x(d.broadcastable(shape), dtype, -reach, reach) for _ in range(d.pick(*counts))))

    return draw


draws("Add Sub Mul Equal Less LessOrEqual Greater GreaterOrEqual")(_broadcasting(NUMBERS))
draws("And Or Xor")(_broadcasting("?"))
draws("BitwiseAnd BitwiseOr BitwiseXor")(_broadcasting(INTEGERS))
draws("Max Min")(_broadcasting(NUMBERS, (1, 2, 3)))
draws("Mean Sum")(_broadcasting(FLOATS, (1, 2, 3)))


@draws("Div Mod")
def _division(d):
    shape, reach = d.shape(), _reach(d, dtype := d.pick(*NUMBERS))
    divisor = d.array(d.broadcastable(shape), dtype, -9, 9)
    options = {"fmod": 1 if dtype in FLOATS else d.flag()} if d.kind == "Mod" else {}
    d.node(d.x(shape, dtype, -reach, reach), d.given(np.where(abs(divisor) <= 1, 3, divisor)), **options)


@draws("Pow")
def _power(d):
    shape, dtype = d.shape(), d.pick(*FLOATS, "i4", "i8")
    exponent = d.array(d.pick([], d.broadcastable(shape)), d.pick(dtype, "f4", "i4", "i8"), -2, 4)
    if dtype in FLOATS:
        return d.node(d.x(shape, dtype), d.given(exponent))
    base = d.array(shape, dtype, 1, 1000 if dtype == "i8" else 9)
    d.node(d.given(base * d.pick(1, 1, -1 if exponent.dtype.kind == "i" else 1)), d.given(exponent))


@draws("PRelu")
def _prelu(d):
    shape, dtype = d.shape(), d.pick(*FLOATS)
    d.node(d.x(shape, dtype), d.x(d.broadcastable(shape), dtype))


@draws("Where")
def _where(d):
    shape, dtype = d.shape(), d.pick(*NUMBERS)
    d.node(*(d.x(d.broadcastable(shape), kind) for kind in ("?", dtype, dtype)))


@draws("Clip")
def _clip(d):
    dtype = d.pick(*NUMBERS)
    if d.opset < 11:
        return d.node(d.x(d.shape()), min=d.maybe(d.real(-3, 1)), max=d.maybe(d.real(-1, 3)))
    largest = np.array(np.inf if dtype in FLOATS else np.iinfo(dtype).max, dtype)
    d.node(d.x(d.shape(), dtype), d.maybe(d.x([], dtype)), d.pick(None, largest, d.x([], dtype)))


@draws("Gelu")
def _gelu(d):
    d.node(d.x(d.shape(), d.pick(*FLOATS)), approximate=d.pick(None, "none", "tanh"))


@draws("IsInf")
def _is_infinite(d):
    x = d.rng.choice(np.float32([np.inf, -np.inf, np.nan, 1]), d.shape(0, 2))
    d.node(d.given(x), detect_negative=d.flag(), detect_positive=d.flag())


@draws("Cast CastLike")
def _cast(d):
    source, target = d.pick(*ANY, "u4", "f8"), d.pick(*ANY, "u4", "f8")
    reach = 2**30 if {source, target} <= {"i8", "i4", "u4", "u1", "i1", "?"} else 100
    x = d.x(d.shape(), source, 0 if target[0] == "u" and source[0] == "f" else -reach, reach)
    d.node(x, to=type_number(target)) if d.kind == "Cast" else d.node(x, d.x([2], target))


@draws("Dropout")
def _dropout(d):
    x = d.x(d.shape(), d.pick(*FLOATS))
    d.node(x, d.maybe(np.float32(0.5))) if d.opset >= 12 else d.node(x, ratio=d.maybe(0.5))


@draws("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd")
@draws("ReduceSum ReduceSumSquare")
def _reduction(d):
    dtype, shape = d.pick(*FLOATS) if "Log" in d.kind else d.pick(*SIGNED), d.shape(1, 3)
    reach = 2**30 if dtype == "i8" and d.kind[6:] in ("L1", "Sum", "Max", "Mean") else 4
    low = 1 if d.kind == "ReduceLogSum" else -reach
    x = d.x(shape, dtype, -1, 1.5) if d.kind == "ReduceProd" else d.x(shape, dtype, low, reach)
    since = 13 if d.kind == "ReduceSum" else 18
    options = {"noop_with_empty_axes": d.flag()} if d.opset >= since else {}
    d.moved_to_inputs(since, x, moved={"axes": d.maybe(d.axes(len(shape)))}, keepdims=d.flag(), **options)


@draws("ArgMax ArgMin")
def _arg_extreme(d):
    shape, last = d.shape(1), d.flag() if d.opset >= 12 else None
    x = d.x(shape, d.pick(*NUMBERS))
    d.node(x, axis=d.maybe(d.axis(len(shape))), keepdims=d.flag(), select_last_index=last)


@draws("TopK")
def _top_k(d):
    axis, largest = d.axis(len(shape := d.shape(1))), d.flag() if d.opset >= 11 else None
    x, count = d.x(shape, d.pick(*NUMBERS)), d.between(1, shape[axis])
    d.moved_to_inputs(
        10, x, moved={"k": [count] if d.opset >= 10 else count}, axis=axis, largest=largest, outputs=2
    )


@draws("CumSum")
def _cumulative_sum(d):
    shape, reach = d.shape(1), _reach(d, dtype := d.pick(*SIGNED))
    d.node(d.x(shape, dtype, -reach, reach), d.axis(len(shape)), exclusive=d.flag(), reverse=d.flag())


@draws("Softmax LogSoftmax")
def _softmax(d):
    shape = d.shape(2)
    d.node(d.x(shape, d.pick(*FLOATS), -30, 30), axis=d.maybe(d.axis(len(shape))))


@draws("LpNormalization")
def _lp_norm(d):
    shape = d.shape(1)
    d.node(d.x(shape, d.pick(*FLOATS)), axis=d.axis(len(shape)), p=d.pick(None, 1, 2))


@draws("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _layer_norm(d):
    dtype, axis = d.pick(*FLOATS), d.axis(len(shape := [*d.shape(0, 3), d.between(3, 9)]))
    is_centred = d.kind == "LayerNormalization"
    bias, outputs = (d.maybe(d.x(shape[axis:], dtype)), d.pick(1, 3)) if is_centred else (None, 1)
    d.node(d.x(shape, dtype), d.x(shape[axis:], dtype), bias, axis=axis, epsilon=d.real(), outputs=outputs)


@draws("BatchNormalization InstanceNormalization GroupNormalization")
def _channel_norm(d):
    dtype, groups = d.pick(*FLOATS), d.between(1, 3)
    shape = [d.between(1, 3), groups * d.between(1, 3), *d.shape(d.kind != "BatchNormalization", 3)]
    sizes, options = shape[1:2], {"num_groups": groups} if d.kind == "GroupNormalization" else {}
    if d.kind == "BatchNormalization" and not d.between(0, 3):
        d.opset, options, sizes = 8, {"spatial": 0}, shape[1:]
    vectors = [d.x(sizes, dtype), d.x(sizes, dtype)]
    vectors += [d.x(sizes, dtype), d.x(sizes, dtype, 0)] if d.kind == "BatchNormalization" else []
    d.node(d.x(shape, dtype), *vectors, epsilon=d.real(), **options)


@draws("LRN")
def _local_response_norm(d):
    options = {name: d.maybe(d.real()) for name in ("alpha", "beta", "bias")}
    d.node(d.x(d.shape(4), d.pick(*FLOATS)), size=d.pick(1, 3, 5), **options)


def _product_shapes(d):
    batch, (rows, depth, columns) = d.shape(0, 2), d.between(1, 6, 3)
    return [*d.broadcastable(batch), rows, depth], [*d.pick([], d.broadcastable(batch)), depth, columns]


@draws("MatMul")
def _matmul(d):
    (left, right), reach = _product_shapes(d), _reach(d, dtype := d.pick(*SIGNED))
    shapes = d.pick(left, left, left[-1:]), d.pick(right, right, left[-1:])
    d.node(*(d.x(shape, dtype, -reach, reach) for shape in shapes))


def _activation(d):
    kind = d.pick("Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Clip")
    return kind, {"LeakyRelu": [d.real()], "HardSigmoid": [0.3, 0.4], "Clip": [-1.0, 2.0]}.get(kind)


@draws("Gemm")
@runtime_draws("FusedGemm")
def _gemm(d):
    (rows, depth, columns), dtype = d.between(1, 6, 3), d.pick(*FLOATS)
    options = {
        "transA": d.flag(),
        "transB": d.flag(),
        "alpha": d.maybe(d.real()),
        "beta": d.pick(None, 0.0, 1.5),
    }
    if d.domain:
        kind = d.pick(
            "Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "LeakyRelu", "Elu", "HardSigmoid", "Selu"
        )
        names = {"LeakyRelu": "alpha", "Elu": "alpha", "HardSigmoid": "alpha beta", "Selu": "alpha gamma"}
        options |= {f"activation_{name}": d.real() for name in names.get(kind, "").split()}
        options["activation"] = kind
    a = d.x([depth, rows] if options["transA"] else [rows, depth], dtype)
    b = d.x([columns, depth] if options["transB"] else [depth, columns], dtype)
    d.node(a, b, d.maybe(d.x(d.broadcastable([rows, columns]), dtype)), **options)


@runtime_draws("FusedMatMul TransposeMatMul")
def _fused_matmul(d):
    batch, (rows, depth, columns), options, operands = d.shape(0, 2), d.between(1, 6, 3), {}, []
    for side, sizes in (("A", [rows, depth]), ("B", [depth, columns])):
        options[f"trans{side}"] = d.flag()
        first, second = sizes[::-1] if options[f"trans{side}"] else sizes
        if batch and d.kind == "FusedMatMul" and d.flag():
            options[f"transBatch{side}"] = 1
            operands.append(d.x([first, *batch, second]))
        else:
            operands.append(d.x([*batch, first, second]))
    d.node(*operands, alpha=d.maybe(d.real()), **options)


@draws("Einsum")
def _einsum(d):
    equation = d.pick("ij,jk->ik", "bij, bkj -> bik", "ij,kj", "ii->i", "...ij->...ji", "ij->", "i,j,k->kj")
    sizes, dtype = dict(zip("bijk.", d.between(1, 4, 5), strict=True)), d.pick(*SIGNED)
    terms = equation.replace(" ", "").replace("...", ".").split("->")[0].split(",")
    d.node(*(d.x([sizes[letter] for letter in term], dtype) for term in terms), equation=equation)


def _window(d, rank, dilates=True):
    """The attributes of a window, and the sizes of an image that holds it."""
    kernel, mode = d.between(1, 3, rank), d.pick(None, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    dilations = d.between(1, 2, rank) if dilates and mode in (None, "VALID") else None
    pads = [d.between(0, size - 1) for size in kernel * 2] if mode is None else None
    options = {"kernel_shape": kernel, "strides": d.maybe(d.between(1, 3, rank)), "dilations": dilations}
    return options | {"pads": d.maybe(pads), "auto_pad": mode}, d.between(5, 8, rank)


def _conv_shapes(d, rank):
    (options, sizes), (groups, inputs, outputs) = _window(d, rank), d.between(1, 3, 3)
    weight = [groups * outputs, inputs, *options["kernel_shape"]]
    return [d.between(1, 2), groups * inputs, *sizes], weight, options | {"group": groups}


@draws("Conv")
def _conv(d):
    (image, weight, options), dtype = _conv_shapes(d, d.between(1, 3)), d.pick(*FLOATS)
    d.node(d.x(image, dtype), d.x(weight, dtype), d.maybe(d.x(weight[:1], dtype)), **options)


@runtime_draws("FusedConv")
def _fused_conv(d):
    (image, weight, options), (kind, numbers) = _conv_shapes(d, d.between(1, 2)), _activation(d)
    residual = None
    if d.flag():
        options = {"group": options["group"], "auto_pad": "SAME_UPPER"}
        residual = d.x([image[0], weight[0], *image[2:]])
    operands = d.x(image, "f4", -1, 1), d.x(weight, "f4", -1, 1), d.maybe(d.x(weight[:1])), residual
    d.node(*operands, activation=kind, activation_params=numbers, **options)


@draws("ConvTranspose")
def _conv_transpose(d):
    (image, (outputs, _, *kernel), options), dtype = _conv_shapes(d, rank := d.between(1, 3)), d.pick(*FLOATS)
    strides = options["strides"] or [1] * rank
    options["output_padding"] = d.maybe([d.between(0, stride - 1) for stride in strides])
    if not options["pads"] and not d.between(0, 2):
        full = (np.array(image[2:]) - 1) * strides + kernel
        options["output_shape"] = (full - d.between(0, 2, rank)).tolist()
    weight = d.x([image[1], outputs // options["group"], *kernel], dtype)
    d.node(d.x(image, dtype), weight, d.maybe(d.x([outputs], dtype)), **options)


@draws("AveragePool MaxPool")
def _pool(d):
    is_mean = d.kind == "AveragePool"
    options, sizes = _window(d, d.between(1, 3), d.opset >= (19 if is_mean else 10))
    options["ceil_mode"] = d.flag() if d.opset >= 10 else None
    options["count_include_pad"] = d.flag() if is_mean else None
    d.node(d.x([*d.between(1, 3, 2), *sizes], d.pick(*FLOATS, "f4" if is_mean else "i1")), **options)


@draws("GlobalAveragePool GlobalMaxPool")
def _global_pool(d):
    d.node(d.x(d.shape(3, 5), d.pick(*FLOATS)))


@draws("Resize Upsample")
def _resize(d):
    shape, mode = [*d.between(1, 2, 2), *d.between(1, 30, 2)], d.pick("nearest", "nearest", "linear", "cubic")
    x = d.x(shape, d.pick("f4", "f4", "f2", "f4" if mode == "cubic" else d.pick("u1", "i4")), -100, 100)
    d.rounds_to_codes = mode == "linear"
    scales = np.float32([1, 1, *(d.pick(0.5, 0.6, 1, 1.5, 2, 3, d.real()) for _ in range(2))])
    if d.kind == "Upsample" or d.opset < 11:
        d.opset = 9 if d.kind == "Upsample" else 10
        return d.node(x, scales if d.opset == 10 else np.maximum(scales, 1), mode=mode)
    d.opset = max(d.opset, 13)
    options = {
        "coordinate_transformation_mode": d.pick(
            None, "align_corners", "asymmetric", "half_pixel_symmetric", "pytorch_half_pixel"
        ),
        "nearest_mode": d.pick(None, "ceil", "floor", "round_prefer_ceil", "round_prefer_floor"),
        "axes": d.maybe([2, 3]) if d.opset >= 18 else None,
    }
    options |= {"cubic_coeff_a": d.maybe(-0.5), "exclude_outside": d.flag()} if mode == "cubic" else {}
    first, sizes = 2 if options["axes"] else 0, [*shape[:2], *d.between(1, 30, 2)]
    d.node(x, None, *d.pick([scales[first:]], [None, sizes[first:]]), mode=mode, **options)


@draws("DepthToSpace SpaceToDepth")
def _blocks(d):
    (batch, channels, height, width), size = d.shape(4), d.between(1, 3)
    if d.kind == "SpaceToDepth":
        return d.node(d.x([batch, channels, height * size, width * size]), blocksize=size)
    x = d.x([batch, channels * size**2, height, width], d.pick(*FLOATS))
    d.node(x, blocksize=size, mode=d.pick(None, "DCR", "CRD"))


def _any(d, shape):
    return d.x(shape, d.pick(*ANY))


@draws("Shape")
def _shape(d):
    ends = {"start": d.maybe(d.between(-5, 5)), "end": d.maybe(d.between(-5, 5))} if d.opset >= 15 else {}
    d.node(_any(d, d.shape()), **ends)


@draws("Reshape")
def _reshape(d):
    shape = d.shape(1)
    d.node(_any(d, shape), d.pick([-1], [0, -1], shape[::-1], [1, math.prod(shape[1:]), -1]))


@draws("Flatten")
def _flatten(d):
    rank = len(shape := d.shape(1))
    d.node(_any(d, shape), axis=d.pick(None, rank, d.axis(rank)))


@draws("Squeeze")
def _squeeze(d):
    axes = d.axes(len(shape := np.array(d.shape(1))))
    shape[axes] = 1
    d.moved_to_inputs(13, _any(d, shape), moved={"axes": d.maybe(axes)})


@draws("Unsqueeze")
def _unsqueeze(d):
    axes = d.axes(rank := d.between(1, 5))
    d.moved_to_inputs(13, _any(d, d.between(1, 4, rank - len(axes))), moved={"axes": axes})


@draws("Transpose")
def _transpose(d):
    shape = d.shape(1)
    d.node(_any(d, shape), perm=d.maybe(d.rng.permutation(len(shape)).tolist()))


@draws("Concat")
@runtime_draws("QLinearConcat")
def _concat(d):
    axis, dtype = d.axis(len(shape := d.shape(1))), d.pick(*BYTES) if d.domain else d.pick(*ANY)
    operands = list(d.result_grid(dtype)) if d.domain else []
    for _ in range(d.between(1, 3)):
        shape[axis] = d.between(1 if d.domain else 0, 3)
        operands += [d.codes(shape, dtype), *d.grid(dtype)] if d.domain else [d.x(shape, dtype)]
    d.node(*operands, axis=axis)


@draws("Split")
def _split(d):
    axis, count = d.axis(len(shape := d.shape(1))), d.between(1, 3)
    sizes = d.maybe(d.between(0, 3, count))
    is_counted = sizes is None and d.opset >= 18
    shape[axis] = sum(sizes) if sizes else 3 * count - is_counted * d.flag()
    options = {"axis": axis, "num_outputs": count if is_counted else None, "outputs": count}
    d.moved_to_inputs(13, _any(d, shape), moved={"split": sizes}, **options)


@draws("Slice")
def _slice(d):
    axes = d.axes(len(shape := d.shape(1)))
    bounds = (*range(-7, 8), 2**63 - 1, -(2**63), 2**31 - 1)
    moved = {name: [d.pick(*bounds) for _ in axes] for name in ("starts", "ends")} | {"axes": axes}
    moved |= {"steps": d.maybe([d.pick(1, 2, -1, -1, -3, 2**40) for _ in axes])} if d.opset >= 10 else {}
    d.moved_to_inputs(10, _any(d, shape), moved=moved)


@draws("Pad")
def _pad(d):
    mode, rank = d.pick("constant", "reflect", "edge", "wrap"), d.between(1, 4)
    axes = d.maybe(d.axes(rank)) if d.opset >= 18 else None
    pads, dtype = d.between(-1, 2, 2 * len(axes or range(rank))), d.pick(*NUMBERS)
    value = d.maybe(d.x([], dtype) if d.opset >= 11 else d.real())
    moved = {"pads": pads, "value": value} | ({"axes": axes} if axes else {})
    d.opset = max(d.opset, 19) if mode == "wrap" and d.opset >= 11 else d.opset
    mode = "edge" if mode == "wrap" and d.opset < 11 else mode
    d.moved_to_inputs(11, d.x(d.between(4, 6, rank), dtype), moved=moved, mode=mode)


@draws("Expand")
def _expand(d):
    shape = d.shape()
    d.node(_any(d, d.broadcastable(shape)), np.int64(d.broadcastable(shape)))


@draws("Tile")
def _tile(d):
    shape = d.shape(1)
    d.node(_any(d, shape), d.between(0, 3, len(shape)))


@draws("Trilu")
def _triangle(d):
    d.node(_any(d, d.shape(2)), d.maybe(d.between(-5, 5)), upper=d.flag())


@draws("ConstantOfShape")
def _constant_of_shape(d):
    value = numpy_helper.from_array(d.array([1], d.pick(*ANY)))
    d.node(np.int64(d.between(0, 3, d.between(0, 3))), value=d.maybe(value))


@draws("Range")
def _range(d):
    dtype = d.pick("f4", "i2", "i4", "i8")
    start, limit = d.array([2], dtype, -20, 20) + (2**60 * d.flag() if dtype == "i8" else 0)
    d.node(start, limit, np.array(d.pick(1, -1) * d.pick(1, 3, 0.1 if dtype == "f4" else 2), dtype))


def _indices(d, shape, size):
    return d.x(shape, d.pick("i4", "i8"), -size, size - 1)


@draws("Gather")
def _gather(d):
    axis = d.axis(len(shape := d.shape(1)))
    d.node(_any(d, shape), _indices(d, d.shape(0, 2), shape[axis]), axis=axis)


@draws("GatherElements")
def _gather_elements(d):
    axis = d.axis(len(shape := d.shape(1)))
    sizes = [d.between(1, size) for size in shape]
    sizes[axis] = d.between(1, 6)
    d.node(_any(d, shape), _indices(d, sizes, shape[axis]), axis=axis)


@draws("GatherND")
def _gather_nd(d):
    batch, shape = d.shape(0, 2 if d.opset >= 12 else 0), d.shape(1, 3)
    indices = d.x([*batch, *d.shape(0, 2), d.between(1, len(shape))], "i8", -min(shape), min(shape) - 1)
    d.node(_any(d, batch + shape), indices, batch_dims=len(batch) or None)


@draws("ScatterElements ScatterND")
def _scatter(d):
    """Only a reduction says what becomes of an index that is repeated."""
    shape, dtype, reduction = (
        d.shape(1),
        d.pick("f4", "i4", "i8"),
        d.pick(None, None, "add", "mul", "max", "min"),
    )
    axis = d.axis(len(shape)) if d.kind == "ScatterElements" else 0
    order = (
        d.rng.choice(shape[axis], d.between(1, shape[axis]), replace=bool(reduction)) - shape[axis] * d.flag()
    )
    if d.kind == "ScatterND":
        indices, sizes, options = order[:, None], [len(order), *shape[1:]], {}
    else:
        sizes = [d.between(1, size) for size in shape]
        sizes[axis], options = len(order), {"axis": axis}
        indices = order[np.indices(sizes)[axis]]
    d.node(d.x(shape, dtype), d.given(indices), d.x(sizes, dtype), reduction=reduction, **options)


@draws("OneHot")
def _one_hot(d):
    shape, kind = d.shape(1, 3), d.pick("i8", "i4", "f4")
    depth, values = np.array(d.between(1, 5), d.pick("i8", kind)), d.x([2], d.pick("f4", "i8", "i4"))
    d.node(d.given(d.array(shape, "i8", -6, 6).astype(kind)), depth, values, axis=d.axis(len(shape) + 1))


@draws("Attention")
def _attention(d):
    (batch, groups, share, queries, keys, features), dtype = d.between(1, 4, 6), d.pick(*FLOATS)
    d.opset, is_flat = d.pick(23, 24), d.flag()
    heads = [(groups * share, queries), (groups, keys), (groups, keys)]
    shapes = [
        [batch, rows, count * features] if is_flat else [batch, count, rows, features]
        for count, rows in heads
    ]
    mask = d.x([*d.pick([], [batch, 1], [batch, groups * share]), queries, keys], d.pick("?", dtype))
    options = {"q_num_heads": groups * share, "kv_num_heads": groups} if is_flat else {}
    options |= {"is_causal": d.flag(), "scale": d.maybe(d.real()), "softcap": d.maybe(d.real())}
    d.node(*(d.x(shape, dtype, -1, 1) for shape in shapes), d.maybe(mask), **options)


@runtime_draws("BiasGelu FastGelu")
def _bias_gelu(d):
    shape = d.shape(1)
    d.node(d.x(shape), d.maybe(d.x(shape[-1:])))


@runtime_draws("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_norm(d):
    shape, dtype = [*d.between(1, 3, 2), d.between(3, 9)], d.pick(*FLOATS)
    vectors = [d.maybe(d.x(shape[-1:], dtype)) for _ in range(1 if "Simplified" in d.kind else 2)]
    operands = d.x(shape, dtype), d.x(d.pick(shape, shape[1:]), dtype), d.x(shape[-1:], dtype), *vectors
    d.node(*operands, epsilon=d.maybe(d.real()), outputs=d.pick(1, [True, False, False, True]))


@runtime_draws("EmbedLayerNormalization QEmbedLayerNormalization")
def _embed_norm(d):
    shape, has_segments = d.between(1, 4, 2), d.flag()
    ids = [d.x(shape, "i4", 0, 4), d.x(shape, "i4", 0, 1) if has_segments else None]
    sizes = [[5, 8], [6, 8], [2, 8] if has_segments else None, [8], [8]]
    mask = d.maybe(d.given(np.int32(np.arange(shape[1]) <= d.array([shape[0], 1], "i4", 0, 3))))
    if d.kind.startswith("Q"):
        parts = [
            [size and make(size) for size in sizes]
            for make in (
                lambda size: d.weight_codes(size, "u1"),
                lambda size: d.scale(),
                lambda size: d.zero("u1"),
            )
        ]
        return d.node(*ids, *parts[0], mask, *parts[1], *parts[2], epsilon=d.real(), outputs=2)
    positions = d.maybe(d.x(d.pick(shape, [1, shape[1]]), "i4", 0, 5))
    d.node(*ids, *(size and d.x(size) for size in sizes), mask, positions, outputs=d.pick(2, 3))


@runtime_draws("Attention QAttention MultiHeadAttention")
def _fused_attention(d):
    batch, tokens, heads, features = d.between(1, 4, 4)
    width, lengths = heads * features, d.array([batch], "i4", 1, tokens)
    seen = np.int32(np.arange(tokens) < lengths[:, None])
    masks = [lengths, seen, np.concatenate([lengths, lengths // 2]), np.repeat(seen[:, None], tokens, 1)]
    mask = d.maybe(d.given(d.pick(*masks[: 2 if d.kind == "MultiHeadAttention" else 4])))
    options = {"num_heads": heads, "unidirectional": d.flag(), "scale": d.maybe(d.real())}
    bias, addend = d.x([3 * width], "f4", -1, 1), d.maybe(d.x([d.pick(1, batch), heads, tokens, tokens]))
    if d.kind == "MultiHeadAttention":
        d.node(
            *(d.x([batch, tokens, width], "f4", -1, 1) for _ in range(3)),
            d.maybe(bias),
            mask,
            addend,
            **options,
        )
    elif d.kind == "QAttention":
        x, weight = d.x([batch, tokens, 5], "u1", 0, 40), d.weight_codes([5, 3 * width], "i1")
        d.node(
            x,
            weight,
            bias,
            d.scale(),
            d.scale(*d.pick([], [3 * width])),
            mask,
            d.zero("u1"),
            d.zero("i1"),
            **options,
        )
    else:
        sizes = d.maybe([width, width, 2 * width])
        columns = sum(sizes or [3 * width])
        operands = (d.x(shape, "f4", -1, 1) for shape in ([batch, tokens, 5], [5, columns], [columns]))
        d.node(*operands, mask, None, addend, qkv_hidden_sizes=sizes, **options)


@draws("QuantizeLinear DequantizeLinear")
@runtime_draws("QuantizeLinear DequantizeLinear")
def _linear_grid(d):
    axis, dtype = d.axis(len(shape := d.shape(1))), d.pick(*BYTES, "i2", "u2")
    block = d.maybe(2) if d.opset >= 21 and not d.domain else None
    sizes = list(shape) if block else d.pick([], [shape[axis]])
    if block:
        sizes[axis] = -(-shape[axis] // block)
    real, d.rounds_to_codes = d.pick(*FLOATS), True
    x = d.x(shape, real) if d.kind == "QuantizeLinear" else d.codes(shape, dtype)
    zero = d.maybe(d.zero(dtype, *sizes))
    names_type = d.kind == "QuantizeLinear" and d.opset >= 21 and not d.domain
    options = {"block_size": block, "output_dtype": d.maybe(type_number(dtype)) if names_type else None}
    d.node(x, d.scale(*sizes, dtype=real), zero, axis=axis if sizes else None, **options)


@draws("DynamicQuantizeLinear")
def _dynamic_quantize(d):
    d.rounds_to_codes = True
    d.node(d.x(d.shape(1), "f4", *d.pick((-4, 4), (1, 4), (-4, -1), (0, 0))), outputs=3)


@draws("MatMulInteger QLinearMatMul")
@runtime_draws("DynamicQuantizeMatMul MatMulIntegerToFloat")
def _integer_product(d):
    (left, right), (x_type, weight_type) = _product_shapes(d), (d.pick(*BYTES) for _ in range(2))
    sizes = d.pick([], right[-1:]) if len(right) == 2 else []
    x, (x_scale, x_zero), weight = d.codes(left, x_type), d.grid(x_type), d.weight_codes(right, weight_type)
    scale, zero, bias = d.scale(*sizes), d.zero(weight_type, *sizes), d.maybe(d.x(right[-1:]))
    if d.kind == "MatMulInteger":
        d.node(x, weight, d.maybe(x_zero), d.maybe(zero))
    elif d.kind == "QLinearMatMul":
        d.node(x, x_scale, x_zero, weight, scale, zero, *d.result_grid(x_type))
    elif d.kind == "MatMulIntegerToFloat":
        d.node(x, weight, x_scale, scale, d.maybe(x_zero), d.maybe(zero), bias)
    else:  # without ties, which could round either way
        d.node(d.given(d.rng.standard_normal(left, "f")), weight, scale, d.maybe(zero), bias)


@runtime_draws("QGemm")
def _integer_gemm(d):
    (rows, depth, columns), dtype, flips = d.between(1, 6, 3), d.pick(*BYTES), d.between(0, 1, 2)
    sizes = d.pick([], [columns])
    a = d.codes([depth, rows] if flips[0] else [rows, depth], dtype), *d.grid(dtype)
    b = (
        d.weight_codes([columns, depth] if flips[1] else [depth, columns], "i1"),
        d.scale(*sizes),
        d.zero("i1", *sizes),
    )
    rest = d.maybe(d.x([columns], "i4", -999, 999)), *d.pick((), d.result_grid(dtype))
    d.node(*a, *b, *rest, transA=flips[0], transB=flips[1], alpha=d.maybe(d.real()))


@draws("ConvInteger QLinearConv")
def _integer_conv(d):
    (image, weight, options), dtype, weight_type = (
        _conv_shapes(d, d.between(1, 2)),
        d.pick(*BYTES),
        d.pick(*BYTES),
    )
    x, codes, zero = d.codes(image, dtype), d.weight_codes(weight, weight_type), d.zero(weight_type)
    if d.kind == "ConvInteger":
        return d.node(x, codes, d.maybe(d.zero(dtype)), d.maybe(zero), **options)
    scale, bias = d.scale(*d.pick([], weight[:1])), d.maybe(d.x(weight[:1], "i4", -999, 999))
    d.node(x, *d.grid(dtype), codes, scale, zero, *d.result_grid(dtype, 0.5), bias, **options)


@runtime_draws("QLinearAdd QLinearMul QLinearWhere QLinearLeakyRelu QLinearSigmoid QLinearSoftmax")
def _between_codes(d):
    shape, dtype = d.shape(2), d.pick(*BYTES)
    operands, options = [d.codes(shape, dtype), *d.grid(dtype)], {}
    if d.kind in ("QLinearAdd", "QLinearMul", "QLinearWhere"):
        operands += [d.codes(d.broadcastable(shape), dtype), *d.grid(dtype)]
    if d.kind == "QLinearSoftmax":
        d.rounds_to_codes, grid = True, (np.float32(1 / 256), np.array(np.iinfo(dtype).min, dtype))
        return d.node(*operands, *grid, axis=d.axis(len(shape)), opset=d.pick(11, 13))
    options = {"alpha": d.maybe(d.real())} if d.kind == "QLinearLeakyRelu" else {}
    d.node(*[d.x(shape, "?")] * (d.kind == "QLinearWhere"), *operands, *d.result_grid(dtype, 0.05), **options)


@runtime_draws("QLinearAveragePool QLinearGlobalAveragePool")
def _pool_of_codes(d):
    (options, sizes), dtype = _window(d, d.between(1, 2), dilates=False), d.pick(*BYTES)
    options = {} if "Global" in d.kind else options | {"count_include_pad": d.flag()}
    d.node(d.codes([2, 3, *sizes], dtype), *d.grid(dtype), *d.result_grid(dtype, 0.03), **options)


@runtime_draws("MatMulNBits GatherBlockQuantized")
def _block_codes(d):
    (outputs, blocks), bits, block, dtype = d.between(2, 4, 2), d.pick(4, 8), d.pick(16, 32), d.pick(*FLOATS)
    codes = d.array([outputs, blocks, block * bits // 8], "u1", 0, 255)
    scale = d.scale(outputs, blocks, dtype=dtype)
    zero = d.maybe(d.array([outputs, -(-blocks * bits // 8)], "u1", 0, 255))
    if d.kind == "GatherBlockQuantized":
        indices = _indices(d, d.shape(1, 2), outputs)
        return d.node(codes.reshape(outputs, -1), indices, scale, zero, bits=bits, block_size=block)
    depth = blocks * block - d.pick(0, 3)
    x, bias = d.x([*d.shape(1, 2), depth], dtype), d.maybe(d.array([outputs], dtype))
    d.node(x, codes, scale, zero, None, bias, K=depth, N=outputs, bits=bits, block_size=block)


@draws("GRU LSTM RNN")
def _recurrent(d):
    (steps, batch, inputs, hidden), dtype = d.between(1, 4, 4), d.pick(*FLOATS)
    direction, gates = d.pick(None, "reverse", "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[d.kind]
    count = 2 if direction == "bidirectional" else 1
    shapes = [[steps, batch, inputs], [count, gates * hidden, inputs], [count, gates * hidden, hidden]]
    optional = [[count, 2 * gates * hidden], [count, batch, hidden]]
    optional += [[count, batch, hidden], [count, 3 * hidden]] if d.kind == "LSTM" else []
    bias, *states = (d.maybe(d.x(shape, dtype, -1, 1)) for shape in optional)
    options = {"direction": direction, "hidden_size": hidden, "clip": d.maybe(d.real())}
    options |= {"LSTM": {"input_forget": d.flag()}, "GRU": {"linear_before_reset": d.flag()}}.get(d.kind, {})
    if d.flag():  # For an RNN, the runtime takes an alpha and a beta for every activation.
        kinds = ["HardSigmoid", "Affine", "ScaledTanh"]
        kinds += [] if d.kind == "RNN" else ["Relu", "Softsign", "LeakyRelu", "Elu", "Tanh"]
        names = [d.pick(*kinds) for _ in range(count * max(gates - 1, 1))]
        options |= {"activations": names} | {
            f"activation_{key}": [d.real(0.2, 1) for _ in names] for key in ("alpha", "beta")
        }
    operands = (d.x(shape, dtype, -1, 1) for shape in shapes)
    d.node(
        *operands,
        bias,
        d.maybe(d.x([batch], "i4", 0, steps)),
        *states,
        outputs=3 if d.kind == "LSTM" else 2,
        **options,
    )


@draws("GridSample")
def _grid_sample(d):
    shape, dtype = d.shape(4, 5 if d.opset >= 20 else 4), d.pick(*FLOATS)
    mode = d.pick(None, "nearest", *(["linear", "cubic"] if d.opset >= 20 else ["bilinear", "bicubic"]))
    grid = d.x([shape[0], *d.between(1, 3, len(shape) - 2), len(shape) - 2], dtype, -2, 2)
    padding = d.pick(None, "border", "reflection")
    d.node(d.x(shape, dtype), grid, mode=mode, padding_mode=padding, align_corners=d.flag())


@draws("STFT")
def _short_time_fourier(d):
    length, parts, window = d.pick(4, 5, 8, 12), d.pick(1, 1, 2), d.flag()
    signal = d.x([d.between(1, 2), d.between(12, 30), parts])
    frame = (d.x([length]), d.maybe(length)) if window else (None, length)
    d.node(signal, d.between(1, 5), *frame, onesided=d.flag() if parts == 1 else 0)
