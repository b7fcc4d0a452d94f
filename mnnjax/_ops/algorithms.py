"""Which kernel families can compute a problem, on any device."""

from mnnjax._ops.dense.resource import DenseResource, TiledResource
from mnnjax._ops.problem import Problem
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import Resource
from mnnjax._ops.strassen.reference import worthwhile_depth
from mnnjax._ops.strassen.resource import DEEPEST, StrassenResource
from opencl_ffi import Device

_NEEDS = {
    "direct": "any resource",
    "depthwise": "a DenseResource with one input channel a group",
    "winograd": "a 3x3 DenseResource packed with winograd=True, with stride 1 and no dilation or groups",
    "strassen": "a dense, Strassen or quantized 1x1 weight without groups, and a max_depth above 0",
    "gemv": "a 1x1 QuantResource without groups, and one row of input",
    "batched_gemv": "a 1x1 QuantResource without groups",
    "gemm": "a 1x1 QuantResource without groups",
    "dequant_gemm": "a 1x1 QuantResource without groups",
}


def _depth_limits(resource: Resource) -> tuple[int, int]:
    """The fewest and the most levels of Strassen's recursion."""
    return (
        (resource.min_depth, resource.max_depth) if isinstance(resource, StrassenResource) else (0, DEEPEST)
    )


def applicable(problem: Problem) -> list[str]:
    """The algorithms that may be named for `problem`."""
    if problem.is_gather:
        return ["gather"]
    resource, geometry = problem.resource, problem.geometry
    spec = resource.spec
    dense = isinstance(resource, DenseResource)
    quantized_product = isinstance(resource, QuantResource) and spec.is_pointwise
    float_product = isinstance(resource, TiledResource) and spec.is_pointwise
    plain_3x3 = geometry.kernel == (3, 3) and geometry.stride == geometry.dilation == (1, 1)
    fits = {
        "direct": True,
        "depthwise": dense and spec.group_inputs == 1,
        "winograd": dense and resource.winograd and plain_3x3 and spec.groups == 1,
        "strassen": (float_product or quantized_product) and _depth_limits(resource)[1] > 0,
        "gemv": quantized_product and geometry.rows <= 1,
        "batched_gemv": quantized_product,
        "gemm": quantized_product,
        "dequant_gemm": quantized_product,
    }
    return [name for name, fit in fits.items() if fit]


def check_algorithm(op: str, algorithm: str, problem: Problem) -> None:
    if algorithm == "auto" or algorithm in applicable(problem):
        return
    choices = ", ".join(f'"{name}"' for name in ["auto", *applicable(problem)])
    if algorithm not in list(_NEEDS):
        raise ValueError(f"{op}: algorithm={algorithm!r} is unknown. Here it can be {choices}.")
    raise ValueError(
        f"{op}: algorithm={algorithm!r} needs {_NEEDS[algorithm]}, but got {problem.resource} and "
        f"{problem.geometry.rows} rows with stride {problem.geometry.stride}. Here it can be {choices}."
    )


def strassen_depth(problem: Problem, device: Device | None, algorithm: str) -> int:
    """The levels of recursion: none unless the resource or `algorithm` asks for Strassen."""
    resource, named = problem.resource, algorithm == "strassen"
    if not named and not (algorithm == "auto" and isinstance(resource, StrassenResource)):
        return 0
    sizes = (problem.geometry.rows, resource.spec.in_channels, resource.spec.out_channels)
    fewest, most = _depth_limits(resource)
    wide_vectors = device is not None and not device.is_gpu and device.vector_width >= 16
    return max(worthwhile_depth(*sizes, most, wide_vectors), fewest, int(named))
