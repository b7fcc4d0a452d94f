"""The stand-in for a weight that is tied to another path."""

import dataclasses

import jax


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Alias:
    """A leafless node that says: the weight here is the one at `path` in the same tree.

    `jit` and `tree_map` forget that two leaves are one object, so a tie has to be spelled out. The path
    starts at the alias's own container, and each "../" goes up one. So it names the same weight when
    the tree is put inside another, where a path from the root could name a different one.
    """

    path: str

    @classmethod
    def between(cls, place: str, target: str) -> "Alias":
        """Makes the alias to put at the path `place`, for the weight at the path `target`."""
        here, there = place.split("/")[:-1], target.split("/")
        while here and len(there) > 1 and here[0] == there[0]:
            del here[0], there[0]
        return cls("../" * len(here) + "/".join(there))

    def target(self, place: str) -> str:
        """Gives the weight's path, if this alias is at `place`. Outside the tree, it starts with "../"."""
        here, there = place.split("/")[:-1], self.path.split("/")
        while here and len(there) > 1 and there[0] == "..":
            del here[-1], there[0]
        return "/".join(here + there)
