"""Unpacks a sparse weight in one launch on a GPU, where XLA takes six."""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from mnnjax._ops import primitive
from mnnjax._ops.gpu import launch
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.op import Buffers, Candidate, Op, Operands, candidate
from mnnjax._ops.resource import check_resource
from mnnjax._ops.sharding import on_automatic_axes
from mnnjax._ops.sparse.resource import SparseResource
from mnnjax._ops.target import Crossovers
from opencl_ffi import Device, Launch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unpacking(Op):
    """The float32 `[O, taps, I]` matrix that `weight` stands for."""

    BATCHED = ()
    STACKED = ("weight",)

    @property
    def resource(self) -> SparseResource:
        return self.operands["weight"]

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.resource.spec.matrix_shape, jnp.float32)

    def reference(self, operands: Operands) -> jax.Array:
        return operands["weight"]._matrix()

    @property
    def work(self) -> int:
        return math.prod(self.result.shape)

    def suits_cuda_libraries(self, crossovers: Crossovers) -> bool:
        return False

    def candidates(self, device: Device) -> Iterator[Candidate]:
        return (candidate("direct", unpack, items=n) for n in (512, 64, 1) if n <= device.max_group_size)

    @property
    def tuning_key(self) -> str:
        return f"unpack sparse {self.result.shape} {self.resource.block_oc}"


def unpack(op: Unpacking, device: Device, buffers: Buffers, items: int) -> list[Launch]:
    resource, leaves = op.resource, buffers["weight"]
    arguments = {
        "values": Buffer("float", leaves.values),
        "nnz_map": Buffer("int", leaves.nnz_map),
        "data_offset_map": Buffer("int", leaves.data_offset_map),
        "matrix": Buffer("float", buffers.result, is_written=True),
        **{"block_count": resource.values.shape[0], "depth": resource.spec.depth},
        **{"part_bands": resource._group_bands, "part_channels": resource.spec.group_outputs},
    }
    defines = {"ITEMS": items, "BLOCK": resource.block_oc}
    kernel = launch.kernel(["sparse_unpack.cl"], arguments, defines=defines, restrict=False)
    return [kernel.launch(resource.nnz_map.shape[0], items)]


def unpacked(resource: SparseResource, backend: str) -> jax.Array:
    def run(weight: SparseResource) -> jax.Array:
        return primitive.run("unpack", Unpacking.of({"weight": weight}), {"weight": weight}, backend)

    check_resource("unpack", resource)
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(resource)]
    return on_automatic_axes(run, shardings, jax.P())(dataclasses.replace(resource, bias=None))
