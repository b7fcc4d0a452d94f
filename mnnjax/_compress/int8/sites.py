"""Finds where a model applies its layers, and which of them could pass bytes to each other."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeVar

from mnnjax._compress.calibration.segments import LayerKey, is_product, layer_key_of
from mnnjax._compress.packer import Packer
from mnnjax._graph.calls import Call
from mnnjax._graph.neighbours import Neighbours
from mnnjax._graph.passes.fuse import longest_calls
from mnnjax._graph.passes.pooling import is_max_pooling
from mnnjax._graph.passes.round_inputs import keeps_grid
from mnnjax._graph.uses import Use
from mnnjax._jaxpr.function import Function, Node, Operand, ancestors

T = TypeVar("T", bound=Hashable)


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """The place in an unrolled graph where one layer is applied.

    Attributes:
        call: The layer with its steps up to the first residual or gate. The result grid spans its output.
        moves: The reshapes and transposes, in order, that make its input of `tensor`.
        result: The tensor that the output is, or is a rearrangement of.
        maker: The path of the layer whose epilogue would write this one's input, if there is one.
        is_shortcut: Whether only another layer's residual sum reads the output, on the result grid.
        is_last: Whether no full-sized layer comes after it.
    """

    call: Call
    moves: tuple[Node, ...]
    result: Operand
    maker: str | None
    is_shortcut: bool
    is_last: bool

    @property
    def use(self) -> Use:
        return self.call.use

    @property
    def tensor(self) -> Operand:
        """What the layer reads, in whatever shape. All its readers share one grid."""
        return self.moves[0].inputs[0] if self.moves else self.use.x

    @property
    def key(self) -> LayerKey:
        return layer_key_of(self.use.view)

    @property
    def path(self) -> str:
        return self.use.view.path

    @property
    def is_on_images(self) -> bool:
        """Whether it is a convolution, and no matrix that is merely written as one."""
        return self.use.is_conv and math.prod(self.use.x_shape[1:-1]) > 1


def find_sites(graph: Function, packers: Mapping[str, Packer]) -> list[Site]:
    """Lists the products of these weights, in the order in which they run."""
    calls, neighbours = longest_calls(graph, lambda use: is_product(use, packers))[::-1], Neighbours(graph)

    def origin(value: Operand, passes_pooling: bool = False) -> tuple[Operand, tuple[Node, ...]]:
        """Goes back through the nodes that only move elements, and returns them too."""
        moves: tuple[Node, ...] = ()
        while (node := neighbours.maker.get(value)) and keeps_grid(node):
            if is_max_pooling(node) and not passes_pooling:
                break
            value, moves = node.inputs[0], (node, *moves)
        return value, moves

    makers = {origin(call.output)[0]: call.use.view.path for call in calls}
    residuals = {step.operand for call in calls for step in call.arithmetic if step.is_residual}
    inputs = [call.use.x for call in calls if not packers[call.use.view.path].scheme._needs_grid]
    earlier = set(ancestors(graph.nodes, inputs))

    def site(call: Call) -> Site:
        moves, maker = origin(call.use.x)[1], makers.get(origin(call.use.x, passes_pooling=True)[0])
        while call.has_whole_operand and call.shorter:
            call = call.shorter
        is_shortcut = call.output in residuals and neighbours.only_reader(call.output) is not None
        return Site(call, moves, origin(call.output)[0], maker, is_shortcut, call.node not in earlier)

    return list(map(site, calls))


def connected(links: Iterable[Iterable[T]]) -> list[frozenset[T]]:
    """Merges the sets that share a member."""
    found: list[frozenset[T]] = []
    for link in map(frozenset, links):
        touched = [group for group in found if group & link]
        found = [group for group in found if not group & link] + [link.union(*touched)]
    return found


def readers_of_one_tensor(sites: Iterable[Site]) -> list[frozenset[LayerKey]]:
    """Groups the layers that must have one input grid."""
    readers: dict[Operand, list[LayerKey]] = {}
    for site in sites:
        readers.setdefault(site.tensor, []).append(site.key)
    return connected(readers.values())


def with_neighbours(sites: Collection[Site], paths: Collection[str]) -> set[str]:
    """Keeps those of the layers that are in a chain with a convolution, each writing the next one's input.

    Entering and leaving bytes costs a pass each, so a layer by itself is faster if it rounds its own rows.
    So are matrices among themselves, as a transformer's, whose outliers suit no grid either.
    """
    links = [(site.path, site.maker) for site in sites if site.path in paths and site.maker in paths]
    convolutions = {site.path for site in sites if site.is_on_images}
    return {path for chain in connected(links) if chain & convolutions for path in chain if path}
