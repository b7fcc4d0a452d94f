"""Finds the layers of a .mnn file, as MNN 3.6 writes it. Bare numbers are the slots of its schema."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import (
    Contents,
    StoredArray,
    StoredLayer,
    UnsupportedLayer,
    dense_layer,
    is_float,
    is_matrix,
)
from mnnjax._formats.mnn.convolution import convolution
from mnnjax._formats.mnn.embeddings import add_embeddings
from mnnjax._formats.mnn.flatbuffer import Table
from mnnjax._formats.mnn.schema import NCHW, OPERATORS
from mnnjax._formats.mnn.weights import NO_WEIGHTS, SpecFor, stored_weight

# The second of each pair of convolutions is for int8 inputs.
_CONVOLUTIONS, _DEPTHWISE = ("Convolution", "ConvInt8"), ("ConvolutionDepthwise", "DepthwiseConvInt8")
_GATHERS, _PRODUCTS, _EXTENSIONS = ("Gather", "GatherV2"), ("MatMul", "BatchMatMul"), ("Plugin", "Extra")
_OTHER_LAYERS = (
    *("Convolution3D", "ConvTranspose3D", "Deconvolution", "DeconvolutionDepthwise", "InnerProduct"),
    *("LSTM", "LSTMBlockCell", "RNN", "RNNSequenceGRU", "QuantizedDepthwiseConv2D", "TfQuantizedConv2D"),
)
_AXIS, _BLOB, _CONVOLUTION_2D, _FUSED_LINEAR_PARAMETER = 4, 7, 9, 103  # parameter types
BLOB_TYPES = {  # the slot and dtype for each data type
    1: (7, "<f4"),
    3: (5, "<i4"),
    4: (3, "u1"),
    6: (4, "i1"),
    9: (6, "<i8"),
    14: (3, jnp.bfloat16),
    19: (3, "<f2"),
}


class _Constant(NamedTuple):
    """A value that does not depend on the model's inputs. Without `tensor`, `reason` says why."""

    name: str
    is_table: bool  # whether it has, or comes from, a matrix of weights
    tensor: Tensor | None = None
    reason: str = "its weight is computed by the graph"
    data_format: int = NCHW

    def floats(self) -> Tensor:
        if self.tensor is None:
            raise UnsupportedLayer(self.reason)
        if not is_float(self.tensor.dtype):
            raise UnsupportedLayer(
                f"its weight is {self.tensor.dtype}, and any scale lies in other operators"
            )
        return self.tensor


Inputs = list[_Constant | None]


def _kind(op: Table) -> str | None:
    return OPERATORS.get(op.number(5))


def _unread(op: Table) -> str:
    """What to call an operator that has weights but gives no layer."""
    if (kind := _kind(op)) == "DepthwiseConvInt8":
        return f"{kind} with TensorFlow Lite's parameters"
    return kind if kind in _OTHER_LAYERS else f"operator {op.number(5)}"


def _read_constant(name: str, blob: Table, open_weights: Callable[[], Source]) -> _Constant:
    shape, kind = tuple(blob.numbers(0)), blob.number(2, default=1)
    if kind not in BLOB_TYPES:
        return _Constant(name, is_matrix(shape), reason=f"its weight has data type {kind}, which is not read")
    slot, dtype = BLOB_TYPES[kind]
    is_table = is_matrix(shape) and dtype not in ("<i4", "<i8")  # which are indices
    if external := blob.numbers(9, "<i8"):
        tensor = open_weights().tensor(external[0], shape, dtype, blob.what)
    elif (data := blob.array(slot, "u1")).size:
        tensor = blob.source.tensor(data.offset, shape, dtype, blob.what)
    else:
        return _Constant(name, is_table, reason=NO_WEIGHTS)
    return _Constant(name, is_table, tensor, data_format=blob.number(1, "b"))


def _bias(inputs: Inputs, outputs: int) -> Tensor | None:
    if len(inputs) < 3:
        return None
    bias = inputs[2] and inputs[2].tensor
    if not bias or bias.size != outputs or not is_float(bias.dtype):
        raise UnsupportedLayer("its bias is not a constant float for each output channel")
    return bias


def _kernel_from_input(inputs: Inputs, spec_for: SpecFor) -> StoredLayer:
    if inputs[1] is None:
        raise UnsupportedLayer("its weight is an input of the graph, not a constant of the layer")
    weight = inputs[1].floats()
    spec = spec_for(weight.size)
    if weight.shape != spec.shape or inputs[1].data_format != NCHW:
        raise UnsupportedLayer(f"its weight is a constant of shape {weight.shape} that is not marked as OIHW")
    return dense_layer(weight, spec.layout, _bias(inputs, spec.out_channels), spec.groups)


def _matrix(constant: _Constant) -> Tensor:
    weight = constant.floats()
    if len(weight.shape) != 2:
        raise UnsupportedLayer(f"its weight of shape {weight.shape} is not a matrix")
    return weight


def _matmul(op: Table, inputs: Inputs) -> StoredLayer:
    if len(inputs) < 2 or inputs[1] is None:
        raise UnsupportedLayer("its constant is the left factor of the product")
    weight, first = _matrix(inputs[1]), 1 if _kind(op) == "MatMul" else 0
    turns_input, turns_weight = (op.has(2) and op.table(2).number(first + at, "?") for at in (0, 1))
    if turns_input:
        raise UnsupportedLayer("it transposes its input, which a resource cannot carry")
    layout = "OI" if turns_weight else "IO"
    return dense_layer(weight, layout, _bias(inputs, weight.shape[layout.index("O")]))


