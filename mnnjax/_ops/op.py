"""What every op declares. The primitive, the choice of back end and the tuner need nothing else."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Protocol, Self

import jax
import jax.numpy as jnp

from mnnjax._ops.target import Target
from opencl_ffi import Device, Launch

FLOAT_TYPES = ("float32", "float16", "bfloat16")  # of inputs and results
LAYER = "layer"  # the operand that picks from stacked ones: an int32 scalar, or None

Operands = Mapping[str, Any]  # pytrees of arrays, by name


def dtype_name(dtype: Any) -> str:
    """For a message or a comparison, whatever the caller passed as a dtype."""
    try:
        return jnp.dtype(dtype).name
    except TypeError:
        return repr(dtype)


def float_array(op: str, name: str, array: Any) -> jax.Array:
    array = jnp.asarray(array)
    if array.dtype.name not in FLOAT_TYPES:
        raise ValueError(
            f"{op}: {name} is {array.dtype}, but must be float32, float16 or bfloat16. Cast it first."
        )
    return array


def picked_layer(stack: Any, layer: Any) -> Any:
    """A copy of one layer of a pytree, or with no `layer`, the pytree."""
    return stack if layer is None else jax.tree.map(lambda leaf: leaf[layer], stack)


def nbytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class OperandTypes:
    """Named operands, reduced to their structure, shapes and dtypes so that they can be hashed."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]


