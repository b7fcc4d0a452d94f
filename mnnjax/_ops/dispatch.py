"""Chooses a back end for a checked call and runs it."""

from collections.abc import Sequence
from typing import Any

import jax

from mnnjax._ops import reference
from mnnjax._ops.algorithms import check_algorithm, strassen_depth
from mnnjax._ops.problem import Problem
from mnnjax._ops.resource import Resource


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
    check_algorithm(op, algorithm, problem)
    if backend == "opencl":
        raise NotImplementedError("no kernels yet")
    if layer is not None:
        resources = jax.tree.map(lambda leaf: leaf[layer], list(resources))
    x = (
        x.reshape(-1)
        if problem.is_gather
        else x.reshape(problem.geometry.batch, *problem.geometry.image, x.shape[-1])
    )
    return jax.jit(reference.evaluate, static_argnums=(2, 3))(
        x, resources, problem, strassen_depth(problem, algorithm)
    ).reshape(shape)
