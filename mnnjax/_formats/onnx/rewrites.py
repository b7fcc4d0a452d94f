"""Stores a weight anew where the file has it in a form that `compress` cannot pack.

The graph is changed to match, so that it computes what it did, here and after `export_model`.
"""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from mnnjax._formats.onnx.constants import Constant, all_graphs


def regroup_transposed(graph: Any, constants: dict[str, Constant], fresh: Callable[[str], str]) -> None:
    """Stores the weight of a grouped ConvTranspose as that of a grouped Conv.

    The first axis of [I, O / groups, ...] counts groups as well as inputs, and a resource's axis has one
    role. So it becomes [O, I / groups, ...], and three nodes, which cost nothing, turn it back.
    """
    reads = collections.Counter(
        name for body in all_graphs(graph) for node in body.node for name in node.input
    )
    reads.update(value.name for value in graph.output)
    for node in [node for body in all_graphs(graph) for node in body.node if node.op_type == "ConvTranspose"]:
        groups = next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)
        name = node.input[1] if len(node.input) > 1 else ""
        if reads[name] != 1 or name not in constants or len(constants[name].data.shape) < 3:
            continue
        data = constants[name].data
        inputs, outputs, *kernel = data.shape
        if not 1 < groups < inputs or inputs % groups:
            continue
        blocks = data.read().reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
        data = data.source.hold(blocks.reshape(groups * outputs, inputs // groups, *kernel), data.name)
        constants[name] = constants[name]._replace(data=data, shape=data.shape)
        split, swapped, node.input[1], *shapes = (fresh(f"{name}/{step}") for step in range(5))
        for key, shape in zip(shapes, (blocks.shape, (inputs, outputs, *kernel)), strict=True):
            constants[key] = Constant(
                data.source.hold(np.array(shape, np.int64), key), (len(shape),), "INT64"
            )
        graph.node.extend(
            [
                onnx.helper.make_node("Reshape", [name, shapes[0]], [split]),
                onnx.helper.make_node(
                    "Transpose", [split], [swapped], perm=[0, 2, 1, *range(3, blocks.ndim)]
                ),
                onnx.helper.make_node("Reshape", [swapped, shapes[1]], [node.input[1]]),
            ]
        )
