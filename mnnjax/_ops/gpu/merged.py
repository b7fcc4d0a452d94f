"""Several weights that read one input, in one launch of a GPU kernel."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.kernel_source import Buffer, Group
from mnnjax._ops.op import Buffers
from opencl_ffi import Device

_GROUP_CHANNELS = 64  # a multiple of what most work-groups and any warp take, so that none spans two weights
_MOST_WEIGHTS = 8  # a kernel may have as little as 1,024 bytes of arguments


def later_starts(op: Convolution[Any]) -> list[int]:
    """The first output channel of each weight after the first."""
    return list(itertools.accumulate(one.spec.out_channels for one in op.resources[:-1]))


def can_merge(op: Convolution[Any], kind: Callable[[Any], Hashable]) -> bool:
    """Whether the weights are matrices that differ only in their channels. `kind` is all else of one."""
    are_whole = all(start % _GROUP_CHANNELS == 0 for start in later_starts(op))
    are_alike = len(set(map(kind, op.resources))) == 1
    return op.resource.spec.is_pointwise and are_whole and are_alike and len(op.resources) <= _MOST_WEIGHTS


def later_weights(op: Convolution[Any], device: Device, buffers: Buffers, only_biases: bool = False) -> Group:
    """What kernels/gpu/merged.h takes: the buffers of each weight after the first."""
    arguments: dict[str, Any] = {}
    for index, first in enumerate(later_starts(op), 1):
        own = {} if only_biases else op.weight_group(device, buffers, index).arguments
        own = {name: value for name, value in own.items() if isinstance(value, Buffer)}
        own |= {"bias": op.bias_buffer(buffers, index), "first": first}
        arguments |= Group(own).renamed(f"_{index}").arguments
    calls = " ".join(f"f({index})" for index in range(1, len(op.resources)))
    return Group(arguments, ("gpu/merged.h",), {"FOR_EACH_LATER_WEIGHT(f)": calls})
