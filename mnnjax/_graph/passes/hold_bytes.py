"""Lets the layers whose inputs lie on a grid read bytes, and those whose results do write them.

It changes how values are held, and no value. A call whose last step rounds now gives `Bytes`. Pooling and
transposes work on those, and the next layers and their residuals read them. Whatever else reads the value
gets it from a node that decodes it, which is dropped if there is no such reader.
"""

import dataclasses

import jax
import jax.numpy as jnp

from mnnjax._graph.axes import Axes
from mnnjax._graph.calls import Arithmetic, Call, EpilogueStep, FusedNode, Rounding
from mnnjax._graph.passes.pooling import is_max_pooling, is_small_sum_pooling, max_pool, sum_pool
from mnnjax._graph.passes.round_inputs import keeps_grid
from mnnjax._graph.rewriting import Context
from mnnjax._graph.rounding import RoundingNode
from mnnjax._graph.views import hidden_transpose
from mnnjax._jaxpr.function import Function, Node, Operand, Substitute, Value, reads, without_dead_code
from mnnjax._ops import policy
from mnnjax._ops.convolution.in_bytes import Bytes


def _keeps_items(axes: Axes | None) -> bool:
    """Whether a rearrangement leaves the first axis first, so that `Bytes` can follow each item's NaNs."""
    if axes is None:
        return False
    if not axes.shuffle:
        return True
    first = axes.factors([0])
    return first == sorted(axes.factors())[: len(first)]


def _held(value: Value) -> Value:
    """Makes the value that stands for another's `Bytes`."""
    return Value(value.aval.update(dtype=jnp.dtype(jnp.uint8), weak_type=False))


def _pools_within_items(node: Node) -> bool:
    params = node.eqn.params
    is_padded = any(params["padding"][0])
    return params["window_dimensions"][0] == params["window_strides"][0] == 1 and not is_padded


def _summing(node: Node, source: Value) -> Node:
    """Makes the node that takes an average pooling's sums from bytes. They lie on no grid."""

    def pool(x: Bytes) -> list[jax.Array]:
        sums = x.moved(x.codes, len(x.codes)).with_nans(sum_pool(node.eqn, x.codes, x.grid))
        return [sums.astype(node.outputs[0].aval.dtype)]

    return Substitute([source], node.outputs, function=pool, label="average pooling of bytes")


def _moving(node: Node, source: Value) -> Node | None:
    """Makes the node that does to bytes what `node` does to floats, unless that mixes the items."""
    params, result = node.eqn.params, _held(node.outputs[0])
    if is_max_pooling(node):
        if not _pools_within_items(node):
            return None

        def pool(x: Bytes) -> list[Bytes]:
            return [x.moved(max_pool(node.eqn, x.codes), len(x.codes))]

        return Substitute([source], [result], function=pool, label="max pooling of bytes")
    order = params["permutation"] if node.name == "transpose" else hidden_transpose(node.eqn)
    axes = Axes.of(source.aval.shape).transpose(order or range(source.aval.ndim))

    def move(x: Bytes) -> list[Bytes]:
        x = x.moved(axes.apply(x.codes), axes.unmixed_items)
        return [x.moved(x.codes.reshape(result.aval.shape))]

    return Substitute([source], [result], function=move) if _keeps_items(axes) else None


class _ByteRewriter:
    """Rewrites a body's nodes in order, and remembers which values lie on a grid or are held as bytes."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.grids: dict[Operand, Operand] = {}  # the grid that a value lies on
        self.unrounded: dict[Operand, Operand] = {}  # what a rounding node made a value from
        self.held: dict[Operand, Value] = {}  # the value's bytes

    def _takes_bytes(self, call: Call) -> bool:
        use = call.use
        if use.x not in self.grids or use.view.is_array or use.kind == "lookup":
            return False
        if max(use.options.get("input_dilation", [1])) > 1:
            return False
        is_sharded = any(any(value.aval.sharding.spec) for value in [*reads([use.x]), call.output])
        resource, sizes = self.context.resources[use.view.weight], (*use.x_shape, *use.y_axes.shape)
        return not is_sharded and policy.takes_bytes(self.context.target, resource, sizes)

    def _step(self, step: EpilogueStep) -> EpilogueStep:
        if isinstance(step, Arithmetic) and step.is_residual and step.operand in self.held:
            is_whole_shape = step.operand.aval.shape == step.axes.shape
            if is_whole_shape and _keeps_items(step.axes):
                return dataclasses.replace(step, operand=self.held[step.operand])
        return step

    def _in_bytes(self, call: Call) -> list[Node]:
        use, output = call.use, call.output
        is_linked = use.x in self.held and _keeps_items(use.x_axes)
        x = self.held[use.x] if is_linked else self.unrounded.get(use.x, use.x)
        writes_bytes = output in self.grids and _keeps_items(call.axes)
        result = _held(output) if writes_bytes else output
        # The derivative comes from the graph without this pass, so the absorbed equations can go.
        new = Call(
            call.node,
            dataclasses.replace(use, x=x),
            call.axes,
            tuple(map(self._step, call.steps)),
            absorbed=(Node(None, [], [result]),),
            input_grid=self.grids[use.x],
        )
        return [FusedNode.of((new,)), *(self._decoding(result, output) if writes_bytes else ())]

    def _decoding(self, held: Value, value: Value) -> list[Node]:
        self.held[value] = held
        return [Substitute([held], [value], function=lambda x: [x.floats(value.aval.dtype)])]

    def rewritten(self, node: Node) -> list[Node]:
        if isinstance(node, RoundingNode):
            self.unrounded[node.outputs[0]], self.grids[node.outputs[0]] = node.inputs[0], node.grid
        elif isinstance(node, FusedNode):
            (call,) = node.calls
            if call.steps and isinstance(last := call.steps[-1], Rounding):
                self.grids[call.output] = last.grid
            if self._takes_bytes(call):
                return self._in_bytes(call)
        elif keeps_grid(node) and (source := node.inputs[0]) in self.grids:
            self.grids[node.outputs[0]] = self.grids[source]
            if source in self.held and (moving := _moving(node, self.held[source])):
                return [moving, *self._decoding(moving.outputs[0], node.outputs[0])]
        elif is_small_sum_pooling(node) and node.inputs[0] in self.held and _pools_within_items(node):
            return [_summing(node, self.held[node.inputs[0]])]
        return [node]


def hold_bytes(graph: Function, context: Context) -> Function:
    rewriter = _ByteRewriter(context)
    nodes = [new for node in graph.nodes for new in rewriter.rewritten(node)]
    return without_dead_code(graph.with_nodes(nodes)) if rewriter.grids else graph


def holds_bytes(graph: Function) -> bool:
    nodes = (node for body in graph.walk() for node in body.nodes)
    return any(isinstance(node, FusedNode) and node.calls[0].input_grid for node in nodes)
