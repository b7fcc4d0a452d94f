"""A plan: the launches that compute some results, with every size decided."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Program:
    """OpenCL C source and its build options.

    Equal programs share one build per device, which is freed with the last of them.

    `edits` are for drivers whose binary is assembly text: pairs of old and new, applied to that text
    before a second build.
    """

    source: str
    options: tuple[str, ...] = ()
    edits: tuple[tuple[bytes, bytes], ...] = ()
    _builds: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, compare=False)  # by queue

    def __repr__(self) -> str:
        return f"Program({len(self.source)} characters, options={self.options})"


@dataclasses.dataclass(frozen=True)
class Operand:
    """A read-only kernel argument: the call's operand at `index`."""

    index: int


@dataclasses.dataclass(frozen=True)
class Result:
    """The kernel argument that receives the call's result, or of several, the one at `index`."""

    index: int = 0


@dataclasses.dataclass(frozen=True)
class Scratch:
    """Device memory with undefined contents. Launches of one plan that name the same `slot` share it."""

    nbytes: int
    slot: int = 0


@dataclasses.dataclass(frozen=True)
class Part:
    """Some bytes of a buffer. In a result or scratch, `offset` is a multiple of `Device.part_alignment`."""

    whole: Operand | Result | Scratch
    offset: int
    nbytes: int


@dataclasses.dataclass(frozen=True)
class Constant:
    """A small buffer that belongs to the plan and starts with `data`. A kernel may use it as a counter
    if it leaves it as it found it."""

    data: bytes


@dataclasses.dataclass(frozen=True)
class Launch:
    """One kernel run.

    `args` are `Operand`, `Image`, `Derived`, `Result`, `Scratch`, `Part`, `Constant` or NumPy scalars.

    `anonymous` promises that work-groups have one item, and that items share out the work through atomics and
    know of the grid only their global id modulo its size. A CPU can then start them much sooner, and mostly
    gives a thread the same item each time.

    `independent` promises that items do not cooperate, and ask only for their global id and size. The
    work-groups then shrink if the device cannot run this kernel in groups of `local_size`.

    `can_idle` promises that the kernel does nothing if all its buffers are null. It is launched so while
    tracing, since PoCL compiles machine code only in a first launch, where a failure ends the process.
    """

    program: Program
    kernel: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    args: tuple[Any, ...]
    anonymous: bool = False
    independent: bool = False
    can_idle: bool = False


@dataclasses.dataclass(frozen=True)
class Image:
    """A read-only kernel argument: the operand at `index` as a 2-D image of four uint32 to a pixel."""

    index: int
    width: int
    height: int
    offset: int = 0  # of its first byte in the operand

    @classmethod
    def of(cls, source: Any, width: int, height: int) -> "Image":
        """Of an operand, or a part of one."""
        operand: Any
        operand, offset = (source.whole, source.offset) if isinstance(source, Part) else (source, 0)
        return cls(operand.index, width, height, offset)


@dataclasses.dataclass(frozen=True)
class Derived:
    """A read-only kernel argument that `launches` compute from operands, as their `Result`.

    While the operands that it depends on cannot change, it stays on the device in their stead.
    """

    launches: tuple[Launch, ...]
    nbytes: int


@dataclasses.dataclass(frozen=True)
class Loop:
    """Runs `launches` `count` times, or else for as long as the first byte of `condition` is not zero."""

    launches: tuple["Launch | Loop", ...]
    count: int = 0
    condition: Scratch | None = None


Argument = Operand | Result | Scratch | Part | Constant | Image | Derived | np.generic


def arguments_of(launches: Sequence[Launch | Loop], enters_derived: bool = True) -> Iterator[Any]:
    """Every argument, with those inside a `Derived` or a `Loop`, and the whole of each `Part`."""
    for launch in launches:
        if isinstance(launch, Loop):
            yield from arguments_of(launch.launches, enters_derived)
            continue
        for argument in launch.args:
            yield argument
            if isinstance(argument, Derived) and enters_derived:
                yield from arguments_of(argument.launches)
            elif isinstance(argument, Part):
                yield argument.whole


@dataclasses.dataclass(frozen=True)
class Plan:
    """Launches that run in order and together write all of `result`, which may be a tuple of several.

    Inside XLA's program, a result may be an operand that launches update in place. `aliases` has the index of
    each such result, with that of its operand.
    """

    launches: tuple[Any, ...]  # each a `Launch` or a `Loop`
    result: Any  # a `jax.ShapeDtypeStruct`, or the tuple
    aliases: tuple[tuple[int, int], ...] = ()

    @property
    def result_sizes(self) -> list[int]:
        return [leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.result)]

    @property
    def is_plain(self) -> bool:
        """Whether it has no loop and no part. Only the uploading runner takes those."""
        has_loop = any(isinstance(launch, Loop) for launch in self.launches)
        return not (has_loop or any(isinstance(argument, Part) for argument in self.arguments()))

    def arguments(self) -> Iterator[Any]:
        return arguments_of(self.launches)

    def scratch_sizes(self) -> dict[int, int]:
        """The bytes that each scratch slot needs."""
        sizes: dict[int, int] = {}
        for argument in self.arguments():
            if isinstance(argument, Scratch):
                sizes[argument.slot] = max(sizes.get(argument.slot, 1), argument.nbytes)
        return sizes


@dataclasses.dataclass(frozen=True)
class OperandSpec:
    """What a runner knows of an operand before any call."""

    nbytes: int  # of what a kernel sees: for a stacked operand, one layer
    layers: int = 0  # the length of a stacked operand's leading axis; 0 if it is not stacked

    @classmethod
    def of(cls, array: jax.Array, is_stacked: bool) -> "OperandSpec":
        layers = len(array) if is_stacked else 0
        return cls(array.size * array.dtype.itemsize // max(1, layers), layers)


def pick_layer(layer: np.ndarray, layers: int) -> int:
    """Clamps an index as JAX does, so that no value reads outside a stack."""
    index = int(layer)
    return min(max(index + layers if index < 0 else index, 0), layers - 1)
