"""What a pass is, and the one driver that applies passes to a graph and to every body inside it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from mnnjax._graph.neighbours import Neighbours
from mnnjax._jaxpr.function import Function, Node, Value, without_dead_code
from mnnjax._ops.convolution.call import RunOptions
from mnnjax._ops.resource import Resource
from mnnjax._ops.target import Target


@dataclasses.dataclass(frozen=True)
class Context:
    """All that a pass may know beside the graph."""

    resources: Mapping[Value, Resource]  # Their leaves may be tracers.
    options: RunOptions
    target: Target


Pass = Callable[[Function, Context], Function]
Pattern = Callable[[Neighbours, Node, Context], Node | None]


def rewrite(graph: Function, steps: Sequence[Callable[[Function], Function]]) -> Function:
    """Takes the bodies through all the steps, the innermost first, and then the graph itself."""

    def with_bodies_rewritten(node: Node) -> Node:
        if not node.bodies:
            return node
        return dataclasses.replace(node, bodies=tuple(rewrite(body, steps) for body in node.bodies))

    graph = graph.with_nodes(map(with_bodies_rewritten, graph.nodes))
    for step in steps:
        graph = step(graph)
    return graph


def matching(pattern: Pattern) -> Pass:
    """Makes a pass that shows the pattern each node in turn.

    The pattern looks back from that node, and may return another with the same outputs to take its place.
    The nodes before it are then dropped if nothing else reads them, so a match is right whoever else does.
    """

    def run(graph: Function, context: Context) -> Function:
        neighbours, replacements = Neighbours(graph), {}
        for node in graph.nodes:
            if replacement := pattern(neighbours, node, context):
                neighbours.replace(node, replacement)
                replacements[node] = replacement
        if not replacements:
            return graph
        return without_dead_code(graph.with_nodes(replacements.get(node, node) for node in graph.nodes))

    return run
