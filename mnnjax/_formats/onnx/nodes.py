"""The nodes of an ONNX graph, each with its constant inputs and its neighbours."""

import collections
import contextlib
import graphlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx

from mnnjax._formats.checked_file import Source
from mnnjax._formats.contents import UnsupportedLayer, is_float, is_matrix_shape
from mnnjax._formats.onnx.constants import Constant

STANDARD, RUNTIME = ("", "ai.onnx"), "com.microsoft"  # the domains of ONNX and of ONNX Runtime
RECURRENT = ("GRU", "LSTM", "RNN")
COMPUTED = "its weight is computed by the graph; export the model with constant folding"
QUANTIZED_BY_GRAPH = "its weight is quantized by the graph; export the model with constant folding"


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
        """The shape before any transpose."""
        return self.reshaped or self.constant.shape

    @property
    def is_matrix(self) -> bool:
        """Whether it could be a layer's weight. Nodes also take lists of shapes, indices and flags."""
        constant = self.constant
        is_real = self.dequantize is not None or is_float(constant.data.dtype)
        return is_matrix_shape(constant.shape) and (
            is_real or (constant.bits <= 8 and constant.type != "BOOL")
        )

    @property
    def is_as_stored(self) -> bool:
        return not (self.transposed or self.quantize or self.dequantize)


class Derived(NamedTuple):
    """The last of `depth` nodes that work a value out from constants."""

    maker: "Node"
    depth: int


def _not_constant(what: str) -> UnsupportedLayer:
    return UnsupportedLayer(f"its {what} is computed by the graph, not constant")


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_as_text, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _in_order(nodes: list["Node"], producers: Mapping[str, "Node"]) -> list["Node"]:
    """Sorts nodes only if they need it. A cycle leaves them as they are, since only running minds it."""
    makers = {node: [producers[name] for name in node.reads if name in producers] for node in nodes}
    places = {node: place for place, node in enumerate(nodes)}
    if any(places[maker] > places[node] for node in nodes for maker in makers[node]):
        with contextlib.suppress(graphlib.CycleError):
            return list(graphlib.TopologicalSorter(makers).static_order())
    return nodes


class Scope:
    """A graph or a subgraph, with each node after those that it reads.

    Attributes:
        weights: Its constants by name, and those of the scopes around it.
        derived: The values that a few nodes work out from constants, as scales may be.
        captures: The names that it reads but does not define.
    """

    def __init__(self, proto: Any, outer: "Scope | None", source: Source) -> None:
        self.source = source
        self.inputs, self.outputs = ([value.name for value in ends] for ends in (proto.input, proto.output))
        self.weights: ChainMap[str, Weight] = outer.weights.new_child() if outer else ChainMap()
        self.derived: ChainMap[str, Derived] = outer.derived.new_child() if outer else ChainMap()
        nodes = [Node(node, self) for node in proto.node]
        self.producers = {name: node for node in nodes for name in node.outputs if name}
        self.consumers: dict[str, list[Node]] = collections.defaultdict(list)
        caller = Node(onnx.NodeProto(op_type="output"), self)
        caller.inputs = caller.reads = self.outputs
        for node in (*nodes, caller):
            for name in node.reads:
                self.consumers[name].append(node)
        defined = {*self.inputs, *self.producers}
        self.captures = [name for name in self.consumers if name not in defined]
        self.nodes = _in_order(nodes, self.producers)

    def all_nodes(self) -> Iterator["Node"]:
        for node in self.nodes:
            yield node
            for body in node.bodies.values():
                yield from body.all_nodes()


class Node:
    """`reads` has its inputs and what its `bodies`, the subgraphs among its attributes, capture."""

    def __init__(self, proto: Any, scope: Scope) -> None:
        self.proto, self.scope = proto, scope
        self.name, self.kind = str(proto.name), str(proto.op_type)
        self.domain = "" if proto.domain in STANDARD else str(proto.domain)
        self.inputs, self.outputs = list(proto.input), list(proto.output) or [""]
        self.attributes: dict[str, Any] = {}
        self.bodies: dict[str, Scope] = {}
        for attribute in proto.attribute:
            try:
                value = onnx.helper.get_attribute_value(attribute)
            except ValueError:  # a reference to a function's attribute, or an unknown type
                raise scope.source.damaged(f"node {self.name!r} has a malformed attribute") from None
            if isinstance(value, onnx.GraphProto):
                self.bodies[attribute.name] = Scope(value, scope, scope.source)
            else:
                self.attributes[attribute.name] = _as_text(value)
        captured = [name for body in self.bodies.values() for name in body.captures]
        self.reads: list[str] = [name for name in dict.fromkeys(self.inputs + captured) if name]
        self.taken: set[str] = set()  # the names of the constants that its layers hold

    def input(self, index: int | None) -> str:
        return self.inputs[index] if index is not None and index < len(self.inputs) else ""

    def weight(self, index: int) -> Weight | None:
        return self.scope.weights.get(self.input(index))

    def take(self, name: str, what: str) -> Weight | None:
        """Makes the constant `name` a part of this node's layer. An input that is left out gives None."""
        if not name:
            return None
        if name not in self.scope.weights:
            raise _not_constant(what)
        self.taken.add(self.scope.weights[name].name)
        return self.scope.weights[name]

    def _derived(self, name: str, what: str) -> Constant:
        maker, source = self.scope.derived[name].maker, self.scope.source
        first, second = (self.required(read, what).data.read() for read in maker.inputs)
        most = 2 * source.size  # No file has more scales, since each has at least one code to itself.
        try:
            if maker.kind == "Reshape":
                values = first.reshape(second.tolist())
            elif maker.kind == "Mul":
                with np.errstate(all="ignore"):
                    values = first.astype(np.float32) * np.broadcast_to(second, first.shape)
            elif first.ndim == 2 and maker.attributes == {"axis": 1} and len(first) * second.size <= most:
                values = first[:, second]
            else:
                raise IndexError
            return Constant(source.hold(values.astype(np.float32), name), values.shape, "FLOAT")
        except (ValueError, TypeError, IndexError):
            raise _not_constant(what) from None

    def stored(self, name: str, what: str) -> Constant | None:
        if name in self.scope.derived and what in ("scale", "offset"):
            return self._derived(name, what)
        weight = self.take(name, what)
        if weight and not weight.is_as_stored:
            raise _not_constant(what)
        return weight.constant if weight else None

    def required(self, name: str, what: str) -> Constant:
        if constant := self.stored(name, what):
            return constant
        raise UnsupportedLayer(f"its node lacks the {what}")

    def count(self, name: str, default: int = 0) -> int:
        """Reads an attribute that is one positive number."""
        return self.integers(name, [default], 1)[0]

    def integers(self, name: str, default: list[int], low: int) -> tuple[int, ...]:
        values = self.attributes.get(name, default)
        values = values if isinstance(values, list) else [values]
        if len(values) != len(default) or not all(isinstance(item, int) and item >= low for item in values):
            raise UnsupportedLayer(
                f"it has {name}={values!r:.80}, where {len(default)} whole numbers from {low} up belong"
            )
        return tuple(values)
