"""Turns a jaxpr into a graph, following the weights as views into every inner function."""

from collections.abc import Sequence

from mnnjax._graph.expansions import expand
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.rounding import RoundingNode, is_rounding
from mnnjax._graph.views import View, follow, has_view, pick_layer
from mnnjax._jaxpr.building import Builder
from mnnjax._jaxpr.function import Function, Node, Operand, Value
from mnnjax._jaxpr.primitives import Equation, Kind, carried, kind_of, names_of

_WRAPS_NEGATIVE_INDEX = ("lt", "add", "select_n")
_REPEATABLE = (*names_of(Kind.CAST | Kind.REARRANGE), *_WRAPS_NEGATIVE_INDEX)


class GraphBuilder(Builder):
    """Keeps weights as views, and restates the equations that would hide a product from the ops."""

    def __init__(self) -> None:
        super().__init__()
        self._neighbours = Neighbours(Function([], [], []))  # It knows only the makers.

    def inlines(self, eqn: Equation, inputs: Sequence[Operand]) -> bool:
        is_call_on_view = kind_of(eqn.primitive.name) is Kind.CALL and has_view(inputs)
        return is_call_on_view or super().inlines(eqn, inputs)

    def merges(self, node: Node) -> bool:
        """Layers that each cast one input, or each wrap one negative index, must be seen to share it."""
        return node.name in _REPEATABLE and not has_view(node.inputs)

    def entering(self, node: Node, step: Value) -> dict[int, Operand]:
        """A view enters unless a loop carries it or a mesh splits it. A scan's slice is a layer of it."""
        carries, found = carried(node.eqn), {}
        for position, view in enumerate(node.inputs):
            if not isinstance(view, View) or position in carries:
                continue
            if node.kind is Kind.SHARD_MAP and any(node.eqn.params["in_specs"][position]):
                continue
            found[position] = view if position < carries.start else pick_layer(view, 0, step)
        return {position: view for position, view in found.items() if view}

    def add(self, eqn: Equation, inputs: list[Operand]) -> list[Operand]:
        if inputs and isinstance(inputs[0], View) and (views := _views_after(eqn, inputs[0], inputs[1:])):
            return views
        if is_rounding(eqn):
            self.nodes.append(RoundingNode(eqn, inputs, [Value(eqn.outvars[0].aval)]))
            return list(self.nodes[-1].outputs)
        if expansion := expand(self._neighbours, eqn, inputs):
            return self.inline(*expansion)
        results = super().add(eqn, inputs)
        if self.nodes and (node := self.nodes[-1]).eqn is eqn and node.inputs is inputs:
            self._neighbours.maker.update(dict.fromkeys(node.outputs, node))
            if node.name == "remat2":
                return _with_views_handed_back(node)
        return results


def _views_after(eqn: Equation, view: View, others: Sequence[Operand]) -> list[Operand]:
    """Gives the equation's outputs if all are views of its first operand, and otherwise none."""
    if eqn.primitive.name == "unstack":
        views = [pick_layer(view, eqn.params["axis"], index) for index in range(len(eqn.outvars))]
    else:
        views = [follow(eqn, view, others)] if len(eqn.outvars) == 1 else []
    return list(filter(None, views)) if all(views) else []


def _with_views_handed_back(node: Node) -> list[Operand]:
    """Keeps as views the weights that a call returns, as a lifted module's does with its state."""
    (body,) = node.bodies
    views = [operand for operand in node.inputs if isinstance(operand, View)]
    return [inner if inner in views else own for inner, own in zip(body.outputs, node.outputs, strict=True)]
