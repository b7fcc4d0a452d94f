"""Unpacks a weight in one launch on a GPU, for XLA's own product. XLA would take several."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Generic

import jax

from mnnjax._ops import primitive
from mnnjax._ops.op import Candidate, Op, Operands
from mnnjax._ops.resource import Resource, ResourceT, check_resource
from mnnjax._ops.sharding import on_automatic_axes
from mnnjax._ops.target import Target
from mnnjax._ops.weight_format import format_of
from opencl_ffi import Device


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unpacking(Op, Generic[ResourceT]):
    """The `[O, taps, I]` matrix that `weight` stands for, rounded to `dtype`."""

    BATCHED = ()
    STACKED = ("weight",)

    dtype: str

    @property
    def resource(self) -> ResourceT:
        return self.operands["weight"]

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.resource.spec.matrix_shape, self.dtype)

    def reference(self, operands: Operands) -> jax.Array:
        return operands["weight"]._matrix().astype(self.dtype)

    @property
    def work(self) -> int:
        return math.prod(self.result.shape)

    def suits_cuda_libraries(self, target: Target) -> bool:
        return False

    def candidates(self, device: Device) -> Iterator[Candidate]:
        return format_of(self.resource).unpacking_candidates(self, device)

    @property
    def tuning_key(self) -> str:
        kind, weight = format_of(self.resource), self.resource
        return f"unpack {kind.name} {self.result.shape} {kind.tuning_traits(weight)} {self.dtype}"


def unpacked(resource: Resource, backend: str, dtype: str) -> jax.Array:
    def run(weight: Resource) -> jax.Array:
        return primitive.run(
            "unpack", Unpacking.of({"weight": weight}, dtype=dtype), {"weight": weight}, backend
        )

    check_resource("unpack", resource)
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(resource)]
    return on_automatic_axes(run, shardings, jax.P())(dataclasses.replace(resource, bias=None))
