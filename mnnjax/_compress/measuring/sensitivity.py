"""Measures how far the output moves when one weight alone is compressed."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.batches import StaticJit, only_output
from mnnjax._compress.measuring.agreement import Original
from mnnjax._ops.rearrange import unpack
from mnnjax._ops.resource import Resource
from mnnjax._ops.weight_format import format_of
from mnnjax._params.weights import restore
from mnnjax._progress import track

Candidate = tuple[int, Resource]  # a place in the original's `weights.values`, and what would replace it


def check_sensitivity(op: str, method: Any, allowed: tuple[str | None, ...]) -> None:
    if method not in allowed:
        raise ValueError(f"{op}: sensitivity={method!r} must be one of {allowed}.")


def measure_sensitivity(
    original: Original, candidates: Sequence[Candidate], method: str, progress: bool = True, passes: int = 4
) -> np.ndarray:
    """Returns each candidate's KL divergence, or without logits the output's relative squared error.

    For the gradient, the batches are repeated until there are `passes` backward passes or more.
    """
    # The gradient takes the errors of different channels as independent, which those of pruning are not.
    is_pruned = np.array([format_of(resource).density(resource) < 1 for _, resource in candidates], bool)
    is_swapped = is_pruned if method == "auto" else np.full(len(candidates), method == "swap")
    found = np.zeros(len(candidates))
    by_gradient = functools.partial(_by_gradient, passes=passes)
    for measure, chosen in ((_by_swapping, is_swapped), (by_gradient, ~is_swapped)):
        if chosen.any():
            found[chosen] = measure(original, list(itertools.compress(candidates, chosen)), progress)
    return found


def _by_swapping(original: Original, candidates: Sequence[Candidate], progress: bool) -> np.ndarray:
    found = []
    for place, resource in track(candidates, "Measuring sensitivity") if progress else candidates:
        values = list(original.weights.values)
        values[place] = restore(resource)
        agreement = original.agreement(original.run, original.weights.fill(values))
        found.append(agreement.kl if original.logits else 10 ** (-agreement.snr_db / 10))
    return np.array(found)


def _probe(output: jax.Array, key: jax.Array, logits: bool) -> tuple[jax.Array, Any]:
    """Returns a random v and a count, such that adding d to the output costs mean((v · d)²) / count."""
    signs, output = jax.random.rademacher(key, output.shape, jnp.float32), output.astype(jnp.float32)
    if not logits:
        return signs, jnp.square(output).sum()
    # KL ≈ dᵀ F d / 2 for each row, and this has the covariance F = diag(p) - p pᵀ.
    p = jax.nn.softmax(output)
    scaled = signs * jnp.sqrt(p)
    return scaled - p * scaled.sum(axis=-1, keepdims=True), 2.0 * math.prod(output.shape[:-1])


@jax.jit
def _projected_error(gradient: jax.Array, weight: jax.Array, resource: Resource) -> jax.Array:
    """Returns (gradient · error)², without the products of different channels, which are mostly noise."""
    summed = [axis - len(resource.layout) for axis, role in enumerate(resource.layout) if role != "O"]
    error = unpack(resource) - weight.astype(jnp.float32)
    return jnp.square((gradient * error).sum(axis=summed)).sum()


def _by_gradient(
    original: Original, candidates: Sequence[Candidate], progress: bool, passes: int
) -> np.ndarray:
    weights, places = original.weights, sorted({place for place, _ in candidates})

    def gradients(values: list[Any], key: jax.Array, /, *args: Any, **kwargs: Any) -> Any:
        def run(chosen: dict[int, Any]) -> jax.Array:
            params = weights.fill([chosen.get(place, value) for place, value in enumerate(values)])
            return only_output(original.apply(params, *args, **kwargs))

        output, backward = jax.vjp(run, {place: values[place] for place in places})
        probe, count = _probe(output, key, original.logits)
        return backward(probe.astype(output.dtype))[0], count

    compiled, totals, counts = StaticJit(gradients, original.kwargs), np.zeros(len(candidates)), 0.0
    for index in range(len(original.batches)):
        original.output(index)
    batches = original.batches * math.ceil(passes / len(original.batches))
    for seed, batch in enumerate(track(batches, "Measuring sensitivity") if progress else batches):
        try:
            found, count = compiled(weights.values, jax.random.key(seed), *batch)
        except (ValueError, NotImplementedError) as error:
            raise ValueError(
                f'{original.op}: the function cannot be differentiated, so pass sensitivity="swap". {error}'
            ) from error
        errors = [_projected_error(found[at], weights.values[at], resource) for at, resource in candidates]
        totals, counts = totals + jax.device_get(errors), counts + float(count)
        del found  # as large as the model
    if not np.isfinite(totals).all():
        path = weights.paths[candidates[int(np.isfinite(totals).argmin())][0]]
        raise ValueError(f'{original.op}: the gradient of {path!r} is not finite. Pass sensitivity="swap".')
    return totals / (counts or 1)
