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

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.contents import UnsupportedLayer, is_float
from mnnjax._formats.graph.model import Stored
from mnnjax._formats.mnn.convolution import convolution, window_options
from mnnjax._formats.mnn.reader import BLOB_TYPES, weight_file
from mnnjax._formats.mnn.schema import NC4HW4, Record, fields_of
from mnnjax._formats.mnn.weights import NO_WEIGHTS, external_parts, stored_weight

WEIGHT_FIELDS = {  # by table, in the order that the operator's function takes them
    "Convolution2D": ("weight", "bias"),
    "LayerNorm": ("gamma", "beta"),
    "PRelu": ("slope",),
    "Scale": ("scaleData", "biasData"),
}
_COUNTS = {"slope": "slopeCount", "scaleData": "channels", "biasData": "channels"}
_MOST_RANDOM = 1 << 28  # weights in a model


def _data_field(blob: Record) -> str:
    if blob["dataType"] not in BLOB_TYPES:
        raise UnsupportedLayer(f"of the data type {blob['dataType']}")
    return list(fields_of("Blob"))[BLOB_TYPES[blob["dataType"]][0]]


class Tensors:
    def __init__(self, source: Source, random_weights: bool) -> None:
        self.stored: dict[Hashable, Stored] = {}
        self.made_up: set[Hashable] = set()
        self._source, self._random_room = source, _MOST_RANDOM if random_weights else None
        self._weight_file = functools.cache(functools.partial(weight_file, source))

    def _external(self, op: Record, types: dict[str, str]) -> dict[str, Tensor]:
        parameter, open_weights = op["main"], functools.partial(self._weight_file, op.text("externalPath"))
        slot = fields_of(parameter.kind)["external"].slot
        parts = external_parts(parameter.table, slot, open_weights, list(types.values()))
        return {name: part for name, part in zip(types, parts, strict=True) if part.size}

    def inlined(self, op: Record) -> Record:
        """An operator with the arrays that lie in the `.weight` file as its own fields."""
        parameter = op["main"]
        if parameter is None or "external" not in parameter or parameter["external"].size < 2:
            return op
        if (quan := parameter.get("quanParameter")) is not None:
            alpha = {"alphaFp16": "<f2"} if quan["scaleStorage"] == 1 else {"alpha": "<f4"}
            parts = self._external(op, {"buffer": "u1", **alpha, "bias": "<f4", "index": "<u4"})
            fields = {"bias": parts.pop("bias", parameter["bias"]), "quanParameter": quan.replace(**parts)}
        else:
            names = [_data_field(parameter)] if parameter.kind == "Blob" else WEIGHT_FIELDS[parameter.kind]
            fields = self._external(op, {name: "<" + fields_of(parameter.kind)[name].type for name in names})
        return op.replace(externalPath=None, main=parameter.replace(external=None, **fields))

    def _make_up(self, key: Hashable, name: str, shape: tuple[int, ...], mean: float, spread: float) -> None:
        if self._random_room is None:
            raise self._source.error(f"{name!r}: {NO_WEIGHTS}. To run it anyway, pass random_weights=True.")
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
        shape, data = tuple(blob.table.numbers(0)), blob[_data_field(blob)]
        if blob["dataFormat"] == NC4HW4 and math.prod(shape) != max(shape, default=1):
            raise UnsupportedLayer("in a packed layout")
        data, dtype = data or self._source.tensor(0, (0,), "u1", name), BLOB_TYPES[blob["dataType"]][1]
        if not data.size and all(shape) and is_float(np.dtype(dtype)):
            return self._make_up(key, name, shape, 0.5, 0.1)
        tensor = data.source.tensor(data.offset, shape, dtype, repr(name))
        if tensor.nbytes > data.nbytes:
            raise self._source.damaged(f"the constant {name!r} of shape {shape} has {data.nbytes} bytes")
        self.stored[key] = Stored.of(name, tensor, np.float32)

    def add_vectors(self, at: int, name: str, parameter: Record) -> None:
        """Those of a table that is no convolution's."""
        first, *_ = fields = WEIGHT_FIELDS[parameter.kind]
        for field in fields:
            key, own_name = (at, field), f"{name}.{field.removesuffix('Data')}"
            if parameter[field] and parameter[field].size:
                self.stored[key] = Stored.of(own_name, parameter[field])
            elif field in _COUNTS and not (parameter[first] and parameter[first].size):
                self._make_up(key, own_name, (parameter[_COUNTS[field]],), 0.5, 0.1)

    def add_convolution(self, at: int, name: str, op: Record, is_depthwise: bool) -> dict[str, Any]:
        """Stores any weight and bias of its own, and gives its groups and its options."""
        conv, common = op["main"].table, op["main"]["common"]
        options, outputs = window_options(conv.table(0)), common["outputCount"]
        groups = outputs if is_depthwise else common["group"]
        if common["hasOutputShape"] or groups < 1:
            raise UnsupportedLayer(f"with {groups} groups, or with its output's shape as an input")
        if len(op.numbers("inputIndexes")) > 1:
            return {"groups": groups, "options": options}
        open_weights = functools.partial(self._weight_file, op.text("externalPath"))
        try:
            layer = convolution(
                conv, is_depthwise, functools.partial(stored_weight, conv, weight_file=open_weights)
            )
        except UnsupportedLayer as reason:
            if str(reason) != NO_WEIGHTS:
                raise UnsupportedLayer(f"where {reason}") from None
            kernel = (
                1 if is_depthwise else common["inputCount"] // groups,
                common["kernelY"],
                common["kernelX"],
            )
            self._make_up((at, "weight"), name, (outputs, *kernel), 0, max(1, math.prod(kernel)) ** -0.5)
            self._make_up((at, "bias"), f"{name}.bias", (outputs,), 0, 0.1)
            return {"groups": groups, "options": options}
        packed = Stored(name, layer.spec.shape, None, lambda: dataclasses.replace(layer.build(), bias=None))
        self.stored[at, "weight"] = Stored.of(name, layer.weight, np.float32) if layer.weight else packed
        if layer.bias:
            self.stored[at, "bias"] = Stored.of(f"{name}.bias", layer.bias.reshape(outputs))
        return {"groups": groups, "options": layer.options}
