"""The scheme for layers that multiply in integers."""

import dataclasses

import jax.numpy as jnp

from mnnjax._compress.schemes import Layer, LayerData, Quant, Scheme
from mnnjax._ops.resource import Resource


@dataclasses.dataclass(frozen=True, kw_only=True)
class Int8(Scheme):
    """Rounds both the weights and the inputs of layers to bytes, so that they multiply in integers.

    Attributes:
        weight_bits: 8, or 7 held in 8. None chooses.
        inputs: "auto", "grid" or "rows".
    """

    weight_bits: int | None = None
    inputs: str = "auto"

    def __post_init__(self) -> None:
        if self.weight_bits not in (None, 7, 8):
            raise ValueError(f"Int8: weight_bits={self.weight_bits!r} must be 7, 8, or None to choose.")
        if self.inputs not in ("auto", "grid", "rows"):
            raise ValueError(f'Int8: inputs={self.inputs!r} must be "auto", "grid" or "rows".')

    @property
    def _takes_grid(self) -> bool:
        return self.inputs != "rows"

    @property
    def _insists_on_grid(self) -> bool:
        return self.inputs == "grid"

    def for_layer(self, layer: Layer) -> Scheme | None:
        if "lookup" in layer.uses:
            return Quant(8).for_layer(layer)
        if "depthwise" in layer.uses or (layer.is_tiny and "conv" in layer.uses):
            return _Int8OnGrid(**vars(self))
        return super().for_layer(layer)

    def _pack(self, layer: LayerData) -> Resource:
        bits = self.weight_bits or 8
        quant = Quant(
            bits, storage_bits=8, block_size=None, symmetric=True, scale_dtype=jnp.float32, method="minmax"
        )
        return quant._pack(layer)._with_rounding("rows")


class _Int8OnGrid(Int8):
    """Takes a layer that gains nothing by itself, but lets its neighbours stay in bytes."""

    _needs_grid = True
