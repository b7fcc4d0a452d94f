"""Tunes the kernels that a function uses."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from mnnjax._ops import primitive, winners
from mnnjax._ops.op import Candidate, Op, Operands
from mnnjax._ops.planning import run_candidate, select
from mnnjax._ops.rearrange import pin
from mnnjax._ops.resource import is_resource
from mnnjax._ops.tolerance import agrees
from opencl_ffi import Device, DeviceError, tuning


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The outcome for one distinct layer."""

    layer: str
    winner: str
    seconds: float
    default_seconds: float


def _describe(op: Op) -> str:
    weights = filter(is_resource, jax.tree.leaves(op.operands, is_leaf=is_resource))
    return ", ".join([*(f"input {op.operands[name].shape}" for name in op.BATCHED[:1]), *map(str, weights)])


def _tune_op(op: Op, device: Device, operands: Operands) -> Tuned:
    operands = pin(op.tuning_operands(operands))
    op = op.on(operands)
    expected, terms = primitive.evaluate(op, operands), float(op.largest_terms(operands))

    def trial(candidate: Candidate) -> Callable[[], Any]:
        compiled = jax.jit(functools.partial(run_candidate, candidate, op, device))
        return lambda: (compiled(operands), candidate.algorithm)

    def is_correct(outcome: tuple[jax.Array, str]) -> bool:
        return agrees(outcome[0], expected, outcome[1], terms)

    trials = {candidate.name: trial(candidate) for candidate in op.candidates(device)}
    times = tuning.race(trials, is_correct, device)
    default, winner = next(iter(trials)), tuning.winner_of(times)
    if winner != default:  # the fastest of many was partly lucky, so it must beat the default once more
        times = tuning.race({name: trials[name] for name in (default, winner)}, is_correct, device)
        winner = tuning.winner_of(times)
    layer = _describe(op)
    if math.isinf(times[winner]):
        raise DeviceError(
            f"tune: no kernel is correct for {layer} on {device}. Run `mnnjax devices --check`."
        )
    winners.remember(op, device, winner)
    return Tuned(layer, winner, times[winner], times[default])


def tune(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Tuned]:
    """Times the algorithms, tiles and work sizes of every kernel that `fn(*args, **kwargs)` uses.

    A candidate is checked against the reference before it is timed. The winners are kept in the user's
    cache folder for this device, driver and kernel source, and JAX's caches are cleared so that jitted
    functions pick them up. `fn` runs once, eagerly. Nothing is ever tuned unless this is called.

    Returns:
        For each distinct layer, an object with `layer`, `winner`, `seconds` and `default_seconds`.
    """
    found: dict[Any, tuple[Any, ...]] = {}

    def collect(op: Op, device: Device, operands: Operands) -> None:
        if 0 not in op.result.shape:
            found.setdefault(winners.place(op, device), (op, device, operands))

    with primitive.observe(collect), jax.disable_jit():
        fn(*args, **kwargs)
    try:
        return [_tune_op(*call) for call in found.values()]
    finally:
        select.cache_clear()
        jax.clear_caches()
