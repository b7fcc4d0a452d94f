"""Picks the kernels for a problem on a device: a tuned winner if there is one, else the best guess."""

import functools
from collections.abc import Iterator

from mnnjax._ops.algorithms import applicable, strassen_depth
from mnnjax._ops.dense import cpu as dense_cpu
from mnnjax._ops.dense import gpu as dense_gpu
from mnnjax._ops.dense.resource import DenseResource
from mnnjax._ops.gpu.winners import winner_first
from mnnjax._ops.launching import Candidate, sources_digest
from mnnjax._ops.problem import Problem
from mnnjax._ops.quant import cpu as quant_cpu
from mnnjax._ops.quant import gpu as quant_gpu
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.sparse import cpu as sparse_cpu
from mnnjax._ops.sparse import gpu as sparse_gpu
from mnnjax._ops.sparse.resource import SparseResource
from mnnjax._ops.strassen import cpu as strassen_cpu
from mnnjax._ops.strassen import gpu as strassen_gpu
from mnnjax._ops.strassen.resource import StrassenResource
from opencl_ffi import Device, tuning

_PLANS = {
    DenseResource: {"cpu": dense_cpu, "gpu": dense_gpu},
    StrassenResource: {"cpu": dense_cpu, "gpu": dense_gpu},  # where it does not recurse
    SparseResource: {"cpu": sparse_cpu, "gpu": sparse_gpu},
    QuantResource: {"cpu": quant_cpu, "gpu": quant_gpu},
}


def _family(device: Device) -> str:
    return "gpu" if device.is_gpu else "cpu"


def candidates(problem: Problem, device: Device, algorithm: str) -> Iterator[Candidate]:
    """The ways to run `problem` that `algorithm` allows, best guess first.

    For several resources there may be none, and then each runs by itself.
    """
    depth = strassen_depth(problem, device, algorithm)
    if len(problem.resources) > 1 and (depth or not isinstance(problem.resource, QuantResource)):
        return
    if depth:
        yield from (strassen_gpu if device.is_gpu else strassen_cpu).candidates(problem, device, depth)
        return
    plans = _PLANS[type(problem.resource)][_family(device)]
    allowed = applicable(problem) if algorithm == "auto" else [algorithm]
    found = (candidate for candidate in plans.candidates(problem, device) if candidate.algorithm in allowed)
    yield from winner_first(problem, device, found) if device.is_gpu else found


def tuning_key(problem: Problem, device: Device, algorithm: str) -> tuple[Device, str, str]:
    """What a tuning result depends on. The activation and the weight's source layout do not matter."""
    weights = [
        (type(one).__name__, one.spec.matrix_shape, one.groups, one._options()) for one in problem.resources
    ]
    leaves = [(leaf.shape, leaf.dtype.name) for leaf in problem.leaves]
    work = (
        problem.geometry,
        weights,
        leaves,
        problem.dtype,
        problem.compute_dtype,
        problem.is_gather,
        algorithm,
    )
    return device, sources_digest(_family(device)), repr(work)


@functools.lru_cache(maxsize=4096)
def select(problem: Problem, device: Device, algorithm: str) -> tuple[Candidate | None, bool]:
    """The candidate to run, and whether tuning chose it."""
    winner = tuning.recall(*tuning_key(problem, device, algorithm))
    if winner is not None:
        for candidate in candidates(problem, device, algorithm):
            if candidate.name.encode() == winner:
                return candidate, True
    return next(candidates(problem, device, algorithm), None), False
