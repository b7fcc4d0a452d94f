"""Follows a product's result through the element-wise steps that its op's epilogue can do."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from mnnjax._graph.activations import find_activation
from mnnjax._graph.axes import Axes
from mnnjax._graph.graph import Node, Operand, Value
from mnnjax._graph.patterns import Neighbours
from mnnjax._graph.uses import Use
from mnnjax._graph.views import rearranged
from mnnjax._ops.epilogue import CLAMPS, Activation, Add, Clamp, Multiply

_CLAMP_NAMES = {bounds: name for name, bounds in CLAMPS.items()}


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """A step with a second operand, which varies with the channel alone or else is as large as the result."""

    name: str  # "add", "sub", "mul" or "div"
    operand: Value
    axes: Axes  # the operand, as a rearrangement of the op's result
    is_whole: bool

    @property
    def kind(self) -> Any:
        return Add if self.name in ("add", "sub") else Multiply

    def array(self, operand: Any, result_shape: tuple[int, ...]) -> jax.Array:
        """What the epilogue adds or multiplies by: in the result's shape, or with one entry per channel."""
        if self.is_whole:
            return self.axes.undo(jnp.asarray(operand), result_shape)
        channels = Axes(tuple(tuple(each for each in dim if each.axis >= 0) for dim in self.axes.dims))
        operand = jnp.asarray(operand)
        # XLA folds this slice into the broadcast that made the operand.
        operand = operand[tuple(slice(size) for size in channels.shape[: operand.ndim])].astype(jnp.float32)
        vector = channels.undo(jnp.broadcast_to(operand, channels.shape), (-1,))
        return -vector if self.name == "sub" else 1 / vector if self.name == "div" else vector


Step = Arithmetic | Activation | Clamp


@dataclasses.dataclass(eq=False)
class Call:
    """A use, with the steps after it that its op does."""

    node: Node
    use: Use
    axes: Axes  # `output`, as a rearrangement of the op's result
    steps: tuple[Step, ...] = ()
    absorbed: tuple[Node, ...] = ()  # the nodes that the steps stand for, in order
    shorter: "Call | None" = None  # the same use, with fewer steps

    @property
    def last(self) -> Node:
        return (self.node, *self.absorbed)[-1]

    @property
    def output(self) -> Value:
        return self.last.outputs[0]

    @property
    def has_whole_operand(self) -> bool:
        """Whether a step reads an array as large as the result."""
        return any(isinstance(step, Arithmetic) and step.is_whole for step in self.steps)

    @property
    def gates(self) -> list[Value]:
        """The arrays that multiply the whole result."""
        steps = (step for step in self.steps if isinstance(step, Arithmetic))
        return [step.operand for step in steps if step.is_whole and step.kind is Multiply]

    def affine_part(self) -> "Call":
        """The call up to its first step that is no scale or bias."""
        is_affine = all(_word(step) in ("scale", "bias") for step in self.steps)
        return self if is_affine or self.shorter is None else self.shorter.affine_part()

    @property
    def operands(self) -> list[Operand]:
        """What it reads of the graph."""
        own = {node.outputs[0] for node in (self.node, *self.absorbed)}
        others = (each for node in self.absorbed for each in node.inputs if each not in own)
        direct = (step.operand for step in self.steps if isinstance(step, Arithmetic))
        return [self.use.x, self.use.view, *others, *direct]

    def describe(self) -> str:
        """Any run of per-channel steps, such as a batch norm, is named as the scale and bias that it is."""
        words = [f"transposed {self.use.kind}" if self.use.is_transposed else self.use.kind]
        for is_affine, run in itertools.groupby(map(_word, self.steps), ("scale", "bias").__contains__):
            names = list(run)
            words += sorted(set(names), reverse=True) if is_affine else names
        return " + ".join(words)


def _word(step: Step) -> str:
    if isinstance(step, Arithmetic):
        return (("scale", "gate"), ("bias", "residual"))[step.kind is Add][step.is_whole]
    return step.function if isinstance(step, Activation) else _CLAMP_NAMES.get((step.low, step.high), "clamp")


def _varying_dims(graph: Neighbours, value: Value) -> set[int]:
    """The dimensions along which a value's elements may differ."""
    maker = graph.made_by(value, "broadcast_in_dim", "convert_element_type", "pvary")
    if maker is None or not isinstance(source := maker.inputs[0], Value):
        return {dim for dim, size in enumerate(value.aval.shape) if size != 1}
    places = maker.eqn.params.get("broadcast_dimensions", range(value.aval.ndim))
    return {places[dim] for dim in _varying_dims(graph, source)}


def _arithmetic(
    graph: Neighbours, node: Node, value: Value, axes: Axes, dtype: Any, last_product: Mapping[Operand, int]
) -> Arithmetic | None:
    if node.name not in ("add", "mul") and not (node.name in ("sub", "div") and node.inputs[0] is value):
        return None
    (operand,) = (each for each in node.inputs if each is not value)
    if not isinstance(operand, Value) or node.outputs[0].aval.shape != value.aval.shape:
        return None
    varying = _varying_dims(graph, operand)
    is_per_channel = all(factor.axis >= 0 for factor in axes.factors(varying))
    is_whole = all(dim in varying for dim, size in enumerate(axes.shape) if size != 1)
    # Negating or inverting a whole operand would be a pass of its own.
    is_whole = is_whole and node.name in ("add", "mul") and operand.aval.dtype == dtype
    if is_whole and is_per_channel:  # one row, for which either serves
        is_activation = operand in last_product or len(graph.readers[operand]) > 1
        is_whole = is_activation and operand.aval.shape == value.aval.shape
    return Arithmetic(node.name, operand, axes, is_whole) if is_whole or is_per_channel else None


def follow_result(
    graph: Neighbours, node: Node, use: Use, taken: Collection[Node], last_product: Mapping[Operand, int]
) -> Call:
    """The call that goes on for as long as nothing else reads the result, and no node is `taken`."""
    call, value, axes = Call(node, use, use.y_axes), node.outputs[0], use.y_axes
    if use.kind == "lookup" or use.dtype != value.aval.dtype or not value.aval.size:
        return call
    if use.is_transposed:  # XLA interleaves its phases, and does the steps in the same pass
        return call
    steps: list[Step] = []
    nodes: list[Node] = []
    while True:
        reader = graph.only_reader(value)
        if activation := find_activation(graph, value, use.dtype):
            steps.append(activation[0])
            nodes += activation[1]
        elif reader is None or reader in taken or reader.substitute or len(reader.outputs) != 1:
            return call
        elif len(reader.inputs) == 1 and (moved := rearranged(reader.eqn, axes)):
            axes = moved
            nodes.append(reader)
        elif reader.outputs[0].aval.dtype not in (use.dtype, jnp.float32):
            return call
        elif reader.name in ("convert_element_type", "copy"):
            nodes.append(reader)
        elif step := _arithmetic(graph, reader, value, axes, use.dtype, last_product):
            steps.append(step)
            nodes.append(reader)
        else:
            return call
        value = nodes[-1].outputs[0]
        if steps and value.aval.dtype == use.dtype:  # the op's result has the type of its input
            call = Call(node, use, axes, tuple(steps), tuple(nodes), call)
