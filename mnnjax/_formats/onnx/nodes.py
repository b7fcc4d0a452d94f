"""The nodes of an ONNX graph, each with its constant inputs and its neighbours."""

import collections
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from mnnjax._formats.checked_file import Source
from mnnjax._formats.contents import UnsupportedLayer, is_float, is_matrix
from mnnjax._formats.onnx.constants import Constant

STANDARD, RUNTIME = ("", "ai.onnx"), "com.microsoft"  # the domains of ONNX and of ONNX Runtime
COMPUTED = "its weight is computed by the graph; export the model with constant folding"
QUANTIZED_BY_GRAPH = "its weight is quantized by the graph; export the model with constant folding"
# The two signed codes of 4 bits in each byte, the low one first.
NIBBLES = ((np.stack(np.divmod(np.arange(256), 16)[::-1], 1) ^ 8) - 8).astype(np.int8)
_MOST_SCALE_STEPS = 3  # a product, a gather and a reshape, as `export_model` writes them


class Weight(NamedTuple):
    """A constant, and what the nodes between it and its layer do to it."""

    name: str
    constant: Constant
    transposed: bool = False
    quantize: "Node | None" = None
    dequantize: "Node | None" = None
    # After the DequantizeLinear, of codes with one block to a row: the Add of offsets, and the new shape.
    offset: "Node | None" = None
    reshaped: tuple[int, ...] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Before any transpose."""
        return self.reshaped or self.constant.shape

    @property
    def is_table(self) -> bool:
        """Nodes also take lists of shapes, indices and flags."""
        constant = self.constant
        is_real = self.dequantize is not None or is_float(constant.data.dtype)
        return is_matrix(constant.shape) and (is_real or (constant.bits <= 8 and constant.type != "BOOL"))

    @property
    def is_as_stored(self) -> bool:
        return not (self.transposed or self.quantize or self.dequantize)


class Graph:
    """A graph or subgraph. `weights` has its constants by name, and those of the graphs around it."""

    def __init__(self, proto: Any, outer: Mapping[str, Weight], source: Source) -> None:
        self.source = source
        self.weights: collections.ChainMap[str, Weight] = collections.ChainMap({}, outer)  # type: ignore[arg-type]
        # Values that a few nodes work out from constants, as scales may be, and how many nodes.
        self.derived: dict[str, int] = {}
        self.nodes = [Node(each, self) for each in proto.node]
        self.producers = {name: node for node in self.nodes for name in node.outputs}
        self.consumers: dict[str, list[Node]] = collections.defaultdict(list)
        for node in self.nodes:
            for name in set(filter(None, node.inputs)):
                self.consumers[name].append(node)


class Node:
    def __init__(self, proto: Any, graph: Graph) -> None:
        self.proto, self.graph = proto, graph
        self.name, self.kind, self.domain = str(proto.name), str(proto.op_type), str(proto.domain)
        self.inputs, self.outputs = list(proto.input), list(proto.output) or [""]
        self.taken: set[str] = set()  # the names of the constants that its layers hold

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        try:
            return {each.name: onnx.helper.get_attribute_value(each) for each in self.proto.attribute}
        except ValueError:  # a reference to a function's attribute, or an unknown type
            raise self.graph.source.damaged(f"node {self.name!r} has a malformed attribute") from None

    def input(self, index: int | None) -> str:
        return self.inputs[index] if index is not None and index < len(self.inputs) else ""

    def weight(self, index: int) -> Weight | None:
        return self.graph.weights.get(self.input(index))

    def take(self, name: str, what: str) -> Weight | None:
        """The constant `name` as a part of this node's layer, or None for an input that is left out."""
        if not name:
            return None
        if name not in self.graph.weights:
            raise UnsupportedLayer(f"its {what} is computed by the graph, not constant")
        self.taken.add(self.graph.weights[name].name)
        return self.graph.weights[name]

    def _derived(self, name: str, what: str) -> Constant:
        maker, source = self.graph.producers[name], self.graph.source
        first, second = (self.required(each, what).data.read() for each in maker.inputs)
        try:
            if maker.kind == "Reshape":
                values = first.reshape(second.tolist())
            elif maker.kind == "Mul":
                with np.errstate(all="ignore"):
                    values = first.astype(np.float32) * np.broadcast_to(second, first.shape)
            elif (
                first.ndim == 2
                and maker.attributes == {"axis": 1}
                and len(first) * second.size <= 2 * source.size
            ):
                values = first[:, second]
            else:
                raise IndexError
            return Constant(source.hold(values.astype(np.float32), name), values.shape, "FLOAT")
        except (ValueError, TypeError, IndexError):
            raise UnsupportedLayer(f"its {what} is computed by the graph, not constant") from None

    def stored(self, name: str, what: str) -> Constant | None:
        if name in self.graph.derived and what in ("scale", "offset"):
            return self._derived(name, what)
        weight = self.take(name, what)
        if weight and not weight.is_as_stored:
            raise UnsupportedLayer(f"its {what} is computed by the graph, not constant")
        return weight.constant if weight else None

    def required(self, name: str, what: str) -> Constant:
        if constant := self.stored(name, what):
            return constant
        raise UnsupportedLayer(f"its node lacks the {what}")

    def integers(self, name: str, default: list[int], low: int) -> tuple[int, ...]:
        values = self.attributes.get(name, default)
        values = values if isinstance(values, list) else [values]
        if len(values) != len(default) or not all(isinstance(each, int) and each >= low for each in values):
            raise UnsupportedLayer(
                f"it has {name}={values!r:.80}, where {len(default)} whole numbers from {low} up belong"
            )
        return tuple(values)


