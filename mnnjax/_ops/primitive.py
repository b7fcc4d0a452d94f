"""Runs any `Op`: as its reference, or through the one JAX primitive, whose rules are here.

The primitive's operands are those that `Op.flatten` gives.
"""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from mnnjax._ops import explain
from mnnjax._ops.backend import check_backend, choose
from mnnjax._ops.constant_operands import constancy
from mnnjax._ops.op import LAYER, Op, Operands
from mnnjax._ops.planning import run_kernels, select
from mnnjax._ops.policy import Placement
from mnnjax._ops.resource import as_kernels_read
from opencl_ffi import Device, DeviceError, check_not_forked

Observer = Callable[[Op, Device, Operands], None]

op_p = Primitive("mnnjax_op")
_observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


@jax.jit(static_argnums=0)
def evaluate(op: Op, operands: Operands) -> jax.Array:
    """The reference."""
    return op.reference(op.layer_of(operands))


def run(caller: str, op: Op, operands: Operands, backend: str) -> jax.Array:
    """Runs a checked call. `caller` is the name in error messages."""
    check_not_forked()
    check_backend(caller, backend)
    return _run_on(choose(op, backend), op, operands)


def _run_on(placement: Placement, op: Op, operands: Operands) -> jax.Array:
    if placement.device is None:
        explain.record(op, placement)
        return evaluate(op, operands)
    operands = as_kernels_read(operands)
    op = op.on(operands)
    if 0 not in op.result.shape and select(op, placement.device)[0] is None:
        joined = op.in_parts(functools.partial(_run_on, placement), operands)
        if joined is not None:
            return joined
    explain.record(op, placement)
    leaves = op.flatten(operands)
    # Inside `shard_map`, all operands must vary over the same mesh axes.
    axes = [jax.typeof(leaf).manual_axis_type.varying for leaf in leaves]
    union = frozenset().union(*axes)
    varying = [
        leaf if own == union else jax.lax.pcast(leaf, tuple(sorted(union - own)), to="varying")
        for leaf, own in zip(leaves, axes, strict=True)
    ]
    return op_p.bind(*varying, op=op, placement=placement)


def _run_like(placement: Placement, op: Op, operands: Operands) -> jax.Array:
    """Runs what a transformation has made of an op. "auto" chooses again, for the new sizes."""
    op = op.on(operands)
    return _run_on(choose(op, "auto") if placement.is_automatic else placement, op, operands)


