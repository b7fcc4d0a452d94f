"""A call is a use with the steps after it that its op does. One or more calls make a node of the graph."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from mnnjax._graph.axes import Axes
from mnnjax._graph.uses import Use
from mnnjax._jaxpr.function import Node, Operand, Value
from mnnjax._ops.epilogue import CLAMPS, Activation, Add, Clamp, Multiply

_CLAMP_NAMES = {bounds: name for name, bounds in CLAMPS.items()}
_AFFINE_WORDS = ("scale", "bias")


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """A step with a second operand, which varies with the channel alone or else is as large as the result."""

    name: str  # It is "add", "sub", "mul" or "div".
    operand: Value
    axes: Axes  # They describe the operand as a rearrangement of the op's result.
    is_whole: bool

    @property
    def kind(self) -> type[Add | Multiply]:
        return Add if self.name in ("add", "sub") else Multiply

    @property
    def is_residual(self) -> bool:
        return self.is_whole and self.kind is Add

    def array(self, operand: Any, result_shape: tuple[int, ...]) -> jax.Array:
        """Gives what the epilogue adds or multiplies by: in the result's shape, or one entry per channel."""
        operand = jnp.asarray(operand)
        if self.is_whole:
            return self.axes.undo(operand, result_shape)
        channels = Axes(tuple(tuple(factor for factor in dim if factor.axis >= 0) for dim in self.axes.dims))
        # XLA folds this slice into the broadcast that made the operand.
        operand = operand[tuple(slice(size) for size in channels.shape[: operand.ndim])].astype(jnp.float32)
        vector = channels.undo(jnp.broadcast_to(operand, channels.shape), (-1,))
        if self.name == "sub":
            return -vector
        return 1 / vector if self.name == "div" else vector


@dataclasses.dataclass(frozen=True)
class Rounding:
    """A step that rounds to a fixed grid."""

    grid: Operand


EpilogueStep = Arithmetic | Activation | Clamp | Rounding


def _word(step: EpilogueStep) -> str:
    if isinstance(step, Activation):
        return step.function
    if isinstance(step, Rounding):
        return "round"
    if isinstance(step, Clamp):
        return _CLAMP_NAMES.get((step.low, step.high), "clamp")
    if step.kind is Add:
        return "residual" if step.is_whole else "bias"
    return "gate" if step.is_whole else "scale"


@dataclasses.dataclass(eq=False)
class Call:
    """A use, with the steps after it that its op does."""

    node: Node
    use: Use
    axes: Axes  # They describe `output` as a rearrangement of the op's result.
    steps: tuple[EpilogueStep, ...] = ()
    absorbed: tuple[Node, ...] = ()  # The steps stand for these nodes, in this order.
    shorter: "Call | None" = None  # This is the same use with fewer steps.
    input_grid: Operand | None = None  # If there is one, the op reads its input as bytes on it.

    @property
    def last(self) -> Node:
        return self.absorbed[-1] if self.absorbed else self.node

    @property
    def output(self) -> Value:
        return self.last.outputs[0]

    @property
    def writes_bytes(self) -> bool:
        """Whether its last step rounds, and its output holds the `Bytes` that this gives."""
        return self.output.aval.dtype == jnp.uint8

    @property
    def arithmetic(self) -> list[Arithmetic]:
        return [step for step in self.steps if isinstance(step, Arithmetic)]

    @property
    def has_whole_operand(self) -> bool:
        """Whether a step reads an array as large as the result."""
        return any(step.is_whole for step in self.arithmetic)

    @property
    def gates(self) -> list[Value]:
        """The arrays that multiply the whole result."""
        return [step.operand for step in self.arithmetic if step.is_whole and step.kind is Multiply]

    @property
    def operands(self) -> list[Operand]:
        """What it reads of the graph, for its value or for its derivative."""
        own = {node.outputs[0] for node in (self.node, *self.absorbed)}
        others = (operand for node in self.absorbed for operand in node.inputs if operand not in own)
        grids = [self.input_grid] if self.input_grid else []
        grids += [step.grid for step in self.steps if isinstance(step, Rounding)]
        return [self.use.x, self.use.view, *others, *(step.operand for step in self.arithmetic), *grids]

    def affine_part(self) -> "Call":
        """Gives the call up to its first step that is no scale or bias."""
        is_affine = all(_word(step) in _AFFINE_WORDS for step in self.steps)
        return self if is_affine or self.shorter is None else self.shorter.affine_part()

    def describe(self) -> str:
        """Names the steps. A run of those per channel, as of a batch norm, is one scale and one bias."""
        words = [f"transposed {self.use.kind}" if self.use.is_transposed else self.use.kind]
        for is_affine, run in itertools.groupby(map(_word, self.steps), lambda word: word in _AFFINE_WORDS):
            names = list(run)
            words += [word for word in _AFFINE_WORDS if word in names] if is_affine else names
        if self.input_grid:
            words[-1] += ", bytes to bytes" if self.writes_bytes else ", from bytes"
        return " + ".join(words)


@dataclasses.dataclass(eq=False, kw_only=True)
class FusedNode(Node):
    """One op.

    Attributes:
        calls: Its calls. Several lie side by side, unless `is_joined`.
        is_joined: Whether the calls are a convolution and the depthwise one that reads its result.
        prepared: Equal calls that read operands which have been computed beforehand, or none.
    """

    eqn: None = dataclasses.field(default=None, init=False)
    calls: tuple[Call, ...]
    is_joined: bool
    prepared: tuple[Call, ...]

    @classmethod
    def of(cls, calls: Sequence[Call], *, is_joined: bool = False, prepared: Sequence[Call] = ()) -> Self:
        inner = [calls[0].output] if is_joined else []
        inputs = [operand for call in calls for operand in call.operands if operand not in inner]
        inputs += [x for call in prepared for x in call.operands if x not in inner and x not in inputs]
        outputs = [call.output for call in calls if call.output not in inner]
        return cls(inputs, outputs, calls=tuple(calls), is_joined=is_joined, prepared=tuple(prepared))
