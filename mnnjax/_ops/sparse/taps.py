"""How the sparse kernels lay out their input, so that they need no im2col.

Output pixels are numbered row by row as *positions*, on a grid that may have spare rows and columns. The
input is resampled onto that grid once for each *phase*, and a tap reads position p + its shift of its phase.
Taps that lie whole strides apart can share a phase, so a 3x3 kernel reads one copy of its input, not nine.
"""

import functools
import itertools
from typing import NamedTuple

from mnnjax._ops.convolution.geometry import Geometry


class Axis(NamedTuple):
    """One spatial axis: position u of a phase is pixel `origin + u * stride`."""

    origins: list[int]  # of each phase
    taps: list[tuple[int, int]]  # each tap's phase and shift
    length: int  # the positions of one image


def axis_layout(geometry: Geometry, axis: int, is_shared: bool) -> Axis:
    """Without `is_shared`, each tap has a phase of its own."""
    stride, outputs = geometry.stride[axis], geometry.output[axis]
    reaches = [tap * geometry.dilation[axis] for tap in range(geometry.kernel[axis])]
    shifts = [reach // stride if is_shared else 0 for reach in reaches]
    starts = [
        reach - shift * stride - geometry.padding[axis][0]
        for reach, shift in zip(reaches, shifts, strict=True)
    ]
    origins = sorted(set(starts))

    def is_padding(origin: int, position: int) -> bool:
        return not 0 <= origin + position * stride < geometry.image[axis]

    # A read past the end of one line lands at the start of the next, which is right if both are padding.
    overlap, length = 0, outputs + max(shifts)
    while overlap < min(length - outputs, outputs) and all(
        is_padding(origin, length - 1 - overlap) and is_padding(origin, overlap) for origin in origins
    ):
        overlap += 1
    phases = {origin: phase for phase, origin in enumerate(origins)}
    taps = [(phases[start], shift) for start, shift in zip(starts, shifts, strict=True)]
    return Axis(origins, taps, length - overlap)


class TapLayout:
    """Both axes together. `shared` says along which of them taps share phases."""

    def __init__(self, geometry: Geometry, shared: tuple[bool, bool]) -> None:
        down, across = (axis_layout(geometry, axis, shared[axis]) for axis in (0, 1))
        self.origins = list(itertools.product(down.origins, across.origins))
        self.taps = [
            (phase_y * len(across.origins) + phase_x, shift_y * across.length + shift_x)
            for (phase_y, shift_y), (phase_x, shift_x) in itertools.product(down.taps, across.taps)
        ]
        self.grid = (down.length, across.length)
        self.positions = geometry.batch * down.length * across.length
        self.largest_shifts = [0] * len(self.origins)  # by phase
        for phase, shift in self.taps:
            self.largest_shifts[phase] = max(self.largest_shifts[phase], shift)


tap_layout = functools.lru_cache(maxsize=16)(TapLayout)
