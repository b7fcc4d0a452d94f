"""Lays a function's layers out in one line, so that it can be stopped before each."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._graph.graph import Body, Node, Value, View, reads
from mnnjax._graph.interpreter import Env, Interpreter, layer_indices, read_arguments
from mnnjax._graph.program import Program
from mnnjax._graph.uses import Use
from mnnjax._jaxpr.jaxprs import WRAPPERS, scan_counts
from mnnjax._params.weights import Weights, is_matrix


def _products(nodes: Sequence[Node], times: float = 1) -> Iterator[tuple[Use, float]]:
    """Each product, and how often it runs. That is infinite where the data or the mesh decides."""
    for node in nodes:
        if node.use and node.use.kind != "lookup":
            yield node.use, times
        repeats = node.eqn.params["length"] if node.name == "scan" else math.inf
        for body in node.bodies:
            yield from _products(body.nodes, times if node.name in WRAPPERS else times * repeats)


def _is_opened(node: Node, paths: set[str]) -> bool:
    can_open = bool(node.bodies) and node.name in ("scan", *WRAPPERS)
    return can_open and any(use.view.path in paths and 0 < n < math.inf for use, n in _products([node]))


class _Unroller(Interpreter):
    """Inlines the scans and wrappers around the products of some weights."""

    def __init__(self, paths: set[str]) -> None:
        self._paths = paths

    def run_node(self, node: Node, env: Env) -> None:
        if not _is_opened(node, self._paths):
            return super().run_node(node, env)
        arguments = read_arguments(node, env)
        is_scan = node.name == "scan"
        results = self._scan(node, env, arguments) if is_scan else self.run(node.bodies[0], env, arguments)
        env.update(zip(node.outputs, results, strict=True))

    def _scan(self, node: Node, env: Env, arguments: list[Any]) -> list[Any]:
        (body,), (constants, carries) = node.bodies, scan_counts(node.eqn)
        fixed, carry = arguments[:constants], arguments[constants : constants + carries]
        rows: list[Any] = [None] * node.eqn.params["length"]
        assert body.step is not None
        for index in np.arange(len(rows), dtype=np.int32)[:: -1 if node.eqn.params["reverse"] else 1]:
            # A dynamic slice is the same equation in every step, and so is compiled once.
            slices = [
                None if each is None else jax.lax.dynamic_index_in_dim(each, index, keepdims=False)
                for each in arguments[constants + carries :]
            ]
            results = self.run(body, env | {body.step: index}, fixed + carry + slices)
            carry, rows[index] = results[:carries], results[carries:]
        return carry + [jnp.stack(column) for column in zip(*rows, strict=True)]


def _settle_layers(body: Body) -> None:
    """Puts numbers in place of the layer indices that no argument affects."""
    counting: list[Node] = []
    known: set[Value] = set()

    def is_known(values: list[Value]) -> bool:
        return all(value in known or value.constant is not None for value in values)

    for node in body.nodes:
        if not node.eqn.effects and is_known(reads(node.inputs)):
            counting.append(node)
            known.update(node.outputs)
    views = {
        view: None
        for node in body.nodes
        if not node.bodies
        for view in node.inputs
        if isinstance(view, View) and view.computed_indices and is_known(view.computed_indices)
    }
    if not views:
        return

    def indices() -> list[list[Any]]:
        env: Env = {}
        Interpreter().run_nodes(Body([], counting, []), env)
        return [layer_indices(view, env) for view in views]

    settled: dict[Any, View] = {
        view: dataclasses.replace(view, layer=tuple(map(int, layer)))
        for view, layer in zip(views, jax.jit(indices)(), strict=True)
    }
    for node in body.nodes:
        if not node.bodies:
            node.inputs = [settled.get(each, each) for each in node.inputs]
        if node.use and node.use.view in settled:
            node.use = dataclasses.replace(node.use, view=settled[node.use.view])


def unrolled(
    apply: Callable[..., Any], weights: Weights, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Program:
    """The program, without the loops over layers. One that only reuses weights, as over time, stays."""
    program = Program(apply, weights, args, kwargs, is_matrix)
    passes: dict[str, float] = collections.defaultdict(float)  # through all layers of the weight
    for use, times in _products(program.body.nodes):
        passes[use.view.path] += times / math.prod(use.view.stack_shape)
    paths = {path for path, count in passes.items() if count < 2}

    def inlined(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        return Program(apply, Weights.of("compress", params), args, kwargs, is_matrix).run(_Unroller(paths))

    if any(_is_opened(node, paths) for node in program.body.nodes):
        program = Program(inlined, weights, args, kwargs, is_matrix)
    _settle_layers(program.body)
    return program
