"""Gives layers their grids."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.batches import Batch
from mnnjax._compress.calibration.calibrate import not_finite
from mnnjax._compress.calibration.segments import find_eligibility
from mnnjax._compress.calibration.streams import _trace
from mnnjax._compress.int8.tensors import components, find_sites
from mnnjax._compress.packer import Packer
from mnnjax._graph.program import Program
from mnnjax._graph.rewriting import rewrite
from mnnjax._graph.uses import find_uses
from mnnjax._jaxpr.evaluation import evaluate
from mnnjax._ops.byte_grid import grid_pair
from mnnjax._params.weights import Weights, is_matrix


def _with_activations(program: Program) -> Program:
    """Builds the graph again with the bodies of its calls, by which activations are recognised."""
    program = program.trace.program(is_matrix)
    return dataclasses.replace(program, graph=rewrite(program.graph, [find_uses]))


def _ranges(program: Any, sites: Any, weights: Any, data: Any) -> Any:
    graph = program.graph
    env = program.env(weights) | {v: a for v, a in zip(graph.inputs, weights + data, strict=True) if v}
    evaluate.run_nodes(graph, env)
    arrays = [[site.call.use.x.read(env), site.result.read(env)] for site in sites]
    return jnp.array([[[x.min(), x.max()] for x in pair] for pair in arrays], jnp.float32)


def fit_grids(
    apply: Callable[..., Any], weights: Weights, packers: list[Packer], batches: list[Batch]
) -> None:
    """Gives grids to the packed layers whose scheme takes them."""
    by_path = {packer.path: packer for packer in packers if packer.scheme._takes_grid}
    traced = _trace(apply, weights, batches)
    opened = {program: _with_activations(program) for program in set(traced)}
    programs = [opened[program] for program in traced]
    eligible = find_eligibility((program.graph for program in set(programs)), by_path).sequenced
    by_path = {path: by_path[path] for path in eligible}
    sites = {program: find_sites(program.graph, by_path) for program in set(programs)}
    measure = {program: jax.jit(functools.partial(_ranges, program, own)) for program, own in sites.items()}
    seen: dict[Any, list[Any]] = {}
    for batch, program in zip(batches, programs, strict=True):
        for site, found in zip(
            sites[program], np.asarray(measure[program](weights.values, batch.exact)), strict=True
        ):
            if not np.isfinite(found).all():
                raise not_finite(batch.name, site.key[0])
            seen.setdefault(site.key, []).append(found)
    every = [site for own in sites.values() for site in own]
    convolutions = {site.key[0] for site in every if site.call.use.is_conv}
    chains = components([site.key[0], site.maker[0]] for site in every if site.maker)
    chosen = {path for chain in chains if chain & convolutions for path in chain}
    chosen |= {path for path, packer in by_path.items() if packer.scheme._insists_on_grid}
    for group in components([site.key, site.call.use.x] for site in every):
        keys = [key for key in group if isinstance(key, tuple)]
        inputs = np.array([found[0] for key in keys for found in seen[key]])
        for path, index in keys if any(path in chosen for path, _ in keys) else ():
            results = np.array(seen[path, index])[:, 1]
            pairs = [grid_pair(float(x.min()), float(x.max())) for x in (inputs, results)]
            packed = by_path[path].packed
            packed[index] = packed[index]._with_rounding("shared grid", np.concatenate(pairs))
