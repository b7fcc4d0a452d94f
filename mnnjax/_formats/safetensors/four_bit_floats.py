"""The checkpoints whose 4-bit codes index a table of levels: bitsandbytes' NF4, and gpt-oss's MXFP4."""

import math

import numpy as np

from mnnjax._formats.bit_fields import bit_fields, signed
from mnnjax._formats.checked_file import DamagedError, Source, Tensor
from mnnjax._formats.contents import (
    Blocks,
    StoredLayer,
    UnsupportedLayer,
    mxfp4_blocks,
    quant_layer,
    stored_spec,
)
from mnnjax._formats.json_settings import Settings
from mnnjax._formats.named_weights import NamedWeight
from mnnjax._formats.safetensors.quantized import Module
from mnnjax._ops.quant.grid import Grid
from mnnjax._ops.quant.levels import LEVELS
from mnnjax._ops.resource import ceil_div

NF4_STATE = "weight.quant_state.bitsandbytes__nf4"  # JSON, as bytes
_LONGEST_STATE = 1 << 12
_MXFP4_BLOCK = 32


def _vector(module: Module, name: str, dtype: str, size: int) -> Tensor:
    tensor = module.need(name, dtype)
    if tensor.size != size:
        raise UnsupportedLayer(f"its {name!r} has {tensor.size} values, where {size} belong")
    return tensor.reshape(size)


def nf4(module: Module) -> NamedWeight:
    """Reads a matrix that is flattened, cut into blocks, and packed with the first code in the high nibble.

    With double quantization, each block's scale is itself a code of 8 bits, into a table of the file's own.
    """
    words, text = module.get("weight"), module.need(NF4_STATE, "uint8", 1)
    if not words or text.size > _LONGEST_STATE:
        raise UnsupportedLayer("its NF4 codes are missing, or their quant_state is too long")
    try:
        state = Settings.read(Source(words.source.path, text.read().tobytes()))
    except DamagedError as error:
        raise UnsupportedLayer(f"its NF4 quant_state is damaged: {error.fault}") from None
    shape, block = state.indices("shape", ()), state.size("blocksize")
    if len(shape) != 2 or ceil_div(math.prod(shape), 2) != words.nbytes or not words.size:
        raise UnsupportedLayer(f"its {words.nbytes} bytes of NF4 codes are no matrix of shape {shape}")
    if not np.array_equal(module.need("weight.quant_map", "float").read(), LEVELS["nf4"]):
        raise UnsupportedLayer("its quant_map is not the table of NF4")
    codes = words.as_bytes()  # FSDP may have given them any type.
    (outputs, inputs), count = shape, ceil_div(math.prod(shape), block)
    is_nested = "nested_blocksize" in state
    scales = _vector(module, "weight.absmax", "uint8" if is_nested else "float", count)
    if is_nested:
        run, shift = state.size("nested_blocksize"), np.float32(sum(state.numbers("nested_offset", ())))
        table = _vector(module, "weight.nested_quant_map", "float", 256)
        factors = _vector(module, "weight.nested_absmax", "float", ceil_div(count, run))
    grid = Grid(4, math.gcd(block, inputs), True, np.dtype("f4"), levels="nf4")  # a block may span two rows

    def read(start: int, stop: int) -> Blocks:
        owners = np.arange(start * inputs, stop * inputs, grid.block_size) // block
        scale = scales.rows(owners[0], owners[-1] + 1).read()[owners - owners[0]]
        if is_nested:
            scale = table.read()[scale] * factors.read()[owners // run] + shift
        return Blocks(signed(bit_fields(codes, start * inputs, stop * inputs, 4, high_first=True), 4), scale)

    def describe(layout: str, bias: Tensor | None) -> StoredLayer:
        spec = stored_spec(words.source, words.name, (outputs, inputs), layout)
        return quant_layer(spec, grid, module.nbytes, read, bias, f"bitsandbytes {grid.description}")

    return NamedWeight(shape, tuple(module.parts), describe, "OI")


def mxfp4(module: Module) -> NamedWeight:
    """Reads `blocks`, [..., O, I / 32, 16] with the first code in the low nibble, and their exponents."""
    data, exponents = module.need("blocks", "uint8"), module.need("scales", "uint8")
    if len(data.shape) not in (3, 4) or data.shape != (*exponents.shape, _MXFP4_BLOCK // 2):
        raise UnsupportedLayer(f"its blocks {data.shape} and scales {exponents.shape} are not MXFP4's")
    *outputs, blocks = exponents.shape
    shape, grid = (*outputs, blocks * _MXFP4_BLOCK), Grid(4, _MXFP4_BLOCK, True, np.dtype("f4"), levels="fp4")

    def read(start: int, stop: int) -> Blocks:
        fields = bit_fields(data.reshape(data.size), start * shape[-1], stop * shape[-1], 4, high_first=False)
        stored = exponents.reshape(exponents.size).rows(start * blocks, stop * blocks).read()
        return mxfp4_blocks(fields.reshape(-1, _MXFP4_BLOCK), stored[:, None])

    def describe(layout: str, bias: Tensor | None) -> StoredLayer:
        spec = stored_spec(data.source, data.name, shape, layout)
        return quant_layer(spec, grid, module.nbytes, read, bias, "MXFP4")

    return NamedWeight(shape, tuple(module.parts), describe, "O" * len(outputs) + "I")
