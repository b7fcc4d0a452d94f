"""Collects what a graph does with each weight."""

import collections
import dataclasses

from mnnjax._graph.calls import FusedNode
from mnnjax._graph.uses import UnpackingNode, Use, UseNode
from mnnjax._graph.views import View
from mnnjax._jaxpr.function import Function, Node

_WHY_NOT_ENTERING = {
    "while": "a loop changes it",
    "scan": "a scan carries it, or its slices are not matrices of a leading axis",
    "shard_map": "a shard_map inside the function splits it",
}


@dataclasses.dataclass
class Usage:
    """Everything that a function does with one weight."""

    uses: list[Use] = dataclasses.field(default_factory=list)
    refusals: list[str] = dataclasses.field(default_factory=list)  # Each says why no op takes a use.

    @property
    def main(self) -> Use:
        """The use that the weight is packed for: its first product, or else its first lookup."""
        return min(self.uses, key=lambda use: use.kind == "lookup")


def _uses(node: Node) -> list[Use]:
    if isinstance(node, FusedNode):
        return [call.use for call in node.calls]
    return [node.use] if isinstance(node, UseNode) else []


def _refusal(node: Node) -> str:
    if isinstance(node, UnpackingNode):
        return node.reason
    return _WHY_NOT_ENTERING.get(node.name, "it is the input of another weight's layer")


def usage_of(graph: Function) -> dict[str, Usage]:
    """Gives the usage of each weight that the result depends on, by path."""
    found: dict[str, Usage] = collections.defaultdict(Usage)
    for body in graph.walk():
        for node in body.nodes:
            others = [operand for at, operand in enumerate(node.inputs) if at not in node.entering]
            for use in _uses(node):
                if not use.view.is_array:
                    found[use.view.path].uses.append(use)
                    others.remove(use.view)
            for view in others:
                if isinstance(view, View) and not view.is_array:
                    found[view.path].refusals.append(_refusal(node))
        for view in body.outputs:
            if isinstance(view, View):
                found[view.path].refusals.append("it is returned")
    return dict(found)
