"""Everything static about one call of an op: the key for choosing, building and tuning its kernels."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax

from mnnjax._ops.geometry import Clamp, Geometry
from mnnjax._ops.resource import Resource

FLOAT_TYPES = ("float32", "float16", "bfloat16")  # of inputs and results


@dataclasses.dataclass(frozen=True)
class Problem:
    """A convolution of `[batch, H, W, I]` with resources, or a gather of `batch` rows from one.

    Several resources read the same input, and their outputs lie side by side in the result.
    """

    geometry: Geometry
    structure: Any  # the pytree structure of the tuple of resources
    leaves: tuple[jax.ShapeDtypeStruct, ...]  # without any stack axis
    dtype: str  # of the result, and of a convolution's input
    clamp: Clamp | None = None
    compute_dtype: str | None = None
    is_gather: bool = False

    @classmethod
    def of(cls, geometry: Geometry, resources: Sequence[Resource], dtype: str, **options: Any) -> "Problem":
        leaves, structure = jax.tree.flatten(tuple(resources))
        stack_rank = len(resources[0].stack_shape)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape[stack_rank:], leaf.dtype) for leaf in leaves)
        return cls(geometry, structure, shapes, dtype, **options)

    @functools.cached_property
    def resources(self) -> tuple[Any, ...]:
        """The resources, with shapes and dtypes for leaves."""
        return self.structure.unflatten(self.leaves)

    @property
    def resource(self) -> Any:
        return self.resources[0]

    @property
    def result_shape(self) -> tuple[int, ...]:
        if self.is_gather:
            return (self.geometry.batch, self.resource.spec.in_channels)
        channels = sum(resource.spec.out_channels for resource in self.resources)
        return (self.geometry.batch, *self.geometry.output, channels)

    def with_batch(self, batch: int) -> "Problem":
        return dataclasses.replace(self, geometry=dataclasses.replace(self.geometry, batch=batch))

    def parts(self) -> list["Problem"]:
        """The same problem for each resource by itself."""
        flattened = [jax.tree.flatten((resource,)) for resource in self.resources]
        return [dataclasses.replace(self, leaves=tuple(leaves), structure=tree) for leaves, tree in flattened]
