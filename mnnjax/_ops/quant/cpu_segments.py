"""Quantized weights as kernels/cpu/segments.h and quant_parts.h take them."""

from typing import Any, NamedTuple

from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.kernel_source import Group, table
from mnnjax._ops.op import Buffers
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import ceil_div
from opencl_ffi import Device

SEGMENT = 64  # the most inputs in a segment
_MOST_MERGED = 3


class Segment(NamedTuple):
    """A run of words that lie in one block."""

    first_word: int
    words: int
    block: int
    first_channel: int
    stop_channel: int


def segments_of(resource: QuantResource) -> list[Segment]:
    per_word, inputs = resource._planes.per_word, resource.spec.group_inputs
    segments: list[Segment] = []
    for block, start in enumerate(range(0, inputs, resource.block_size)):
        end = min(start + resource.block_size, inputs)
        while start < end:
            word = start // per_word
            stop = min(end, word * per_word + SEGMENT)
            segments.append(Segment(word, ceil_div(stop, per_word) - word, block, start, stop))
            start = stop
    return segments


def can_merge(resources: tuple[QuantResource, ...]) -> bool:
    """Whether the weights are matrices that differ only in their output channels."""
    kinds = {(*resource._options().items(), resource.scale.dtype) for resource in resources}
    return len(resources) <= _MOST_MERGED and len(kinds) == 1 and resources[0].spec.is_pointwise


def segmented_weights(op: Convolution[QuantResource], device: Device, buffers: Buffers) -> dict[str, Any]:
    """A kernel's arguments for the op's weights and their segments."""
    resources, segments = op.resources, segments_of(op.resource)
    arguments = {"segment_table": table(segments, "Segment"), "segments": len(segments)}
    arguments["channels"] = op.resource.spec.out_channels
    slots = 1 if len(resources) == 1 else _MOST_MERGED
    for slot in range(1, slots):  # a slot without a weight has no channels
        index = min(slot, len(resources) - 1)
        arguments[f"weight{slot}"] = op.weight_group(device, buffers, index).renamed(str(slot))
        arguments[f"bias{slot}"] = op.bias_buffer(buffers, index)
        arguments[f"channels{slot}"] = resources[index].spec.out_channels if slot == index else 0
    macros = {"WEIGHTS": slots, "SEGMENT": SEGMENT, "SEGMENT_FIELDS": f"int {', '.join(Segment._fields)};"}
    return {
        "weight": op.weight_group(device, buffers),
        "parts": Group(arguments, ("cpu/segments.h", "cpu/quant_parts.h"), macros),
    }
