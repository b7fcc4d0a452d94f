"""A sparse weight's values, as the float kernels of both families take them."""

from typing import Any

from mnnjax._ops.kernel_source import Buffer, Group
from mnnjax._ops.sparse.resource import SparseResource


def values_group(resource: SparseResource, buffers: Any) -> Group:
    """Gives `values`, and with HAS_CODES their `scale`. WEIGHT_OF(value, channel) is a value as a float."""
    if not resource.bits:
        macros = {"HAS_CODES": False, "WEIGHT_OF(value, channel)": "(value)"}
        return Group({"values": Buffer("float", buffers.values)}, macros=macros)
    macros = {"HAS_CODES": True, "WEIGHT_OF(value, channel)": "((value) * scale[channel])"}
    arguments = {"values": Buffer("char", buffers.values), "scale": Buffer("float", buffers.scale)}
    return Group(arguments, macros=macros)
