"""Chooses a back end for a checked call, says why, and runs it."""

import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import opencl_ffi
from mnnjax._ops import primitive, reference
from mnnjax._ops.algorithms import check_algorithm, strassen_depth
from mnnjax._ops.dense.resource import TiledResource
from mnnjax._ops.problem import Problem
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import FIXED_DTYPES, Resource
from mnnjax._ops.selection import select
from mnnjax._ops.sharding import keeping_row_sharding
from opencl_ffi import Device, DeviceError, native
from opencl_ffi.driver import check_not_forked

_LARGEST_INDEX = 2**31 - 1  # kernels count pixels and reduction steps in 32 bits


@dataclasses.dataclass(frozen=True)
class Explanation:
    """How an op runs."""

    backend: str
    algorithm: str
    reason: str


_explanations: contextvars.ContextVar[list[Explanation] | None] = contextvars.ContextVar(
    "explain", default=None
)


def check_backend(op: str, backend: Any) -> None:
    if backend not in ("auto", "reference", "opencl"):
        raise ValueError(f'{op}: backend={backend!r} must be "auto", "reference" or "opencl".')


def _usable_device(problem: Problem) -> Device:
    geometry = problem.geometry
    pixels = max(geometry.rows, geometry.batch * geometry.image[0] * geometry.image[1])
    if max(pixels, problem.resource.spec.depth, problem.result_shape[-1]) > _LARGEST_INDEX // 2:
        raise DeviceError(
            "The kernels take at most 2^30 pixels, channels or steps of a sum. Split the batch."
        )
    if 0 in geometry.image and geometry.rows:
        raise DeviceError(f'The image {geometry.image} is empty, so only backend="reference" can pad it.')
    return opencl_ffi.current_device()


def _smallest_offload(problem: Problem, device: Device) -> int:
    """The multiply-adds that the reference does in the time that a launch takes."""
    if not device.shares_memory:
        return 1 << 19
    is_costly_to_unpack = not isinstance(problem.resource, TiledResource)
    return 1 << 8 if is_costly_to_unpack and native.is_available() else 1 << 13


def _choose(problem: Problem, backend: str, algorithm: str) -> tuple[Device | None, str]:
    """The device to run on, or None for the reference, and the reason."""
    if backend != "auto":
        return (
            _usable_device(problem) if backend == "opencl" else None
        ), f'backend="{backend}" was asked for'
    if jax.default_backend() != "cpu":
        return None, f"JAX runs on a {jax.default_backend()}, and OpenCL would go through the host"
    try:
        device = _usable_device(problem)
    except DeviceError as error:
        return None, str(error)
    outputs = sum(resource.spec.out_channels for resource in problem.resources)
    work = problem.geometry.rows * problem.resource.spec.depth * (1 if problem.is_gather else outputs)
    if algorithm == "auto" and work < _smallest_offload(problem, device):
        return None, f"XLA does {work} multiply-adds sooner than a kernel can be launched"
    geometry = problem.geometry
    values = (
        geometry.batch * math.prod(geometry.image) * problem.resource.spec.in_channels,
        math.prod(problem.result_shape),
    )
    if (
        max(4 * max(values), *(leaf.size * leaf.dtype.itemsize for leaf in problem.leaves))
        > device.max_allocation
    ):
        return None, f"an operand or the result is larger than the largest buffer of {device}"
    return device, "the kernels are faster than XLA at this size"


def _explanation(problem: Problem, device: Device | None, algorithm: str, reason: str) -> Explanation:
    depth = strassen_depth(problem, device, algorithm)
    reason += f"; Strassen recurses to depth {depth}" if depth else ""
    if device is None or 0 in problem.result_shape:
        name = "strassen" if depth else "gather" if problem.is_gather else "direct"
        return Explanation("reference" if device is None else "opencl", name, reason)
    chosen, tuned = select(problem, device, algorithm)
    chosen = chosen or select(problem.parts()[0], device, algorithm)[0]
    if chosen is None:
        raise DeviceError(f"No kernel for {problem.resource} fits the limits of {device}.")
    return Explanation(
        "opencl", chosen.algorithm, f"{reason}; {'tuned' if tuned else 'default'} plan on {device}"
    )


