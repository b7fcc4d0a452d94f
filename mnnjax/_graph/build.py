"""Turns a jaxpr into a graph, following the weights into every inner function."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mnnjax._graph.expansions import expand
from mnnjax._graph.graph import Body, Node, Operand, Value, View, reads
from mnnjax._graph.patterns import Neighbours, Pattern, apply_pattern
from mnnjax._graph.uses import Unmappable, match
from mnnjax._graph.views import follow, pick_layer
from mnnjax._jaxpr.jaxprs import (
    CALLS,
    WRAPPERS,
    Equation,
    Literal,
    is_plain_call,
    open_jaxpr,
    scan_counts,
)

_HAVE_BODIES = (*WRAPPERS, "cond", "scan", "shard_map", "while")

# Repeats of these are merged, so that layers which each cast one input, or each wrap one negative
# index, are seen to share it.
_REPEATABLE = ("convert_element_type", "reshape", "transpose", "lt", "add", "select_n")


def _views(operands: Sequence[Operand]) -> list[View | None]:
    return [each if isinstance(each, View) else None for each in operands]


class _Scope:
    """Collects the nodes of one body."""

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self.patterns = patterns
        self.nodes: list[Node] = []
        self._graph = Neighbours(Body([], [], []))  # which knows only the makers
        self._literals: dict[Any, Value] = {}
        self._results: dict[Any, list[Operand]] = {}

    def _literal(self, literal: Literal) -> Value:
        key = (literal.aval, np.asarray(literal.val).tobytes())
        return self._literals.setdefault(key, Value(literal.aval, literal.val))

    def inline(self, closed: Any, inputs: Sequence[Operand]) -> list[Operand]:
        jaxpr, constants = open_jaxpr(closed)
        known: dict[Any, Operand] = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= {var: Value(var.aval, each) for var, each in zip(jaxpr.constvars, constants, strict=True)}

        def read(atoms: Sequence[Any]) -> list[Operand]:
            return [self._literal(atom) if isinstance(atom, Literal) else known[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._add(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _add(self, eqn: Equation, inputs: list[Operand]) -> list[Operand]:
        name, has_view = eqn.primitive.name, any(isinstance(each, View) for each in inputs)
        if name in CALLS and (has_view or is_plain_call(eqn)):
            return self.inline(eqn.params[CALLS[name]], inputs)
        if has_view and isinstance(inputs[0], View) and len(eqn.outvars) == 1:
            view = follow(eqn, inputs[0], inputs[1:])
            if view is not None:
                return [view]
        if name == "unstack" and isinstance(stack := inputs[0], View):
            layers = [pick_layer(stack, eqn.params["axis"], index) for index in range(len(eqn.outvars))]
            if all(layers):
                return list(filter(None, layers))
        if expansion := expand(self._graph, eqn, inputs):
            return self.inline(*expansion)
        node = Node(eqn, inputs, [Value(var.aval) for var in eqn.outvars])
        results: list[Operand] = list(node.outputs)
        if has_view:
            _enter(node, self.patterns)
            if name == "remat2":
                results = _forward_views(node)
        elif name in _HAVE_BODIES and self.patterns:
            _enter(node, self.patterns)
            if not any(inner.is_rewritten for body in node.bodies for inner in body.walk()):
                node.bodies = ()
        elif name in _REPEATABLE:
            key = (name, *inputs, *eqn.params.items())
            if self._results.setdefault(key, results) is not results:
                return self._results[key]
        self.nodes.append(node)
        self._graph.maker.update(dict.fromkeys(node.outputs, node))
        return results


def _forward_views(node: Node) -> list[Operand]:
    """Keeps as views the weights that a call hands back, as a lifted module's does with its state."""
    (body,) = node.bodies
    outer = [each for each in node.inputs if isinstance(each, View)]
    return [inner if inner in outer else own for inner, own in zip(body.outputs, node.outputs, strict=True)]


def _enter(node: Node, patterns: Sequence[Pattern]) -> None:
    """Gives a node its bodies, its use, or the reason why it has neither."""
    params, views = node.eqn.params, _views(node.inputs)
    if node.name in WRAPPERS:
        node.bodies = (build(params[WRAPPERS[node.name]], views, patterns),)
    elif node.name == "cond":
        node.bodies = tuple(build(branch, views[1:], patterns) for branch in params["branches"])
    elif node.name == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        views[second:] = [None] * len(views[second:])
        test = build(params["cond_jaxpr"], views[:first] + views[second:], patterns)
        node.bodies = (test, build(params["body_jaxpr"], views[first:], patterns))
        node.refusal = "a loop changes it"
    elif node.name == "scan":
        (constants, carries), step = scan_counts(node.eqn), Value(jax.ShapeDtypeStruct((), np.int32))
        layers = [view and pick_layer(view, 0, step) for view in views[constants + carries :]]
        views[constants:] = [None] * carries + layers
        node.bodies = (build(params["jaxpr"], views, patterns),)
        node.bodies[0].step = step
        node.refusal = "a scan carries it, or its slices are not matrices of a leading axis"
    elif node.name == "shard_map":
        views = [None if any(spec) else view for view, spec in zip(views, params["in_specs"], strict=True)]
        node.bodies = (build(params["jaxpr"], views, patterns),)
        node.refusal = "a shard_map inside the function splits it"
    else:
        try:
            node.use = match(node.eqn, node.inputs)
        except Unmappable as reason:
            node.refusal = str(reason)
        return
    node.entering = frozenset(position for position, view in enumerate(views) if view)


def _drop_dead_outputs(node: Node, needed: set[Value]) -> None:
    """Spares unpacking the weights that an inner function returns and that nobody reads."""
    carries = scan_counts(node.eqn)[1] if node.name == "scan" else 0
    kept = [at for at, output in enumerate(node.outputs) if at < carries or output in needed]
    node.outputs = [node.outputs[at] for at in kept]
    for body in node.bodies:
        body.outputs = [body.outputs[at] for at in kept]
        body.nodes = _live(body.nodes, body.outputs)


def _live(nodes: list[Node], outputs: list[Operand]) -> list[Node]:
    needed, live = set(reads(outputs)), []
    for node in reversed(nodes):
        if node.eqn.effects or needed.intersection(node.outputs):
            if node.bodies and node.name in ("scan", "cond", "remat2"):
                _drop_dead_outputs(node, needed)
            needed.update(reads(node.inputs))
            live.append(node)
    return live[::-1]


def build(
    closed: Any, views: Sequence[View | None], patterns: Sequence[Pattern], kept: int | None = None
) -> Body:
    """The graph of a jaxpr's first `kept` outputs. Its inputs are these views, or values where None."""
    variables = open_jaxpr(closed)[0].invars
    inputs = [view or Value(var.aval) for view, var in zip(views, variables, strict=True)]
    scope = _Scope(patterns)
    outputs = scope.inline(closed, inputs)[:kept]
    plain = [each if isinstance(each, Value) else None for each in inputs]
    body = Body(plain, _live(scope.nodes, outputs), outputs)
    for pattern in patterns:
        apply_pattern(body, pattern)
        body.nodes = _live(body.nodes, outputs)
    return body
