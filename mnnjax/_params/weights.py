"""A parameter tree taken apart into its distinct arrays and resources, with ties resolved."""

import collections
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mnnjax._ops import policy
from mnnjax._ops.op import FLOAT_TYPES
from mnnjax._ops.rearrange import unpack
from mnnjax._ops.resource import Resource, is_resource
from mnnjax._ops.target import current_target
from mnnjax._ops.unpacking import unpacked
from mnnjax._ops.weight_format import format_of
from mnnjax._params.alias import Alias
from mnnjax._params.paths import flatten
from mnnjax._params.skeleton import is_array


def restore(resource: Resource, backend: str = "reference", next_dtype: Any = None) -> jax.Array:
    """Gives the weight that a resource replaced, in its shape and dtype.

    On a GPU, `backend` may allow a kernel. If the caller casts a float32 weight to `next_dtype` at once, the
    kernel writes that type instead.
    """
    may_launch = policy.unpacks_by_kernel(current_target(backend)) and not resource.stack_shape
    dtype = jax.dtypes.canonicalize_dtype(resource.dtype)
    if may_launch and dtype.name in FLOAT_TYPES and format_of(resource).can_unpack(resource):
        is_narrowed = dtype == jnp.float32 and next_dtype in (jnp.float16, jnp.bfloat16)
        matrix = unpacked(resource, backend, (next_dtype if is_narrowed else dtype).name)
        return resource.spec.from_matrix(matrix)
    return unpack(resource).astype(dtype)


def is_matrix(value: Any) -> bool:
    """Whether an array could be a layer's weight."""
    return (
        is_array(value) and value.ndim >= 2 and value.size > 0 and jnp.issubdtype(value.dtype, jnp.floating)
    )


def check_not_pytorch(op: str, value: Any) -> None:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.nn.Module):
        raise TypeError(
            f"{op}: got the PyTorch module {type(value).__name__}, which JAX cannot run. Export it to ONNX "
            "with torch.onnx.export. Then mnnjax.import_model(file) gives a function and its parameters, and "
            "mnnjax.compress_file(file, output) compresses the file itself."
        )


@dataclasses.dataclass
class Weights:
    """A tree's leaves, and the distinct arrays and resources among them. Tied leaves share one of those.

    Attributes:
        names: The path of each of the `leaves`.
        slots: The place in `values` of each leaf, or None if the leaf is static.
        paths: The first path at which each of the `values` is found.
    """

    structure: Any
    names: list[str]
    leaves: list[Any]
    slots: list[int | None]
    paths: list[str]
    values: list[Any]

    @classmethod
    def of(cls, op: str, params: Any) -> "Weights":
        check_not_pytorch(op, params)
        entries, structure = flatten(params, lambda node: is_resource(node) or isinstance(node, Alias))
        names, leaves = [entry.path for entry in entries], [entry.leaf for entry in entries]
        weights = cls(structure, names, leaves, [], [], [])
        places: dict[int, int] = {}
        for name, leaf in zip(names, leaves, strict=True):
            if (is_array(leaf) or is_resource(leaf)) and id(leaf) not in places:
                places[id(leaf)] = len(places)
                weights.paths.append(name)
                weights.values.append(leaf)
            if is_resource(leaf) and leaf.bias is not None:
                raise ValueError(
                    f"{op}: {name!r} is {leaf} with a bias, but it stands for a weight alone. Pack it "
                    "without one, and keep the bias where the model reads it."
                )
        for name, count in collections.Counter(weights.paths).items():
            if count > 1:
                raise ValueError(
                    f'{op}: {count} parameters have the path {name!r}. Rename the keys with "/".'
                )
        by_name = dict(zip(names, leaves, strict=True))
        for name, leaf in zip(names, leaves, strict=True):
            target = by_name.get(leaf.target(name)) if isinstance(leaf, Alias) else leaf
            if isinstance(leaf, Alias) and id(target) not in places:
                raise ValueError(
                    f"{op}: {name!r} is tied to {leaf.target(name)!r}, but the parameters have no weight "
                    "there. Pass the whole tree that compress returned."
                )
            weights.slots.append(places.get(id(target)))
        return weights

    def fill(self, values: Sequence[Any]) -> Any:
        """Gives the tree with these values, each at all of its paths."""
        pairs = zip(self.leaves, self.slots, strict=True)
        return self.structure.unflatten(leaf if slot is None else values[slot] for leaf, slot in pairs)

    def replace(self, resources: Mapping[str, Resource]) -> Any:
        """Gives the tree with a resource at each of these paths, and an alias wherever one is tied."""
        leaves = list(self.leaves)
        for index, (name, slot) in enumerate(zip(self.names, self.slots, strict=True)):
            if slot is not None and (path := self.paths[slot]) in resources:
                leaves[index] = resources[path] if name == path else Alias.between(name, path)
        return self.structure.unflatten(leaves)

    def check_uncompressed(self, op: str) -> None:
        for path, value in zip(self.paths, self.values, strict=True):
            if is_resource(value):
                raise ValueError(
                    f"{op}: {path!r} is already {value}. Pass the original parameters, or decompress(params)."
                )