@dataclasses.dataclass(frozen=True)
class Buffers:
    """Where kernels find an op's operands, as the same pytrees, and where they put its result."""

    operands: Operands
    result: Any

    def __getitem__(self, name: str) -> Any:
        return self.operands[name]


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One way to run an op: `planner(op, device, buffers, **settings)` gives its launches.

    Attributes:
        reads_halves: The kernels read and write 16-bit floats. If not, XLA converts around them.
        rounds_input: The kernels round as `compute_dtype` says. If not, XLA rounds first.
        computes: The operands that the kernels can compute or update themselves: see gpu/prologue.py.
    """

    algorithm: str
    planner: Callable[..., Sequence[Launch]]
    settings: tuple[tuple[str, Any], ...] = ()
    reads_halves: bool = True
    rounds_input: bool = False
    computes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.algorithm}: {self.planner.__name__}({', '.join(f'{k}={v}' for k, v in self.settings)})"


def candidate(
    algorithm: str,
    planner: Callable[..., Sequence[Launch]],
    *,
    reads_halves: bool = True,
    rounds_input: bool = False,
    computes: tuple[str, ...] = (),
    **settings: Any,
) -> Candidate:
    return Candidate(algorithm, planner, tuple(settings.items()), reads_halves, rounds_input, computes)


class Run(Protocol):
    """Runs an op on the back end of the call at hand. The op takes the types of the operands given."""

    def __call__(self, op: "Op", operands: Operands) -> jax.Array: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Op(abc.ABC):
    """Everything static about one call: the key for choosing, building and tuning its kernels."""

    BATCHED: ClassVar[tuple[str, ...]]  # the operands whose first axis is the result's, the batch
    STACKED: ClassVar[tuple[str, ...]] = ()  # those with one more leading axis, if `LAYER` is given
    LINEAR_IN: ClassVar[str | None] = None  # the array whose tangent `linearized` takes
    ELEMENTWISE_PROLOGUES: ClassVar[tuple[str, ...]] = ()  # the operands that kernels compute by the element
    IS_EXPLAINED: ClassVar[bool] = True  # not if it only prepares another op's input

    types: OperandTypes  # without `LAYER`, and without the axis that it picks from
    algorithm: str = "auto"

    @classmethod
    def types_of(cls, operands: Operands) -> OperandTypes:
        def describe(name: str) -> Any:
            skipped = int(name in cls.STACKED and operands.get(LAYER) is not None)
            return jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape[skipped:], leaf.dtype), operands[name]
            )

        leaves, structure = jax.tree.flatten({name: describe(name) for name in operands if name != LAYER})
        return OperandTypes(structure, tuple(leaves))

    @classmethod
    def of(cls, operands: Operands, **fields: Any) -> Self:
        return cls(types=cls.types_of(operands), **fields)

    def on(self, operands: Operands) -> Self:
        """The same op, for operands of other types."""
        return dataclasses.replace(self, types=self.types_of(operands))

    @functools.cached_property
    def operands(self) -> Operands:
        """The operands, with a shape and a dtype in place of each leaf."""
        return self.types.structure.unflatten(self.types.leaves)

    def flatten(self, operands: Operands) -> list[Any]:
        """The leaves in the order of `types`, and then the layer index if there is one."""
        named = {name: operand for name, operand in operands.items() if name != LAYER}
        return [*self.types.structure.flatten_up_to(named), *jax.tree.leaves(operands.get(LAYER))]

    def unflatten(self, leaves: Sequence[Any]) -> dict[str, Any]:
        count = len(self.types.leaves)
        return self.types.structure.unflatten(leaves[:count]) | {LAYER: next(iter(leaves[count:]), None)}

    def positions(self, names: Iterable[str]) -> list[int]:
        """Where `flatten` puts the leaves of these operands."""
        numbered = self.unflatten(range(len(self.types.leaves)))
        return jax.tree.leaves([numbered[name] for name in names])

    def layer_of(self, operands: Operands) -> dict[str, Any]:
        """The operands as `types` has them, with the layer picked."""
        picked = {name: picked_layer(operands[name], operands.get(LAYER)) for name in self.STACKED}
        return {**operands, **picked, LAYER: None}

    # What it computes

    @property
    @abc.abstractmethod
    def result(self) -> jax.ShapeDtypeStruct: ...

    @abc.abstractmethod
    def reference(self, operands: Operands) -> jax.Array:
        """The specification, in plain JAX. The layer is picked already."""

    def largest_terms(self, operands: Operands) -> jax.Array | float:
        """The largest sum of the magnitudes of one output's terms, which the error bound allows for."""
        return 0.0

    # What it costs

    @property
    @abc.abstractmethod
    def work(self) -> int:
        """The multiply-adds of the reference."""

    @property
    def density(self) -> float:
        """The share of that work that the kernels do."""
        return 1.0

    @property
    def unpacks(self) -> bool:
        """Whether the reference must first decode a weight, which makes kernels worth launching sooner."""
        return False

    def suits_cuda_libraries(self, target: Target) -> bool:
        """Whether, with JAX on CUDA, the reference is faster than the kernels."""
        return True

    @property
    def activation_bytes(self) -> int:
        """The bytes that change from call to call, and so must cross a bus."""
        return nbytes(self.result) + sum(nbytes(self.types.leaves[at]) for at in self.batch_positions())

    @property
    def weight_bytes(self) -> int:
        """The bytes that the op reads beside its activations."""
        return sum(map(nbytes, (*self.types.leaves, self.result))) - self.activation_bytes

    # Its kernels

    @abc.abstractmethod
    def candidates(self, device: Device) -> Iterator[Candidate]:
        """The ways to run it that `algorithm` allows, best guess first."""

    @property
    @abc.abstractmethod
    def tuning_key(self) -> str:
        """Names the layer by all that decides which candidate is fastest."""

    def cache_axis(self, name: str) -> tuple[int, int]:
        """The size and stride of the keys' axis, in an operand that a kernel may update."""
        raise NotImplementedError

    def check_kernel_limits(self) -> None:  # noqa: B027
        """Raises `DeviceError` if no kernel can take these sizes."""

    def outline(self, device: Device | None) -> tuple[str, str]:
        """For `explain`: the reference's algorithm, and any remark on running it there or on `device`."""
        return "direct", ""

    def adapted(self, chosen: Candidate, operands: Operands) -> tuple["Op", Operands]:
        """The op and operands to plan for, after whatever `chosen` leaves to XLA."""
        return self, operands

    def in_parts(self, run: Run, operands: Operands) -> jax.Array | None:
        """The result from smaller ops, for an op without candidates. None if it has no parts."""
        return None

    def tuning_operands(self, operands: Operands) -> Operands:
        """Operands on which a wrong kernel shows. The caller's may be all zeros."""
        return operands

    # JAX's transformations

    def mapped(self, run: Run, operands: Operands, names: Collection[str]) -> jax.Array | None:
        """The results for a new first axis of these operands. None leaves that to the batch, or to a loop."""
        return None

    def batch_positions(self) -> list[int]:
        """The leaves whose first axis is the batch. `vmap` folds its own axis into that."""
        return self.positions(self.BATCHED)

    def batched(self) -> Self:
        """The op to run on such a larger batch."""
        return self

    @property
    def is_fused(self) -> bool:
        return False

    def unfused(self, run: Run, operands: Operands) -> jax.Array:
        """A fused op's result from a barer op and plain JAX, which can be differentiated and mapped."""
        raise NotImplementedError

    def linearized(self, run: Run, operands: Operands) -> jax.Array:
        """The result's tangent, given that of `LINEAR_IN` in its place. Others' come from the reference."""
        raise NotImplementedError

    def transposed(self, run: Run, operands: Operands, cotangent: jax.Array) -> jax.Array | None:
        """The cotangent of `LINEAR_IN`, which has no value in `operands`. None leaves it to the reference."""
        return None

    def check_linear(self) -> None:  # noqa: B027
        """Raises if the op has no transpose."""
