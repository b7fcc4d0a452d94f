"""Finds the quantized weights of recurrent layers, as `export_model` writes them.

Each direction's matrix is decoded by its own nodes. A Concat and a Reshape then stack two of them, and a
single one is decoded as [O, 1, I] and transposed.
"""

import functools
from collections.abc import Mapping

from mnnjax._formats.checked_file import DamagedError
from mnnjax._formats.contents import StoredLayer, UnsupportedLayer
from mnnjax._formats.graph.imported_graph import Stored
from mnnjax._formats.onnx.layers import matrix_layer
from mnnjax._formats.onnx.nodes import Node, Weight
from mnnjax._formats.onnx.weight_paths import new_shape
from mnnjax._ops.rearrange import stack
from mnnjax._ops.resource import Resource


def _build(layers: list[StoredLayer]) -> Resource:
    return stack([layer.build() for layer in layers])


def _directions(maker: Node, makers: Mapping[str, Node]) -> list[Weight]:
    """Gives the decoded matrices that a node stacks, or none."""
    if (maker.kind, maker.attributes) == ("Transpose", {"perm": [1, 0, 2]}):
        weight = maker.weight(0)
        is_matrix = weight and weight.reshaped and weight.reshaped[1:-1] == (1,)
        return [weight._replace(reshaped=weight.shape[::2])] if weight and is_matrix else []
    concat = makers.get(maker.input(0))
    if maker.kind != "Reshape" or not concat or (concat.kind, concat.attributes) != ("Concat", {"axis": 0}):
        return []
    weights = [concat.weight(place) for place in range(len(concat.inputs))]
    decoded = [weight for weight in weights if weight and weight.reshaped and not weight.transposed]
    fits = len(decoded) == len(weights) == 2 and new_shape(maker) == (2, *decoded[0].shape)
    return decoded if fits else []


def stacked_weight(name: str, makers: Mapping[str, Node]) -> Stored | None:
    """Gives the value `name` as a stack of resources, if it is one. Otherwise the graph computes it."""
    if not (maker := makers.get(name)):
        return None
    try:
        layers = [matrix_layer(maker, weight) for weight in _directions(maker, makers)]
    except (UnsupportedLayer, DamagedError):
        return None
    if len({(layer.spec, layer.encoding) for layer in layers}) != 1:
        return None
    return Stored(name, (len(layers), *layers[0].spec.shape), read_weight=functools.partial(_build, layers))
