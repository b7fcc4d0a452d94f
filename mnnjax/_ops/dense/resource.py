"""Float weights reordered into tiles of output channels."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._ops.op import FLOAT_TYPES, dtype_name
from mnnjax._ops.resource import (
    TILE,
    Leaf,
    Resource,
    ceil_div,
    from_tiles,
    pack_bias,
    resource_class,
    to_tiles,
)
from mnnjax._weight_spec import WeightSpec, host_matrix, make_spec
from opencl_ffi import pinned


@resource_class
class TiledResource(Resource):
    """The leaves of dense and Strassen resources: `weight[o // TILE, k, o % TILE]`, k in H, W, I order.

    Tiles run across group boundaries, so narrow groups waste no memory.
    """

    LEAVES: ClassVar[dict[str, Leaf]] = {"weight": Leaf(3), "bias": Leaf(1)}

    weight: jax.Array  # storage_dtype[tiles, K, TILE]

    @property
    def storage_dtype(self) -> np.dtype:
        """The type in which the kernels read the weight."""
        return np.dtype(self.weight.dtype if self.weight.dtype.name in FLOAT_TYPES else np.float32)

    def _kernel_dtypes(self) -> dict[str, Any]:
        return {"weight": self.storage_dtype}

    def _options(self) -> dict[str, Any]:
        is_narrow = self.storage_dtype != np.float32
        return super()._options() | ({"storage_dtype": self.storage_dtype.name} if is_narrow else {})

    def _leaf_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (ceil_div(self.spec.out_channels, TILE), self.spec.depth, TILE)}

    def _matrix(self) -> jax.Array:
        rows = from_tiles(jnp.asarray(self.weight, jnp.float32), self.spec.out_channels)
        return rows.reshape(self.spec.matrix_shape)

    def _canonical(self) -> dict[str, np.ndarray]:
        rows = from_tiles(np.asarray(self.weight), self.spec.out_channels)
        return {"weight": rows.reshape(self.spec.matrix_shape)}

    @classmethod
    def _from_canonical(cls, spec: WeightSpec, arrays: Mapping[str, np.ndarray], **options: Any) -> Self:
        bias = pack_bias("load", arrays.get("bias"), spec)
        weight = _tile_matrix(arrays["weight"], options.pop("storage_dtype", np.float32))
        return cls(spec=spec, weight=weight, bias=bias, **options)


@resource_class
class DenseResource(TiledResource):
    """A float weight from `pack_dense`."""

    winograd: bool = False

    def _details(self) -> list[str]:
        details = ["winograd"] if self.winograd else []
        return details if self.storage_dtype == np.float32 else [*details, self.storage_dtype.name]


def _tile_matrix(matrix: np.ndarray, dtype: Any) -> jax.Array:
    channels, taps, inputs = matrix.shape
    tiles = pinned.allocate((ceil_div(channels, TILE), taps, inputs, TILE), dtype)
    for tile, start in zip(tiles, range(0, channels, TILE), strict=True):
        rows = matrix[start : start + TILE]
        tile[..., : len(rows)] = rows.transpose(1, 2, 0)
    return pinned.freeze(tiles.reshape(len(tiles), taps * inputs, TILE))


def check_storage_dtype(op: str, storage_dtype: Any) -> np.dtype:
    if storage_dtype is None or dtype_name(storage_dtype) not in FLOAT_TYPES:
        raise ValueError(
            f"{op}: storage_dtype={storage_dtype!r} must be jnp.float32, jnp.bfloat16 or jnp.float16. "
            "For fewer bits, use pack_quant."
        )
    return np.dtype(storage_dtype)


def _check_range(op: str, matrix: np.ndarray, storage_dtype: np.dtype) -> None:
    if storage_dtype in (np.float32, matrix.dtype):
        return
    largest = np.array(max(matrix.max(), -matrix.min()))
    with np.errstate(over="ignore"):
        if np.isinf(largest.astype(storage_dtype)):
            raise ValueError(
                f"{op}: the weight reaches {largest}, but storage_dtype={storage_dtype} holds at most "
                f"{float(jnp.finfo(storage_dtype).max):g}. Choose a type with a wider range."
            )


def tile_weight(
    op: str, weight: Any, layout: str | None, groups: int, storage_dtype: Any = jnp.float32
) -> tuple[WeightSpec, jax.Array]:
    """Checks a weight, concrete or traced, and reorders it into tiles."""
    dtype = check_storage_dtype(op, storage_dtype)
    if isinstance(weight, jax.core.Tracer):
        spec = make_spec(op, weight.shape, weight.dtype, layout, groups)
        return spec, to_tiles(spec.to_matrix(jnp.asarray(weight, dtype)).reshape(-1, spec.depth))
    spec, matrix = host_matrix(op, weight, layout, groups)
    _check_range(op, matrix, dtype)
    return spec, _tile_matrix(matrix, dtype)


def pack_dense(
    weight: Any,
    bias: Any = None,
    *,
    layout: str | None = None,
    groups: int = 1,
    winograd: bool = False,
    storage_dtype: Any = jnp.float32,
) -> DenseResource:
    """Packs a float weight.

    Args:
        weight: A convolution kernel or a matrix. It may be traced.
        bias: `[O]`, or None.
        layout: The weight's axes. The default follows the rank: "IO", "WIO" or "HWIO".
        groups: The number of channel groups; the weight's I axis holds the inputs of one group.
        winograd: Lets 3x3, stride 1 convolutions without groups use Winograd's F(4x4, 3x3), which
            is faster and has an error of up to 1e-4 of the largest output, against 2e-5. The kernels
            transform the weight as they read it, so the resource is no larger and can be trained.
        storage_dtype: `jnp.bfloat16` or `jnp.float16` rounds the weight to that type, which halves its
            memory and the time of one row. Sums and the bias stay float32.

    Example:
        >>> pack_dense(np.ones((3, 3, 8, 16), np.float32))
        DenseResource(3x3x8x16 HWIO, 4.6 kB)
    """
    spec, tiles = tile_weight("pack_dense", weight, layout, groups, storage_dtype)
    bias = pack_bias("pack_dense", bias, spec)
    return DenseResource(spec=spec, weight=tiles, bias=bias, winograd=bool(winograd))