@contextlib.contextmanager
def observe(observer: Observer) -> Iterator[None]:
    """Calls `observer(op, device, operands)` for each op that runs eagerly on the kernels."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


_compiled = jax.jit(op_p.bind, static_argnames=("op", "placement"))


@op_p.def_impl
def _run_eagerly(*leaves: jax.Array, op: Op, placement: Placement) -> jax.Array:
    with jax.disable_jit(False):
        if (observer := _observer.get()) and placement.device:
            observer(op, placement.device, op.layer_of(op.unflatten(leaves)))
        return _compiled(*leaves, op=op, placement=placement)


@op_p.def_abstract_eval
def _result_type(*leaves: Any, op: Op, placement: Placement) -> Any:
    like = leaves[next(iter(op.batch_positions()), 0)]
    sharding = like.sharding.update(spec=jax.sharding.PartitionSpec())
    return like.update(shape=op.result.shape, dtype=op.result.dtype, weak_type=False, sharding=sharding)


def _lower(context: Any, *values: Any, op: Op, placement: Placement, platform: str) -> Any:
    device, module = placement.device, context.module_context
    assert device is not None
    if placement.is_open:
        chosen = mlir.lower_fun(
            lambda *leaves: _run_like(placement, op, op.unflatten(leaves)), multiple_results=False
        )
        return chosen(context, *values)
    is_export = module.lowering_parameters.for_export
    if is_export and not placement.is_automatic:
        raise DeviceError(
            'OpenCL kernels run only in the process that built them. To export, pass backend="reference".'
        )
    is_copied = not (device.shares_memory or device.runs_in_xla or is_export)
    # A constant weight can stay on a device that has its own memory.
    may_stay = set(range(len(op.types.leaves))) - set(op.batch_positions()) if is_copied else ()
    constant = {index: constancy(module.module, values[index]) for index in may_stay}

    def compute(*leaves: jax.Array) -> jax.Array:
        operands = op.unflatten(leaves)
        if is_export:
            return evaluate(op, operands)
        try:
            return run_kernels(op, device, operands, constant=constant, jax_platform=platform)
        except DeviceError as error:
            if not placement.is_automatic:
                raise
            warnings.warn(f'backend="auto" takes the slower reference. {error}', RuntimeWarning, stacklevel=1)
            return evaluate(op, operands)

    return mlir.lower_fun(compute, multiple_results=False)(context, *values)


# A cached lowering is a shared function, in which constants could not be told from arguments.
mlir.register_lowering(op_p, functools.partial(_lower, platform="cpu"), platform="cpu", cacheable=False)
mlir.register_lowering(op_p, functools.partial(_lower, platform="accelerator"), cacheable=False)


def _unfused(op: Op, placement: Placement, leaves: Sequence[Any]) -> jax.Array:
    return op.unfused(functools.partial(_run_like, placement), op.unflatten(leaves))


def _batch(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, op: Op, placement: Placement
) -> tuple[jax.Array, int]:
    moved = [
        leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in zip(leaves, axes, strict=True)
    ]
    mapped, batch = {at for at, axis in enumerate(axes) if axis is not None}, op.batch_positions()
    size = len(moved[min(mapped)])
    names = [name for name, own in op.unflatten(axes).items() if jax.tree.leaves(own)]
    if (result := op.mapped(functools.partial(_run_like, placement), op.unflatten(moved), names)) is not None:
        return result, 0
    if mapped <= set(batch):
        for at in batch:
            whole = moved[at] if at in mapped else jnp.broadcast_to(moved[at], (size, *moved[at].shape))
            moved[at] = whole.reshape(size * whole.shape[1], *whole.shape[2:])
        return _run_like(placement, op.batched(), op.unflatten(moved)).reshape(size, *op.result.shape), 0
    if op.is_fused:
        unfused = jax.vmap(lambda *mapped_leaves: _unfused(op, placement, mapped_leaves), tuple(axes))
        return unfused(*leaves), 0
    if size == 0:
        return jnp.zeros((0, *op.result.shape), op.result.dtype), 0
    stack = op.positions(op.STACKED)
    is_stack = len(leaves) == len(op.types.leaves) and stack and mapped.issuperset(stack)

    def one(index: jax.Array) -> jax.Array:
        # The kernels pick the layer of a stack themselves, so that no weight is copied.
        picked = [
            leaf[index] if at in mapped and not (is_stack and at in stack) else leaf
            for at, leaf in enumerate(moved)
        ]
        return _run_on(placement, op, op.unflatten(picked) | ({LAYER: index} if is_stack else {}))

    return jax.lax.map(one, jnp.arange(size, dtype=jnp.int32)), 0


batching.primitive_batchers[op_p] = _batch


def _replaced(leaves: Sequence[Any], positions: Sequence[int], values: Sequence[Any]) -> list[Any]:
    new = dict(zip(positions, values, strict=True))
    return [new.get(at, leaf) for at, leaf in enumerate(leaves)]


def _reference_of(op: Op, leaves: Sequence[Any], free: Sequence[int]) -> Callable[..., jax.Array]:
    """The reference as a function of the leaves at `free`. A gradient recomputes its large temporaries."""
    return lambda *values: jax.checkpoint(evaluate, static_argnums=0)(
        op, op.unflatten(_replaced(leaves, free, values))
    )


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, op: Op, placement: Placement
) -> tuple[Any, Any]:
    free = [
        at
        for at, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and jnp.issubdtype(primals[at].dtype, jnp.floating)
    ]

    def differentiate(function: Callable[..., Any], positions: Sequence[int]) -> tuple[Any, Any]:
        return jax.jvp(function, [primals[at] for at in positions], [tangents[at] for at in positions])

    if op.is_fused:
        return differentiate(lambda *values: _unfused(op, placement, _replaced(primals, free, values)), free)
    linear = [at for at in op.positions(filter(None, [op.LINEAR_IN])) if at in free]
    others, terms = [at for at in free if at not in linear], []
    if linear:
        operands = op.unflatten(_replaced(primals, linear, [tangents[at] for at in linear]))
        terms.append(op.linearized(functools.partial(_run_like, placement), operands))
    if others or not linear:
        terms.append(differentiate(_reference_of(op, primals, others), others)[1])
    return op_p.bind(*primals, op=op, placement=placement), sum(terms[1:], terms[0])


def _transpose(cotangent: Any, *leaves: Any, op: Op, placement: Placement) -> list[Any]:
    op.check_linear()
    free = [at for at, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf)]
    cotangent, nothing = ad.instantiate_zeros(cotangent), [None] * len(leaves)
    if free == op.positions(filter(None, [op.LINEAR_IN])):
        result = op.transposed(functools.partial(_run_like, placement), op.unflatten(leaves), cotangent)
        if result is not None:
            return _replaced(nothing, free, [result])
    zeros = [ad.zeros_like_aval(leaves[at].aval) for at in free]
    return _replaced(nothing, free, jax.vjp(_reference_of(op, leaves, free), *zeros)[1](cotangent))


ad.primitive_jvps[op_p] = _jvp
ad.primitive_transposes[op_p] = _transpose
