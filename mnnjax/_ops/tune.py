"""Tunes the kernels that a function uses."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mnnjax._ops import primitive, reference
from mnnjax._ops.kernel_call import run_candidate
from mnnjax._ops.launching import Candidate
from mnnjax._ops.problem import Problem
from mnnjax._ops.selection import candidates, select, tuning_key
from mnnjax._ops.tolerance import agrees
from opencl_ffi import Device, DeviceError, tuning
from opencl_ffi.pinned import pinned_copy


@dataclasses.dataclass(frozen=True)
class Tuned:
    """The outcome for one distinct layer."""

    layer: str
    winner: str
    seconds: float
    default_seconds: float


def _tune_problem(problem: Problem, device: Device, algorithm: str, x: Any, leaves: Sequence[Any]) -> Tuned:
    if not problem.is_gather:  # the caller's input may be all zeros, on which a wrong kernel looks right
        x = jax.random.normal(jax.random.key(0), x.shape, x.dtype)
    leaves = [pinned_copy(leaf) for leaf in leaves]
    unclamped = dataclasses.replace(problem, clamp=None)
    expected = reference.evaluate(x, problem.structure.unflatten(leaves), None, unclamped)

    def trial(candidate: Candidate) -> Callable[[], Any]:
        compiled = jax.jit(functools.partial(run_candidate, candidate, unclamped, device))
        return lambda: (compiled(x, leaves), candidate.algorithm)

    def is_correct(outcome: tuple[jax.Array, str]) -> bool:
        return agrees(outcome[0], expected, outcome[1])

    trials = {each.name: trial(each) for each in candidates(problem, device, algorithm)}
    times = tuning.race(trials, is_correct, device)
    default, winner = next(iter(trials)), tuning.winner_of(times)
    if winner != default:  # the fastest of many was partly lucky, so it must beat the default once more
        times = tuning.race({name: trials[name] for name in (default, winner)}, is_correct, device)
        winner = tuning.winner_of(times)
    layer = f"{'gather' if problem.is_gather else 'input'} {x.shape}, {problem.resource}"
    if math.isinf(times[winner]):
        raise DeviceError(
            f"tune: no kernel is correct for {layer} on {device}. Run `mnnjax devices --check`."
        )
    tuning.remember(*tuning_key(problem, device, algorithm), winner)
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

    def collect(problem: Problem, device: Device, algorithm: str, x: Any, leaves: Sequence[Any]) -> None:
        if 0 in problem.result_shape:
            return
        if next(candidates(problem, device, algorithm), None):
            found.setdefault(tuning_key(problem, device, algorithm), (problem, device, algorithm, x, leaves))
        elif len(problem.resources) > 1:
            for part, resource in zip(problem.parts(), problem.structure.unflatten(leaves), strict=True):
                collect(part, device, algorithm, x, jax.tree.leaves(resource))

    with primitive.observe(collect), jax.disable_jit():
        fn(*args, **kwargs)
    try:
        return [_tune_problem(*call) for call in found.values()]
    finally:
        select.cache_clear()
        jax.clear_caches()
