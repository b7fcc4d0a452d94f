"""Carries what a function changes in its arguments, such as a cache or a random stream, back to the caller.

The function is traced on a copy of its arguments. What it sets or deletes in a container of the copy becomes
a further output of the graph, and is then set in the caller's own container.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import DictKey, GetAttrKey, SequenceKey

from mnnjax._graph.views import View
from mnnjax._jaxpr.function import Function, Operand, without_dead_code
from mnnjax._jaxpr.primitives import Kind, carried, inner_jaxprs
from mnnjax._params.skeleton import Skeleton

_ABSENT = object()


class _Contents(NamedTuple):
    """What a container holds at one moment."""

    children: dict[Any, Any]  # The keys are those of a key path.
    structure: Any
    attributes: dict[Any, Any]  # These include the static ones, which are no children.

    @classmethod
    def of(cls, container: Any) -> "_Contents":
        pairs, structure = jax.tree.flatten_with_path(container, is_leaf=lambda node: node is not container)
        attributes = {GetAttrKey(name): value for name, value in getattr(container, "__dict__", {}).items()}
        return cls({path[0]: child for path, child in pairs if path}, structure, attributes)


class _Edit(NamedTuple):
    container: Any  # It is the caller's own.
    key: Any
    skeleton: Skeleton  # It is the new child without its arrays.
    outputs: range  # The child's arrays are these outputs of the graph.


def _pairs(original: Any, copy: Any) -> Iterator[tuple[Any, Any, _Contents | None]]:
    """Yields each node of the caller's tree, its copy, and the copy's contents unless it is a leaf."""
    if jax.tree_util.all_leaves([copy]):
        yield original, copy, None
        return
    contents = _Contents.of(copy)
    yield original, copy, contents
    for pair in zip(_Contents.of(original).children.values(), contents.children.values(), strict=True):
        yield from _pairs(*pair)


def _is_same(old: Any, new: Any) -> bool:
    """Compares by the leaves, since some containers wrap their children anew whenever they are flattened."""
    if old is new:
        return True
    (old_leaves, old_structure), (new_leaves, new_structure) = map(jax.tree.flatten, (old, new))
    return (old_structure, *map(id, old_leaves)) == (new_structure, *map(id, new_leaves))


def _differences(container: Any, before: _Contents) -> list[tuple[Any, Any, Any]]:
    """Lists the key, the old child and the new child of each change."""
    after = _Contents.of(container)
    old, new = before.children, after.children
    if is_reshaped := after.structure != before.structure:
        old, new = before.attributes | old, after.attributes | new
    children = ((key, old.get(key, _ABSENT), new.get(key, _ABSENT)) for key in old | new)
    found = [(key, *pair) for key, *pair in children if not _is_same(*pair)]
    is_settable = all(isinstance(key, DictKey | SequenceKey | GetAttrKey) for key, *_ in found)
    if not is_settable or (is_reshaped and not found):
        raise ValueError(
            f"accelerate: the function changes a {type(container).__name__} among its arguments in place, in "
            "a way that cannot be repeated on yours. Leave it as it is, and return the new state."
        )
    return found  # type: ignore[return-value]


def _set(container: Any, key: Any, child: Any) -> None:
    if isinstance(key, SequenceKey):
        container[key.idx : None if child is _ABSENT else key.idx + 1] = [] if child is _ABSENT else [child]
    elif child is _ABSENT:
        container.pop(key.key) if isinstance(key, DictKey) else delattr(container, key.name)
    elif isinstance(key, DictKey):
        container[key.key] = child
    elif key.name == "value" and hasattr(container, "set_raw_value"):  # An NNX variable has run its hooks.
        container.set_raw_value(child)
    else:
        setattr(container, key.name, child)


def _origin(function: Function, operand: Operand) -> tuple[Operand, tuple[Any, ...]]:
    """Follows an operand back through whatever only hands it on, to a value and the layer picked from it."""
    if isinstance(operand, View):
        is_as_stored = (
            not (operand.casts or operand.axes.shuffle) and operand.axes.shape == operand.layer_shape
        )
        return (operand.weight, operand.layer) if is_as_stored else (operand, ())
    node = next((node for node in reversed(function.nodes) if operand in node.outputs), None)
    if node and node.kind & (Kind.COPY | Kind.HINT):
        return _origin(function, node.inputs[0])
    if node is None or not node.bodies:
        return operand, ()
    index, carries, origins = node.outputs.index(operand), carried(node.eqn), set()  # type: ignore[arg-type]
    # A loop's carry can only come from the same carry, and a stacked output from a scanned input.
    handed_on = range(len(node.inputs))
    if node.kind is Kind.LOOP:
        handed_on = carries[index : index + 1] or handed_on[carries.stop :]
    bodies = list(zip(node.bodies, inner_jaxprs(node.eqn), strict=True))
    for body, (_, positions) in bodies[1:] if node.name == "while" else bodies:
        source, layer = _origin(body, body.outputs[index])
        position = dict[Any, int](zip(body.inputs, positions, strict=True)).get(source)
        if position is not None and position in handed_on and not layer:
            origins.add(_origin(function, node.inputs[position]))
        elif position is None and node.kind is not Kind.LOOP:  # It is a weight, which is read in place.
            origins.add((source, layer))
        elif position is None and index >= len(carries) and layer[-1:] == (body.step,):
            origins.add((source, layer[:-1]))
        else:
            return operand, ()
    return origins.pop() if len(origins) == 1 else (operand, ())


class InPlaceChanges:
    """Wraps one call of `apply`. Trace the wrapper, and pass what its graph computes to `result`."""

    def __init__(self, apply: Callable[..., Any], *arguments: Any) -> None:
        """`arguments` are the caller's parameters, its other arguments and its keywords."""
        self._apply, self._arguments = apply, arguments
        self._edits: list[_Edit] = []
        self._old_outputs: dict[int, int] = {}  # It maps an attribute's new output to its old one.

    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
        nodes = list(_pairs(self._arguments, (params, args, kwargs)))
        self._result, outputs = Skeleton.split(self._apply(params, *args, **kwargs))
        self._count = len(outputs)
        occurrences = collections.Counter(id(original) for original, _, _ in nodes)
        originals = {id(copy): original for original, copy, contents in nodes if contents is None}
        for original, copy, contents in nodes:
            for key, old, new in _differences(copy, contents) if contents else ():
                if occurrences[id(original)] > 1:  # Each occurrence was a copy of its own.
                    raise ValueError(
                        f"accelerate: the function changes a {type(original).__name__} in place that its "
                        "arguments hold twice. Pass it once."
                    )
                # A weight that is only put elsewhere stays packed.
                skeleton, arrays = Skeleton.split(jax.tree.map(lambda x: originals.get(id(x), x), new))
                self._edits.append(_Edit(original, key, skeleton, range(len(outputs), len(outputs + arrays))))
                outputs += arrays
                if isinstance(key, GetAttrKey) and all(isinstance(x, jax.core.Tracer) for x in (old, new)):
                    self._old_outputs[len(outputs) - 1] = len(outputs)
                    outputs.append(old)
        return outputs

    def without_idle_edits(self, graph: Function) -> Function:
        """Drops the edits that change nothing. NNX's transforms reassign every variable that they take."""
        idle = {
            new
            for new, old in self._old_outputs.items()
            if _origin(graph, graph.outputs[new]) == _origin(graph, graph.outputs[old])
        }
        self._edits = [edit for edit in self._edits if idle.isdisjoint(edit.outputs)]
        kept = [*range(self._count), *(at for edit in self._edits for at in edit.outputs)]
        if len(kept) == len(graph.outputs):
            return graph
        return without_dead_code(dataclasses.replace(graph, outputs=[graph.outputs[at] for at in kept]))

    def result(self, arrays: Sequence[Any]) -> Any:
        """Repeats the changes on the caller's arguments, and gives what `apply` returned."""
        rest = iter(arrays[self._count :])
        for container, key, skeleton, outputs in self._edits:
            _set(container, key, skeleton.fill([next(rest) for _ in outputs]))
        return self._result.fill(arrays[: self._count])
