"""The sizes of one convolution, always as 2-D NHWC, and the checks of the options that set them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mnnjax._weight_spec import whole_number

Pair = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """Output `o`, tap `t` reads input `o * stride + t * dilation - low padding` along each axis.

    A 1-D convolution has height 1. A linear layer is a batch of 1x1 images. Padding may be negative.
    """

    batch: int
    image: Pair = (1, 1)
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))

    @property
    def output(self) -> Pair:
        def size(axis: int) -> int:
            span = (self.kernel[axis] - 1) * self.dilation[axis] + 1
            return max(0, (self.image[axis] + sum(self.padding[axis]) - span) // self.stride[axis] + 1)

        return (size(0), size(1))

    @property
    def rows(self) -> int:
        """M, the number of output pixels in the batch."""
        return self.batch * self.output[0] * self.output[1]

    @property
    def is_plain_product(self) -> bool:
        """Whether output pixel m reads input pixel m and no other."""
        return self.kernel == self.stride == (1, 1) and self.padding == ((0, 0), (0, 0))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str)


def _per_axis(op: str, name: str, value: Any, rank: int) -> list[Any]:
    if not _is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(
            f"{op}: {name}={value!r} has {len(value)} entries, but the input has {rank} spatial "
            f"{'axis' if rank == 1 else 'axes'}. Give one entry per axis, or a single int."
        )
    return list(value)


def _explicit_padding(op: str, padding: Any, rank: int) -> list[Pair]:
    pairs = [
        entry if _is_sequence(entry) else (entry, entry) for entry in _per_axis(op, "padding", padding, rank)
    ]
    if not all(len(pair) == 2 and all(isinstance(side, int | np.integer) for side in pair) for pair in pairs):
        raise ValueError(
            f'{op}: padding={padding!r} must be "SAME", "VALID", an int, or one entry per spatial axis, '
            "each an int or (low, high)."
        )
    return [(int(low), int(high)) for low, high in pairs]


def make_geometry(
    op: str, batch: int, image: Sequence[int], kernel: Sequence[int], stride: Any, padding: Any, dilation: Any
) -> Geometry:
    """Checks a convolution's options, for an image and a kernel with one or two spatial axes."""
    rank = len(image)
    strides = [whole_number(op, "stride", step) for step in _per_axis(op, "stride", stride, rank)]
    dilations = [whole_number(op, "dilation", step) for step in _per_axis(op, "dilation", dilation, rank)]
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
        pads = _explicit_padding(op, jax.lax.padtype_to_pads(image, spans, strides, padding.upper()), rank)
    else:
        pads = _explicit_padding(op, padding, rank)
    if any(size + sum(pair) < 0 for size, pair in zip(image, pads, strict=True)):
        raise ValueError(
            f"{op}: padding={padding!r} removes more than the image {tuple(image)} has. Crop less."
        )

    def lift(values: Sequence[Any], height: Any = 1) -> Any:
        """Gives a 1-D convolution its missing axis."""
        return (height, *values)[-2:]

    return Geometry(batch, lift(image), lift(kernel), lift(strides), lift(dilations), lift(pads, (0, 0)))
