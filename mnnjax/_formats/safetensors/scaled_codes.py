"""The integer weights of compressed-tensors, quanto and bitsandbytes' int8."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mnnjax._formats.bit_fields import signed
from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.named_weights import NamedWeight
from mnnjax._formats.safetensors.quantized import (
    Module,
    StoredCodes,
    check_shape,
    coded_weight,
    group_size,
    word_fields,
)
from mnnjax._formats.safetensors.settings import integer_weight_settings
from mnnjax._ops.resource import ceil_div


def _scaled(
    module: Module, shape: tuple[int, ...], bits: int, codes: Callable[[], np.ndarray]
) -> NamedWeight:
    """Codes with the `weight_scale` and `weight_zero_point` of compressed-tensors."""
    scales, zero, outputs = module.need("weight_scale", "float"), module.get("weight_zero_point"), shape[0]
    if scales.size > 1 and (scales.shape[0] != outputs or (len(shape) > 2 and scales.size != outputs)):
        raise UnsupportedLayer(
            f"its scales of shape {scales.shape} do not follow its {outputs} output channels"
        )
    rows = min(scales.size, outputs)
    blocks = scales.size // rows

    def zeros() -> np.ndarray:
        assert zero
        if zero.dtype == np.int32:  # packed along the outputs
            check_shape(zero, (ceil_div(rows * bits, 32), blocks))
            return signed(word_fields(zero.read().T, bits, rows), bits).T
        check_shape(module.need("weight_zero_point", "int8"), scales.shape)
        return zero.read().reshape(rows, blocks)

    order: Any = module.get("weight_g_idx") and module.need("weight_g_idx", "int", 1).read().astype(np.int64)
    schemes = integer_weight_settings(module.settings())
    sizes = {group_size(scheme, shape[1], blocks) for scheme in schemes} - {None}
    stored = StoredCodes(
        shape,
        bits,
        codes,
        lambda: scales.read().reshape(rows, blocks),
        zeros if zero else None,
        sizes.pop() if len(sizes) == 1 else None,
        None if order is None or len(shape) > 2 or (order == -1).all() else order,
    )
    return coded_weight(module, "compressed-tensors", stored)


def packed(module: Module) -> NamedWeight:
    """compressed-tensors' `weight_packed`, `[O, I * bits / 32]`."""
    words = module.get("weight_packed")
    if words and words.dtype == np.uint8:
        raise UnsupportedLayer("compressed-tensors packs floats of 4 or 6 bits so, which are no uniform grid")
    if not module.get("weight_shape") or module.get("meta"):
        raise UnsupportedLayer(
            "only the pack-quantized format of compressed-tensors is read, which has a weight_shape"
        )
    words, shape = module.need("weight_packed", "int32", 2), module.need("weight_shape", "int", 1)
    outputs, inputs = shape.reshape(2).read().tolist()
    stated = {scheme.size("num_bits", 0) for scheme in integer_weight_settings(module.settings())}
    fitting = {bits for bits in range(2, 9) if words.shape == (outputs, ceil_div(inputs * bits, 32))}
    widths = fitting & stated if stated else fitting
    if len(widths) != 1:
        raise UnsupportedLayer(
            f"its words of shape {words.shape} do not show the bits of {(outputs, inputs)} codes"
        )
    bits = widths.pop()
    return _scaled(
        module, (outputs, inputs), bits, lambda: signed(word_fields(words.read(), bits, inputs), bits)
    )


def _by_channel(
    module: Module, encoding: str, codes: Tensor, scales: Tensor, divisor: int = 1
) -> NamedWeight:
    if scales.size > 1 and not scales.shape[:1] == (scales.size,) == codes.shape[:1]:
        raise UnsupportedLayer(f"its scales of shape {scales.shape} do not follow its output channels")

    def read() -> np.ndarray:
        return scales.read().astype(np.float32).reshape(-1, 1) / divisor

    return coded_weight(module, encoding, StoredCodes(codes.shape, 8, codes.read, read))


def int8(module: Module) -> NamedWeight:
    """An int8 `weight`, with the scales of bitsandbytes or of compressed-tensors."""
    codes = module.need("weight", "int8")
    if module.get("SCB"):
        if (tiling := module.get("weight_format")) and tiling.read().any():
            raise UnsupportedLayer("bitsandbytes has tiled its codes for one kind of GPU")
        return _by_channel(module, "bitsandbytes", codes, module.need("SCB", "float", 1), 127)
    if not module.get("weight_scale"):
        raise UnsupportedLayer("its weight is int8, with no scale of a known name")
    return _scaled(module, codes.shape, 8, codes.read)


def quanto(module: Module) -> NamedWeight:
    if (stored := module.get("weight._data")) and stored.dtype.name.startswith("float8"):
        raise UnsupportedLayer(f"FP8 ({stored.dtype}) is not a uniform grid")
    codes = module.need("weight._data", "int8")
    return _by_channel(module, "quanto", codes, module.need("weight._scale", "float"))
