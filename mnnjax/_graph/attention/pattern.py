"""Matches attention from its second product, and makes the node that runs the op in its place."""

import functools

import jax

from mnnjax._graph.attention.operands import plan_operands
from mnnjax._graph.attention.scores import Steps, free_dims, one_axis, placed, read_scores
from mnnjax._graph.attention.softmax import before_softmax
from mnnjax._graph.attention.walk import FEATURES, VALUE_FEATURES, Labelled, Walk, values_of
from mnnjax._graph.axes import Axes
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.rewriting import Context
from mnnjax._graph.views import clamped, picked_dim, rearranged
from mnnjax._jaxpr.function import Node, Substitute, Value
from mnnjax._jaxpr.primitives import Kind, bind, names_of, rounds_operands
from mnnjax._ops import policy
from mnnjax._ops.attention.gpu import suits_tensor_cores
from mnnjax._ops.attention.op import attend
from mnnjax._ops.op import FLOAT_TYPES


def _rearranges(node: Node | None) -> bool:
    return node is not None and node.kind is Kind.REARRANGE


def _is_private(walk: Walk, first: Node, last: Node) -> bool:
    """Whether nothing else reads the scores. If something does, XLA computes them anyway."""
    pending, seen = [first], {first, last}
    while pending:
        readers = set(walk.graph.readers[pending.pop().outputs[0]]) - seen
        if not readers <= walk.visited:
            return False
        pending += filter(None, readers)
        seen.update(filter(None, readers))
    return True


def _as_operand(walk: Walk, array: Labelled, dtype: str, *axes: int) -> Labelled | None:
    """Returns the array from before any widening to float32, if it then has this type and these axes."""
    if array.dtype == "float32" != dtype:
        array = walk.before(array, "convert_element_type")
    return array if array.dtype == dtype and all(map(array.has, axes)) else None


def _stacks(walk: Walk, key: Labelled, value: Labelled) -> tuple[Labelled, Labelled, Value | int | None]:
    """Returns the stacks and the index, if the key and the value are one layer of two stacks."""
    stacks, picks = [], set()
    for array in (key, value):
        node = walk.maker(array.value, "dynamic_slice", "slice")
        if node and picked_dim(node.eqn.invars[0].aval.shape, array.value.aval.shape) == 0:
            stack, *starts = values_of(node)
            stacks.append(Labelled(stack, array.axes))
            picks.add((stack.aval.shape[0], starts[0] if starts else node.eqn.params["start_indices"][0]))
    if len(stacks) != 2 or len(picks) != 1:
        return key, value, None
    return stacks[0], stacks[1], picks.pop()[1]


def _replacement(walk: Walk, product: Node, side: int, moves: list[Node], context: Context) -> Node | None:
    """Matches with the weights as the operand `side` of the second product, which `moves` follow."""
    (summed, batch), other = product.eqn.params["dimension_numbers"], 1 - side
    weights, values = values_of(product)[side], values_of(product)[other]
    weight_axes, free, dtype = Axes.of(weights.aval.shape), free_dims(product, other), weights.aval.dtype.name
    features = one_axis(VALUE_FEATURES, [values.aval.shape[dim] for dim in free])
    if features is None or not walk.admit(weight_axes):
        return None
    logits = before_softmax(walk, walk.source(weights, weight_axes))
    scores = read_scores(walk, logits, Steps()) if logits else None
    if not scores or not _is_private(walk, scores.product, product):
        return None

    shared = [weight_axes.dims[dim] for dim in batch[side]]
    value_axes = placed([*batch[other], *summed[other], *free], [*shared, walk.key_dim, *features])
    walk.admit(value_axes)
    query = _as_operand(walk, scores.query, dtype, FEATURES)
    key = _as_operand(walk, scores.key, dtype, walk.keys, FEATURES)
    value = _as_operand(walk, walk.source(values, value_axes), dtype, walk.keys, VALUE_FEATURES)
    if not (query and key and value):
        return None
    key, value, layer = _stacks(walk, key, value)

    rows, last = [weight_axes.dims[dim] for dim in free_dims(product, side)], (moves or [product])[-1]
    axes = Axes((*shared, *(features + rows if side else rows + features)))
    while moves and (moved := rearranged(moves[0].eqn, axes)) and walk.admit(moved):
        moves, axes = moves[1:], moved
    sources, make_operands = plan_operands(walk, query, key, value, scores.steps, weight_axes)
    sizes = {letter: size for source in sources for letter, size in walk.sizes(source.axes).items()}
    layouts = {"key": walk.layout(key.axes), "value": walk.layout(value.axes), "result": walk.layout(axes)}
    if not set(layouts["result"]) <= set(sizes):
        return None  # The result is a broadcast.
    if not policy.takes_attention(context.target, suits_tensor_cores(layouts, sizes, context.target.device)):
        return None
    inputs = [source.value for source in sources] + ([layer] if isinstance(layer, Value) else [])

    def run(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(inputs, arrays, strict=True))
        picked = given[layer] if isinstance(layer, Value) else layer
        index = None if picked is None else clamped(picked, len(given[key.value]))
        operands, masking, backend = make_operands(given), scores.steps.masking, context.options.backend
        y = attend(operands, layouts["result"], sizes, masking=masking, layer=index, backend=backend)
        return [functools.reduce(lambda y, move: bind(move.eqn, [y])[0], moves, y.reshape(axes.shape))]

    return Substitute(inputs, last.outputs, function=run, label="attention")


def find_attention(graph: Neighbours, node: Node, context: Context) -> Node | None:
    """Matches at the last of the moves that follow the second product, so that the kernels do those too."""
    if context.options.backend == "reference" or (node.name != "dot_general" and not _rearranges(node)):
        return None
    if _rearranges(graph.only_reader(node.outputs[0])):
        return None
    moves: list[Node] = []
    while _rearranges(node):
        maker = graph.made_by(node.inputs[0], "dot_general", *names_of(Kind.REARRANGE))
        if maker is None or graph.only_reader(maker.outputs[0]) is not node:
            return None
        moves, node = [node, *moves], maker
    avals = [value.aval for value in (*values_of(node), *node.outputs)]
    if len(avals) < 3 or avals[0].dtype.name not in FLOAT_TYPES or len({aval.dtype for aval in avals}) > 1:
        return None
    if rounds_operands(node.eqn) or not all(isinstance(aval.size, int) and aval.size for aval in avals):
        return None
    for side, summed in enumerate(node.eqn.params["dimension_numbers"][0]):
        key_count = avals[side].shape[summed[0]] if len(summed) == 1 else 0
        walk = Walk(graph, summed[0], key_count) if key_count > 1 else None
        if walk and (found := _replacement(walk, node, side, moves, context)):
            return found
    return None
