"""Cuts an unrolled program into stages, each of which ends at the input of the next layers to fit."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from mnnjax._compress.jobs import Index, Job
from mnnjax._graph.chains import Arithmetic, Call
from mnnjax._graph.fusion import plan_calls
from mnnjax._graph.graph import Body, Node, Operand, Value, View, reads
from mnnjax._graph.interpreter import Interpreter
from mnnjax._graph.uses import Use
from mnnjax._ops.epilogue import Add

Place = tuple[str, Index]  # a weight's path, and an index into its leading axes
Compiled = dict[Hashable, Callable[..., Any]]


def _is_settled(view: View) -> bool:
    return not view.computed_indices


def _place(view: View) -> Place:
    return view.path, tuple(index for index in view.layer if isinstance(index, int))


def _is_product(use: Use | None, jobs: Mapping[str, Job]) -> bool:
    """Whether it multiplies by a job's weight as that is packed."""
    if use is None or use.kind == "lookup":
        return False
    return use.view.path in jobs and use.fits(jobs[use.view.path].spec)


class Roles(NamedTuple):
    """Paths of weights, by what some bodies do with them."""

    sequenced: set[str]  # each of whose layers has one product, which a stage can stop before
    shared: set[str]  # that are also read in another way, such as a tied table


def find_roles(bodies: Iterable[Body], jobs: Mapping[str, Job]) -> Roles:
    multiplied, scattered, shared = set(), set(), set()
    for body in bodies:
        places: collections.Counter[Place] = collections.Counter()
        values = (value for node in body.nodes for value in reads(node.inputs))
        can_stop = not any(isinstance(value.aval, jax.ref.AbstractRef) for value in values)
        for inner, node in ((each, node) for each in body.walk() for node in each.nodes):
            others = [each for at, each in enumerate(node.inputs) if at not in node.entering]
            if node.use and _is_product(node.use, jobs):
                others.remove(view := node.use.view)
                places[_place(view)] += 1
                if not (can_stop and inner is body and _is_settled(view) and isinstance(node.use.x, Value)):
                    scattered.add(view.path)
            shared |= {view.path for view in others if isinstance(view, View)}
        shared |= {view.path for inner in body.walk() for view in inner.outputs if isinstance(view, View)}
        scattered |= {path for (path, _), count in places.items() if count > 1}
        multiplied |= {path for path, _ in places}
    return Roles(multiplied - scattered, shared)


def input_form(use: Use) -> Hashable:
    """Equal for products that make the same rows of an input."""
    assert use.x_axes is not None
    window = use.spec.kernel, use.spec.groups, tuple(use.options.items())
    return use.x_axes.shuffle, use.x_shape, use.dtype, window


def _run(body: Body, arguments: list[Any]) -> list[Any]:
    return Interpreter().run(body, {}, arguments)


@dataclasses.dataclass(eq=False)
class Stage:
    """Some nodes, and the products that can be fitted once they have run."""

    nodes: list[Node]
    uses: list[Use]  # which share an input
    residual: Arithmetic | None = None  # is added to the only use's result
    live: set[Value] = dataclasses.field(default_factory=set)  # what is read after the nodes

    @property
    def places(self) -> tuple[Place, ...]:
        return tuple(_place(use.view) for use in self.uses)

    @property
    def measured(self) -> list[Operand]:
        return [use.x for use in self.uses[:1]] + ([self.residual.operand] if self.residual else [])


class Piece:
    """The nodes of a stage as a jitted function, which stages with the same equations share.

    Attributes:
        sources: Its arguments: values of the graph, constants among them, and layers of weights.
        results: The values that it computes for later.
    """

    def __init__(self, stage: Stage, compiled: Compiled) -> None:
        layers: dict[Place, Value] = {}

        def picked(operand: Operand) -> Operand:
            """A view of one layer gets a weight of its own, so that the rest of its stack stays put."""
            if isinstance(operand, Value) or not _is_settled(operand):
                return operand
            weight = layers.setdefault(_place(operand), Value(operand.weight.aval))
            return dataclasses.replace(operand, weight=weight, layer=())

        nodes = [
            node if node.bodies else dataclasses.replace(node, inputs=list(map(picked, node.inputs)))
            for node in stage.nodes
        ]
        operands = [each for node in nodes for each in node.inputs]
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        inputs = list(dict.fromkeys(value for value in reads(operands) if value not in made))
        places: dict[Value, Place] = {
            view.weight: (view.path, ()) for view in operands if isinstance(view, View)
        } | {weight: place for place, weight in layers.items()}
        self.sources = [places.get(value, value) for value in inputs]
        self.results = [value for value in made if value in stage.live]

        numbers = {value: number for number, value in enumerate([*inputs, *made])}

        def form(operand: Operand) -> Hashable:
            if isinstance(operand, Value):
                return numbers[operand]
            layer = tuple(form(index) if isinstance(index, Value) else (index,) for index in operand.layer)
            casts = tuple((cast.primitive, *cast.params.items()) for cast in operand.casts)
            return numbers[operand.weight], operand.axes, layer, casts

        equations = tuple(
            (node.eqn.primitive, *node.eqn.params.items(), node.bodies, *map(form, node.inputs))
            for node in nodes
        )
        body = Body(list(inputs), nodes, list(self.results))
        key = equations, tuple(map(form, self.results))
        self.function = compiled.setdefault(key, jax.jit(functools.partial(_run, body)))


def _residual(call: Call) -> Arithmetic | None:
    """The array that is added to a product, with at most a bias before it."""
    for step in call.steps:
        if not isinstance(step, Arithmetic) or step.kind is not Add:
            break
        if step.is_whole:
            return step
    return None


def plan_stages(
    body: Body, jobs: Mapping[str, Job], arguments: Collection[Value], outputs: Collection[Operand]
) -> list[Stage]:
    """A stage for each input of these jobs' products, and a last one for `outputs`. No node runs twice."""
    by_input: dict[Hashable, list[Node]] = collections.defaultdict(list)
    for node in body.nodes:
        if node.use and _is_product(node.use, jobs):
            by_input[node.use.x, input_form(node.use)].append(node)
    unfitted = {node for group in by_input.values() for node in group}
    calls = plan_calls(body, lambda use: _is_product(use, jobs), lambda use: None)
    residuals = {call.node: _residual(call) for group in calls for call in group}
    positions = {node: position for position, node in enumerate(body.nodes)}
    makers = {value: node for node in body.nodes for value in node.outputs}  # of the values yet to come

    def needed(operands: Collection[Operand]) -> list[Node]:
        found, pending = set(), reads(list(operands))
        while pending:
            if (node := makers.get(pending.pop())) and node not in found:
                found.add(node)
                pending += reads(node.inputs)
        return sorted(found, key=positions.__getitem__)

    stages = []
    for group in by_input.values():
        residual = residuals[group[0]] if len(group) == 1 else None
        if residual and not unfitted.isdisjoint(needed([residual.operand])):
            residual = None
        stage = Stage([], [node.use for node in group if node.use], residual)
        stage.nodes = needed(stage.measured)
        stages.append(stage)
        unfitted.difference_update(group)
        for value in (value for node in stage.nodes for value in node.outputs):
            del makers[value]
    stages.append(Stage(needed(outputs), []))
    live, varying = set(reads(list(outputs))), {*arguments}.union(*(node.outputs for node in body.nodes))
    for stage in reversed(stages):
        stage.live = live = live | set(reads(stage.measured))
        live = live.union(*(reads(node.inputs) for node in stage.nodes))
        live = live.difference(*(node.outputs for node in stage.nodes)) & varying
    return stages
