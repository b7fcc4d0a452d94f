"""The plans that won on measured GPUs. `python -m benchmarks.gpu --retune` finds them."""

import functools
import importlib.resources
import json
from collections.abc import Iterator

from mnnjax._ops.launching import Candidate
from mnnjax._ops.problem import Problem
from opencl_ffi import Device

FILE = importlib.resources.files("mnnjax._ops.gpu") / "winners.json"


@functools.cache
def shipped() -> dict[str, dict[str, str]]:
    """{device name: {layer: the name of a candidate}}"""
    return json.loads(FILE.read_text(encoding="utf-8"))


def layer_name(problem: Problem) -> str:
    """What a winner depends on. Sparse weights of about one density are the same layer."""
    geometry, resource = problem.geometry, problem.resource
    options = resource._options()
    if hasattr(resource, "_density"):
        options["density"] = round(resource._density, 1)
    sizes = (
        geometry.batch,
        geometry.image,
        geometry.kernel,
        geometry.stride,
        geometry.dilation,
        geometry.output,
    )
    weight = (type(resource).__name__, resource.spec.matrix_shape, resource.groups, options)
    return " ".join(map(str, (*weight, *sizes, problem.compute_dtype or problem.dtype)))


def winner_first(problem: Problem, device: Device, candidates: Iterator[Candidate]) -> Iterator[Candidate]:
    """Moves the shipped winner to the front. A name that is no longer a candidate changes nothing."""
    winner = shipped().get(device.name, {}).get(layer_name(problem))
    if winner is None:
        return candidates
    return iter(sorted(candidates, key=lambda each: each.name != winner))
