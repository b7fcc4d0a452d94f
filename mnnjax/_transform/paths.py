"""The names of weights in a parameter tree."""

from collections.abc import Sequence
from typing import Any

import jax


def path_name(keys: Sequence[Any]) -> str:
    """Joins a key path with "/", leaving out the `.value` that ends the path of an NNX variable."""
    if len(keys) > 1 and keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/")
