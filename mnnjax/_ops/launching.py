"""What the launch plans of all variants share: kernel sources, operand numbers and candidates."""

import dataclasses
import functools
import hashlib
import importlib.resources
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mnnjax._ops.problem import FLOAT_TYPES, Problem
from mnnjax._ops.resource import TILE, round_up
from opencl_ffi import Constant, Launch, Operand, Plan, Program

INPUT = Operand(0)  # the leaves of the resources follow it, in order


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One way to run a problem: `planner(problem, device, **settings)` gives its plan.

    Each variant has a `cpu` and a `gpu` module whose `candidates(problem, device)` yields these, best
    guess first, with at least one for every applicable algorithm.

    Attributes:
        reads_halves: The kernels read and write `problem.dtype`. If not, XLA converts to and from
            float32 around them, and the planner is given a float32 problem.
        rounds_input: The kernels round as `problem.compute_dtype` says. If not, XLA rounds first, and
            the planner is given a float32 problem without a `compute_dtype`.
    """

    algorithm: str
    planner: Callable[..., Plan]
    settings: tuple[tuple[str, Any], ...] = ()
    reads_halves: bool = False
    rounds_input: bool = False

    @property
    def name(self) -> str:
        return f"{self.algorithm}: {self.planner.__name__}({', '.join(f'{k}={v}' for k, v in self.settings)})"


def candidate(
    algorithm: str,
    planner: Callable[..., Plan],
    *,
    reads_halves: bool = False,
    rounds_input: bool = False,
    **settings: Any,
) -> Candidate:
    return Candidate(algorithm, planner, tuple(settings.items()), reads_halves, rounds_input)


def _kernel_folder() -> Any:
    # An installed package has the kernels inside it; a checkout has them beside it.
    package: Any = importlib.resources.files("mnnjax")
    return package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"


@functools.cache
def _source(name: str) -> str:
    return (_kernel_folder() / name).read_text(encoding="utf-8")


@functools.cache
def sources_digest(family: str) -> str:
    """A hash of every kernel in "cpu" or "gpu", which tuning results are keyed by."""
    names = sorted(path.name for path in (_kernel_folder() / family).iterdir())
    return hashlib.sha256("".join(_source(f"{family}/{name}") for name in names).encode()).hexdigest()


def program(*files: str, preamble: str = "", options: tuple[str, ...] = (), **defines: float) -> Program:
    """Joins files of `kernels/`, headers first. Defines are numbers, so no user's text reaches a kernel."""
    source = preamble + "".join(f'#line 1 "{name}"\n{_source(name)}' for name in files)
    return Program(source, (*options, *(f"-D{name}={value + 0}" for name, value in sorted(defines.items()))))


def leaf(problem: Problem, name: str, resource_index: int = 0) -> Operand | Constant:
    """The kernel argument for a resource's leaf. A missing bias is a constant of zeros."""
    numbered = problem.structure.unflatten(range(1, len(problem.leaves) + 1))[resource_index]
    index = getattr(numbered, name)
    return (
        Constant(bytes(4 * round_up(numbered.spec.out_channels, TILE))) if index is None else Operand(index)
    )


def table(values: Any, dtype: Any = np.int32) -> Constant:
    return Constant(np.ascontiguousarray(values, dtype).tobytes())


def plan_of(problem: Problem, *launches: Launch) -> Plan:
    return Plan(launches, jax.ShapeDtypeStruct(problem.result_shape, problem.dtype))


def clamp_bounds(problem: Problem) -> tuple[np.float32, np.float32]:
    low, high = problem.clamp or (-np.inf, np.inf)
    return np.float32(low), np.float32(high)


def dtype_code(dtype: str) -> int:
    """The value of the kernels' IO_TYPE define."""
    return FLOAT_TYPES.index(dtype)
