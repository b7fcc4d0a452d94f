"""Tells how ops would run, without running them."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from mnnjax._ops.op import Op
from mnnjax._ops.planning import nothing_fits, select
from mnnjax._ops.policy import Placement


@dataclasses.dataclass(frozen=True)
class Explanation:
    """How an op runs."""

    backend: str
    algorithm: str
    reason: str


_explanations: contextvars.ContextVar[list[Explanation] | None] = contextvars.ContextVar(
    "explain", default=None
)


def _explanation(op: Op, placement: Placement) -> Explanation:
    algorithm, remark = op.outline(placement.device)
    reason = f"{placement.reason}; {remark}" if remark else placement.reason
    if placement.device is None or 0 in op.result.shape:
        return Explanation("reference" if placement.device is None else "opencl", algorithm, reason)
    chosen, tuned = select(op, placement.device)
    if chosen is None:
        raise nothing_fits(op, placement.device)
    return Explanation(
        "opencl", chosen.algorithm, f"{reason}; {'tuned' if tuned else 'default'} plan on {placement.device}"
    )


def record(op: Op, placement: Placement) -> None:
    if op.IS_EXPLAINED and (explanations := _explanations.get()) is not None:
        explanations.append(_explanation(op, placement))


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
        >>> import jax.numpy as jnp
        >>> from mnnjax import linear, pack_quant
        >>> explain(linear, jnp.ones(512), pack_quant(jnp.ones((512, 512))), backend="opencl").algorithm
        'gemv'
    """
    explanations = recorded_explanations(op, *args, **kwargs)
    if not explanations:
        raise ValueError(f"explain: {op!r} calls no mnnjax op. Pass an op such as conv, then its arguments.")
    return explanations[0]
