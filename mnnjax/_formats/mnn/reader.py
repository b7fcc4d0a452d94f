"""Finds the layers among the operators of a .mnn file, for `import_weights`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import (
    Contents,
    StoredArray,
    StoredLayer,
    UnsupportedLayer,
    dense_layer,
    is_float,
    is_matrix_shape,
)
from mnnjax._formats.mnn.convolution import convolution_layer, weight_spec, window_options
from mnnjax._formats.mnn.embeddings import add_embeddings
from mnnjax._formats.mnn.record_reader import read_net
from mnnjax._formats.mnn.schema import NCHW, WEIGHT_FIELDS, Record, operator_type, vector_name
from mnnjax._formats.mnn.weights import blob_tensor

_CONVOLUTIONS = ("Convolution", "ConvolutionDepthwise", "ConvInt8", "DepthwiseConvInt8")
_GATHERS, _PRODUCTS, _EXTENSIONS = ("Gather", "GatherV2"), ("MatMul", "BatchMatMul"), ("Plugin", "Extra")
_OTHER_LAYERS = (
    *("Convolution3D", "ConvTranspose3D", "Deconvolution", "DeconvolutionDepthwise", "InnerProduct"),
    *("LSTM", "LSTMBlockCell", "RNN", "RNNSequenceGRU", "QuantizedDepthwiseConv2D", "TfQuantizedConv2D"),
)


class _Constant(NamedTuple):
    """A value that does not depend on the model's inputs. Without `tensor`, `reason` says why."""

    name: str
    holds_weights: bool  # whether it is, or comes from, a matrix of weights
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


def _read_constant(name: str, blob: Record) -> _Constant:
    try:
        tensor = blob_tensor(blob)
    except UnsupportedLayer as reason:
        return _Constant(name, is_matrix_shape(tuple(blob.numbers("dims"))), reason=str(reason))
    is_indices = tensor.dtype in ("<i4", "<i8")
    return _Constant(
        name, is_matrix_shape(tensor.shape) and not is_indices, tensor, data_format=blob["dataFormat"]
    )


def _bias(inputs: Inputs, outputs: int) -> Tensor | None:
    if len(inputs) < 3:
        return None
    bias = inputs[2] and inputs[2].tensor
    if not bias or bias.size != outputs or not is_float(bias.dtype):
        raise UnsupportedLayer("its bias is not a constant float for each output channel")
    return bias


def _convolution_of_constants(conv: Record, operator: str, inputs: Inputs) -> StoredLayer:
    options = window_options(conv)
    if inputs[1] is None:
        raise UnsupportedLayer("its weight is an input of the graph, not a constant of the layer")
    weight = inputs[1].floats()
    spec = weight_spec(conv, operator, weight.size)
    if weight.shape != spec.shape or inputs[1].data_format != NCHW:
        raise UnsupportedLayer(f"its weight is a constant of shape {weight.shape} that is not marked as OIHW")
    layer = dense_layer(weight, spec.layout, _bias(inputs, spec.out_channels), spec.groups)
    return dataclasses.replace(layer, options=options)


def _matrix(constant: _Constant) -> Tensor:
    weight = constant.floats()
    if len(weight.shape) != 2:
        raise UnsupportedLayer(f"its weight of shape {weight.shape} is not a matrix")
    return weight


def _matmul(parameter: Record, inputs: Inputs) -> StoredLayer:
    if len(inputs) < 2 or inputs[1] is None:
        raise UnsupportedLayer("its constant is the left factor of the product")
    weight = _matrix(inputs[1])
    if parameter.get("transposeA") or parameter.get("adjX"):
        raise UnsupportedLayer("it transposes its input, which a resource cannot carry")
    layout = "OI" if parameter.get("transposeB") or parameter.get("adjY") else "IO"
    return dense_layer(weight, layout, _bias(inputs, weight.shape[layout.index("O")]))


def _gather(parameter: Record, inputs: Inputs) -> StoredLayer:
    assert inputs[0]
    table, axis = _matrix(inputs[0]), None
    if parameter.kind == "Axis":
        axis = parameter["axis"]
    elif len(inputs) < 3:
        axis = 0
    elif inputs[2] and inputs[2].tensor and inputs[2].tensor.size == 1:
        axis = inputs[2].tensor.read().item()
    if axis not in (0, -2):
        raise UnsupportedLayer("it gathers along another axis than the rows")
    return dense_layer(table, "OI")


