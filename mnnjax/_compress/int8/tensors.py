"""Finds the tensors that get a grid, and the layers that must agree on one."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping

from mnnjax._compress.calibration.segments import LayerKey, _is_product, _layer_key
from mnnjax._compress.packer import Packer
from mnnjax._graph.calls import Call
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.passes.fuse import longest_calls
from mnnjax._graph.passes.round_inputs import keeps_grid
from mnnjax._jaxpr.function import Function, Operand


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    key: LayerKey
    call: Call
    result: Operand
    maker: LayerKey | None


def find_sites(graph: Function, packers: Mapping[str, Packer]) -> list[Site]:
    calls = longest_calls(graph, lambda use: _is_product(use, packers))[::-1]
    neighbours, by_output = Neighbours(graph), {call.output: call for call in calls}
    sites = []
    for call in calls:
        x, own = call.use.x, call
        while (maker := neighbours.maker.get(x)) and keeps_grid(maker):
            x = maker.inputs[0]
        while own.has_whole_operand:
            own = own.shorter
        maker = _layer_key(by_output[x].use.view) if x in by_output else None
        sites.append(Site(_layer_key(call.use.view), call, own.output, maker))
    return sites


def components(links: Iterable[Iterable[Hashable]]) -> list[set]:
    found: list[set] = []
    for link in map(set, links):
        touched = [group for group in found if group & link]
        found = [group for group in found if not group & link] + [link.union(*touched)]
    return found
