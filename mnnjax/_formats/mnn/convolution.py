"""The shape and options of a Convolution2D table. Bare numbers are the slots of MNN's schema."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

from mnnjax._formats.contents import StoredLayer, UnsupportedLayer, stored_spec
from mnnjax._formats.graph import windows
from mnnjax._formats.mnn.flatbuffer import Table
from mnnjax._formats.mnn.weights import SpecFor, counts_in_codes
from mnnjax._weight_spec import WeightSpec

CAFFE, VALID, SAME = 0, 1, 2  # padding modes

LayerT = TypeVar("LayerT", bound=StoredLayer)


def _pair(common: Table, x_slot: int, default: int) -> tuple[int, int]:
    return common.number(x_slot + 1, default=default), common.number(x_slot, default=default)


def window_options(common: Table) -> dict[str, Any]:
    kernel = _pair(common, 2, 1)
    stride, dilation, mode = _pair(common, 4, 1), _pair(common, 6, 1), common.number(8, "b")
    pads = common.numbers(14) or list(_pair(common, 0, 0))
    if min(*kernel, *stride, *dilation) < 1 or mode not in (CAFFE, VALID, SAME) or len(pads) not in (2, 4):
        raise common.source.damaged(
            f"{common.what} has kernel {kernel}, stride {stride}, dilation {dilation}, padding mode {mode} "
            f"and {len(pads)} pads"
        )
    padding: Any = "SAME"
    if mode == SAME:
        spans = windows.spans(kernel, dilation)
        if any(step - span > 1 for step, span in zip(stride, spans, strict=True)):
            raise UnsupportedLayer(
                f"with kernel {kernel} and stride {stride}, MNN's SAME padding is negative for some input "
                "sizes, which no fixed padding reproduces"
            )
    else:  # VALID shifts the window by the padding, but leaves it out of the output's size
        back = pads[-2:] if mode == CAFFE else [-front for front in pads[:2]]
        padding = tuple(zip(pads[:2], back, strict=True))
    activation = "relu6" if common.number(13, "?") else "relu" if common.number(12, "?") else None
    return {"stride": stride, "padding": padding, "dilation": dilation, "activation": activation}


def convolution(conv: Table, is_depthwise: bool, describe_weight: Callable[[SpecFor], LayerT]) -> LayerT:
    common = conv.table(0)
    kernel, outputs = _pair(common, 2, 1), common.number(10)
    options = window_options(common)
    if options["activation"] and counts_in_codes(conv):  # where the largest code stands for the 6 of relu6
        options["activation"] = "relu"
    elif (
        not options["activation"]
        and conv.has(4)
        and conv.table(4).number(8, "b", -128) == conv.table(4).number(7, "b")
    ):
        options["activation"] = "relu"  # which a quantizer has folded into the clamp of its int8 results

    def spec_for(count: int) -> WeightSpec:
        # inputCount is the total, the count of a group or 0, depending on the converter.
        if outputs < 1 or count < 1 or count % (outputs * math.prod(kernel)):
            raise conv.source.damaged(f"{conv.what} has {count} weights for {outputs} kernels of {kernel}")
        shape = (outputs, count // (outputs * math.prod(kernel)), *kernel)
        groups = outputs if is_depthwise else common.number(9, default=1)
        return stored_spec(conv.source, conv.what, shape, "OIHW", groups=groups)

    return dataclasses.replace(describe_weight(spec_for), options=options)