def _gather(op: Table, inputs: Inputs) -> StoredLayer:
    assert inputs[0]
    table, axis = _matrix(inputs[0]), None
    if op.number(1, "B") == _AXIS:
        axis = op.table(2).number(0)
    elif len(inputs) < 3:
        axis = 0
    elif inputs[2] and inputs[2].tensor and inputs[2].tensor.size == 1:
        axis = inputs[2].tensor.read().item()
    if axis not in (0, -2):
        raise UnsupportedLayer("it gathers along another axis than the rows")
    return dense_layer(table, "OI")


def weight_file(source: Source, name: str) -> Source:
    """The file of external weights that an operator names, or else the model's own."""
    if not name:
        name = source.path.name + ".weight"
        names = [path.name for path in source.path.parent.iterdir() if path.name.lower() == name.lower()]
        name = name if name in names or not names else names[0]
    return source.beside(name)


class _Reader:
    def __init__(self, source: Source) -> None:
        self.contents = Contents("MNN")
        self._source, self._count, self._room = source, itertools.count(), source.size
        self._open_weights = functools.cache(functools.partial(weight_file, source))
        self._constants: dict[Hashable, _Constant] = {}
        self._builders: dict[Any, Callable[..., Any]] = {}

    def _add_from_constants(self, name: str, describe: Callable[[], StoredLayer], used: Inputs) -> None:
        def shared() -> StoredLayer:
            layer = describe()
            for constant in filter(None, used):
                self.contents.arrays.pop(constant.name, None)
            return dataclasses.replace(
                layer, build=self._builders.setdefault((layer.spec, *used), layer.build)
            )

        self.contents.add(name, shared)

    def _visit(self, name: str, op: Table, inputs: Inputs, open_weights: Callable[[], Source]) -> bool:
        """Adds an operator's layers or the reason against them, and says whether it has any."""
        kind, parameter = _kind(op), op.number(1, "B")
        has_table = any(each and each.is_table for each in inputs)

        def add_convolution(name: str, conv: Table) -> None:
            weight = functools.partial(stored_weight, conv, weight_file=open_weights)
            self.contents.add(name, convolution, conv, kind in _DEPTHWISE, weight)

        if kind in _CONVOLUTIONS + _DEPTHWISE and parameter == _CONVOLUTION_2D:
            conv = op.table(2)
            if len(inputs) < 2 or conv.has(3) or conv.has(4) or conv.array(1, "<f4").size:
                add_convolution(name, conv)
            else:
                weight = functools.partial(_kernel_from_input, inputs)
                self._add_from_constants(
                    name, lambda: convolution(conv, kind in _DEPTHWISE, weight), inputs[1:]
                )
        elif kind == "FusedLinear" and parameter == _FUSED_LINEAR_PARAMETER:
            for part, conv in enumerate(op.table(2).tables(0)):
                add_convolution(f"{name}/{part}", conv)
        elif kind in _PRODUCTS and (has_table or any(inputs[1:2])):
            self._add_from_constants(name, lambda: _matmul(op, inputs), inputs[1:])
        elif kind in _GATHERS and inputs and inputs[0] and inputs[0].is_table:
            self._add_from_constants(name, lambda: _gather(op, inputs), inputs[:1])
        elif (
            kind in (*_OTHER_LAYERS, *_CONVOLUTIONS, *_DEPTHWISE, "FusedLinear")
            or parameter == _CONVOLUTION_2D
            or (kind in _EXTENSIONS and has_table)
        ):
            self.contents.skip(name, f"MNN's {_unread(op)} is not read")
        else:
            return False
        return True

    def walk(self, graph: Table, ops_slot: int, names_slot: int) -> None:
        def value(index: int) -> Hashable:
            """Subgraphs reach the main graph's constants by name."""
            return graph.string_at(names_slot, index) or (graph, index)

        for op in graph.tables(ops_slot):
            index, reads, writes = next(self._count), op.numbers(0), op.numbers(4)
            self._room -= 8 + 4 * (len(reads) + len(writes))
            if self._room < 0:  # lists that overlap could otherwise repeat almost without end
                raise self._source.damaged("it lists more operators than it has room for")
            name = op.string(3) or f"op{index}"
            op.what = f"layer {name!r}"
            open_weights = functools.partial(self._open_weights, op.string(7))
            inputs = [self._constants.get(value(each)) for each in reads]
            if op.number(1, "B") == _BLOB:
                result = _read_constant(name, op.table(2), open_weights)
                if result.tensor and (is_float(result.tensor.dtype) or is_matrix(result.tensor.shape)):
                    self.contents.arrays[name] = StoredArray.of(result.tensor)
            elif not self._visit(name, op, inputs, open_weights) and inputs and all(inputs):
                from_table = _kind(op) != "Shape" and any(each and each.is_table for each in inputs)
                result = _Constant(name, from_table)
            else:
                continue
            self._constants.update(dict.fromkeys(map(value, writes), result))


def open_net(source: Source) -> Table:
    net = Table(source, 0, "the .mnn graph")
    net.string(0)  # written first, so it lies at the very end and shows a truncation
    if not net.has(3):
        raise source.error("this is not a .mnn model, or it is damaged: it has no list of operators.")
    return net


def read_mnn(source: Source) -> Contents:
    net, reader = open_net(source), _Reader(source)
    reader.walk(net, ops_slot=3, names_slot=7)
    for subgraph in net.tables(10):
        reader.walk(subgraph, ops_slot=4, names_slot=3)
    add_embeddings(reader.contents, source)
    return reader.contents
