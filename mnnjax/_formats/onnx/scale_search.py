"""Finds a weight's scale where ONNX Runtime's quantizer applies it after the node that has the codes."""

import onnx

from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.onnx.nodes import Node

_INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger")
_REARRANGEMENTS = ("Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_MOST_STEPS = 8


def _factors(product: Node) -> list[str]:
    """The values that multiply an integer product once it is a float."""
    scope, value = product.scope, product.outputs[0]
    factors: list[str] = []
    for _ in range(_MOST_STEPS):
        if len(scope.consumers[value]) != 1 or len(factors) >= 2:
            break
        (node,) = scope.consumers[value]
        if node.kind == "Mul":
            for name in set(node.inputs) - {value}:
                origin = scope.producers.get(name)
                factors += origin.inputs if origin and origin.kind == "Mul" else [name]
        elif factors or node.kind not in ("Cast", "Add"):  # an integer bias comes before the scales
            break
        value = node.outputs[0]
    return factors


def product_scale(product: Node, codes: str) -> str:
    """The name of the scale of `codes`, one operand of a product that both operands' scales then multiply."""
    factors, weights = _factors(product), product.scope.weights
    found = [name for name in factors if name in weights]
    rounding = product.scope.producers.get(product.input(0))
    if rounding and rounding.kind == "QuantizeLinear" and rounding.input(1) in found:
        found.remove(rounding.input(1))
    if len(found) == 2:  # only the quantizer's names tell them apart
        found = [name for name in found if name == codes.removesuffix("_quantized") + "_scale"]
    if len(factors) != 2 or len(found) != 1:
        raise UnsupportedLayer("the nodes after it do not show its weight's scale apart from its input's")
    return found[0]


def dynamic_scaling(product: Node, scale: str) -> Node | None:
    """Finds the Mul in Mul(Cast(product), Mul(input's scale, scale)), as the dynamic quantizer writes it."""
    makers, readers = product.scope.producers, product.scope.consumers
    rounding = makers.get(product.input(0))
    if not rounding or rounding.kind != "DynamicQuantizeLinear":
        return None
    if rounding.outputs[::2] != [product.input(0), product.input(2)]:
        return None
    node = product
    for kind, attributes in (("Cast", {"to": onnx.TensorProto.FLOAT}), ("Mul", {})):
        value = node.outputs[0]
        if [(reader.kind, reader.attributes) for reader in readers[value]] != [(kind, attributes)]:
            return None
        (node,) = readers[value]
    scales = makers.get(node.input(1))
    is_of_both = scales and scales.kind == "Mul" and set(scales.inputs) == {rounding.outputs[1], scale}
    return node if is_of_both else None


def table_scale(gather: Node, table: str) -> tuple[str, str]:
    """The names of the scale and the zero point that are applied to a Gather's integer rows."""
    found, values = set(), [gather.outputs[0]]
    for _ in range(_MOST_STEPS):
        uses = [
            (node, [*node.inputs, value].index(value))
            for value in values
            for node in gather.scope.consumers[value]
        ]
        values = list({node.outputs[0] for node, at in uses if node.kind in _REARRANGEMENTS and at == 0})
        for node, at in uses:
            if node.kind in _INTEGER_PRODUCTS:
                found.add((product_scale(node, table), node.input(at + 2)))
            elif node.kind.startswith("QLinear") or node.kind in ("DequantizeLinear", "QGemm"):
                found.add((node.input(at + 1), node.input(at + 2)))
    if len(found) != 1:
        raise UnsupportedLayer(
            f"its table has integers, to which the nodes after it apply {len(found)} scales"
        )
    return found.pop()
