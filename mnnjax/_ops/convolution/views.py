"""Convolutions with a view of a packed weight: some of its taps, perhaps with inputs and outputs swapped.

A transposed convolution is one such convolution for each phase of its output, and so is the input's gradient
of an ordinary one. The direct kernels read a view through the format's reader, so nothing is unpacked.
A format without one makes a resource of those taps.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from mnnjax._ops.convolution.geometry import Geometry, Pair
from mnnjax._ops.convolution.op import Convolution, convolution_operands
from mnnjax._ops.convolution.reference import convolve
from mnnjax._ops.dense.resource import DenseResource
from mnnjax._ops.kernel_source import Group, family_of, table
from mnnjax._ops.op import Buffers, Candidate, Operands, Run, picked_layer
from mnnjax._ops.resource import Resource, ceil_div
from mnnjax._ops.weight_format import format_of
from mnnjax._weight_spec import WeightSpec
from opencl_ffi import Device


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViewedConvolution(Convolution[DenseResource]):
    """A bare product with one weight, which planners see as a dense one of the view's shape."""

    kernel: Pair
    taps: tuple[int, ...]  # the stored tap that each of the view's stands for
    swaps_channels: bool  # only without groups

    @property
    def _stored(self) -> Resource:
        return self.operands["weights"][0]

    @functools.cached_property
    def resources(self) -> tuple[DenseResource, ...]:
        spec = self._stored.spec
        inputs, outputs = spec.group_inputs, spec.out_channels
        channels = (outputs, inputs) if self.swaps_channels else (inputs, outputs)
        view = WeightSpec((*self.kernel, *channels), "HWIO", groups=spec.groups)
        return (DenseResource(spec=view, weight=jax.ShapeDtypeStruct((), jnp.float32), bias=None),)  # type: ignore[arg-type]

    def _matrix(self, operands: Operands) -> jax.Array:
        matrix = operands["weights"][0]._matrix()[:, self.taps, :]
        return matrix.transpose(2, 1, 0) if self.swaps_channels else matrix

    def reference(self, operands: Operands) -> jax.Array:
        @jax.checkpoint
        def product(operands: Operands) -> jax.Array:
            return convolve(operands["x"], self._matrix(operands), self.resource.groups, self.geometry)

        return product(operands)

    def largest_terms(self, operands: Operands) -> jax.Array:
        x, matrix = jnp.nan_to_num(jnp.abs(operands["x"]), posinf=0), jnp.abs(self._matrix(operands))
        return convolve(x, matrix, self.resource.groups, self.geometry).max(initial=0)

    @property
    def unpacks(self) -> bool:
        return format_of(self._stored).unpacks

    def candidates(self, device: Device) -> Iterator[Candidate]:
        return (found for found in super().candidates(device) if found.algorithm == "direct")

    @property
    def tuning_key(self) -> str:
        stored = format_of(self._stored)
        view = "swapped view" if self.swaps_channels else "view"
        return f"{super().tuning_key} {view} of {stored.name} {stored.tuning_traits(self._stored)}"

    def transposed(self, run: Run, operands: Operands, cotangent: jax.Array) -> None:
        return None

    def weight_group(self, device: Device, buffers: Buffers, index: int = 0, image: bool = False) -> Group:
        family, spec = family_of(device), self._stored.spec
        stored = format_of(self._stored).reader(self._stored, buffers["weights"][0], family)
        own = {"taps": table(self.taps), "stored_depth": spec.depth, "stored_inputs": spec.group_inputs}
        own["view_inputs"] = self.resource.spec.group_inputs
        macros = {**stored.macros, "SWAPS_CHANNELS": self.swaps_channels}
        return Group({**stored.arguments, **own}, (*stored.headers, f"{family}/view.h"), macros)


class Spreading(NamedTuple):
    """One axis of a transposed convolution.

    Output p reads `p + t * dilation - low` for tap t, of an input whose pixels are spread `stride` apart.
    """

    stride: int
    dilation: int
    low: int
    outputs: int


