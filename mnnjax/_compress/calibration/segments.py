"""Cuts an unrolled program into segments, each of which ends at the input of the next layers to fit."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from mnnjax._compress.packer import Index, Packer
from mnnjax._compress.solvers.device import exact_jit
from mnnjax._graph.attention import find_attention
from mnnjax._graph.calls import Arithmetic, Call
from mnnjax._graph.passes.fuse import longest_calls
from mnnjax._graph.rewriting import Context, matching
from mnnjax._graph.uses import Use, UseNode
from mnnjax._graph.views import View
from mnnjax._jaxpr.evaluation import evaluate
from mnnjax._jaxpr.function import Function, Node, Operand, Value, ancestors, free_values, reads
from mnnjax._ops.convolution.call import RunOptions
from mnnjax._ops.epilogue import Add
from mnnjax._ops.target import current_target

LayerKey = tuple[str, Index]  # a weight's path, and an index into its leading axes
JitCache = dict[Hashable, Callable[..., Any]]

_MANY_SCORES = 1 << 20  # With fewer, building the attention kernel would take longer than it saves.


def layer_key_of(view: View) -> LayerKey:
    return view.path, tuple(index for index in view.layer if isinstance(index, int))


def is_product(use: Use, packers: Mapping[str, Packer]) -> bool:
    """Whether it multiplies by a packer's weight as that is packed."""
    return use.kind != "lookup" and use.view.path in packers and use.fits(packers[use.view.path].spec)


class Eligibility(NamedTuple):
    """The paths of the weights that can be fitted in sequence, and of those that must not be corrected."""

    sequenced: set[str]  # each of whose layers has one product, which a segment can stop before
    shared: set[str]  # that are also read in another way, such as a tied table


def find_eligibility(bodies: Iterable[Function], packers: Mapping[str, Packer]) -> Eligibility:
    multiplied, scattered, shared = set(), set(), set()
    for body in bodies:
        layer_keys: collections.Counter[LayerKey] = collections.Counter()
        values = (value for node in body.nodes for value in reads(node.inputs))
        can_stop = not any(isinstance(value.aval, jax.ref.AbstractRef) for value in values)
        for inner, node in ((nested, node) for nested in body.walk() for node in nested.nodes):
            others = [operand for at, operand in enumerate(node.inputs) if at not in node.entering]
            if isinstance(node, UseNode) and is_product(node.use, packers):
                others.remove(view := node.use.view)
                layer_keys[layer_key_of(view)] += 1
                if (
                    not (can_stop and inner is body and isinstance(node.use.x, Value))
                    or view.computed_indices
                ):
                    scattered.add(view.path)
            shared |= {view.path for view in others if isinstance(view, View)}
        shared |= {view.path for inner in body.walk() for view in inner.outputs if isinstance(view, View)}
        scattered |= {path for (path, _), count in layer_keys.items() if count > 1}
        multiplied |= {path for path, _ in layer_keys}
    return Eligibility(multiplied - scattered, shared)


def input_form(use: Use) -> Hashable:
    """Returns a key that is equal for products that make the same rows of an input."""
    assert use.x_axes is not None
    window = use.spec.kernel, use.spec.groups, tuple(use.options.items())
    return use.x_axes.shuffle, use.x_shape, use.dtype, window


@dataclasses.dataclass(eq=False)
class Segment:
    """Some nodes, and the products that can be fitted once they have run."""

    nodes: list[Node]
    uses: list[Use]  # which share an input
    residual: Arithmetic | None = None  # is added to the only use's result
    live: set[Value] = dataclasses.field(default_factory=set)  # what is read after the nodes

    @property
    def layer_keys(self) -> tuple[LayerKey, ...]:
        return tuple(layer_key_of(use.view) for use in self.uses)

    @property
    def measured(self) -> list[Operand]:
        return [use.x for use in self.uses[:1]] + ([self.residual.operand] if self.residual else [])


def _run(body: Function, arguments: list[Any]) -> list[Any]:
    """Runs a segment. On a CPU, our kernels take long attention, at several times the speed of XLA."""
    sizes = (getattr(value.aval, "size", 0) for node in body.nodes for value in node.outputs)
    if jax.default_backend() == "cpu" and max(sizes, default=0) >= _MANY_SCORES:
        body = matching(find_attention)(body, Context({}, RunOptions("auto"), current_target()))
    return evaluate(body, *arguments)


