"""Float weights reordered into tiles of output channels."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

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

    weight: jax.Array  # float32[tiles, K, TILE]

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
        return cls(spec=spec, weight=_tile_matrix(arrays["weight"]), bias=bias, **options)


@resource_class
class DenseResource(TiledResource):
    """A float weight from `pack_dense`."""

    winograd: bool = False

    def _details(self) -> list[str]:
        return ["winograd"] if self.winograd else []


def _tile_matrix(matrix: np.ndarray) -> jax.Array:
    channels, taps, inputs = matrix.shape
    tiles = pinned.allocate((ceil_div(channels, TILE), taps, inputs, TILE), np.float32)
    for tile, start in zip(tiles, range(0, channels, TILE), strict=True):
        rows = matrix[start : start + TILE]
        tile[..., : len(rows)] = rows.transpose(1, 2, 0)
    return pinned.freeze(tiles.reshape(len(tiles), taps * inputs, TILE))


def tile_weight(op: str, weight: Any, layout: str | None, groups: int) -> tuple[WeightSpec, jax.Array]:
    """Checks a weight, concrete or traced, and reorders it into tiles."""
    if isinstance(weight, jax.core.Tracer):
        spec = make_spec(op, weight.shape, weight.dtype, layout, groups)
        return spec, to_tiles(spec.to_matrix(jnp.asarray(weight, jnp.float32)).reshape(-1, spec.depth))
    spec, matrix = host_matrix(op, weight, layout, groups)
    return spec, _tile_matrix(matrix)


def pack_dense(
    weight: Any, bias: Any = None, *, layout: str | None = None, groups: int = 1, winograd: bool = False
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

    Example:
        >>> pack_dense(np.ones((3, 3, 8, 16), np.float32))
        DenseResource(3x3x8x16 HWIO, 4.6 kB)
    """
    spec, tiles = tile_weight("pack_dense", weight, layout, groups)
    bias = pack_bias("pack_dense", bias, spec)
    return DenseResource(spec=spec, weight=tiles, bias=bias, winograd=bool(winograd))
