"""Holds a pytree's structure as JSON. A node's one key is its kind, from docs/reference/files.md."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from mnnjax._ops.resource import is_resource
from mnnjax._params.alias import Alias

Node = dict[str, Any]
Keys = tuple[Any, ...]

_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = {"list": list, "tuple": tuple}
_DEEPEST = 100
_ABSENT: Node = {"value": None}  # It stands for a key that the file lacks, and is compared by identity.


def name_of(keys: Keys) -> str:
    return "/".join(map(str, keys))


def _where(keys: Keys) -> str:
    return repr(name_of(keys)) if keys else "the root"


def _plain_key(entry: Any) -> Any:
    return next((getattr(entry, name) for name in ("key", "idx", "name") if hasattr(entry, name)), str(entry))


def _flatten_once(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
    visits = itertools.count()  # the first is to `value` itself
    return jax.tree.flatten_with_path(value, is_leaf=lambda _: next(visits) > 0)


def _branches(value: Any) -> tuple[dict[Any, Any], Callable[[list[Any]], Any]] | None:
    """A container's children by key, and a function that builds it around others. None for a leaf."""
    if value is None or is_resource(value) or isinstance(value, Alias):
        return None
    if type(value) is dict:  # JAX would sort the keys
        return value, lambda children: dict(zip(value, children, strict=True))
    pairs, structure = _flatten_once(value)
    if pairs and not pairs[0][0]:
        return None
    children = {_plain_key(path[0]): child for path, child in pairs}
    return children, functools.partial(jax.tree.unflatten, structure)


def _is_variable(value: Any, children: dict[Any, Any]) -> bool:
    """Whether this only wraps a `.value`, as an NNX variable does. Paths leave that step out."""
    if list(children) != ["value"] or _branches(children["value"]) is not None:
        return False
    path, _ = _flatten_once(value)[0][0]
    return isinstance(path[0], jax.tree_util.GetAttrKey)


def _encode_key(key: Any, keys: Keys) -> Any:
    if isinstance(key, tuple):
        return [_encode_key(part, keys) for part in key]
    key = key.item() if isinstance(key, np.generic) else key
    if not isinstance(key, _SCALARS):
        raise TypeError(
            f"save: the key {key!r} at {_where(keys)} is a {type(key).__name__}. Use strings, numbers or "
            "tuples of them as keys."
        )
    return key


def _decode_key(key: Any) -> Any:
    return tuple(map(_decode_key, key)) if isinstance(key, list) else key


