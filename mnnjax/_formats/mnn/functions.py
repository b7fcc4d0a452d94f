"""MNN's operators whose parameters need reading before the shared functions can do the work.

A keyword has the name of its field in the schema. `layout` is that of the first input. A boolean is an int32.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._formats.graph import arithmetic, shapes, windows
from mnnjax._formats.graph.shapes import listed
from mnnjax._formats.graph.values import (
    Image,
    along,
    axis_of,
    channels_last,
    checked_size,
    library,
    pixelwise,
    plain,
)
from mnnjax._formats.mnn.convolution import CAFFE, SAME, VALID, height_and_width
from mnnjax._formats.mnn.schema import NC4HW4, NHWC, Record
from mnnjax._ops.resource import ceil_div

SCATTER_REDUCTIONS = {-1: "none", 0: "add", 2: "mul"}  # by opType
RESIZE_MODES = {1: "nearest", 2: "linear", 3: "cubic", 4: "nearest"}  # by resizeType
_NEAREST_BELOW = 1  # This resizeType takes the floor of a position, where the other one rounds it.
_ALIGN_CORNERS, _HALF_PIXEL, _PYTORCH_HALF_PIXEL, _TF_HALF_PIXEL = 1, 2, 3, 5  # the values of ctm
_INCLUDE_PADDING = 1
_FROM_CAFFE, _FROM_TORCH = 0, 4  # the frameworks that a Slice may have come from


def convert(x: Any, *, layout: int, dest: int) -> Any:
    if x.ndim < 3 or (layout == NHWC) == (dest == NHWC):
        return x
    return channels_last(x) if dest == NHWC else Image(jnp.asarray(plain(x)))


def _as_image(x: Any, layout: int, function: Callable[[Any], Any]) -> Any:
    """Applies a function of [N, C, H, W], whatever the layout. Missing axes have size 1."""
    rank, x = x.ndim, convert(x, layout=layout, dest=NC4HW4)
    if rank < 4:
        y = plain(function(plain(x).reshape(*x.shape, *[1] * (4 - rank))))
        return convert(y.reshape(y.shape[:rank]), layout=NC4HW4, dest=layout)
    return convert(function(x), layout=NC4HW4, dest=layout)


def activated(x: Any, activation: str | None) -> Any:
    functions = {"relu": arithmetic.relu, "relu6": lambda x: arithmetic.clip(x, 0, 6)}
    return pixelwise(functions[activation])(x) if activation else x


def conv(x: Any, weight: Any, bias: Any = None, *, layout: int, groups: int, options: dict[str, Any]) -> Any:
    stride, padding, dilation = (options[name] for name in ("stride", "padding", "dilation"))
    weight, bias = plain(weight), plain(bias)
    y = _as_image(x, layout, lambda x: windows.conv(x, weight, bias, stride, padding, dilation, groups))
    return activated(y, options["activation"])


def deconv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    layout: int,
    groups: int,
    options: dict[str, Any],
    common: Record,
) -> Any:
    kernel, stride = height_and_width(common, "kernel"), options["stride"]
    extra = common.numbers("outPads") or [0, 0]
    pads = common.numbers("pads") or height_and_width(common, "pad") * 2
    crop = [(pads[axis], pads[axis + 2] - extra[axis]) for axis in (0, 1)]
    if common["padMode"] == SAME:  # the front padding leaves dilation out of account
        fronts = [int((size - step) / 2) for size, step in zip(kernel, stride, strict=True)]
        spans = windows.spans(kernel, options["dilation"])
        crop = [(front, span - step - front) for front, span, step in zip(fronts, spans, stride, strict=True)]
    weight = plain(weight).reshape(-1, common["outputCount"] // groups, *kernel)
    run = functools.partial(windows.conv_transpose, weight=weight, bias=bias, stride=stride, crop=crop)
    y = _as_image(x, layout, functools.partial(run, dilation=options["dilation"], groups=groups))
    return activated(y, options["activation"])


def pool(x: Any, *, layout: int, parameter: Record, type: int = 0) -> Any:
    kind, mode, pads = "mean" if type else "max", parameter["padType"], parameter.numbers("pads")
    if parameter["isGlobal"]:
        return _as_image(x, layout, functools.partial(windows.global_pool, kind))
    kernel, stride, own = (height_and_width(parameter, name) for name in ("kernel", "stride", "pad"))
    totals = [sum(pads[::2]), sum(pads[1::2])] if len(pads) == 4 else [2 * width for width in own]
    if len(pads) == 2:  # both ends of the first axis
        totals = [sum(pads), 0]
    counts_by_default = not parameter["countType"] and mode == CAFFE and not pads
    counts_padding = parameter["countType"] == _INCLUDE_PADDING or counts_by_default

    def run(x: Any) -> Any:
        fronts, sizes = [], []
        for axis, size in enumerate(x.shape[2:]):
            step, room = stride[axis], max(size + totals[axis] - kernel[axis], 0)
            count = (ceil_div(room, step) if mode == CAFFE and parameter["ceilModel"] else room // step) + 1
            sizes.append(ceil_div(size + totals[axis], step) if mode == SAME else count)
            overhang = (sizes[-1] - 1) * step + kernel[axis] - size
            explicit = pads[axis] if len(pads) == 4 else own[axis]
            fronts.append({CAFFE: explicit, VALID: 0, SAME: max(overhang, 0) // 2}[mode])
            if kind == "max" and overhang - fronts[-1] >= kernel[axis]:  # a window past the edge repeats it
                x = shapes.pad(x, {2 + axis: (0, overhang - fronts[-1])}, "edge")
        counted = [(front, front) if counts_padding else (0, 0) for front in fronts]
        return windows.pool(kind, x, kernel, stride, (1, 1), fronts, sizes, counted)

    return _as_image(x, layout, run)


def interpolate(
    x: Any, wanted: Any = None, *, layout: int, parameter: Record, resizeType: int, ctm: int
) -> Any:
    """`wanted` has sizes or scales, for each axis or for the two spatial ones."""
    mode = RESIZE_MODES[resizeType]
    if x.ndim > 5 or (x.ndim == 5 and (mode != "nearest" or ctm == _PYTORCH_HALF_PIXEL or layout == NHWC)):
        raise ValueError("MNN resizes a volume only to nearest neighbours, and not by pytorch_half_pixel")
    axis_names = ("depth", "height", "width") if x.ndim == 5 else ("height", "width")
    stated_sizes = [parameter[f"output{name.title()}"] for name in axis_names]
    has_scales = bool(wanted) and len(wanted) == x.ndim and isinstance(wanted[0], float)
    if wanted and len(wanted) == x.ndim:
        wanted = [wanted[0], wanted[-1], *wanted[1:-1]] if layout == NHWC else wanted
        leading = convert(x, layout=layout, dest=NC4HW4).shape[:2]
        if list(wanted[:2]) != ([1, 1] if has_scales else list(leading)):
            raise ValueError("it resizes the batch or the channels")
        wanted = [*wanted[2:], 1]
    elif not wanted and all(stated_sizes):
        wanted = stated_sizes
    if ctm:
        is_halved, is_aligned = ctm in (_HALF_PIXEL, _PYTORCH_HALF_PIXEL), ctm == _ALIGN_CORNERS
    else:  # Older files have flags instead.
        is_halved = parameter["halfPixelCenters"] and resizeType != _NEAREST_BELOW
        is_aligned = parameter["alignCorners"] and not is_halved

    def run(x: Any) -> Any:
        for axis, name in enumerate(axis_names):
            size, given = np.float32(x.shape[2 + axis]), wanted[axis] if wanted else parameter[f"{name}Scale"]
            count = int(given if wanted and not has_scales else size * np.float32(given))
            indices = windows.resized_indices(count, math.prod(x.shape) // int(size))
            step = 1 / np.float32(given) if has_scales else size / np.float32(count)
            if is_aligned and (ctm or not has_scales):
                step = (size - 1) / np.float32(max(count - 1, 1))
            offset = step / 2 if ctm == _TF_HALF_PIXEL else 0
            if is_halved and (ctm != _PYTORCH_HALF_PIXEL or count > 1):
                offset = step / 2 - 0.5
            at = indices * step + np.float32(offset)
            # Its cubic rounds toward zero, so in front of the first pixel it reads one pixel on.
            at = at + (at < 0) if mode == "cubic" else at
            if mode == "nearest":
                at = np.floor(at if resizeType == _NEAREST_BELOW else at + np.float32(0.499))
            x = windows.resample(x, 2 + axis, at, mode)
        return x

    return _as_image(x, layout, run)


def scale(x: Any, scale: Any, bias: Any, *, layout: int) -> Any:
    axis = -1 if layout == NHWC else 1
    return arithmetic.scaled(x, *(part if part is None else along(axis, part, x) for part in (scale, bias)))


def prelu(x: Any, slope: Any, *, layout: int) -> Any:
    return pixelwise(arithmetic.leaky_relu)(x, along(-1 if layout == NHWC else 1, slope, x))


def layer_norm(
    x: Any, gamma: Any, beta: Any, *, axis: Sequence[int], epsilon: float, group: int, useRMSNorm: bool
) -> Any:
    shape = x.shape
    if group > 1:
        x, axis = x.reshape(len(x), group, -1), [2]
    if not (axes := sorted(axis_of(x, at) for at in axis or ())):
        raise ValueError("it names no axis")
    sizes = [size if at in axes else 1 for at, size in enumerate(x.shape)]
    y = arithmetic.moments(x, axes, epsilon, centred=not useRMSNorm)[0]
    weights = [] if gamma is None or beta is None else [gamma.reshape(sizes), beta.reshape(sizes)]
    return arithmetic.scaled(y, *weights).reshape(shape)


def shape(x: Any, *, layout: int, own_layout: int, parameter: Record | None) -> np.ndarray:
    sizes = list(x.shape)
    if layout == NC4HW4 and own_layout == NHWC:
        sizes = [sizes[0], *[*sizes[2:], 1, 1][:2], sizes[1]]
    if parameter:
        start = parameter["start"] if parameter["hasStart"] else None
        end = parameter["end"] if parameter["hasEnd"] else None
        sizes = sizes[start:end]
    return np.array(sizes, np.int32)


def reshape(x: Any, sizes: Any = None, *, layout: int, dims: Any = None, dimType: int = NHWC) -> Any:
    if layout != NC4HW4 or dimType != NHWC:
        return shapes.reshape(plain(x), (dims or []) if sizes is None else sizes)
    # The elements keep their channels-last order. Sizes from an input are channels-last too.
    sizes = dims if sizes is None else [sizes[0], sizes[3], *sizes[1:3]]
    batch, channels, *spatial = (size or x.shape[at] for at, size in enumerate(sizes))
    return convert(channels_last(x).reshape(batch, *spatial, channels), layout=NHWC, dest=NC4HW4)


def flatten(x: Any, *, axis: int, endAxis: int) -> Any:
    if not endAxis:
        return shapes.flatten(x, axis=axis)
    return x.reshape(*x.shape[:axis], -1, *x.shape[axis_of(x, endAxis) + 1 :])


def split(
    x: Any, sizes: Any = None, *, outputs: int, axis: int, slicePoints: Any, sourceType: int
) -> list[Any]:
    length, points = x.shape[axis], slicePoints or []
    if sourceType == _FROM_CAFFE:
        sizes = np.diff([0, *points, length]).tolist()
    elif sizes is None and len(points) < 2:
        size = points[0] if points and sourceType == _FROM_TORCH else length // outputs
        sizes = [size] * outputs
    else:
        sizes = [length - sum(sizes or points) - 1 if size == -1 else size for size in sizes or points]
    return shapes.split(x, [*sizes, length - sum(sizes)], axis)[:-1]


def slice_by_size(x: Any, starts: Any, sizes: Any) -> Any:
    if isinstance(starts, jax.core.Tracer):  # as in a loop, which takes the rows of one step
        return jax.lax.dynamic_slice(plain(x), list(starts), sizes)
    starts = [at + length if at < 0 else at for at, length in zip(listed(starts), x.shape, strict=False)]
    ends = [None if size < 0 else start + size for start, size in zip(starts, sizes, strict=True)]
    return shapes.slices(x, starts, ends)


def strided_slice(
    x: Any, starts: Any, ends: Any, third: Any = None, fourth: Any = None, *, parameter: Record
) -> Any:
    if parameter["fromType"] == 1:  # from ONNX, with axes and steps
        return shapes.slices(x, starts, ends, third, fourth)
    if fourth is not None:
        raise ValueError("it assigns to a slice")
    if parameter["ellipsisMask"] and parameter["newAxisMask"]:
        raise ValueError("it has both an ellipsis and a new axis, which MNN does not read as TensorFlow does")
    index: list[Any] = []
    for at, (start, end) in enumerate(zip(listed(starts), listed(ends), strict=True)):
        is_set = {
            name: parameter[f"{name}Mask"] >> at & 1
            for name in ("begin", "end", "ellipsis", "newAxis", "shrinkAxis")
        }
        if is_set["ellipsis"] or is_set["newAxis"]:
            index.append(... if is_set["ellipsis"] else None)
        elif is_set["shrinkAxis"]:
            index.append(start)
        else:
            step = 1 if third is None else listed(third)[at]
            index.append(slice(None if is_set["begin"] else start, None if is_set["end"] else end, step))
    return plain(x)[tuple(index)]


def gather(x: Any, indices: Any, given: Any = None, *, parameter: Record | None) -> Any:
    axis = parameter["axis"] if parameter is not None and parameter.kind == "Axis" else listed(given or 0)[0]
    return shapes.gather(x, indices, axis=axis)


def scatter_nd(indices: Any, updates: Any, sizes: Any, x: Any = None, *, opType: int = -1) -> Any:
    x = shapes.expand(np.zeros((), updates.dtype), sizes) if x is None else x
    slice_shape = (*indices.shape[:-1], *x.shape[indices.shape[-1] :])
    updates = updates.reshape(-1)[: math.prod(slice_shape)].reshape(slice_shape)
    return shapes.scatter_nd(x, indices, updates, reduction=SCATTER_REDUCTIONS[opType])


def pad(x: Any, widths: Any, value: Any = 0, *, mode: int = 0) -> Any:
    pairs = dict(enumerate(np.reshape(widths, (-1, 2)).tolist()))
    return shapes.pad(x, pairs, ("constant", "reflect", "symmetric", "edge")[mode], value)


def arg_extreme(name: str, x: Any, *, axis: int) -> Any:
    return arithmetic.arg_extreme(name, x, axis=axis, keepdims=0).astype(np.int32)


def blocks(function: Callable[..., Any], x: Any, *, layout: int, blockSize: int, mode: int) -> Any:
    return _as_image(
        x, layout, functools.partial(function, blocksize=blockSize, mode="CRD" if mode else "DCR")
    )


def recurrent_layer(
    layer: Callable[..., Any], activations: list[Any], x: Any, w: Any, r: Any, biases: Any, *states: Any
) -> list[Any]:
    """Runs an LSTM or an RNN that is laid out as in ONNX, but with the biases of `w` and `r` added up."""
    direction = "forward" if len(w) == 1 else "bidirectional"
    biases = jnp.concatenate([biases, jnp.zeros_like(biases)], axis=1)
    return layer(x, w, r, biases, None, *states, activations=activations * len(w), direction=direction)


def grid_sample(x: Any, grid: Any, *, paddingMode: int, alignCorners: bool) -> Any:
    return windows.grid_sample(x, grid, "linear", "border" if paddingMode else "zeros", alignCorners)


def floor_mod(a: Any, b: Any) -> Any:
    """Takes off the floor of the quotient. MNN's integer quotient has been rounded toward zero by then."""
    xp = library(a, b)
    return xp.fmod(a, b) if arithmetic.is_integer(a) else a - xp.floor(a / b) * b


def arange(start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> Any:
    """Counts the elements in float32, and adds up the steps one by one, as MNN does."""
    first, end, step = (np.float32(number.item()) for number in (start, limit, delta))
    count = checked_size(max(0, math.ceil((end - first) / step)))
    steps = np.full(count, delta.item(), start.dtype)
    steps[:1] = start.item()
    return np.cumsum(steps, dtype=start.dtype)


def round_away(x: Any) -> Any:
    xp = library(x)
    return xp.trunc(x + xp.copysign(np.float32(0.49999997), x))
