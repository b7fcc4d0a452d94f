"""Draws each operator of MNN's table with random ranks, types, signs and attributes.

A draw leaves out only what MNN 3.6.1 refuses, or computes from memory that is not the operand's. Each such
place has a comment.
"""

import math

import numpy as np

from mnnjax._formats.mnn import table
from mnnjax._formats.mnn.record_writer import write_records
from mnnjax._formats.mnn.schema import NC4HW4, NCHW, NHWC, OPERATORS, PARAMETER_TABLES, Record

_OPERATOR_NUMBERS = {name: number for number, name in OPERATORS.items()}
_TABLE_NUMBERS = {name: number for number, name in PARAMETER_TABLES.items()}
FLOAT, INT, BOOL = 1, 3, 10  # MNN's data types

DRAWS = {}  # for each operator, a function that adds one to a `Draw`, and returns the tensors to compare


def draws(*kinds):
    def register(function):
        DRAWS.update(dict.fromkeys(kinds, function))
        return function

    return register


class Draw:
    """A graph of one random operator and what feeds it. A value is a tensor's number."""

    def __init__(self, kind, seed, is_for_mnn=False):
        self.kind, self.rng = kind, np.random.default_rng([seed, *kind.encode()])
        self.ops, self.names, self.inputs, self.is_for_mnn = [], [], {}, is_for_mnn
        self.layout = self.pick(NCHW, NHWC)
        self.bound = 2e-5  # of the error, over the largest result
        self.outputs = [self.names[at] for at in np.ravel(DRAWS[kind](self))]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flag(self):
        return self.pick(False, True)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self, least_rank=1, most_rank=5):
        return tuple(self.between(1, 5) for _ in range(self.between(least_rank, most_rank)))

    def broadcastable(self, shape):
        return tuple(self.pick(size, size, 1) for size in shape[self.between(0, len(shape)) :])

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def axes(self, rank):
        chosen = sorted(self.rng.permutation(rank)[: self.between(1, rank)].tolist())
        return [axis - rank * self.flag() for axis in chosen]

    def floats(self, *shape):
        return np.asarray(self.rng.standard_normal(shape) * 2, np.float32)

    def ints(self, *shape, low=-9, high=9):
        return np.asarray(self.rng.integers(low, high + 1, shape), np.int32)

    def numbers(self, *shape):
        return self.pick(self.floats, self.ints)(*shape)

    def like(self, array, *shape):
        return self.floats(*shape) if array.dtype.kind == "f" else self.ints(*shape)

    def op(self, inputs, table=None, *, kind=None, outputs=1, **fields):
        kind, results = kind or self.kind, list(range(len(self.names), len(self.names) + outputs))
        self.names += [f"t{result}" for result in results]
        op = Record("Op", inputIndexes=inputs, outputIndexes=results, name=self.names[results[0]].encode())
        op |= {"type": _OPERATOR_NUMBERS[kind], "defaultDimentionFormat": self.layout}
        if table:
            op |= {"main_type": _TABLE_NUMBERS[table], "main": Record(table, **fields)}
        self.ops.append(op)
        return results[0] if outputs == 1 else results

    def input(self, value, layout=None):
        self.inputs[f"t{len(self.names)}"] = value
        fields = {"dims": value.shape, "dtype": FLOAT if value.dtype.kind == "f" else INT}
        return self.op([], "Input", kind="Input", dformat=self.layout if layout is None else layout, **fields)

    def any_input(self, value):
        """An input, which is packed now and then if it is an image."""
        may_pack = value.ndim == 4 and value.dtype.kind == "f" and self.layout == NCHW
        return self.input(value, NC4HW4 if may_pack and self.flag() else None)

    def image(self, channels, *spatial, most_items=2):
        return self.input(self.floats(self.between(1, most_items), channels, *spatial), NC4HW4)

    def constant(self, value):
        value = np.asarray(value)
        data = {"float32s": value} if value.dtype.kind == "f" else {"dataType": INT, "int32s": value}
        return self.op([], "Blob", kind="Const", dims=value.shape, dataFormat=self.layout, **data)

    def operand(self, value):
        return self.pick(self.input, self.constant)(value)

    def save(self, path):
        names = [name.encode() for name in self.names]
        net = Record("Net", bizCode=b"test", oplists=self.ops, tensorName=names)
        with path.open("wb") as stream:
            write_records(stream, net.replace(outputName=[name.encode() for name in self.outputs]))
        return path