def _hides_arrays(value: Any, seen: dict[int, Any]) -> bool:
    """Whether an object that is no pytree is an array, or has one among its items or attributes."""
    is_code = inspect.isclass(value) or inspect.ismodule(value) or inspect.isroutine(value)
    is_partial = isinstance(value, functools.partial)  # which newer Pythons count as a routine
    if id(value) in seen or (is_code and not is_partial):
        return False
    seen[id(value)] = value
    if is_resource(value) or hasattr(type(value), "__array__"):
        return True
    parts = list(getattr(value, "__dict__", {}).values())
    parts += [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
    if is_partial:
        parts += [value.func, value.args, value.keywords]
    elif isinstance(value, Mapping | list | tuple):
        parts += value.values() if isinstance(value, Mapping) else value
    return any(_hides_arrays(part, seen) for part in parts)


def encode(value: Any, store: Callable[[Any, str], Node], keys: Keys = (), in_class: bool = False) -> Node:
    """Describes a tree. `store(leaf, name)` gives the node for each array and resource."""
    if len(keys) > _DEEPEST:
        raise ValueError(f"save: the tree is over {_DEEPEST} levels deep. Does it contain itself?")
    if is_resource(value) or isinstance(value, jax.Array | np.ndarray | np.generic):
        return store(value, name_of(keys))
    if isinstance(value, Alias):
        return {"alias": value.path}
    if type(value) in _SCALARS:
        return {"value": value}
    if branches := _branches(value):
        children = branches[0]
        in_class = in_class or type(value) not in (dict, list, tuple)
        if _is_variable(value, children):
            return encode(children["value"], store, keys, in_class)
        nodes = {key: encode(child, store, (*keys, key), in_class) for key, child in children.items()}
        if type(value) in _SEQUENCES.values():
            return {type(value).__name__: list(nodes.values())}
        return {"dict": [[_encode_key(key, keys), node] for key, node in nodes.items()]}
    # A model's activation functions and settings come back from `like`. Data must never be left out.
    is_data = _shape(value) is not None or isinstance(value, complex | bytes | bytearray)
    if is_data or not keys or not (in_class or callable(value)):
        raise TypeError(
            f"save: {_where(keys)} is a {type(value).__name__}, but a file holds resources, arrays, numbers, "
            "strings and None, in pytrees. Convert it or take it out."
        )
    if _hides_arrays(value, {}):
        raise TypeError(
            f"save: {_where(keys)} is a {type(value).__name__} that holds arrays but is no pytree, so they "
            "would be lost. Register its class with jax.tree_util, or put its arrays in a dict."
        )
    return {"omitted": type(value).__name__}


def _children(node: Node) -> dict[Any, Node] | None:
    ((kind, content),) = node.items()
    if kind == "dict":
        return {_decode_key(key): child for key, child in content}
    return dict(enumerate(content)) if kind in _SEQUENCES else None


def leaves(node: Node, keys: Keys = ()) -> Iterator[tuple[Keys, Node]]:
    children = _children(node)
    if children is None:
        yield keys, node
    elif len(keys) > _DEEPEST:
        raise RecursionError(f"over {_DEEPEST} levels")
    for key, child in (children or {}).items():
        yield from leaves(child, (*keys, key))


def decode(node: Node, fetch: Callable[[Node], Any]) -> Any:
    """Builds dicts, lists and tuples. `fetch(node)` gives each leaf."""
    children = _children(node)
    if children is None:
        return fetch(node)
    values = {key: decode(child, fetch) for key, child in children.items()}
    return values if "dict" in node else _SEQUENCES[next(iter(node))](values.values())


def _holds_nothing(node: Node) -> bool:
    return all("omitted" in leaf or leaf == {"value": None} for _, leaf in leaves(node))


def _shape(leaf: Any) -> tuple[int, ...] | None:
    if is_resource(leaf):
        return (*leaf.stack_shape, *leaf.shape)
    return None if isinstance(leaf, type | np.dtype) else getattr(leaf, "shape", None)


def _mismatch(keys: Keys, in_file: str, in_like: str) -> ValueError:
    return ValueError(
        f"load: at {_where(keys)} the file has {in_file}, but like has {in_like}. Pass a like with the "
        "saved structure, or leave like out to see what the file holds."
    )


def decode_like(like: Any, node: Node, fetch: Callable[[Node], Any], keys: Keys = ()) -> Any:
    """Builds the containers of `like` around the file's leaves."""
    branches, saved = _branches(like), _children(node)
    if branches is None:
        if _holds_nothing(node):
            if _shape(like) is not None or isinstance(like, Alias):
                raise _mismatch(keys, "nothing", "a weight")
            if node is _ABSENT and like is not None and type(like) in _SCALARS:
                raise _mismatch(keys, "nothing", repr(like))
            return like
        if saved is not None or like is None:
            in_file = "a leaf" if saved is None else f"the keys {list(saved)}"
            raise _mismatch(keys, in_file, "None" if like is None else "a leaf")
        leaf = fetch(node)
        if None not in (_shape(leaf), _shape(like)) and _shape(leaf) != _shape(like):
            raise _mismatch(keys, f"the shape {_shape(leaf)}", f"the shape {_shape(like)}")
        if "value" in node and _shape(like):
            raise _mismatch(keys, repr(leaf), f"the shape {_shape(like)}")
        return leaf
    children, rebuild = branches
    if _is_variable(like, children) and list(saved or ()) != ["value"]:
        return rebuild([decode_like(children["value"], node, fetch, keys)])
    if saved is None and not _holds_nothing(node):
        raise _mismatch(keys, "a leaf", f"the keys {list(children)}")
    nothing, saved = (node, {}) if saved is None else (_ABSENT, saved)
    for key, child in saved.items():
        if key not in children and not _holds_nothing(child):
            raise _mismatch((*keys, key), "data", "no such key")
    return rebuild(
        [decode_like(child, saved.get(key, nothing), fetch, (*keys, key)) for key, child in children.items()]
    )
