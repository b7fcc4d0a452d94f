"""Lays a function's layers out in one line, so that it can be stopped before each."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from mnnjax._graph.program import Program, float_program
from mnnjax._graph.uses import Use, UseNode
from mnnjax._jaxpr.function import Env, Node
from mnnjax._jaxpr.primitives import Kind
from mnnjax._jaxpr.unroller import Unroller
from mnnjax._params.weights import Weights


def _products(nodes: Sequence[Node], times: float = 1) -> Iterator[tuple[Use, float]]:
    """Yields each product, and how often it runs. That is infinite where the data or the mesh decides."""
    for node in nodes:
        if isinstance(node, UseNode) and node.use.kind != "lookup":
            yield node.use, times
        repeats = 1 if node.kind is Kind.WRAPPER else node.eqn.params.get("length", math.inf)
        for body in node.bodies:
            yield from _products(body.nodes, times * repeats)


@dataclasses.dataclass
class _LayerUnroller(Unroller):
    """Inlines the scans and wrappers around the products of the weights at `paths`."""

    paths: set[str]

    def opens(self, node: Node) -> bool:
        products = _products([node]) if node.bodies else ()
        return any(use.view.path in self.paths and 0 < times < math.inf for use, times in products)

    def run_node(self, node: Node, env: Env) -> Sequence[Any]:
        if not self.opens(node):
            return super().run_node(node, env)
        if node.kind is Kind.WRAPPER:
            return self.run(node.bodies[0], env, self.arguments(node, env))
        # A dynamic slice is the same equation in every step, and so is compiled once.
        return self.unroll(node, env, functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False))


def unrolled(
    apply: Callable[..., Any], weights: Weights, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Program:
    """Builds the program with its loops over layers unrolled. A loop that reuses its weights stays."""
    program = float_program(apply, weights, args, kwargs)
    passes: dict[str, float] = collections.defaultdict(float)  # This counts runs through a whole stack.
    for use, times in _products(program.graph.nodes):
        passes[use.view.path] += times / math.prod(use.view.stack_shape)
    unroller = _LayerUnroller({path for path, count in passes.items() if count < 2})

    def inlined(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        return float_program(apply, Weights.of("compress", params), args, kwargs).run(unroller)

    has_computed_layer = any(use.view.computed_indices for use, _ in _products(program.graph.nodes))
    if has_computed_layer or any(map(unroller.opens, program.graph.nodes)):
        return float_program(inlined, weights, args, kwargs)
    return program