@draws("BinaryOp")
def _(d):
    shape, number = d.shape(), d.pick(*table._BINARY.keys() - {3})  # MNN has REALDIV, but no DIV
    only_floats, only_ints = (20,), (21, 23, 24, 25, 26)
    make = d.floats if number in only_floats else d.ints if number in only_ints else d.pick(d.floats, d.ints)
    a, b = (
        make(*sizes) for sizes in d.pick((shape, d.broadcastable(shape)), (d.broadcastable(shape), shape))
    )
    if number in (7, 13, 17, 19):  # divisions
        b = np.where(b == 0, 3, b).astype(b.dtype)
    elif number == 6 and make == d.floats:  # a power
        a, b = (abs(a), b) if d.flag() else (a, np.round(b))
    elif number == 6:
        b = b % 4
    elif number in (10, 11, 12, 16) and make == d.floats:  # MNN orders two negative floats as integers
        a, b = d.pick((abs(a), b), (a, abs(b)))
    activation = make == d.floats and number < 10 and d.flag()
    inputs = [d.input(np.asarray(a)), d.operand(np.asarray(b))]
    return d.op(inputs, "BinaryOp", opType=number, activationType=activation)


@draws("UnaryOp")
def _(d):
    number = d.pick(*table._UNARY)
    x = (d.numbers if number in (0, 1, 4, 22) else d.floats)(*d.shape())
    if number in (5, 6, 8, 16, 18):  # roots, logarithms and acosh
        x = abs(x) + (number == 18)
    elif number in (12, 13, 21):  # asin, acos and atanh
        x = np.tanh(x / 2)
    elif number in (2, 3, 23):  # roundings, with ties
        x = np.round(x * 4) / 4
    d.bound = 1e-3  # MNN approximates these with short polynomials
    return d.op([d.any_input(x)], "UnaryOp", opType=number)


@draws("ELU", "ReLU", "ReLU6", "Selu", "Sigmoid", "TanH")
def _(d):
    parameter, fields = {
        "ELU": ("ELU", {"alpha": d.rng.normal()}),
        "ReLU": ("Relu", {"slope": d.pick(0, d.rng.normal())}),
        "ReLU6": ("Relu6", d.pick({}, {"minValue": -d.rng.random(), "maxValue": d.rng.random()})),
        "Selu": ("Selu", {"scale": d.rng.normal(), "alpha": d.rng.normal()}),
    }.get(d.kind, (None, {}))
    d.bound = 2e-4
    return d.op([d.any_input(d.floats(*d.shape()))], parameter, **fields)


@draws("Eltwise")
def _(d):
    shape, count = d.shape(), d.between(2, 4)
    return d.op([d.input(d.floats(*shape)) for _ in range(count)], "Eltwise", type=d.pick(*table._ELTWISE))


@draws("Select")
def _(d):
    a = d.numbers(*d.shape())
    flags, b = d.ints(*d.pick(a.shape, ()), low=0, high=1), d.like(a, *d.pick(a.shape, ()))  # all it spreads
    return d.op([d.input(flags), d.input(a), d.operand(b)])


@draws("Cast")
def _(d):
    x, target = d.numbers(*d.shape()), d.pick(*table.DATA_TYPES)
    y = d.op([d.input(abs(x) if target == 4 else x)], "CastParam", dstT=target)
    return d.op([y], "CastParam", dstT=FLOAT) if target in (4, 6) else y  # bytes cannot be read out


@draws("CastLike")
def _(d):
    return d.op([d.input(d.numbers(*d.shape())), d.operand(d.numbers(2))])


