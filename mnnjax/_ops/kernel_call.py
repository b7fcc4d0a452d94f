"""Turns a problem into calls of `opencl_ffi`, with whatever conversions its kernels leave to XLA."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

import opencl_ffi
from mnnjax._ops.launching import Candidate
from mnnjax._ops.problem import Problem
from mnnjax._ops.quant.reference import round_input
from mnnjax._ops.selection import select
from opencl_ffi import Device, DeviceError


def run_candidate(
    candidate: Candidate,
    problem: Problem,
    device: Device,
    x: jax.Array,
    leaves: Sequence[Any],
    **options: Any,
) -> jax.Array:
    """Runs one candidate. `options` are those of `opencl_ffi.call`."""
    planned = problem
    if problem.compute_dtype and not candidate.rounds_input:
        x = round_input(x, problem)
        planned = dataclasses.replace(problem, dtype="float32", compute_dtype=None)
    elif not candidate.reads_halves:
        x = x if problem.is_gather else x.astype(jnp.float32)
        planned = dataclasses.replace(problem, dtype="float32")
    plan = candidate.planner(planned, device, **dict(candidate.settings))
    return opencl_ffi.call(plan, x, *leaves, device=device, **options).astype(problem.dtype)


def run_kernels(
    problem: Problem,
    device: Device,
    algorithm: str,
    x: jax.Array,
    leaves: Sequence[jax.Array],
    layer: jax.Array | None,
    constant: Mapping[int, Callable[[], bool]],
    jax_platform: str,
) -> jax.Array:
    """Computes `problem`. `constant` is as for `opencl_ffi.call`, by the index of a leaf."""
    if 0 in problem.result_shape:
        return jnp.zeros(problem.result_shape, problem.dtype)
    candidate, _ = select(problem, device, algorithm)
    if candidate is not None:
        stacked = () if layer is None else range(1, len(leaves) + 1)
        operands = {index + 1: test for index, test in constant.items()}
        options = {"layer": layer, "stacked": stacked, "constant": operands}
        return run_candidate(candidate, problem, device, x, leaves, jax_platform=jax_platform, **options)
    if len(problem.resources) == 1:
        raise DeviceError(
            f"No kernel for algorithm={algorithm!r} on {problem.resource} fits the limits of {device}."
        )
    results = []
    for part, numbered in zip(problem.parts(), problem.structure.unflatten(range(len(leaves))), strict=True):
        indices = jax.tree.leaves(numbered)
        own_constant = {own: constant[index] for own, index in enumerate(indices) if index in constant}
        own_leaves = [leaves[index] for index in indices]
        results.append(run_kernels(part, device, algorithm, x, own_leaves, layer, own_constant, jax_platform))
    return jnp.concatenate(results, axis=-1)