def _with_packed_dtypes(resource: Any) -> Any:
    """Casts float leaves that `tree_map` has cast to a type that the kernels do not read."""
    halves = (
        isinstance(resource, QuantResource) and resource.scale.dtype == resource.offset.dtype == jnp.float16
    )
    wanted = FIXED_DTYPES | dict.fromkeys(("scale", "offset"), "float16" if halves else "float32")
    leaves = {name: leaf for name in resource.LEAVES if (leaf := getattr(resource, name)) is not None}
    cast = {
        name: leaf.astype(wanted.get(name, "float32"))
        for name, leaf in leaves.items()
        if leaf.dtype != wanted.get(name, "float32")
    }
    return dataclasses.replace(resource, **cast) if cast else resource


def _run(
    problem: Problem,
    device: Device | None,
    algorithm: str,
    x: jax.Array,
    resources: Sequence[Resource],
    layer: jax.Array | None,
) -> jax.Array:
    geometry = problem.geometry
    x = x.reshape(
        (geometry.batch, 1) if problem.is_gather else (geometry.batch, *geometry.image, x.shape[-1])
    )
    if device is None:
        return reference.evaluate(x, resources, layer, problem, strassen_depth(problem, None, algorithm))
    leaves = jax.tree.leaves([_with_packed_dtypes(resource) for resource in resources])
    typed = [
        jax.ShapeDtypeStruct(old.shape, new.dtype) for old, new in zip(problem.leaves, leaves, strict=True)
    ]
    problem = dataclasses.replace(problem, leaves=tuple(typed))
    return primitive.bind(problem, device, algorithm, x, *leaves, *([] if layer is None else [layer]))


def dispatch(
    op: str,
    problem: Problem,
    x: jax.Array,
    resources: Sequence[Resource],
    layer: Any,
    shape: tuple[int, ...],
    backend: str,
    algorithm: str,
) -> jax.Array:
    """Runs `problem` on `x` and returns the result in `shape`."""
    check_not_forked()
    check_backend(op, backend)
    for part in problem.parts():
        check_algorithm(op, algorithm, part)
    device, reason = _choose(problem, backend, algorithm)
    if (explanations := _explanations.get()) is not None:
        explanations.append(_explanation(problem, device, algorithm, reason))
    layer = None if layer is None else jnp.asarray(layer, jnp.int32)

    def run(*operands: Any) -> jax.Array:
        return _run(problem, device, algorithm, *operands).reshape(shape)

    return keeping_row_sharding(run, shape, x, resources, layer)


def recorded_explanations(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Explanation]:
    """Traces `op` and explains every op that it calls."""
    explanations: list[Explanation] = []
    token = _explanations.set(explanations)
    try:
        with jax.disable_jit():  # a jitted function that is already traced would not reach its ops
            jax.eval_shape(functools.partial(op, *args, **kwargs))
    finally:
        _explanations.reset(token)
    return explanations


def explain(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Says how `op(*args, **kwargs)` would run, without running it.

    Args:
        op: An op such as `conv`, or a function that calls one. If it calls several, the first is explained.

    Returns:
        An object with `backend`, `algorithm` and `reason`.

    Example:
        >>> from mnnjax import linear, pack_quant
        >>> explain(linear, jnp.ones(512), pack_quant(jnp.ones((512, 512))), backend="opencl").algorithm
        'gemv'
    """
    explanations = recorded_explanations(op, *args, **kwargs)
    if not explanations:
        raise ValueError(f"explain: {op!r} calls no mnnjax op. Pass an op such as conv, then its arguments.")
    return explanations[0]
