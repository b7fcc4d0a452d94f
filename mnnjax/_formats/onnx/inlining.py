"""Replaces the calls of a model's own functions by their nodes, once it is sure that those are few enough."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import onnx.inliner
from google.protobuf.message import DecodeError

from mnnjax._formats.checked_file import Source
from mnnjax._formats.graph.instructions import MOST_NODES
from mnnjax._formats.onnx.protobuf import all_graphs

_MOST_CALLS_DEEP = 64
_MOST_BYTES = 1 << 30  # of the nodes and constants that all calls copy


def _check_growth(source: Source, model: Any, functions: Mapping[Any, Any]) -> None:
    """A few functions that each call the next twice stand for billions of nodes."""

    def size_of(graph: Any, depth: int) -> tuple[int, int]:
        """Counts the nodes and the bytes of a graph or a function, with every call replaced."""
        if depth > _MOST_CALLS_DEEP:
            raise source.error(
                f"its functions call themselves, or nest more than {_MOST_CALLS_DEEP} deep, the limit."
            )
        count, size = 0, graph.ByteSize()
        for node in _nodes_of(graph):
            count += 1
            if (key := _key(node)) in functions:
                attributes = [*node.attribute, *functions[key].attribute_proto]
                if any(attribute.HasField("g") for attribute in attributes):
                    raise source.error(
                        f"the function {node.op_type!r} takes a subgraph, which is not covered."
                    )
                inner_count, inner_size = size_of_function(key, depth + 1)
                count += inner_count
                size += inner_size + inner_count * sum(attribute.ByteSize() for attribute in attributes)
            if count > MOST_NODES or size > _MOST_BYTES:
                raise source.error(
                    f"its calls stand for more than {MOST_NODES} nodes or 1 GB, the limit. Split the model."
                )
        return count, size

    size_of_function = functools.cache(lambda key, depth: size_of(functions[key], depth))
    size_of(model.graph, 0)


def _key(node: Any) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def _nodes_of(graph: Any) -> Iterator[Any]:
    return (node for body in all_graphs(graph) for node in body.node)


def _inline_calls(source: Source, model: Any, functions: Mapping[Any, Any]) -> Any:
    """The `onnx` package overlooks the defaults of attributes, so each call is given them first."""
    for node in _nodes_of(model.graph):
        given = {attribute.name for attribute in node.attribute}
        defaults = functions[_key(node)].attribute_proto if _key(node) in functions else ()
        node.attribute.extend(default for default in defaults if default.name not in given)
    try:
        return onnx.inliner.inline_selected_functions(model, [key[:2] for key in functions])
    except (RuntimeError, TypeError, ValueError, DecodeError, onnx.checker.ValidationError) as error:
        raise source.damaged(f"its functions do not fit their calls ({error!s:.200})") from None


def inlined(source: Source, model: Any) -> Any:
    """Callers are replaced before the functions that they call, whose attributes are only then known."""
    functions = {
        (function.domain, function.name, function.overload): function for function in model.functions
    }
    if functions:
        _check_growth(source, model, functions)
    for _ in range(_MOST_CALLS_DEEP):
        called = {_key(node) for function in functions.values() for node in _nodes_of(function)}
        if not (callers := {key: functions.pop(key) for key in functions.keys() - called}):
            break
        model = _inline_calls(source, model, callers)
    return model
