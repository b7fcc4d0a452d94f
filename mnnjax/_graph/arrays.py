"""Gives the kernels the convolutions whose weight is a plain array, where they are faster than XLA."""

import dataclasses
import math

import jax

import opencl_ffi
from mnnjax._graph.axes import Axes, is_symbolic
from mnnjax._graph.graph import Node, Value, View
from mnnjax._graph.patterns import Neighbours
from mnnjax._graph.uses import Unmappable, Use, match
from mnnjax._ops.dense.resource import pack_dense
from mnnjax._ops.resource import Resource

# The weight is reordered on every call, which pays once this many output pixels share it. XLA's grouped
# convolutions are so slow that it always does for them.
_FEWEST_PIXELS = 128

_pack = jax.jit(pack_dense, static_argnames=("layout", "groups"))  # traced, so a NaN is no error


def pack_array(weight: jax.Array, use: Use) -> Resource:
    return _pack(weight, layout=use.spec.layout, groups=use.spec.groups)


def _is_usable() -> bool:
    """On an accelerator, XLA's own convolutions are good."""
    try:
        device = opencl_ffi.current_device()
    except opencl_ffi.DeviceError:
        return False
    return jax.default_backend() == "cpu" and (device.shares_memory or device.is_gpu)


def array_convolution(graph: Neighbours, node: Node) -> Node | None:
    """The pattern: it gives the node a use, whose view holds an array."""
    if node.name != "conv_general_dilated" or not all(isinstance(each, Value) for each in node.inputs):
        return None
    x, kernel = node.inputs
    assert isinstance(x, Value) and isinstance(kernel, Value)
    if not (x.aval.size and kernel.aval.size and node.outputs[0].aval.size):
        return None
    try:
        use = match(node.eqn, [x, View("", kernel, Axes.of(kernel.aval.shape), is_array=True)])
    except Unmappable:
        return None
    pixels = math.prod(use.y_axes.shape) // use.spec.out_channels
    is_faster = use.spec.groups > 1 or is_symbolic(pixels) or pixels >= _FEWEST_PIXELS
    return dataclasses.replace(node, use=use) if is_faster and _is_usable() else None
