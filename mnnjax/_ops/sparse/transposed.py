"""The product with a sparse weight's transpose, which is its input's gradient."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from mnnjax._ops.convolution.geometry import Geometry
from mnnjax._ops.convolution.op import Convolution
from mnnjax._ops.convolution.views import spread_back
from mnnjax._ops.cpu.launch import task_launch
from mnnjax._ops.cpu.work import worker_count
from mnnjax._ops.kernel_source import Buffer
from mnnjax._ops.op import Buffers, Candidate, Op, Operands, Run, candidate, picked_layer
from mnnjax._ops.resource import TILE, ceil_div
from mnnjax._ops.sparse.leaves import values_group
from mnnjax._ops.sparse.moved import with_channels_swapped
from mnnjax._ops.sparse.resource import SparseResource
from opencl_ffi import Device, Launch


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransposedProduct(Op):
    """The float32 `x[M, O]` times the `[O, I]` matrix that `weight` stands for."""

    BATCHED = ("x",)
    STACKED = ("weight",)
    unpacks = True

    @property
    def resource(self) -> SparseResource:
        return self.operands["weight"]

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (self.operands["x"].shape[0], self.resource.spec.in_channels), jnp.float32
        )

    def reference(self, operands: Operands) -> jax.Array:
        return jnp.matmul(operands["x"], operands["weight"]._matrix()[:, 0], precision="highest")

    @property
    def work(self) -> int:
        return self.result.size * self.resource.spec.out_channels

    @property
    def density(self) -> float:
        return self.resource._density

    def candidates(self, device: Device) -> Iterator[Candidate]:
        return iter([] if device.is_gpu else [candidate("direct", scatter)])

    def in_parts(self, run: Run, operands: Operands) -> jax.Array:
        """To scatter, a GPU would need atomic sums of floats, which differ from run to run."""
        x, resource = operands["x"], self.layer_of(operands)["weight"]
        y = swapped_product(run, Geometry(len(x)), resource, x[:, None, None])
        assert y is not None
        return y.reshape(self.result.shape)

    @property
    def tuning_key(self) -> str:
        return f"transposed sparse {self.result.shape} {self.resource.spec.out_channels}"


def input_cotangent(
    op: Convolution[SparseResource], run: Run, resource: SparseResource, layer: Any, cotangent: jax.Array
) -> jax.Array | None:
    if resource.spec.is_pointwise and op.geometry.is_plain_product:
        rows = cotangent.reshape(op.geometry.rows, resource.spec.out_channels)
        operands = {"x": rows, "weight": dataclasses.replace(resource, bias=None), "layer": layer}
        return run(TransposedProduct.of(operands), operands).reshape(op.operands["x"].shape)
    return swapped_product(run, op.geometry, picked_layer(resource, layer), cotangent)


def swapped_product(
    run: Run, geometry: Geometry, resource: SparseResource, cotangent: jax.Array
) -> jax.Array | None:
    """Gives the gradient for any kernel size and device. It sorts the blocks, which `scatter` need not."""
    if resource.groups > 1:
        return None
    swapped = with_channels_swapped(resource)
    padding = [(0, 0)] * 3 + [(0, swapped.spec.in_channels - cotangent.shape[-1])]
    return spread_back(run, geometry, jnp.pad(cotangent, padding), swapped)


def scatter(op: TransposedProduct, device: Device, buffers: Buffers) -> list[Launch]:
    resource, leaves, (rows, inputs) = op.resource, buffers["weight"], op.result.shape
    bands = resource._group_bands
    arguments = {
        "x": Buffer("float", buffers["x"]),
        "y": Buffer("float", buffers.result, is_written=True),
        "kept_values": values_group(resource, leaves),
        "nnz_map": Buffer("uint", leaves.nnz_map),
        "data_offset_map": Buffer("uint", leaves.data_offset_map),
        **{"rows": rows, "inputs": inputs, "outputs": resource.spec.out_channels},
        **{"bands": bands, "kept": resource.values.shape[0]},
    }
    return [
        task_launch(
            ["sparse_transposed.cl"],
            arguments,
            dtype="float32",
            defines={"BLOCK_OC": resource.block_oc},
            tasks=ceil_div(rows, TILE),
            workers=worker_count(device, op.work * op.density / device.vector_width),
            scratch={"partial": inputs * TILE, "sums": inputs * TILE},
        )
    ]