@draws("Identity", "Rank", "Size", "ZerosLike")
def _(d):
    return d.op([d.any_input(d.numbers(*d.shape()))])


@draws("Shape")
def _(d):
    shape = d.shape()
    x = d.input(d.floats(*shape), NC4HW4 if len(shape) == 4 and d.flag() else None)
    if d.layout == NHWC or d.flag():
        return d.op([x])
    start = d.between(0, len(shape) - 1)
    ends = {"start": start - len(shape) * d.flag(), "end": d.between(start + 1, len(shape) + 1)}
    return d.op([x], "ShapeParam", hasStart=d.flag(), hasEnd=d.flag(), **ends)


@draws("Range")
def _(d):
    start, step, count = d.between(-9, 9), d.pick(-3, -1, 1, 2), d.between(1, 60)
    bounds = np.int32([start, start + step * count + np.sign(step) * d.flag(), step])
    if d.flag():
        bounds = np.float32([start, start + step, step / count])
    return d.op([d.input(bounds[:1]), d.constant(bounds[1]), d.constant(bounds[2])])


@draws("Fill")
def _(d):
    return d.op([d.constant(d.shape()), d.input(d.numbers(1))])


@draws("Reduction")
def _(d):
    x, operation = (
        d.numbers(*d.shape(1, 4)),
        d.pick(*table._REDUCTIONS.keys() - {1, 2}),
    )  # it has no ASUM or SUMSQ
    if operation >= 7:  # any and all
        x = d.ints(*x.shape, low=0, high=1)
    elif operation == 6:  # a product, which must not overflow
        x = np.tanh(x) * 1.5 if x.dtype.kind == "f" else np.sign(x)
    axes, inputs = d.axes(x.ndim), [d.input(x)]
    fields = d.pick({"dim": axes}, {}, None)
    if fields is None:
        inputs.append(d.constant(axes))
    return d.op(inputs, "ReductionParam", operation=operation, keepDims=d.flag(), **fields or {})


@draws("ArgMax", "ArgMin")
def _(d):
    x = d.numbers(*d.shape())
    x = x if x.dtype.kind == "f" else abs(x)  # MNN reads the bits of integers as floats
    return d.op([d.input(x)], "ArgMax", axis=d.axis(x.ndim), topK=1)


@draws("TopKV2")
def _(d):
    shape = d.shape()
    x = (d.rng.permutation(math.prod(shape)) - 9).reshape(shape).astype(d.pick("f4", "i4"))  # without ties
    axis = d.pick([], [d.axis(x.ndim)])
    count = d.between(1, shape[(axis or [-1])[0]])
    inputs = [d.input(x), d.constant([count]), *(d.constant([at]) for at in axis)]
    return d.op(inputs, "TopKV2", outputs=2, largest=d.flag())


@draws("CumSum")
def _(d):
    x = d.numbers(*d.shape())
    return d.op([d.input(x), d.constant(d.axis(x.ndim))], "CumSum", exclusive=d.flag(), reverse=d.flag())


@draws("Softmax")
def _(d):
    x, d.bound = d.floats(*d.shape()), 2e-4
    return d.op([d.any_input(x)], "Axis", axis=d.axis(x.ndim))


@draws("LayerNorm")
def _(d):
    shape, groups = (*d.shape(1, 3), 6), d.pick(1, 1, 2)
    count, fields = d.between(1, len(shape) - 1), {"epsilon": d.pick(1e-5, 0.1), "useRMSNorm": d.flag()}
    size = math.prod(shape[1:]) // groups if groups > 1 else math.prod(shape[-count:])
    if d.flag():
        fields |= {"gamma": d.floats(size), "beta": d.floats(size)}
    axes = np.arange(-count, 0) + len(shape) * d.flag()
    return d.op([d.input(d.floats(*shape))], "LayerNorm", axis=axes, group=groups, **fields)


