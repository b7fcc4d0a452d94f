"""Epilogues: the steps that follow a product and its bias, in float32, before the result is stored.

An epilogue is a tuple of steps, and a pytree whose leaves are their operands. Each step has one JAX function,
which is its reference and gives its derivative, and one line of C over `kernels/epilogue.h`.
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.byte_grid import ByteGrid
from mnnjax._ops.kernel_source import Buffer, Group

ActivationName = Literal["relu", "relu6", "gelu", "gelu_tanh", "silu", "hard_swish", "sigmoid", "tanh"]
ActivationOption = ActivationName | tuple[float, float] | None

# A kernel's build time and its arguments grow with every step, so a longer run of steps is left to XLA. With
# this many, the arguments stay far below the 1,024 bytes that every device allows.
MOST_STEPS = 16

CLAMPS = {"relu": (0.0, np.inf), "relu6": (0.0, 6.0)}
# kernels/epilogue.h has a function `apply_NAME` for each.
FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "hard_swish": jax.nn.hard_swish,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
}


class Step(abc.ABC):
    @abc.abstractmethod
    def apply(self, y: jax.Array) -> jax.Array: ...

    @abc.abstractmethod
    def in_kernel(self, name: str, buffers: Any) -> tuple[str, dict[str, Any]]:
        """A C expression of the vector `y`, and its arguments, whose names start with `name`.

        `self` has shapes for leaves, and `buffers` is the same step with the buffers that hold them.
        """


Epilogue = tuple[Step, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Binary(Step):
    """A step whose operand is a float32 per output channel, or has the result's shape and dtype."""

    OPERATOR: ClassVar[str]

    operand: Any

    @property
    def is_per_channel(self) -> bool:
        return self.operand.ndim == 1

    def in_kernel(self, name: str, buffers: Any) -> tuple[str, dict[str, Any]]:
        read, element = ("PER_CHANNEL", "float") if self.is_per_channel else ("PER_ELEMENT", "io")
        return f"y {self.OPERATOR} {read}({name})", {name: Buffer(element, buffers.operand)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Add(Binary):
    """A residual, or a shift per channel."""

    OPERATOR = "+"

    def apply(self, y: jax.Array) -> jax.Array:
        return y + self.operand.astype(y.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Multiply(Binary):
    """A gate, or a scale per channel."""

    OPERATOR = "*"

    def apply(self, y: jax.Array) -> jax.Array:
        return y * self.operand.astype(y.dtype)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Clamp(Step):
    """Keeps NaN, and has slope 0 at the bounds, as `jax.nn.relu` does. All bounds share one build."""

    low: float
    high: float

    def apply(self, y: jax.Array) -> jax.Array:
        return jnp.where(y <= self.low, self.low, jnp.where(y >= self.high, self.high, y))

    def in_kernel(self, name: str, buffers: Any) -> tuple[str, dict[str, Any]]:
        bounds = {f"{name}_low": np.float32(self.low), f"{name}_high": np.float32(self.high)}
        return f"apply_clamp(y, e.{name}_low, e.{name}_high)", bounds


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Activation(Step):
    function: str  # a key of FUNCTIONS

    def apply(self, y: jax.Array) -> jax.Array:
        return FUNCTIONS[self.function](y)

    def in_kernel(self, name: str, buffers: Any) -> tuple[str, dict[str, Any]]:
        return f"apply_{self.function}(y)", {}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Round(Step):
    """Requantizes: it rounds to a grid, and gives the float that the code stands for."""

    grid: ByteGrid

    def apply(self, y: jax.Array) -> jax.Array:
        return self.grid.round(y)

    def in_kernel(self, name: str, buffers: Any) -> tuple[str, dict[str, Any]]:
        grid = Buffer("float", buffers.grid.pairs)
        return f"apply_round(y, e.{name} + {2 * self.grid.index})", {name: grid}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AddBytes(Step):
    """A residual that is held in bytes. Only the kernels of a CPU take it."""

    codes: Any
    grid: ByteGrid

    def apply(self, y: jax.Array) -> jax.Array:
        return y + self.grid.decode(self.codes)

    def in_kernel(self, name: str, buffers: Any) -> tuple[str, dict[str, Any]]:
        arguments = {
            name: Buffer("uchar", buffers.codes),
            f"{name}_grid": Buffer("float", buffers.grid.pairs),
        }
        return f"y + PER_CODE({name}, e.{name}_grid + {2 * self.grid.index})", arguments


def map_operands(function: Callable[..., Any], *epilogues: Any) -> Any:
    """Maps the operands that follow the result's channels or elements, and keeps the first's grids."""

    def is_grid(node: Any) -> bool:
        return isinstance(node, ByteGrid)

    return jax.tree.map(
        lambda first, *rest: first if is_grid(first) else function(first, *rest), *epilogues, is_leaf=is_grid
    )


def apply(epilogue: Sequence[Step], y: jax.Array) -> jax.Array:
    return functools.reduce(lambda y, step: step.apply(y), epilogue, y)


def activation_steps(op: str, activation: Any) -> Epilogue:
    """Checks the `activation` option."""
    if activation is None:
        return ()
    if isinstance(activation, str) and activation in FUNCTIONS:
        return (Activation(activation),)
    bounds: Any = CLAMPS.get(activation) if isinstance(activation, str) else activation
    is_pair = isinstance(bounds, Sequence | np.ndarray) and len(bounds) == 2
    are_numbers = is_pair and all(isinstance(end, int | float | np.number) for end in bounds)
    if not (are_numbers and bounds[0] <= bounds[1]):
        names = ", ".join(f'"{name}"' for name in (*CLAMPS, *FUNCTIONS))
        raise ValueError(
            f"{op}: activation={activation!r} must be None, {names} or numbers (low, high) with "
            "low <= high. Apply any other function to the result."
        )
    return (Clamp(float(bounds[0]), float(bounds[1])),)


def public_steps(op: str, residual: Any, activation: Any, result: jax.ShapeDtypeStruct) -> Epilogue:
    """Checks an op's options, and gives the steps of `activation(y + residual)`."""
    if residual is None:
        return activation_steps(op, activation)
    if not isinstance(residual, jax.Array | np.ndarray):
        raise TypeError(
            f"{op}: residual is a {type(residual).__name__}, but must be an array like the result."
        )
    residual = jnp.asarray(residual)
    if residual.shape != result.shape:
        raise ValueError(
            f"{op}: residual has shape {residual.shape}, but must have the result's, {result.shape}. "
            "Broadcast it first, or pack a vector as the bias."
        )
    if residual.dtype != result.dtype:
        raise ValueError(
            f"{op}: residual is {residual.dtype}, but must be {result.dtype}, as x and the result are. "
            "Cast it first."
        )
    return (Add(residual), *activation_steps(op, activation))


def _coded(epilogue: Epilogue, buffers: Epilogue, prefix: str) -> tuple[list[str], dict[str, Any]]:
    """The C statement of each step, and their arguments."""
    steps = enumerate(zip(epilogue, buffers, strict=True))
    coded = [step.in_kernel(f"{prefix}{index}", held) for index, (step, held) in steps]
    arguments = {name: value for _, own in coded for name, value in own.items()}
    return [f"y = {expression};" for expression, _ in coded], arguments


def _ending_in_clamp(epilogue: Epilogue) -> Epilogue:
    """Lets layers with and without a ReLU share a build."""
    if epilogue and not isinstance(epilogue[-1], Binary):
        return epilogue
    return (*epilogue, Clamp(-np.inf, np.inf))


def _group(
    statements: list[str], arguments: dict[str, Any], headers: tuple[str, ...], **macros: Any
) -> Group:
    streams = [
        name for name, value in arguments.items() if isinstance(value, Buffer) and value.element != "float"
    ]
    macros["EPILOGUE_STEPS"] = " ".join(statements)
    macros["FOR_EACH_PER_ELEMENT(f)"] = " ".join(f"f({name});" for name in streams)
    return Group(arguments, ("epilogue.h", *headers), macros)


def kernel_group(epilogue: Epilogue, buffers: Epilogue, family: str) -> Group:
    """The arguments and source with which the "cpu" or "gpu" kernels run an epilogue."""
    statements, arguments = _coded(_ending_in_clamp(epilogue), _ending_in_clamp(buffers), "step")
    return _group(statements, arguments, (f"{family}/output.h",))


def _fold(epilogue: Epilogue, statements: list[str], prefix: str = "") -> tuple[list[str], dict[str, str]]:
    """Splits off the leading steps per channel, which a kernel can apply before its product.

    Gives the other statements, and two macros: SCALE_STEPS turns 1 into a channel's factor, and SHIFT_STEPS
    turns its bias into its last term. For (y + a) * b + c, those are y * b, and all three steps.
    """
    folded = list(
        itertools.takewhile(lambda step: isinstance(step, Binary) and step.is_per_channel, epilogue)
    )
    scaling = (text for text, step in zip(statements, folded, strict=False) if isinstance(step, Multiply))
    macros = {"SCALE_STEPS": " ".join(scaling), "SHIFT_STEPS": " ".join(statements[: len(folded)])}
    return statements[len(folded) :], {prefix + name: text for name, text in macros.items()}


def folding_group(epilogue: Epilogue, buffers: Epilogue, *, writes_bytes: bool) -> Group:
    """Gives the group for kernels/cpu/byte_output.h, which folds the leading steps into its scale."""
    statements, arguments = _coded(epilogue, buffers, "step")
    rest, macros = _fold(epilogue, statements)
    headers = ("cpu/output.h", "cpu/byte_output.h")
    return _group(rest, arguments, headers, HAS_STEPS=bool(rest), WRITES_BYTES=writes_bytes, **macros)


def joined_group(first: tuple[Epilogue, Epilogue], last: tuple[Epilogue, Epilogue]) -> Group:
    """Gives the group for kernels/cpu/conv_depthwise.cl, which folds the steps of both its layers."""
    statements, arguments = _coded(_ending_in_clamp(first[0]), _ending_in_clamp(first[1]), "step")
    later, more = _coded(_ending_in_clamp(last[0]), _ending_in_clamp(last[1]), "last_step")
    rest, macros = _fold(first[0], statements)
    last_rest, last_macros = _fold(last[0], later, "LAST_")
    macros |= last_macros | {"LAST_EPILOGUE_STEPS": " ".join(last_rest)}
    return _group(rest, arguments | more, ("cpu/output.h",), **macros)
