"""Follows a constant through the nodes between it and its layer, as far as a resource can still hold it."""

import math

import numpy as np
import onnx

from mnnjax._formats.onnx.constants import Constant
from mnnjax._formats.onnx.nodes import Derived, Node, Scope, Weight

# The two signed codes of 4 bits in each byte, the low one first.
NIBBLES = ((np.stack(np.divmod(np.arange(256), 16)[::-1], 1) ^ 8) - 8).astype(np.int8)
_MOST_SCALE_STEPS = 3  # a product, a gather and a reshape, as `export_model` writes them


def _depth(scope: Scope, name: str) -> int | None:
    """Counts the nodes that work a value out from stored constants. Any other value gives None."""
    weight = scope.weights.get(name)
    if weight and weight.is_as_stored:
        return 0
    return scope.derived[name].depth if name in scope.derived else None


def _blocks_passed_on(node: Node, weight: Weight) -> Weight | None:
    """Follows the Add and the Reshape after the DequantizeLinear of a matrix with one block to a row."""
    step = weight.dequantize
    if not step or weight.transposed or weight.reshaped or weight.quantize or len(weight.shape) != 2:
        return None
    is_by_row = step.kind == "Mul" or (step.attributes == {"axis": 0} and not step.input(2))
    if not is_by_row or _depth(node.scope, node.input(1)) is None:
        return None
    if node.kind == "Add":
        return None if weight.offset else weight._replace(offset=node)
    shape = new_shape(node)
    return weight._replace(reshaped=shape) if shape else None


def new_shape(reshape: Node) -> tuple[int, ...] | None:
    sizes = reshape.weight(1)
    if not sizes or sizes.constant.type != "INT64" or sizes.shape not in ((2,), (3,), (4,)):
        return None
    shape = tuple(sizes.constant.data.read().tolist())
    return shape if min(shape) > 0 else None


def _cast_constant(scope: Scope, name: str, to: int) -> Weight | None:
    """The constant that the value `name` is a cast of, if it is one."""
    cast = scope.producers.get(name)
    weight = cast.weight(0) if cast and cast.kind == "Cast" and cast.attributes == {"to": to} else None
    return weight if weight and weight.is_as_stored else None


def _scaled_codes(product: Node) -> Weight | None:
    """Signed codes that are cast and multiplied, as `export_model` writes them."""
    codes = _cast_constant(product.scope, product.input(0), onnx.TensorProto.FLOAT)
    if not codes or codes.constant.type not in ("INT8", "INT4") or len(codes.shape) != 2:
        return None
    return codes._replace(dequantize=product)


def pairs_looked_up(gather: Node) -> Weight | None:
    """The bytes that a node looks up in `NIBBLES`, if it does that."""
    table, is_lookup = gather.weight(0), gather.kind == "Gather" and not gather.attributes
    if not (is_lookup and table and table.is_as_stored and table.shape == NIBBLES.shape):
        return None
    pairs = _cast_constant(gather.scope, gather.input(1), onnx.TensorProto.INT32)
    is_bytes = pairs and pairs.constant.type == "UINT8"
    return pairs if is_bytes and np.array_equal(table.constant.read(), NIBBLES) else None


def _split_pairs(reshape: Node) -> Weight | None:
    gather, shape = reshape.scope.producers.get(reshape.input(0)), new_shape(reshape)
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


def follow(node: Node) -> None:
    """Notes in its scope what a node makes of constants."""
    scope, result = node.scope, node.outputs[0]
    if passed := _passed_on(node):
        scope.weights[result] = passed
    elif node.kind in ("Mul", "Gather", "Reshape") and len(node.inputs) == 2:
        first, second = (_depth(scope, name) for name in node.inputs)
        # In a damaged file, a name that is defined twice could become its own source.
        is_new = scope.producers.get(result) is node and result not in scope.weights
        if is_new and first is not None and first < _MOST_SCALE_STEPS and second == 0:
            scope.derived[result] = Derived(node, first + 1)
