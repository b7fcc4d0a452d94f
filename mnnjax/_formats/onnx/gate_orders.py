"""Stores the weights of recurrent layers as the layers read them, so that `compress` can pack them.

PyTorch keeps the gates in another order than ONNX, and may export the slices that reorder them. Those are
worked out here, and leave the graph.
"""

import collections
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx

from mnnjax._formats.checked_file import Source
from mnnjax._formats.contents import is_float
from mnnjax._formats.onnx.constants import Constant
from mnnjax._formats.onnx.nodes import RECURRENT
from mnnjax._formats.onnx.protobuf import all_graphs, bodies_of

_MOVES = ("Concat", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_MOST_MOVES = 6  # between a stored weight and its layer, one after another


def _reads(graph: Any) -> collections.Counter[str]:
    graphs = all_graphs(graph)
    reads = collections.Counter(name for body in graphs for node in body.node for name in node.input)
    reads.update(value.name for body in graphs for value in body.output)
    return reads


def _recurrent_nodes(graph: Any, outer: Mapping[str, Any]) -> Iterator[tuple[Any, Mapping[str, Any]]]:
    """Yields each recurrent node, with the nodes that make the values which it can see, by name."""
    makers = collections.ChainMap({name: node for node in graph.node for name in node.output}, outer)  # type: ignore[arg-type]
    yield from ((node, makers) for node in graph.node if node.op_type in RECURRENT)
    for body in bodies_of(graph):
        yield from _recurrent_nodes(body, makers)


def _moved_constant(
    name: str, makers: Mapping[str, Any], constants: Mapping[str, Constant], opset: int, most_bytes: int
) -> tuple[str, np.ndarray] | None:
    """Works a value out if nodes only move constants into it. Also names the first of those constants."""
    from onnx.reference import ReferenceEvaluator  # which is slow to import, and seldom needed

    @functools.cache
    def value_of(name: str, depth: int) -> tuple[str, np.ndarray]:
        if name in constants:
            return name, constants[name].read()
        node = makers[name]
        if node.op_type not in _MOVES or node.domain or depth == _MOST_MOVES or len(node.input) > 16:
            raise KeyError(name)
        operands = {read: value_of(read, depth + 1) for read in node.input if read}
        if sum(operands[read][1].nbytes for read in node.input if read) > most_bytes:
            raise KeyError(name)
        inputs, outputs = ([onnx.ValueInfoProto(name=end) for end in names] for names in (operands, [name]))
        evaluator = ReferenceEvaluator(
            onnx.helper.make_graph([node], "move", inputs, outputs), opsets={"": opset}
        )
        (array,) = evaluator.run(None, {read: array for read, (_, array) in operands.items()})
        return operands[node.input[0]][0], np.asarray(array)

    try:
        return value_of(name, 0)
    except Exception:  # whatever is wrong with the nodes, running them will say
        return None


def _drop_unread(graph: Any, constants: dict[str, Constant]) -> None:
    reads = _reads(graph)
    for body in all_graphs(graph)[::-1]:
        for place, node in reversed(list(enumerate(body.node))):
            if node.op_type in _MOVES and not any(reads[name] for name in node.output):
                reads.subtract(node.input)
                del body.node[place]
    for name in [name for name in constants if not reads[name]]:
        del constants[name]


def fold_gate_orders(
    source: Source, graph: Any, opset: int, constants: dict[str, Constant], fresh: Callable[[str], str]
) -> None:
    folded: dict[Hashable, str] = {}
    room = 4 * source.total_size()  # in bytes, so that a small file cannot ask for much memory
    for node, makers in _recurrent_nodes(graph, {}):
        for place, name in enumerate(node.input[1:3], 1):
            found = None if name in constants else _moved_constant(name, makers, constants, opset, room)
            if not found or not is_float(found[1].dtype):
                continue
            origin, array = found
            if (key := (origin, array.shape, hashlib.sha256(array.tobytes()).digest())) not in folded:
                folded[key], room = fresh(f"{origin}_reordered"), room - array.nbytes
                constants[folded[key]] = Constant(
                    source.hold(array, origin), array.shape, constants[origin].type
                )
            node.input[place] = folded[key]
    if folded:
        _drop_unread(graph, constants)
