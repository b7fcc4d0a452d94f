"""The one JAX primitive behind every OpenCL op, with its rules. JAX's unstable interfaces are kept here.

Its operands are the input, the leaves of the resources and, for a stack, the layer index. The input is
`[batch, H, W, I]`, or `[batch, 1]` ids for a gather.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from mnnjax._ops import reference
from mnnjax._ops.constants import constancy
from mnnjax._ops.kernel_call import run_kernels
from mnnjax._ops.problem import Problem
from opencl_ffi import Device

_op = Primitive("mnnjax_op")
_observer: contextvars.ContextVar[Callable[..., None] | None] = contextvars.ContextVar(
    "observer", default=None
)


def bind(problem: Problem, device: Device, algorithm: str, *operands: jax.Array) -> jax.Array:
    """Applies the primitive. Inside `shard_map`, all operands must vary over the same mesh axes."""
    axes = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    union = frozenset().union(*axes)
    varying = [
        operand if own == union else jax.lax.pcast(operand, tuple(sorted(union - own)), to="varying")
        for operand, own in zip(operands, axes, strict=True)
    ]
    return _op.bind(*varying, problem=problem, device=device, algorithm=algorithm)


@contextlib.contextmanager
def observe(observer: Callable[..., None]) -> Iterator[None]:
    """Calls `observer(problem, device, algorithm, x, leaves)` for each op that runs eagerly."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def _split(problem: Problem, operands: Sequence[Any]) -> tuple[Any, Sequence[Any], Any]:
    count = len(problem.leaves) + 1
    return operands[0], operands[1:count], operands[count] if len(operands) > count else None


def _reference(problem: Problem, *operands: jax.Array) -> jax.Array:
    x, leaves, layer = _split(problem, operands)
    return reference.evaluate(x, problem.structure.unflatten(leaves), layer, problem)


_compiled = jax.jit(_op.bind, static_argnames=("problem", "device", "algorithm"))


@_op.def_impl
def _run_eagerly(*operands: jax.Array, problem: Problem, device: Device, algorithm: str) -> jax.Array:
    with jax.disable_jit(False):
        if observer := _observer.get():
            x, leaves, layer = _split(problem, operands)
            observer(
                problem, device, algorithm, x, [leaf if layer is None else leaf[layer] for leaf in leaves]
            )
        return _compiled(*operands, problem=problem, device=device, algorithm=algorithm)


@_op.def_abstract_eval
def _result_type(x: Any, *others: Any, problem: Problem, **_: Any) -> Any:
    return x.update(shape=problem.result_shape, dtype=jnp.dtype(problem.dtype), weak_type=False)


def _lower(
    context: Any, *values: Any, problem: Problem, device: Device, algorithm: str, platform: str
) -> Any:
    may_stay = () if device.shares_memory else _split(problem, values)[1]
    constant = {
        index: constancy(context.module_context.module, value) for index, value in enumerate(may_stay)
    }

    def run(*operands: jax.Array) -> jax.Array:
        return run_kernels(problem, device, algorithm, *_split(problem, operands), constant, platform)

    return mlir.lower_fun(run, multiple_results=False)(context, *values)


# A cached lowering is a shared function, in which constants could not be told from arguments.
mlir.register_lowering(_op, functools.partial(_lower, platform="cpu"), platform="cpu", cacheable=False)
mlir.register_lowering(_op, functools.partial(_lower, platform="accelerator"), cacheable=False)


def _batch(
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    problem: Problem,
    device: Device,
    algorithm: str,
) -> tuple[jax.Array, int]:
    moved = [
        each if axis is None else jnp.moveaxis(each, axis, 0)
        for each, axis in zip(operands, axes, strict=True)
    ]
    size = next(len(each) for each, axis in zip(moved, axes, strict=True) if axis is not None)
    if all(axis is None for axis in axes[1:]):
        folded = problem.with_batch(size * problem.geometry.batch)
        x = moved[0].reshape(folded.geometry.batch, *moved[0].shape[2:])
        y = bind(folded, device, "batched_gemv" if algorithm == "gemv" else algorithm, x, *moved[1:])
        return y.reshape(size, *problem.result_shape), 0

    _, leaf_axes, _ = _split(problem, axes)
    is_stack = len(operands) == len(problem.leaves) + 1 and all(axis is not None for axis in leaf_axes)

    def one(index: jax.Array) -> jax.Array:
        picked = [each if axis is None else each[index] for each, axis in zip(moved, axes, strict=True)]
        if is_stack:  # the kernels pick the layer themselves, so that no weight is copied
            picked = [picked[0], *moved[1:], index]
        return bind(problem, device, algorithm, *picked)

    if size == 0:
        return jnp.zeros((0, *problem.result_shape), problem.dtype), 0
    return jax.lax.map(one, jnp.arange(size, dtype=jnp.int32)), 0


batching.primitive_batchers[_op] = _batch


def _as_function_of(
    problem: Problem, operands: Sequence[Any], free: Sequence[int]
) -> Callable[..., jax.Array]:
    """The reference without its activation, as a function of the operands at `free`."""
    unclamped = dataclasses.replace(problem, clamp=None)

    def function(*values: jax.Array) -> jax.Array:
        replaced = dict(zip(free, values, strict=True))
        return _reference(unclamped, *(replaced.get(index, each) for index, each in enumerate(operands)))

    return function


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, jax.Array]:
    problem, y = params["problem"], _op.bind(*primals, **params)
    free = [
        index
        for index, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and jnp.issubdtype(primals[index].dtype, jnp.floating)
    ]
    function = _as_function_of(problem, primals, free)
    _, tangent = jax.jvp(function, [primals[index] for index in free], [tangents[index] for index in free])
    if problem.clamp is not None:
        tangent = jnp.where((y <= problem.clamp[0]) | (y >= problem.clamp[1]), 0, tangent)
    return y, tangent


def _transpose(cotangent: Any, *operands: Any, problem: Problem, **_: Any) -> list[Any]:
    free = [index for index, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    if problem.clamp is not None or problem.compute_dtype is not None:
        raise ValueError("An op with an activation or a compute_dtype is not linear, so it has no transpose.")
    zeros = [ad.zeros_like_aval(operands[index].aval) for index in free]
    function: Any = _as_function_of(problem, operands, free)
    _, pull_back = jax.vjp(function, *zeros)
    results = dict(zip(free, pull_back(ad.instantiate_zeros(cotangent)), strict=True))
    return [results.get(index) for index in range(len(operands))]


ad.primitive_jvps[_op] = _jvp
ad.primitive_transposes[_op] = _transpose
