"""The shape and the options of a Convolution2D record."""

import dataclasses
import functools
import math
from typing import Any

from mnnjax._formats.contents import StoredLayer, UnsupportedLayer, stored_spec
from mnnjax._formats.graph import windows
from mnnjax._formats.mnn.schema import Record
from mnnjax._formats.mnn.weights import counts_in_codes, stored_weight
from mnnjax._weight_spec import WeightSpec

CAFFE, VALID, SAME = 0, 1, 2  # padding modes


def height_and_width(record: Record, name: str) -> tuple[int, int]:
    """Returns two fields such as "kernelY" and "kernelX"."""
    return record[f"{name}Y"], record[f"{name}X"]


def _activation(conv: Record) -> str | None:
    common, grid = conv["common"], conv["symmetricQuan"]
    if common["relu6"] and not counts_in_codes(conv):  # where the largest code stands for the 6
        return "relu6"
    is_in_clamp = grid is not None and grid["clampMin"] == grid["outputZeroPoint"]  # as quantizers fold it
    return "relu" if common["relu"] or common["relu6"] or is_in_clamp else None


def window_options(conv: Record) -> dict[str, Any]:
    """Returns the keywords for `mnnjax.conv`."""
    common = conv.part("common")
    kernel, stride, dilation = (height_and_width(common, name) for name in ("kernel", "stride", "dilate"))
    mode, pads = common["padMode"], common.numbers("pads") or list(height_and_width(common, "pad"))
    if min(*kernel, *stride, *dilation) < 1 or mode not in (CAFFE, VALID, SAME) or len(pads) not in (2, 4):
        raise conv.damaged(
            f"has kernel {kernel}, stride {stride}, dilation {dilation}, padding mode {mode} and "
            f"{len(pads)} pads"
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
    return {"stride": stride, "padding": padding, "dilation": dilation, "activation": _activation(conv)}


def groups_of(conv: Record, operator: str) -> int:
    return conv.part("common")["outputCount" if "Depthwise" in operator else "group"]


def weight_spec(conv: Record, operator: str, count: int) -> WeightSpec:
    """Works out a weight's shape from its count, as `inputCount` may be the total, a group's count or 0."""
    kernel, outputs = height_and_width(conv["common"], "kernel"), conv["common"]["outputCount"]
    if outputs < 1 or count < 1 or count % (outputs * math.prod(kernel)):
        raise conv.damaged(f"has {count} weights for {outputs} kernels of {kernel}")
    shape = (outputs, count // (outputs * math.prod(kernel)), *kernel)
    return stored_spec(conv.source, conv.label, shape, "OIHW", groups=groups_of(conv, operator))


def convolution_layer(conv: Record, operator: str) -> StoredLayer:
    """Describes a convolution that holds its own weight."""
    options = window_options(conv)
    layer = stored_weight(conv, functools.partial(weight_spec, conv, operator))
    return dataclasses.replace(layer, options=options)