class _LayerFinder:
    def __init__(self) -> None:
        self.contents = Contents("MNN")
        self._count = itertools.count()
        self._constants: dict[Hashable, _Constant] = {}
        self._builders: dict[Hashable, Callable[..., Any]] = {}

    def _add_from_constants(self, name: str, describe: Callable[[], StoredLayer], used: Inputs) -> None:
        """Adds a layer whose weight is a constant. Layers with the same constants share one resource."""

        def shared() -> StoredLayer:
            layer = describe()
            for constant in filter(None, used):
                self.contents.arrays.pop(constant.name, None)
            build = self._builders.setdefault((layer.spec, *used), layer.build)
            return dataclasses.replace(layer, build=build)

        self.contents.add(name, shared)

    def _visit(self, name: str, operator: str, parameter: Record, inputs: Inputs) -> bool:
        """Adds an operator's layers or the reason against them, and says whether it has any."""
        reads_weights = any(constant and constant.holds_weights for constant in inputs)
        if operator in _CONVOLUTIONS and parameter.kind == "Convolution2D":
            has_codes = parameter.keys() & {"quanParameter", "symmetricQuan"}
            if len(inputs) < 2 or has_codes or parameter.array("weight").size:
                self.contents.add(name, convolution_layer, parameter, operator)
            else:
                describe = functools.partial(_convolution_of_constants, parameter, operator, inputs)
                self._add_from_constants(name, describe, inputs[1:])
        elif operator == "FusedLinear" and "convs" in parameter:
            for part, conv in enumerate(parameter["convs"]):
                self.contents.add(f"{name}/{part}", convolution_layer, conv, operator)
        elif operator in _PRODUCTS and (reads_weights or any(inputs[1:2])):
            self._add_from_constants(name, lambda: _matmul(parameter, inputs), inputs[1:])
        elif operator in _GATHERS and inputs and inputs[0] and inputs[0].holds_weights:
            self._add_from_constants(name, lambda: _gather(parameter, inputs), inputs[:1])
        elif operator == "DepthwiseConvInt8":
            self.contents.skip(name, f"MNN's {operator} with TensorFlow Lite's parameters is not read")
        elif (
            operator in (*_OTHER_LAYERS, *_CONVOLUTIONS, "FusedLinear")
            or parameter.kind == "Convolution2D"
            or (operator in _EXTENSIONS and reads_weights)
        ):
            self.contents.skip(name, f"MNN's {operator} is not read")
        else:
            return False
        return True

    def walk(self, ops: list[Record], tensor_names: list[str]) -> None:
        def key(index: int) -> Hashable:
            """Subgraphs reach the main graph's constants by name."""
            return tensor_names[index] if index in named else (id(ops), index)

        named = {index for index, name in enumerate(tensor_names) if name}
        for op, index in zip(ops, self._count, strict=False):
            name, operator = op.text("name") or f"op{index}", operator_type(op)
            parameter = op.get("main", Record("Unread"))
            inputs = [self._constants.get(key(read)) for read in op.numbers("inputIndexes")]
            if parameter.kind != "Convolution2D":
                for field in filter(parameter.get, WEIGHT_FIELDS.get(parameter.kind, ())):
                    self.contents.arrays[vector_name(name, field)] = StoredArray.of(parameter[field])
            if parameter.kind == "Blob":
                result = _read_constant(name, parameter)
                if result.tensor and (is_float(result.tensor.dtype) or is_matrix_shape(result.tensor.shape)):
                    self.contents.arrays[name] = StoredArray.of(result.tensor)
            elif not self._visit(name, operator, parameter, inputs) and inputs and all(inputs):
                reads_weights = any(constant and constant.holds_weights for constant in inputs)
                result = _Constant(name, reads_weights and operator != "Shape")
            else:
                continue
            self._constants.update(dict.fromkeys(map(key, op.numbers("outputIndexes")), result))


def read_mnn(source: Source) -> Contents:
    net, finder = read_net(source), _LayerFinder()
    finder.walk(net["oplists"], net.texts("tensorName"))
    for subgraph in net["subgraphs"] or ():
        finder.walk(subgraph["nodes"] or [], subgraph.texts("tensors"))
    add_embeddings(finder.contents, source)
    return finder.contents
