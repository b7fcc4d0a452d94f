"""The nodes of an ONNX graph, each with its constant inputs and its neighbours."""

import collections
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import onnx

from mnnjax._formats.checked_file import Source
from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.onnx.constants import Constant

STANDARD = ("", "ai.onnx")


class Weight(NamedTuple):
    """A constant, and what the nodes between it and its layer do to it."""

    name: str
    constant: Constant
    transposed: bool = False
    quantize: "Node | None" = None
    dequantize: "Node | None" = None

    @property
    def is_as_stored(self) -> bool:
        return not (self.transposed or self.quantize or self.dequantize)


class Graph:
    """A graph or subgraph. `weights` has its constants by name, and those of the graphs around it."""

    def __init__(self, proto: Any, outer: Mapping[str, Weight], source: Source) -> None:
        self.source = source
        self.weights: collections.ChainMap[str, Weight] = collections.ChainMap({}, outer)  # type: ignore[arg-type]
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

    def stored(self, name: str, what: str) -> Constant | None:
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
