"""The scheme for layers that multiply in integers."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax._compress.int8.balance import InputMeans, balanced
from mnnjax._compress.schemes import Layer, LayerData, Quant, Scheme
from mnnjax._ops import policy
from mnnjax._ops.quant.grid import QuantRows, make_grid
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import Resource
from mnnjax._ops.target import current_target
from mnnjax._weight_spec import WeightSpec, host_matrix

_CHUNK = 1 << 17  # So many weights are rounded at a time, which keeps temporaries in the cache.


def _is_small(spec: WeightSpec) -> bool:
    """Whether the layer has so few weights that each one's error counts, and fitting them takes no time."""
    return math.prod(spec.shape) < 1 << 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Int8(Scheme):
    """Rounds both the weights and the inputs of layers to bytes, so that they multiply in integers.

    Each output channel has one scale. With `calibration=`, convolutions that feed each other get fixed grids
    for their inputs, and pass bytes from one to the next. Depthwise and tiny convolutions are then taken
    too. Every other layer, and each whose grid would cost too much accuracy, rounds each row or pixel of its
    input by itself. A layer reads floats if even that costs too much. Lookup tables get `Quant(8)`.

    Attributes:
        weight_bits: 8, or 7, which are held in 8 and run up to twice as fast on x86 without VNNI. "mixed"
            gives 8 only to the layers that need them. None is "mixed" on x86, and 8 elsewhere. Depthwise
            layers always get 8.
        inputs: "auto" chooses as above. "rows" rounds by rows everywhere. "grid" needs calibration, and
            fixes a grid for every layer that the function applies once, whatever that costs.
    """

    weight_bits: int | str | None = None
    inputs: str = "auto"
    _rounds_rows: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if self.weight_bits not in (None, 7, 8, "mixed"):
            raise ValueError(f'Int8: weight_bits={self.weight_bits!r} must be 7, 8, "mixed" or None.')
        if self.inputs not in ("auto", "grid", "rows"):
            raise ValueError(f'Int8: inputs={self.inputs!r} must be "auto", "grid" or "rows".')

    @property
    def _loses_little(self) -> bool:
        return False

    @property
    def _takes_grid(self) -> bool:
        return self.inputs != "rows"

    @property
    def _insists_on_grid(self) -> bool:
        return self.inputs == "grid"

    @property
    def _takes_moments(self) -> bool:
        return True

    def for_layer(self, layer: Layer) -> Scheme | None:
        if "lookup" in layer.uses:
            return Quant(8).for_layer(layer)
        if "depthwise" in layer.uses or (layer.is_tiny and "conv" in layer.uses):
            return _Int8OnGrid(**vars(self)) if self._takes_grid else None
        return super().for_layer(layer)

    def _widths(self, spec: WeightSpec) -> tuple[int, ...]:
        """Returns the bits that a layer may get, the fastest first."""
        if spec.is_depthwise:
            return (8,)
        if self.weight_bits in (7, 8):
            return (int(self.weight_bits),)
        return (7, 8) if self.weight_bits or policy.gains_from_seven_bits(current_target()) else (8,)

    def _wants_data(self, spec: WeightSpec) -> bool:
        """A CNN's first layers may read channels whose mean dwarfs their spread, which any image shows."""
        return bool(spec.kernel) and not spec.is_depthwise and _is_small(spec)

    def _pack(self, layer: LayerData) -> Resource:
        widths = self._widths(layer.spec)
        bits = widths[-1] if _is_small(layer.spec) else widths[0]
        if layer.moment is None:
            return pack_balanced(layer, bits, InputMeans.typical(layer.spec.in_channels))
        quant = Quant(bits, storage_bits=8, block_size=None, symmetric=True, scale_dtype=jnp.float32)
        return quant._pack(layer)._with_rounding("rows")

    def _fake(self, weight: jax.Array, spec: WeightSpec, sparsity: Any) -> jax.Array:
        raise ValueError(
            f"fake_compress: {self} also rounds each layer's inputs, which no change of the weights can "
            "repeat. Train with Quant(8, block_size=None, symmetric=True), and then compress with Int8()."
        )


class _Int8OnGrid(Int8):
    """Takes a layer that gains nothing by itself, but lets its neighbours stay in bytes."""

    _needs_grid = True


def pack_balanced(layer: LayerData, bits: int, means: InputMeans) -> Resource:
    """Packs a layer that rounds its rows, with no mean error on such inputs."""
    spec, matrix = host_matrix("Int8", layer.weight, **layer.axes)
    grid = make_grid("Int8", spec.group_inputs, bits, None, True, jnp.float32)
    group_of = np.arange(spec.out_channels) // (spec.out_channels // spec.groups)
    step = max(1, _CHUNK // spec.depth)

    def chunks() -> Iterator[QuantRows]:
        for start in range(0, len(matrix), step):
            rows, groups = matrix[start : start + step], group_of[start : start + step]
            own = InputMeans(*(array.reshape(spec.groups, 1, -1)[groups] for array in means))
            yield balanced(np.ascontiguousarray(rows.astype(np.float32, order="K")), grid, own)

    return QuantResource._from_rows(spec, grid, chunks(), storage_bits=8)._with_rounding("rows")