class _Phase(NamedTuple):
    """The convolution that gives every `stride`-th output along one axis."""

    taps: list[int]
    dilation: int
    padding: Pair


def _phases(axis: Spreading, size: int, taps: int, is_flipped: bool) -> Iterator[_Phase]:
    dilation = axis.dilation // math.gcd(axis.stride, axis.dilation)
    outputs = ceil_div(axis.outputs, axis.stride)
    for phase in range(axis.stride):
        real = [tap for tap in range(taps) if (phase + tap * axis.dilation - axis.low) % axis.stride == 0]
        first = (phase + real[0] * axis.dilation - axis.low) // axis.stride if real else 0
        high = outputs + (len(real) - 1) * dilation + first - size
        yield _Phase([taps - 1 - tap for tap in real] if is_flipped else real, dilation, (-first, high))


def spread_product(
    run: Run,
    x: jax.Array,
    resource: Resource,
    layer: Any,
    axes: tuple[Spreading, Spreading],
    *,
    is_flipped: bool,
    swaps_channels: bool = False,
) -> jax.Array:
    """A transposed convolution of the float32 NHWC `x`, without the bias and without inserted zeros."""
    spec, (batch, *image, _) = resource.spec, x.shape
    kernel, bare = (1, 1, *spec.kernel)[-2:], dataclasses.replace(resource, bias=None)
    grid = [ceil_div(axis.outputs, axis.stride) for axis in axes]
    channels = spec.in_channels if swaps_channels else spec.out_channels

    def product(down: _Phase, across: _Phase) -> jax.Array:
        if not (down.taps and across.taps and all(grid)):
            return jnp.zeros_like(x, shape=(batch, *grid, channels))
        view_kernel = (len(down.taps), len(across.taps))
        taps = tuple(row * kernel[1] + column for row, column in itertools.product(down.taps, across.taps))
        window = {"dilation": (down.dilation, across.dilation), "padding": (down.padding, across.padding)}
        if format_of(bare).has_reader:
            operands = convolution_operands(x, [bare], layer=layer)
            view = {"kernel": view_kernel, "taps": taps, "swaps_channels": swaps_channels}
            return run(ViewedConvolution.of(operands, **view, **window), operands)
        moved = format_of(bare).with_taps(picked_layer(bare, layer), view_kernel, taps)
        operands = convolution_operands(x, [moved])
        return run(Convolution.of(operands, **window), operands)

    downs, acrosses = (list(_phases(*sizes, is_flipped)) for sizes in zip(axes, image, kernel, strict=True))
    y = jnp.stack(
        [jnp.stack([product(down, across) for across in acrosses], axis=3) for down in downs], axis=2
    )
    y = y.reshape(batch, grid[0] * axes[0].stride, grid[1] * axes[1].stride, channels)
    return y[:, : axes[0].outputs, : axes[1].outputs]


def spread_back(
    run: Run,
    geometry: Geometry,
    cotangent: jax.Array,
    resource: Resource,
    layer: Any = None,
    swaps_channels: bool = False,
) -> jax.Array | None:
    """Gives the gradient of a convolution's input, or None to leave it to the reference.

    Either the resource has its input and output channels swapped already, or `swaps_channels` is true.
    """
    if 0 in geometry.output or math.prod(geometry.stride) > 64:
        return None
    sizes = zip(
        geometry.stride, geometry.dilation, geometry.kernel, geometry.padding, geometry.image, strict=True
    )
    down, across = (
        Spreading(step, gap, (taps - 1) * gap - low, size) for step, gap, taps, (low, _), size in sizes
    )
    return spread_product(
        run, cotangent, resource, layer, (down, across), is_flipped=True, swaps_channels=swaps_channels
    )


def input_cotangent(
    op: Convolution[Any], run: Run, resource: Resource, layer: Any, cotangent: jax.Array
) -> jax.Array | None:
    """`WeightFormat.input_cotangent` for a format that has a reader."""
    if resource.groups > 1:
        return None
    return spread_back(run, op.geometry, cotangent, resource, layer, swaps_channels=True)