class CompiledSegment:
    """The nodes of a segment as a jitted function, which segments with the same equations share.

    Attributes:
        sources: Its arguments: values of the graph, constants among them, and layers of weights.
        results: The values that it computes for later.
    """

    def __init__(self, segment: Segment, cache: JitCache) -> None:
        layers: dict[LayerKey, Value] = {}

        def picked(operand: Operand) -> Operand:
            """A view of one layer gets a weight of its own, so that the rest of its stack stays put."""
            if not isinstance(operand, View) or operand.computed_indices:
                return operand
            weight = layers.setdefault(layer_key_of(operand), Value(operand.weight.aval))
            return dataclasses.replace(operand, weight=weight, layer=())

        nodes = [
            node if node.bodies else dataclasses.replace(node, inputs=list(map(picked, node.inputs)))
            for node in segment.nodes
        ]
        operands = [operand for node in nodes for operand in node.inputs]
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        inputs = free_values(nodes)
        layer_keys: dict[Value, LayerKey] = {
            view.weight: (view.path, ()) for view in operands if isinstance(view, View)
        } | {weight: layer_key for layer_key, weight in layers.items()}
        self.sources = [layer_keys.get(value, value) for value in inputs]
        self.results = [value for value in made if value in segment.live]

        numbers: dict[Operand, int] = {value: number for number, value in enumerate([*inputs, *made])}

        def form(operand: Operand) -> Hashable:
            if not isinstance(operand, View):
                return numbers[operand]
            layer = tuple(form(index) if isinstance(index, Value) else (index,) for index in operand.layer)
            casts = tuple((cast.primitive, *cast.params.items()) for cast in operand.casts)
            return numbers[operand.weight], operand.axes, layer, casts

        equations = tuple(
            (node.eqn.primitive, *node.eqn.params.items(), node.bodies, *map(form, node.inputs))
            for node in nodes
        )
        body = Function(list(inputs), nodes, list(self.results))
        key = equations, tuple(map(form, self.results))
        self.function = cache.setdefault(key, exact_jit(functools.partial(_run, body)))


def _residual(call: Call) -> Arithmetic | None:
    """Returns the array that is added to a product, with at most a bias before it."""
    for step in call.steps:
        if not isinstance(step, Arithmetic) or step.kind is not Add:
            break
        if step.is_whole:
            return step
    return None


def plan_segments(
    body: Function, packers: Mapping[str, Packer], arguments: Collection[Value]
) -> list[Segment]:
    """Returns a segment for each input of the packers' products, and a last one for the outputs.

    A node is in the first segment that needs it, so none runs twice.
    """
    by_input: dict[Hashable, list[UseNode]] = collections.defaultdict(list)
    for node in body.nodes:
        if isinstance(node, UseNode) and is_product(node.use, packers):
            by_input[node.use.x, input_form(node.use)].append(node)
    unfitted = {node for group in by_input.values() for node in group}
    calls = longest_calls(body, lambda use: is_product(use, packers))
    residuals = {call.node: _residual(call) for call in calls}
    segments, pending = [], body.nodes
    for group in by_input.values():
        residual = residuals[group[0]] if len(group) == 1 else None
        if residual and not unfitted.isdisjoint(ancestors(pending, [residual.operand])):
            residual = None
        segment = Segment([], [node.use for node in group], residual)
        segment.nodes = ancestors(pending, segment.measured)
        segments.append(segment)
        unfitted.difference_update(group)
        done = set(segment.nodes)
        pending = [node for node in pending if node not in done]
    segments.append(Segment(ancestors(pending, body.outputs), []))
    live, varying = set(reads(body.outputs)), {*arguments}.union(*(node.outputs for node in body.nodes))
    for segment in reversed(segments):
        segment.live = live = live | set(reads(segment.measured))
        live = live.union(*(reads(node.inputs) for node in segment.nodes))
        live = live.difference(*(node.outputs for node in segment.nodes)) & varying
    return segments
