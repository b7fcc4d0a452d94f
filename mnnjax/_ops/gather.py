"""Embedding lookup from a weight that `linear` also reads."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Generic

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mnnjax._ops import primitive
from mnnjax._ops.backend import Backend
from mnnjax._ops.op import FLOAT_TYPES, Candidate, Op, Operands, dtype_name
from mnnjax._ops.rearrange import check_layer
from mnnjax._ops.resource import Resource, ResourceT
from mnnjax._ops.sharding import keeping_row_sharding
from mnnjax._ops.target import Target
from mnnjax._ops.weight_format import format_of
from opencl_ffi import Device, DeviceError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gather(Op, Generic[ResourceT]):
    """The rows of `table` that the int32 vector `ids` names."""

    BATCHED = ("ids",)
    STACKED = ("table",)
    unpacks = True

    dtype: str

    @property
    def resource(self) -> ResourceT:
        return self.operands["table"]

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.operands["ids"].shape, self.resource.spec.in_channels), self.dtype)

    def reference(self, operands: Operands) -> jax.Array:
        """As in `jnp.take`, negative ids wrap once, and the rest give NaN."""
        ids, table, count = operands["ids"], operands["table"], self.resource.spec.out_channels
        rows = format_of(table).rows(table, jnp.clip(jnp.where(ids < 0, ids + count, ids), 0, count - 1))
        return jnp.where(((ids >= -count) & (ids < count))[:, None], rows, jnp.nan).astype(self.dtype)

    @property
    def work(self) -> int:
        return self.result.size

    def suits_cuda_libraries(self, target: Target) -> bool:
        return False

    @property
    def weight_bytes(self) -> int:
        return super().weight_bytes * self.result.shape[0] // self.resource.spec.out_channels

    def candidates(self, device: Device) -> Iterator[Candidate]:
        return format_of(self.resource).gather_candidates(self, device)

    @property
    def tuning_key(self) -> str:
        kind, table = format_of(self.resource), self.resource
        return (
            f"gather {kind.name} {table.shape} {kind.tuning_traits(table)} {self.result.shape} {self.dtype}"
        )

    def check_kernel_limits(self) -> None:
        if max(self.result.shape) >= 2**30:
            raise DeviceError("The kernels take at most 2^30 ids or features. Split the batch.")

    def outline(self, device: Device | None) -> tuple[str, str]:
        return "gather", ""


def _int32_ids(ids: Any, count: int) -> jax.Array:
    """Narrows ids so that those outside the table stay outside it."""
    ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise ValueError(f"shared_gather: ids are {ids.dtype}, but must be integers. Cast them to int32.")
    limits = np.iinfo(ids.dtype)
    if limits.max > np.iinfo(np.int32).max:
        ids = ids.clip(max(limits.min, -count - 1), count)
    return jnp.asarray(ids, jnp.int32)


def shared_gather(
    ids: Any,
    resource: Resource,
    *,
    dtype: DTypeLike = jnp.float32,
    backend: Backend = "auto",
    layer: Any = None,
) -> jax.Array:
    """Looks up rows of a quantized table: `jnp.take(unpack(resource, layout="OI"), ids, axis=0)`.

    It reads the very resource that `linear` uses as an output head, and applies no bias. As in
    `jnp.take`, negative ids count from the end and ids outside the table give rows of NaN.

    Args:
        ids: Integers of any shape.
        resource: A `[vocabulary, features]` table from `pack_quant(table, layout="OI")`.
        dtype: The result's type: float32, float16 or bfloat16.
        backend: "reference", "opencl", or "auto" to choose between them.
        layer: For a stack, the index of the resource to use.

    Returns:
        `[*ids.shape, features]`.

    Example:
        >>> from mnnjax import pack_quant
        >>> shared_gather(jnp.array([[0, 9]]), pack_quant(jnp.ones((10, 64)), layout="OI")).shape
        (1, 2, 64)
    """
    op = "shared_gather"
    layer = check_layer(op, resource, layer)
    if not format_of(resource).has_lookup:
        raise TypeError(
            f'{op}: expected a QuantResource, but got {resource}. Use pack_quant(table, layout="OI").'
        )
    if not resource.spec.is_pointwise:
        raise ValueError(f"{op}: {resource} is not a table. It needs a 1x1 weight without groups.")
    if dtype_name(dtype) not in FLOAT_TYPES:
        raise ValueError(f"{op}: dtype={dtype_name(dtype)} must be float32, float16 or bfloat16.")
    ids = _int32_ids(ids, resource.spec.out_channels)
    shape = (*ids.shape, resource.spec.in_channels)

    def run(ids: jax.Array, table: Resource, layer: Any) -> jax.Array:
        operands = {"ids": ids.reshape(ids.size), "table": table, "layer": layer}
        rows = primitive.run(op, Gather.of(operands, dtype=dtype_name(dtype)), operands, backend)
        return rows.reshape(shape)

    return keeping_row_sharding(run, shape, ids, resource, layer)