def _depth(graph: Graph, name: str) -> int | None:
    """How many nodes work a value out from stored constants, if they do."""
    weight = graph.weights.get(name)
    return 0 if weight and weight.is_as_stored else graph.derived.get(name)


def _blocks_passed_on(node: Node, weight: Weight) -> Weight | None:
    """Follows the Add and the Reshape after the DequantizeLinear of a matrix with one block to a row."""
    step = weight.dequantize
    if not step or weight.transposed or weight.reshaped or weight.quantize or len(weight.shape) != 2:
        return None
    is_by_row = step.kind == "Mul" or (step.attributes == {"axis": 0} and not step.input(2))
    if not is_by_row or _depth(node.graph, node.input(1)) is None:
        return None
    if node.kind == "Add":
        return None if weight.offset else weight._replace(offset=node)
    shape = _new_shape(node)
    return weight._replace(reshaped=shape) if shape else None


def _new_shape(reshape: Node) -> tuple[int, ...] | None:
    sizes = reshape.weight(1)
    if not sizes or sizes.constant.type != "INT64" or sizes.shape not in ((2,), (3,), (4,)):
        return None
    shape = tuple(sizes.constant.data.read().tolist())
    return shape if min(shape) > 0 else None


def _cast_constant(graph: Graph, name: str, to: int) -> Weight | None:
    """The constant that the value `name` is a cast of, if it is one."""
    cast = graph.producers.get(name)
    weight = cast.weight(0) if cast and cast.kind == "Cast" and cast.attributes == {"to": to} else None
    return weight if weight and weight.is_as_stored else None


def _scaled_codes(product: Node) -> Weight | None:
    """Signed codes that are cast and multiplied, as `export_model` writes them."""
    codes = _cast_constant(product.graph, product.input(0), onnx.TensorProto.FLOAT)
    if not codes or codes.constant.type not in ("INT8", "INT4") or len(codes.shape) != 2:
        return None
    return codes._replace(dequantize=product)


def pairs_looked_up(gather: Node) -> Weight | None:
    """The bytes that a node looks up in `NIBBLES`, if it does that."""
    table, is_lookup = gather.weight(0), gather.kind == "Gather" and not gather.attributes
    if not (is_lookup and table and table.is_as_stored and table.shape == NIBBLES.shape):
        return None
    pairs = _cast_constant(gather.graph, gather.input(1), onnx.TensorProto.INT32)
    is_bytes = pairs and pairs.constant.type == "UINT8"
    return pairs if is_bytes and np.array_equal(table.constant.read(), NIBBLES) else None


def _split_pairs(reshape: Node) -> Weight | None:
    gather, shape = reshape.graph.producers.get(reshape.input(0)), _new_shape(reshape)
    pairs = gather and pairs_looked_up(gather)
    if not pairs or not shape or math.prod(shape) != 2 * pairs.constant.data.size:
        return None
    return Weight(pairs.name, Constant(pairs.constant.data, shape, "INT4"))


def _passed_on(node: Node) -> Weight | None:
    """The weight that a node hands on in a form that a layer can still hold, if it is such a node."""
    weight, kind = node.weight(0), node.kind
    if weight is None and kind in ("Mul", "Reshape"):
        return _scaled_codes(node) if kind == "Mul" else _split_pairs(node)
    if weight is None or kind == "Identity":
        return weight
    if kind == "Cast":
        is_widened = weight.constant.type in ("FLOAT", "FLOAT16", "BFLOAT16") or weight.dequantize
        return weight if is_widened and node.attributes.get("to") == onnx.TensorProto.FLOAT else None
    if kind == "Transpose" and len(weight.shape) == 2:
        return weight._replace(transposed=weight.transposed != (node.attributes.get("perm") != [0, 1]))
    if kind == "QuantizeLinear" and weight.is_as_stored:
        return weight._replace(quantize=node)
    if kind == "DequantizeLinear" and not weight.transposed and not weight.dequantize:
        return weight._replace(dequantize=node)
    return _blocks_passed_on(node, weight) if kind in ("Add", "Reshape") else None


def follow(node: Node) -> bool:
    """Notes what a node makes of constants, and says whether its result is still a weight."""
    graph = node.graph
    if passed := _passed_on(node):
        graph.weights[node.outputs[0]] = passed
    elif node.kind in ("Mul", "Gather", "Reshape") and len(node.inputs) == 2:
        first, second = (_depth(graph, name) for name in node.inputs)
        is_new = graph.producers[node.outputs[0]] is node  # so that no value is derived from itself
        if (
            first is not None
            and first < _MOST_SCALE_STEPS
            and second == 0
            and is_new
            and node.outputs[0] not in graph.weights
        ):
            graph.derived[node.outputs[0]] = first + 1
    return passed is not None
