"""An imported .mnn model, and writing it back with other weights, one operator at a time."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from mnnjax._compress.schemes import Dense, Layer, Quant, Scheme, Sparse
from mnnjax._formats.checked_file import Source
from mnnjax._formats.contents import Storage
from mnnjax._formats.graph.exact_weights import equal_block, float_chunks
from mnnjax._formats.graph.model import Model
from mnnjax._formats.mnn.graph import GraphReader
from mnnjax._formats.mnn.grid_plan import GridLayer, GridPlan
from mnnjax._formats.mnn.grid_records import GridWriter
from mnnjax._formats.mnn.nodes import Node, Scope
from mnnjax._formats.mnn.record_reader import read_net
from mnnjax._formats.mnn.record_writer import Chunks, write_records
from mnnjax._formats.mnn.schema import Record, operator_type
from mnnjax._formats.mnn.tensors import StoredTensors
from mnnjax._formats.mnn.weight_records import BLOCK_MULTIPLE, most_kept, weight_fields
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import Resource
from mnnjax._ops.sparse.resource import SparseResource

NewWeights = dict[int, dict[Any, Any]]  # by operator, and then by field


def _fitting_block(inputs: int, wanted: int | None) -> int | None:
    """Returns the block size nearest to `wanted` that MNN can hold. None is a whole row."""
    sizes = [size for size in range(BLOCK_MULTIPLE, inputs, BLOCK_MULTIPLE) if not inputs % size]
    best = min([inputs, *sizes], key=lambda size: abs(np.log(size / (wanted or inputs))))
    return None if best == inputs else best


class MnnModel(Model):
    _SUFFIX = ".mnn"

    def __init__(self, source: Source, random_weights: bool, storage: Storage) -> None:
        self._net = read_net(source)
        reader = GraphReader(source, self._net, StoredTensors(source, random_weights, storage))
        super().__init__(source, reader.read())
        self._ops, self._scopes, self._made_up = reader.ops, reader.scopes, reader.tensors.made_up
        self._int8_convolutions, self._vectors = reader.int8_convolutions, reader.vectors

    @functools.cached_property
    def _release(self) -> tuple[int, ...]:
        """The release of MNN that wrote the file, or (). One before 3.6 crashes on float16 scales."""
        version = self._net["extraInfo"].text("version") if self._net["extraInfo"] else ""
        return tuple(map(int, re.findall(r"\d{1,9}", version)))

    def _takes_shape(self, name: str, shape: tuple[int, ...]) -> bool:
        """MNN resizes a graph to any input."""
        return self.inputs[name].shape == (...,) or len(shape) == len(self.inputs[name].shape)

    def _is_convolution(self, key: Any) -> bool:
        at, field = key
        return field == "weight" and operator_type(self._ops[at]).startswith("Convolution")

    def _nearest_scheme(self, key: Any, layer: Layer, scheme: Scheme) -> Scheme | None:
        if key[0] in self._int8_convolutions or not self._is_convolution(key):
            return None
        if isinstance(scheme, Quant):
            return dataclasses.replace(scheme, block_size=_fitting_block(layer.shape[1], scheme.block_size))
        if not isinstance(scheme, Sparse) or scheme.bits:
            return scheme
        limit = most_kept(math.prod(layer.shape[2:]), scheme.block_oc or 4, (key[0], 0) in self._vectors)
        if layer.groups == 1 and 1 - scheme.sparsity <= limit:
            return scheme
        return Dense(storage_dtype=np.float16)  # half the size at the same speed, where pruning gains nothing

    def _refusal(self, key: Any, value: Any) -> str | None:
        if key[0] in self._int8_convolutions:
            return "the file runs it on int8 inputs, so it cannot change. Compress the float model."
        if not isinstance(value, QuantResource | SparseResource):
            return None
        if not self._is_convolution(key):
            return "MNN compresses only the weights of convolutions. Leave it an array, or use Dense."
        if value.layout != "OIHW":
            return f'it is packed as {value.layout!r}. Pack it with layout="OIHW".'
        inputs, op = value.spec.group_inputs, self._ops[key[0]]
        if isinstance(value, SparseResource):
            has_groups = op["main"]["common"]["group"] > 1 or "Depthwise" in operator_type(op)
            if has_groups and not value.bits:
                return "MNN's sparse kernels take no groups. Use Quant, or leave it an array."
        elif value.block_size < inputs and equal_block(value) % BLOCK_MULTIPLE:
            return (
                f"MNN needs equal blocks of a multiple of {BLOCK_MULTIPLE} channels, but {inputs} are cut "
                f"by {value.block_size}. Use Quant({value.bits}, "
                f"block_size={_fitting_block(inputs, value.block_size)})."
            )
        return None

    def _is_changed(self, name: str, value: Any) -> bool:
        return self._keys[name] in self._made_up or super()._is_changed(name, value)

    def _rewritten(self, at: int, weights: dict[Any, Any]) -> Record:
        op, parameter = self._ops[at], self._ops[at]["main"]
        fields: dict[str, Any] = {}
        for field, value in weights.items():
            floats = Chunks(float_chunks(value, np.dtype("<f4")))
            if field == "weight":
                fields |= weight_fields(
                    value, takes_vectors=(at, 0) in self._vectors, allows_half_scales=self._release >= (3, 6)
                )
                common = parameter["common"]
                if self._is_convolution((at, field)) and not common["inputCount"]:
                    fields["common"] = common.replace(inputCount=value.shape[1] * common["group"])
            elif parameter.kind == "Blob":
                fields |= {"dataType": 1, "uint8s": None, "float32s": floats}
            else:
                fields[field] = floats
        has_own_weight = (at, "weight") in self._graph.stored and at not in self._int8_convolutions
        if has_own_weight and parameter["bias"] is None:  # only an external one may be left out
            fields.setdefault("bias", np.zeros(parameter["common"]["outputCount"]))
        return op.replace(main=parameter.replace(**fields)) if fields else op

    def _grid_layers(self, scope: Scope, by_operator: NewWeights) -> dict[int, GridLayer]:
        layers = {}
        for node in scope.nodes:
            if isinstance(weight := by_operator[node.at].get("weight"), Resource) and weight._has_grid:
                bias = by_operator[node.at].get("bias", node.parameter.numbers("bias") or 0)
                layers[node.at] = GridLayer.of(node, weight, bias)
        return layers

    def _rewritten_graph(self, scope: Scope, by_operator: NewWeights) -> Record:
        """An operator is given as a function, so that its arrays are made only when it is written."""
        if not (layers := self._grid_layers(scope, by_operator)):
            ops = [functools.partial(self._rewritten, node.at, by_operator[node.at]) for node in scope.nodes]
            return scope.record.replace(**{scope.ops_field: ops})
        writer = GridWriter(scope, GridPlan(scope, layers, self._vectors))

        def edited(node: Node, fields: dict[str, Any]) -> Record:
            return writer.with_steps(node, self._rewritten(node.at, by_operator[node.at]).replace(**fields))

        operators: list[Any] = []
        for node in scope.nodes:
            before, fields, after = writer.edit(node)
            operators += [*before, functools.partial(edited, node, fields), *after]
        return writer.graph().replace(**{scope.ops_field: operators})

    def _write(self, stream: BinaryIO, changed: Mapping[Any, Any]) -> None:
        by_operator: NewWeights = collections.defaultdict(dict)
        for (at, field), value in changed.items():
            by_operator[at][field] = value
        net, *subgraphs = (self._rewritten_graph(scope, by_operator) for scope in self._scopes)
        write_records(stream, net.replace(subgraphs=subgraphs or None, bizCode=net["bizCode"] or b""))
