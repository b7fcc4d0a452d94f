"""A weight on its way to being packed, a layer of its stack at a time."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from mnnjax._compress.schemes import Scheme, Sparse
from mnnjax._compress.solvers.prune import global_sparsities
from mnnjax._ops.rearrange import pin, stack
from mnnjax._ops.resource import Resource
from mnnjax._weight_spec import WeightSpec

Index = tuple[int, ...]


@dataclasses.dataclass(eq=False)
class Job:
    """One weight to pack: a single layer, or a stack of them."""

    path: str
    weight: Any
    spec: WeightSpec
    scheme: Scheme
    takes_moment: bool
    moment: Any = None
    sparsities: dict[Index, float] = dataclasses.field(default_factory=dict)  # shares of a global one
    packed: dict[Index, Any] = dataclasses.field(default_factory=dict)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.weight.shape[: -len(self.spec.shape)]

    @property
    def is_global(self) -> bool:
        return isinstance(self.scheme, Sparse) and self.scheme.scope == "global"

    @property
    def is_packed(self) -> bool:
        return len(self.packed) == math.prod(self.stack_shape)

    def layer(self, index: Index) -> np.ndarray:
        return np.asarray(self.weight)[index]

    def layer_moment(self, index: Index) -> Any:
        return None if self.moment is None else np.asarray(self.moment)[index]

    def pack_layer(self, index: Index, weight: np.ndarray, moment: Any, **options: Any) -> None:
        pack = self.scheme._pack
        if isinstance(self.scheme, Sparse):
            own = dataclasses.replace(self.scheme, sparsity=self.sparsities.get(index, self.scheme.sparsity))
            height = next((layer.block_oc for layer in self.packed.values()), None)  # a stack has one
            pack = functools.partial(own._pack, height=height)
        try:
            self.packed[index] = pack(weight, self.spec, moment, **options)
        except ValueError as error:
            raise ValueError(f"compress: {self.path!r}{list(index) or ''}: {error}") from None

    def pack(self) -> Resource:
        """Packs the layers that are left, and returns all as one resource."""
        for index in np.ndindex(self.stack_shape):
            if index not in self.packed:
                self.pack_layer(index, self.layer(index), self.layer_moment(index))
        if not self.stack_shape:
            return self.packed[()]
        stacked = stack([self.packed[index] for index in np.ndindex(self.stack_shape)])
        if len(self.stack_shape) == 1:
            return stacked
        return pin(jax.tree.map(lambda leaf: leaf.reshape(*self.stack_shape, *leaf.shape[1:]), stacked))


def share_sparsity(jobs: Iterable[Job]) -> None:
    """Finds each layer's part of every global sparsity."""
    pools: dict[Any, list[tuple[Job, Index]]] = collections.defaultdict(list)
    for job in jobs:
        if job.is_global:
            pools[job.scheme] += [(job, index) for index in np.ndindex(job.stack_shape)]
    for scheme, pool in pools.items():
        shares = global_sparsities(
            {(job, index): (job.layer(index), job.spec.layout, job.spec.groups) for job, index in pool},
            scheme.sparsity,
            block_oc=scheme.block_oc or 4,
            moments={(job, index): job.layer_moment(index) for job, index in pool},
        )
        for (job, index), share in shares.items():
            job.sparsities[index] = share
