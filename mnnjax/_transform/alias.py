"""The stand-in for a weight that is tied to another path."""

import dataclasses

import jax


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Alias:
    """A leafless node that says: the weight here is the one at `path` in the same tree.

    `jit` and `tree_map` forget that two leaves are one object, so a tie has to be spelled out.
    """

    path: str
