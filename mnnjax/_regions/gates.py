"""Finds the gate after two merged products, such as `silu(first) * second`, for their kernel to apply."""

from collections.abc import Sequence

from mnnjax._graph.neighbours import Neighbours
from mnnjax._jaxpr.function import Function, Node, Value, reads
from mnnjax._regions.codegen.elementwise import expression
from mnnjax._regions.limits import lacks
from opencl_ffi import Device

_MOST_STEPS = 16


def _is_reshape(node: Node) -> bool:
    return node.name == "squeeze" or (node.name == "reshape" and node.eqn.params["dimensions"] is None)


def _halves(graph: Neighbours, value: Value) -> list[Node]:
    """Gives the reshapes and then the two slices that halve the channels, if nothing else reads those."""
    channels, reshapes = value.aval.shape[-1], []
    while (reader := graph.only_reader(value)) and _is_reshape(reader):
        reshapes.append(reader)
        (value,) = reader.outputs
    rows, cuts = value.aval.shape[:-1], {}
    for reader in graph.readers[value]:
        if reader and reader.name == "slice" and reader.outputs[0].aval.shape == (*rows, channels // 2):
            cuts[reader.eqn.params["start_indices"][-1], reader.eqn.params["limit_indices"][-1]] = reader
    wanted = [(0, channels // 2), (channels // 2, channels)]
    is_halved = (
        value.aval.shape[-1:] == (channels,) and len(graph.readers[value]) == 2 and sorted(cuts) == wanted
    )
    return [*reshapes, *(cuts[ends] for ends in wanted)] if is_halved else []


def _is_step(node: Node, made: set[Value], device: Device) -> bool:
    """Whether it works element by element, on the values `made` and on numbers."""
    if node.eqn is None or node.bodies or lacks(node, device):
        return False
    are_known = (x in made or (x.constant is not None and not x.aval.shape) for x in reads(node.inputs))
    return all(are_known) and bool(_is_reshape(node) or expression(node.eqn))


def gate_after(
    graph: Neighbours, result: Value, later: Sequence[Node], device: Device
) -> tuple[Function | None, list[Node]]:
    """Gives the gate as a function of the two halves, if there is one, and all the nodes that it replaces.

    It takes element-wise steps of the halves, until their one value is all that the `later` nodes need.
    """
    cutting, steps = _halves(graph, result), list[Node]()
    halves = [node.outputs[0] for node in cutting[-2:]]
    made = set(halves)
    for node in (node for node in later if made.intersection(reads(node.inputs))):
        if len(steps) == _MOST_STEPS or not _is_step(node, made, device):
            break
        if (
            node.outputs[0].aval.size != halves[0].aval.size
        ):  # A row of one half has met a column of the other.
            break
        steps.append(node)
        made.update(node.outputs)
        needed = [value for value in made if not set(graph.readers[value]).issubset(steps)]
        if needed == node.outputs and needed[0].aval.dtype == result.aval.dtype:
            return Function(halves, steps, needed), [*cutting, *steps]
    return None, []
