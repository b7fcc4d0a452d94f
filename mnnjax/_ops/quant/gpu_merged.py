"""Several quantized weights that read one input, in one launch of a GPU kernel."""

import itertools
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.kernel_source import Buffer, Group
from mnnjax._ops.op import Buffers
from mnnjax._ops.quant.resource import QuantResource
from opencl_ffi import Device

_GROUP_CHANNELS = 64  # a multiple of what any work-group or warp takes, so that none spans two weights
_MOST_WEIGHTS = 8  # a kernel may have as little as 1,024 bytes of arguments


def can_merge(op: Convolution[QuantResource]) -> bool:
    """Whether the weights differ only in their channels."""
    kinds = {
        (one.bits, one.storage_bits, one.block_size, one.symmetric, one.scale.dtype) for one in op.resources
    }
    are_whole = all(one.spec.out_channels % _GROUP_CHANNELS == 0 for one in op.resources[:-1])
    return len(kinds) == 1 and are_whole and len(op.resources) <= _MOST_WEIGHTS


def later_weights(op: Convolution[QuantResource], device: Device, buffers: Buffers) -> Group:
    """What kernels/gpu/merged.h takes: the buffers of each weight after the first."""
    later = range(1, len(op.resources))
    arguments: dict[str, Any] = {}
    firsts = itertools.accumulate(one.spec.out_channels for one in op.resources)
    for index, first in zip(later, firsts, strict=False):
        own = op.weight_group(device, buffers, index).arguments
        own = {name: value for name, value in own.items() if isinstance(value, Buffer)}
        own |= {"bias": op.bias_buffer(buffers, index), "first": first}
        arguments |= Group(own).renamed(str(index)).arguments
    each = " ".join(f"f({index})" for index in later)
    return Group(arguments, ("gpu/merged.h",), {"FOR_EACH_LATER_WEIGHT(f)": each})
