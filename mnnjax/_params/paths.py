"""The names of weights in a parameter tree."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax


class Entry(NamedTuple):
    """A leaf of a tree."""

    path: str  # its keys, joined with "/"
    leaf: Any
    is_variable: bool  # whether it is the `.value` of an NNX variable or its like, which `path` leaves out


def _only_children(structure: Any, is_only: bool = False) -> Iterator[bool]:
    """Yields, for each leaf, whether its container holds nothing else."""
    children = structure.children()
    if structure.num_leaves and not children:
        yield is_only
    for child in children:
        yield from _only_children(child, len(children) == 1)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Entry], Any]:
    """Gives the leaves and the structure. Paths are those that `save` gives, so that ties survive a file."""
    pairs, structure = jax.tree.flatten_with_path(tree, is_leaf=is_leaf)
    entries = []
    for (keys, leaf), is_only in zip(pairs, _only_children(structure), strict=True):
        is_variable = is_only and len(keys) > 1 and keys[-1] == jax.tree_util.GetAttrKey("value")
        path = jax.tree_util.keystr(keys[:-1] if is_variable else keys, simple=True, separator="/")
        entries.append(Entry(path, leaf, is_variable))
    return entries, structure
