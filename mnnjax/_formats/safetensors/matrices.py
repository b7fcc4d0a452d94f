"""The quantized matrices of a checkpoint, in the form in which a model's parameters hold them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from mnnjax._formats.checked_file import Tensor, row_ranges
from mnnjax._formats.contents import UnsupportedLayer, is_float
from mnnjax._formats.safetensors import quantized
from mnnjax._formats.safetensors.reader import QUANTIZED
from mnnjax._formats.safetensors.settings import quantization_settings
from mnnjax._ops.quant.grid import Grid, QuantRows
from mnnjax._ops.quant.levels import are_integers, as_byte_codes
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.rearrange import stack, unpack
from mnnjax._ops.resource import Resource, is_resource


def codes_name(tensors: Mapping[str, Tensor], module: str) -> str | None:
    """The end of the name of a module's codes, if its weight is quantized."""
    found = (end for end in QUANTIZED if f"{module}.{end}" in tensors)
    return next((end for end in found if not is_float(tensors[f"{module}.{end}"].dtype)), None)


def read_matrix(
    tensors: Mapping[str, Tensor], module: str, layout: str
) -> tuple[Resource, np.ndarray | None]:
    """A quantized module's weight, without its bias. Raises `UnsupportedLayer`.

    An "IO" matrix whose groups are in activation order has its inputs sorted by group. The second
    result is then that order, so that the product is `x[..., order] @ matrix`.
    """
    end = codes_name(tensors, module)
    assert end
    folder = tensors[f"{module}.{end}"].source.path.parent
    parts = quantized.Module(
        f"{module}.", tensors, lambda: quantization_settings(folder), may_sort=layout == "IO"
    )
    try:
        weight = QUANTIZED[end](parts)
    except ValueError as reason:  # of the weight, or of the settings that it needs
        raise UnsupportedLayer(str(reason).removesuffix(".")) from None
    if len(weight.shape) != 2:
        raise UnsupportedLayer(f"its weight of shape {weight.shape} is not a matrix")
    resource = weight.describe("OI", None).build()
    return dataclasses.replace(resource, spec=resource.spec.with_layout(layout)), parts.input_order


def _on_one_grid(layers: Sequence[QuantResource]) -> list[QuantResource]:
    """Returns the same values, with as many bits, scales and offsets as any of the layers needs.

    Where the layers' levels differ, they become the 8-bit codes that they equal.
    """
    share_levels = len({layer.levels for layer in layers}) == 1
    grid = Grid(
        max(layer.bits for layer in layers) if share_levels else 8,
        math.gcd(*(layer.block_size for layer in layers)),
        all(layer.symmetric for layer in layers),
        np.result_type(*(layer.scale.dtype for layer in layers)),
        levels=layers[0].levels if share_levels else None,
    )

    def chunks(layer: QuantResource) -> Iterator[QuantRows]:
        owners = np.arange(0, layer.spec.depth, grid.block_size) // layer.block_size
        for start, stop in row_ranges(layer.spec.out_channels, layer.spec.depth):
            rows = layer._rows(start, stop)
            if layer.levels and not share_levels:
                rows = rows._replace(codes=as_byte_codes(rows.codes, layer.levels))
            yield rows._replace(scale=rows.scale[:, owners], offset=rows.offset[:, owners])

    return [
        QuantResource._from_rows(layer.spec, grid, chunks(layer), storage_bits=grid.bits) for layer in layers
    ]


def stack_layers(values: Sequence[Any]) -> Any:
    """One parameter of all layers, with its exact values. If only some are quantized, it is floats."""
    forms = {(jax.tree.structure(each), *(leaf.dtype for leaf in jax.tree.leaves(each))) for each in values}
    if is_resource(values[0]) and len(forms) == 1:
        return stack(values)
    if all(isinstance(value, QuantResource) and value.spec == values[0].spec for value in values):
        tables = {value.levels for value in values}
        if len(tables) == 1 or all(map(are_integers, tables)):
            return stack(_on_one_grid(values))
    return jax.device_put(np.stack([unpack(value) if is_resource(value) else value for value in values]))