@draws("MatMul", "BatchMatMul")
def _(d):
    batch, (rows, depth, columns) = d.shape(0, 2), d.shape(3, 3)
    turns = d.flag(), d.flag()
    a = d.floats(*d.broadcastable(batch), *((depth, rows) if turns[0] else (rows, depth)))
    b = d.floats(*d.broadcastable(batch), *((columns, depth) if turns[1] else (depth, columns)))
    if d.kind == "BatchMatMul":  # which must have a batch
        return d.op([d.input(a[None]), d.operand(b)], "BatchMatMulParam", adjX=turns[0], adjY=turns[1])
    if not any(turns) and d.between(0, 2) == 0:  # one factor is a vector
        a, b = d.pick((d.floats(depth), b), (a, d.floats(depth)))
    inputs = [d.input(a), d.operand(b)]
    if min(a.ndim, b.ndim) > 1 and d.flag():
        inputs.append(d.constant(d.floats(columns)))
    return d.op(inputs, "MatMul", transposeA=turns[0], transposeB=turns[1])


@draws("Scale", "PReLU")
def _(d):
    channels = d.between(1, 9)
    x = d.image(channels, *d.shape(0, 2))
    if d.kind == "Scale":
        bias = d.pick({}, {"biasData": d.floats(channels)})
        return d.op([x], "Scale", channels=channels, scaleData=d.floats(channels), **bias)
    count = d.pick(1, channels)
    return d.op([x], "PRelu", slopeCount=count, slope=d.floats(count))


def _windows(d, inputs, outputs, groups):
    """The fields of a Convolution2DCommon. Its kernel fits an image of 7 by 7."""
    fields = {"inputCount": inputs, "outputCount": outputs, "group": groups, "padMode": d.between(0, 2)}
    for axis in "XY":
        size = fields[f"kernel{axis}"] = d.between(1, 4)
        fields |= {f"stride{axis}": d.between(1, min(size + 1, 3)), f"dilate{axis}": d.between(1, 2)}
    if fields["padMode"] == 0:
        pads = d.ints(4, low=0, high=2).tolist()
        fields |= d.pick({"pads": pads}, {"padX": pads[0], "padY": pads[1]})
    return fields | d.pick({}, {"relu": True}, {"relu6": True})


