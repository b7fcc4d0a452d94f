"""The tensors that a .mnn graph stores: constants, and the weights inside its operators' parameters.

A weight's key is its operator's number, with the name of the field that holds it.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from mnnjax._formats.checked_file import Source
from mnnjax._formats.contents import Storage, StoredLayer, UnsupportedLayer
from mnnjax._formats.graph.imported_graph import Stored
from mnnjax._formats.mnn.convolution import convolution_layer, groups_of, height_and_width, window_options
from mnnjax._formats.mnn.nodes import Node
from mnnjax._formats.mnn.schema import NC4HW4, WEIGHT_FIELDS, Record, vector_name
from mnnjax._formats.mnn.tensor_grids import CONVOLUTIONS
from mnnjax._formats.mnn.weights import NoWeights, blob_tensor
from mnnjax._ops.resource import Resource

# These fields give the lengths of the vectors.
_COUNTS = {"slope": "slopeCount", "scaleData": "channels", "biasData": "channels"}
_MOST_RANDOM = 1 << 28  # weights in a model


def _resource(layer: StoredLayer, storage: Storage, is_int8: bool) -> Resource:
    """Builds a weight without its bias. The integer kernels need a byte for each code, however narrow."""
    resource = dataclasses.replace(layer.build_in(storage), bias=None)
    if is_int8 and not storage.widens_codes and getattr(resource, "storage_bits", 8) < 8:
        options = resource._options() | {"storage_bits": 8}
        return resource._from_canonical(resource.spec, resource._canonical(), **options)
    return resource


class StoredTensors:
    """Collects the tensors by key. `made_up` has the keys of those that the file lacks."""

    def __init__(self, source: Source, random_weights: bool, storage: Storage) -> None:
        self._storage = storage
        self.stored: dict[Hashable, Stored] = {}
        self.made_up: set[Hashable] = set()
        self._source, self._random_room = source, _MOST_RANDOM if random_weights else None

    def _make_up(self, key: Hashable, name: str, shape: tuple[int, ...], mean: float, spread: float) -> None:
        if self._random_room is None:
            raise self._source.error(f"{name!r}: {NoWeights()}. To run it anyway, pass random_weights=True.")
        self._random_room -= math.prod(shape)
        if self._random_room < 0 or min(shape, default=1) < 1:
            raise self._source.damaged(f"{name!r} has the shape {shape}; at most 2^28 weights are made up")
        seed = len(self.made_up)

        def draw() -> jax.Array:
            values = np.random.default_rng(seed).standard_normal(shape, np.float32)
            return jax.device_put(values * np.float32(spread) + np.float32(mean))

        self.made_up.add(key)
        self.stored[key] = Stored(name, shape, read_weight=draw)

    def add_constant(self, key: Hashable, name: str, blob: Record) -> None:
        shape = tuple(blob.numbers("dims"))
        if blob["dataFormat"] == NC4HW4 and math.prod(shape) != max(shape, default=1):
            raise UnsupportedLayer("it is in a packed layout")
        try:
            self.stored[key] = Stored.of(name, blob_tensor(blob), np.float32)
        except NoWeights:
            self._make_up(key, name, shape, 0.5, 0.1)

    def add_vectors(self, at: int, name: str, parameter: Record) -> None:
        """Stores the weights of a norm, a scale or a PReLU."""
        first, *_ = fields = WEIGHT_FIELDS[parameter.kind]
        for field in fields:
            key, own_name = (at, field), vector_name(name, field)
            if parameter.array(field).size:
                self.stored[key] = Stored.of(own_name, parameter[field])
            elif field in _COUNTS and not parameter.array(first).size:
                self._make_up(key, own_name, (parameter[_COUNTS[field]],), 0.5, 0.1)

    def add_convolution(self, node: Node, is_int8: bool) -> dict[str, Any]:
        """Stores any weight and bias of its own, and returns its groups and its options."""
        at, name, conv, operator = node.at, node.name, node.parameter, node.kind
        options, groups = window_options(conv), groups_of(conv, operator)
        if is_int8 and operator in CONVOLUTIONS:  # MNN leaves a ReLU6's upper bound to the result's grid.
            options["activation"] = "relu" if conv["common"]["relu"] or conv["common"]["relu6"] else None
        settings = {"options": options, "groups": groups}
        common, outputs = conv["common"], conv["common"]["outputCount"]
        if common["hasOutputShape"] or groups < 1:
            raise UnsupportedLayer(f"it has {groups} groups, or takes its output's shape as an input")
        if len(node.inputs) > 1:
            return settings
        try:
            layer = convolution_layer(conv, operator)
        except NoWeights:
            inputs = 1 if "Depthwise" in operator else common["inputCount"] // groups
            kernel = (inputs, *height_and_width(common, "kernel"))
            self._make_up((at, "weight"), name, (outputs, *kernel), 0, max(1, math.prod(kernel)) ** -0.5)
            self._make_up((at, "bias"), f"{name}.bias", (outputs,), 0, 0.1)
            return settings
        build = functools.partial(_resource, layer, self._storage, is_int8)
        packed = Stored(name, layer.spec.shape, read_weight=build)
        self.stored[at, "weight"] = Stored.of(name, layer.floats, np.float32) if layer.floats else packed
        if layer.bias:
            self.stored[at, "bias"] = Stored.of(f"{name}.bias", layer.bias.reshape(outputs))
        return settings
