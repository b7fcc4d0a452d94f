"""GPU plans for float weights: direct, depthwise and Winograd."""

from collections.abc import Iterator

from mnnjax._ops.algorithms import applicable
from mnnjax._ops.gpu import arguments, product
from mnnjax._ops.launching import Candidate, candidate, plan_of
from mnnjax._ops.problem import Problem
from mnnjax._ops.resource import ceil_div, round_up
from opencl_ffi import Derived, Device, Plan, Result, Scratch

_POINTS = 36  # of F(4x4, 3x3)


def depthwise(problem: Problem, device: Device, pixels: int) -> Plan:
    geometry, spec = problem.geometry, problem.resource.spec
    weight = arguments.resource_weight(problem)
    built = arguments.build("depthwise.cl", problem.dtype, weight, PIXELS=pixels)
    strips = geometry.batch * geometry.output[0] * ceil_div(geometry.output[1], pixels)
    args = (*arguments.input_args(geometry, spec.in_channels), *weight.args, *arguments.output_args(problem))
    items = strips * ceil_div(spec.out_channels, 4)
    return plan_of(problem, arguments.elementwise(built, "depthwise", items, device, *args))


def _patches(problem: Problem) -> int:
    height, width = problem.geometry.output
    return problem.geometry.batch * ceil_div(height, 4) * ceil_div(width, 4)


def winograd(problem: Problem, device: Device, tile: product.Tile) -> Plan:
    geometry, patches = problem.geometry, _patches(problem)
    inputs, outputs = problem.resource.spec.in_channels, problem.resource.spec.out_channels
    built, quads = arguments.build("winograd.cl", problem.dtype), ceil_div(outputs, 4)
    weight_args = (*arguments.resource_weight(problem).args, Result(), inputs, quads)
    transform = arguments.elementwise(built, "winograd_weight", inputs * quads, device, *weight_args)
    weights = Derived((transform,), 16 * _POINTS * inputs * quads)
    left, sums = Scratch(4 * _POINTS * patches * inputs, 0), Scratch(4 * _POINTS * patches * outputs, 1)
    input_args = (*arguments.input_args(geometry, inputs), left, patches)
    output_args = (sums, patches, *geometry.output, *arguments.output_args(problem))
    return plan_of(
        problem,
        arguments.elementwise(built, "winograd_input", patches * inputs, device, *input_args),
        product.batched(tile, left, weights, sums, (_POINTS, patches, inputs, outputs)),
        arguments.elementwise(built, "winograd_output", patches * outputs, device, *output_args),
    )


def _winograd_pays(problem: Problem, device: Device) -> bool:
    """Whether there are enough channels and patches to pay for the transforms, and room for them."""
    spec, patches = problem.resource.spec, _patches(problem)
    narrow, wide = sorted((spec.in_channels, round_up(spec.out_channels, 4)))
    largest = 4 * _POINTS * wide * max(patches, narrow)
    return narrow >= 32 and patches >= 16 and largest <= min(device.max_allocation, device.memory // 8)


def candidates(problem: Problem, device: Device) -> Iterator[Candidate]:
    spec, allowed = problem.resource.spec, applicable(problem)
    if "depthwise" in allowed:
        yield from (
            candidate("depthwise", depthwise, reads_halves=True, pixels=pixels) for pixels in (2, 1, 4)
        )
    direct = [
        candidate("direct", product.tiled, reads_halves=True, tile=tile, slabs=slabs)
        for tile, slabs in product.tiles_for(problem, device)
    ]
    if "winograd" not in allowed:
        yield from direct
        return
    tiles = product.ranked_tiles(device, _patches(problem), spec.in_channels, spec.out_channels, _POINTS)
    transformed = [candidate("winograd", winograd, reads_halves=True, tile=tile) for tile, _ in tiles]
    yield from transformed + direct if _winograd_pays(problem, device) else direct + transformed