@draws("Convolution", "ConvolutionDepthwise", "Deconvolution", "DeconvolutionDepthwise")
def _(d):
    is_transposed, groups = d.kind.startswith("De"), d.pick(1, 1, 2)
    if "Depthwise" in d.kind:
        inputs = outputs = groups = d.between(1, 20)
    else:
        groups = 1 if is_transposed else groups  # MNN's converter splits those
        inputs, outputs = groups * d.between(1, 9), groups * d.between(1, 9)
    common = _windows(d, inputs, outputs, groups)
    if is_transposed and common["padMode"] == 0 and d.flag():
        common["outPads"] = [d.between(0, common[f"stride{axis}"] - 1) for axis in "YX"]
    if d.kind == "DeconvolutionDepthwise" and "pads" in common:  # MNN writes past an unevenly cropped result
        common["pads"] = common["pads"][:2] * 2
    weight = d.floats(inputs * outputs // groups * common["kernelX"] * common["kernelY"]) / 4
    fields = {"common": Record("Convolution2DCommon", **common), "weight": weight, "bias": d.floats(outputs)}
    return d.op([d.image(inputs, d.between(7, 11), d.between(7, 11))], "Convolution2D", **fields)


@draws("Pooling")
def _(d):
    fields = {"type": d.between(0, 1), "padType": d.between(0, 2), "isGlobal": d.between(0, 7) == 0}
    fields |= {"ceilModel": d.flag(), "countType": d.between(0, 2)}
    for axis in "XY":
        fields |= {f"kernel{axis}": d.between(1, 4), f"stride{axis}": d.between(1, 3)}
    if fields["padType"] == 0:
        pads = [d.between(0, fields[f"kernel{axis}"] // 2) for axis in "YXYX"]
        fields |= d.pick({}, {"pads": pads}, {"padY": pads[0], "padX": pads[1]})
    return d.op([d.image(d.between(1, 9), d.between(2, 9), d.between(2, 9))], "Pool", **fields)


@draws("Pooling3D")
def _(d):
    x = d.image(d.between(1, 9), *d.shape(2, 3), most_items=1)  # MNN mixes the items of a batch of volumes
    return d.op([x], "Pool3D", type=d.between(0, 1), isGlobal=True)


@draws("Interp")
def _(d):
    sizes = d.pick(d.shape(2, 2), d.shape(1, 3))
    fields = {"resizeType": d.between(1, 4), "ctm": d.between(0, 5)}
    if len(sizes) == 3:  # MNN resizes a volume in no other way
        fields = {"resizeType": d.pick(1, 4), "ctm": d.pick(0, 1, 2, 4, 5)}
    # MNN's bilinear result for a line depends on what ran before it, and may be zeros. So it gets a column.
    if len(sizes) == 1 and fields["resizeType"] == 2:
        sizes = (*sizes, 1)
    if fields["ctm"] == 0:
        fields |= {"alignCorners": d.flag(), "halfPixelCenters": d.flag()}
    inputs = [d.image(3, *sizes)]
    counts, scales = [d.between(1, 9) for _ in sizes], [d.pick(1.0, 1.5, 2.0, 2.7) for _ in sizes]
    way = d.between(0, 1 if len(sizes) == 1 else 3)
    if way < 2:
        inputs.append(d.constant([[len(d.inputs["t0"]), 3, *counts], [1.0, 1.0, *scales]][way]))
    elif way == 2:
        fields |= dict(zip(("outputWidth", "outputHeight", "outputDepth"), counts, strict=False))
    else:
        fields |= dict(zip(("widthScale", "heightScale", "depthScale"), scales, strict=False))
    return d.op(inputs, "Interp", **fields)


@draws("DepthToSpace", "SpaceToDepth")
def _(d):
    size, (batch, channels, height, width) = d.between(1, 3), d.shape(4, 4)
    grown = (channels * size**2, height, width)
    shape = (batch, *(grown if d.kind == "DepthToSpace" else (channels, height * size, width * size)))
    x = d.floats(*shape) if d.layout == NCHW else d.floats(shape[0], *shape[2:], shape[1])
    return d.op([d.any_input(x)], "DepthSpaceParam", blockSize=size, mode=d.between(0, 1))


@draws("ConvertTensor")
def _(d):
    source, dest = (d.pick(NCHW, NHWC, NC4HW4) for _ in range(2))
    return d.op([d.input(d.floats(*d.shape(2, 5)), source)], "TensorConvertInfo", source=source, dest=dest)


@draws("Reshape")
def _(d):
    x = d.numbers(*d.shape())
    sizes = d.rng.permutation([*x.shape, 1]).tolist()
    sizes[d.between(0, x.ndim)] = -1
    if d.layout == NCHW and d.flag():  # where 0 stands for the input's size
        sizes = [0 if x.shape[at : at + 1] == (size,) else size for at, size in enumerate(sizes)]
    if d.flag():
        return d.op([d.any_input(x)], "Reshape", dims=sizes, dimType=d.layout)
    return d.op([d.any_input(x), d.constant(sizes)], "Reshape", dimType=d.layout)


@draws("Flatten")
def _(d):
    x = d.numbers(*d.shape(2, 5))
    axis = d.between(0, x.ndim - 1)
    end = d.pick(0, d.between(axis, x.ndim - 1), -1)
    return d.op([d.input(x)], "Flatten", axis=axis - x.ndim * d.flag(), endAxis=end)


@draws("ExpandDims")
def _(d):
    x = d.numbers(*d.shape(1, 4))
    axis = d.axis(x.ndim + 1)
    if d.flag():
        return d.op([d.input(x)], "ExpandDims", axis=axis)
    return d.op([d.input(x), d.constant(axis)], "ExpandDims")


@draws("Squeeze", "Unsqueeze")
def _(d):
    shape = np.array(d.shape(2, 5))
    axes = d.axes(len(shape))[: len(shape) - 1]
    shape[axes] = 1
    x = d.input(d.numbers(*(shape if d.kind == "Squeeze" else np.delete(shape, axes))))
    if d.flag():
        return d.op([x, d.constant(axes)], "SqueezeParam")
    return d.op([x], "SqueezeParam", **({} if d.kind == "Squeeze" and d.flag() else {"squeezeDims": axes}))


@draws("Permute", "Transpose")
def _(d):
    x = d.numbers(*d.shape())
    order = d.rng.permutation(x.ndim)
    if d.kind == "Permute":
        return d.op([d.input(x)], "Permute", dims=order)
    return d.op([d.input(x), d.constant(order)], "Transpose")


@draws("BroadcastTo")
def _(d):
    shape = d.shape()
    return d.op(
        [d.input(d.numbers(*d.broadcastable(shape) or (1,))), d.constant(d.broadcastable(shape) or shape)]
    )


@draws("Reverse")
def _(d):
    x = d.numbers(*d.shape())
    return d.op([d.input(x), d.constant(d.between(0, x.ndim - 1))])  # MNN counts no axis from the back


@draws("GridSample")
def _(d):
    spatial = d.shape(2, 3)
    x = d.image(d.between(1, 9), *spatial)
    grid = d.input(
        d.floats(len(d.inputs["t0"]), *d.shape(len(spatial), len(spatial)), len(spatial)) / 2, NCHW
    )
    return d.op([x, grid], "GridSample", paddingMode=d.between(0, 1), alignCorners=d.flag())


@draws("LSTM", "RNN")
def _(d):
    d.layout = NCHW
    (steps, batch, features, hidden), directions = d.shape(4, 4), d.between(1, 2)
    sums, states = (4 * hidden, 2) if d.kind == "LSTM" else (hidden, 1)
    weights = [d.floats(directions, sums, *shape) / 4 for shape in ((features,), (hidden,), ())]
    inputs = [d.input(d.floats(steps, batch, features)), *map(d.constant, weights)]
    inputs += [d.input(d.floats(directions, batch, hidden)) for _ in range(d.pick(0, states))]
    return d.op(inputs, "LSTM", outputs=1 + states, outputCount=hidden)


@draws("Tile")
def _(d):
    x = d.numbers(*d.shape(1, 4))
    return d.op([d.input(x), d.constant(d.ints(x.ndim, low=1, high=3))])


@draws("Padding")
def _(d):
    x, mode = d.numbers(*d.shape(1, 4)), d.between(0, 3)
    widths = np.array([[d.between(0, min(2, size - (mode == 1))) for _ in range(2)] for size in x.shape])
    widths[:-3] = 0  # MNN fills the margins of three axes at most
    value = [d.constant(d.like(x))] if mode == 0 and d.flag() else []
    return d.op([d.input(x), d.constant(widths), *value], "PadParam", mode=mode)


@draws("Concat")
def _(d):
    x = d.numbers(*d.shape())
    axis, shape, layout = d.axis(x.ndim), list(x.shape), NC4HW4 if x.ndim == 4 and d.flag() else None
    inputs = [d.input(x.astype("f4") if layout else x, layout)]
    for _ in range(d.between(1, 3)):
        shape[axis] = d.between(1, 4)
        inputs.append(d.input(d.floats(*shape), layout) if layout else d.operand(d.like(x, *shape)))
    return d.op(inputs, "Axis", axis=axis)


@draws("Pack")
def _(d):
    x = d.numbers(*d.shape(1, 4))
    others = [d.operand(d.like(x, *x.shape)) for _ in range(d.between(0, 2))]
    return d.op([d.input(x), *others], "PackParam", axis=d.axis(x.ndim + 1))


@draws("Unpack")
def _(d):
    x = d.numbers(*d.shape(2, 5))
    axis = d.axis(x.ndim)
    return d.op([d.input(x)], "Axis", outputs=x.shape[axis], axis=axis)


@draws("Slice")
def _(d):
    shape, sizes, way = list(d.shape(1, 4)), list(d.shape(2, 3)), d.between(0, 4)
    sizes = [sizes[0]] * len(sizes) if way in (1, 2) else sizes
    axis = d.axis(len(shape))
    shape[axis] = sum(sizes)
    inputs = [d.any_input(d.numbers(*shape))]
    fields = [
        {"sourceType": 0, "slicePoints": np.cumsum(sizes)[:-1]},  # Caffe's cuts
        {"sourceType": 1, "slicePoints": [len(sizes)]},  # TensorFlow's count
        {"sourceType": 4, "slicePoints": sizes[:1]},  # PyTorch's size
        {"sourceType": 1, "slicePoints": [*sizes[:-1], d.pick(sizes[-1], -1)]},
        {"sourceType": 1},
    ][way]
    if way == 4:
        inputs.append(d.constant(sizes))
    return d.op(inputs, "Slice", outputs=len(sizes), axis=axis, **fields)


@draws("SliceTf")
def _(d):
    x = d.numbers(*d.shape())
    starts = [d.between(0, size - 1) for size in x.shape]
    sizes = [d.pick(-1, d.between(1, size - start)) for size, start in zip(x.shape, starts, strict=True)]
    return d.op([d.input(x), d.constant(starts), d.constant(sizes)])


@draws("StridedSlice")
def _(d):
    x, is_onnx = d.numbers(*d.shape()), d.flag()
    axes, bounds = d.axes(x.ndim) if is_onnx else range(d.between(1, x.ndim)), []
    for axis in axes:
        size = x.shape[axis]
        first = d.between(0, size - 1)
        end = d.between(first + 1, size + 1)
        end -= size if end < size and d.flag() else 0
        bounds.append([first - size * d.flag(), end, d.between(1, 2)])
    if is_onnx and d.between(0, 2) == 0:  # a flip, as exporters write it; other backward steps overrun in MNN
        x = d.numbers(*(size + 1 for size in x.shape[:3]))
        axes, bounds = [d.axis(x.ndim)], [[-1, -(2**31) + 1, -1]]
    starts, ends, steps = (d.constant(row) for row in np.transpose(bounds))
    if is_onnx:
        return d.op([d.input(x), starts, ends, d.constant(axes), steps], "StridedSliceParam", fromType=1)
    masks = {f"{name}Mask": d.between(0, 2 ** len(axes) - 1) for name in ("begin", "end")}
    if d.flag():
        forward = [at for at in axes if bounds[at][2] == 1]
        masks = {"shrinkAxisMask": sum(d.flag() << at for at in forward)}
    return d.op([d.input(x), starts, ends, steps], "StridedSliceParam", **masks)


@draws("Gather", "GatherV2")
def _(d):
    x, way = d.numbers(*d.shape(1, 4)), d.between(0, 2)
    axis = d.between(1 - x.ndim, x.ndim - 1) if way else 0  # MNN refuses the first axis from the back
    inputs = [d.input(x), d.operand(d.ints(*d.shape(1, 2), low=0, high=x.shape[axis] - 1))]
    if way == 1:
        return d.op(inputs, "Axis", axis=axis)
    return d.op([*inputs, d.constant(axis)] if way else inputs)


@draws("GatherElements", "ScatterElements")
def _(d):
    x = d.floats(*d.shape(1, 4))
    axis = d.axis(x.ndim)
    places = np.argsort(d.floats(*x.shape), axis).astype(np.int32)  # no place comes twice
    places = places.take(range(d.between(1, x.shape[axis])), axis)
    inputs = [d.input(x), d.operand(places)]
    if d.kind == "GatherElements":
        return d.op([*inputs, d.constant(axis)])
    inputs += [d.input(d.floats(*places.shape)), d.constant(axis)]
    return d.op(inputs, "BinaryOp", opType=d.pick(-1, 0, 2))


@draws("GatherND", "ScatterNd")
def _(d):
    x = d.floats(*d.shape(1, 4))
    indexed = x.shape[: d.between(1, x.ndim)]
    places = d.rng.permutation(np.int32(list(np.ndindex(indexed))))[: d.between(1, 4)]
    if d.kind == "GatherND":
        return d.op([d.input(x), d.operand(places)])
    places = places.reshape(*[1] * (len(indexed) - 1), *places.shape)  # MNN takes their rank for their length
    updates = d.floats(*places.shape[:-1], *x.shape[len(indexed) :])
    inputs = [d.operand(places), d.input(updates), d.constant(x.shape)]
    return d.op([*inputs, d.input(x)] if d.flag() else inputs, "BinaryOp", opType=d.pick(-1, 0, 2))


@draws("OneHot")
def _(d):
    depth, (on, off) = d.between(1, 6), d.numbers(2)
    places = d.ints(*d.shape(1, 3), low=0, high=depth - 1)
    inputs = [d.input(places), d.constant(depth), d.constant(on), d.constant(off)]
    fields = {"dType": FLOAT if on.dtype.kind == "f" else INT, "axis": d.between(-1, places.ndim)}
    return d.op(inputs, "OneHotParam", **fields)


@draws("FloatToInt8", "Int8ToFloat", "ConvInt8", "DepthwiseConvInt8")
def _(d):
    """All scales are powers of two, so that both sides meet the same ties."""
    channels, is_convolution = d.between(1, 20), "Conv" in d.kind
    outputs = d.between(1, 20) if d.kind == "ConvInt8" else channels

    def scales(count, power):
        return np.float32(2.0 ** (power + d.ints(d.pick(1, count), low=-1, high=1)))

    grid = (
        {}
        if is_convolution
        else {"zeroPoint": d.between(-9, 9), "clampMin": -90, "clampMax": d.between(9, 127)}
    )
    x = d.image(channels, d.between(7, 9), d.between(7, 9), most_items=1)  # or MNN misplaces the scales
    codes = d.op([x], "QuantizedFloatParam", kind="FloatToInt8", tensorScale=scales(channels, 4), **grid)
    if is_convolution:
        common = _windows(d, channels, outputs, 1 if d.kind == "ConvInt8" else channels)
        weight = d.ints(outputs * channels // common["group"] * common["kernelX"] * common["kernelY"])
        own = {
            "weight": weight,
            "bias": d.ints(outputs) * 9,
            "scale": np.resize(scales(outputs, -5), outputs),
        }
        fields = {"common": Record("Convolution2DCommon", **common)}
        codes = d.op([codes], "Convolution2D", symmetricQuan=Record("QuantizedFloatParam", **own), **fields)
    grid["tensorScale"] = scales(outputs, -4)
    if d.flag():
        grid["floatzeros"] = d.floats(len(grid["tensorScale"]))
    return d.op([codes], "QuantizedFloatParam", kind="Int8ToFloat", **grid)


@draws("EltwiseInt8")
def _(d):
    """MNN no longer runs it, so MNN gets the operators that it stands for."""
    shape, table = (d.between(1, 9), *d.shape(2, 2)), "QuantizedFloatParam"
    scales = [np.float32(2.0 ** d.ints(shape[0], low=-1, high=1)) for _ in range(3)]
    images = [d.image(*shape, most_items=1) for _ in range(2)]
    codes = [d.op([x], table, kind="FloatToInt8", tensorScale=[16]) for x in images]
    if d.is_for_mnn:
        terms = [d.op([codes[at]], table, kind="Int8ToFloat", tensorScale=scales[at]) for at in (0, 1)]
        total = d.op(terms, "BinaryOp", kind="BinaryOp", opType=0)
        y = d.op([total], table, kind="FloatToInt8", tensorScale=scales[2], clampMin=-127)
    else:
        grids = zip(("inputQuan0", "inputQuan1", "outputQuan"), scales, strict=True)
        y = d.op(codes, "EltwiseInt8", **{name: Record(table, tensorScale=scale) for name, scale in grids})
    return d.op([y], table, kind="Int8ToFloat", tensorScale=[1])
