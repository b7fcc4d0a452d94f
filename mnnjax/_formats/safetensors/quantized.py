"""The quantized weights of safetensors checkpoints, all of the form w = (code - zero point) * scale.

Packed codes are unsigned fields in little-endian 32-bit words, the first in the lowest bits.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.contents import (
    Blocks,
    StoredLayer,
    UnsupportedLayer,
    is_float,
    quant_layer,
    read_whole,
    signed,
    stored_spec,
    unpack_fields,
)
from mnnjax._formats.json_settings import Settings
from mnnjax._formats.named_weights import NamedWeight, computed_weight
from mnnjax._formats.safetensors.settings import check_gptq_or_awq, integer_weight_settings
from mnnjax._ops.quant.grid import Grid
from mnnjax._ops.resource import ceil_div

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the field of a word that holds each of its eight columns


class Module:
    """The tensors whose names start with `prefix`. It remembers which were asked for.

    With `may_sort`, inputs whose groups are scattered are sorted by group, as `input_order` then says.
    """

    def __init__(
        self,
        prefix: str,
        tensors: Mapping[str, Tensor],
        settings: Callable[[], Settings],
        may_sort: bool = False,
    ) -> None:
        self.prefix, self._tensors, self.settings, self.may_sort = prefix, tensors, settings, may_sort
        self.parts: dict[str, Tensor] = {}
        self.input_order: np.ndarray | None = None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def get(self, name: str) -> Tensor | None:
        if tensor := self._tensors.get(self.prefix + name):
            self.parts[self.prefix + name] = tensor
        return tensor

    def need(self, name: str, dtype: str, rank: int | None = None) -> Tensor:
        tensor = self.get(name)
        if not tensor:
            raise UnsupportedLayer(f"the checkpoint lacks its {name!r}")
        if not (is_float(tensor.dtype) if dtype == "float" else tensor.dtype.name.startswith(dtype)):
            raise UnsupportedLayer(f"its {name!r} is {tensor.dtype}, and only {dtype} is read")
        if rank not in (None, len(tensor.shape)) or not tensor.size:
            raise UnsupportedLayer(f"its {name!r} has the shape {tensor.shape}, which is not read")
        return tensor


class _Codes(NamedTuple):
    """Readers of `[O, ...]` arrays. Codes and zero points are int8, counted from their middle value."""

    shape: tuple[int, ...]
    bits: int
    codes: Callable[[], np.ndarray]
    scales: Callable[[], np.ndarray]  # [O or 1, blocks]
    zeros: Callable[[], np.ndarray] | None = None
    block: int | None = None
    block_of_input: np.ndarray | None = None


def _fields(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Returns the first `count` fields in each row of words, as uint8."""
    return unpack_fields(np.ascontiguousarray(words).view(np.uint8), count, bits, high_first=False)


def _check_shape(tensor: Tensor, *shapes: tuple[int, ...]) -> None:
    if tensor.shape not in shapes:
        raise UnsupportedLayer(f"its {tensor.name} has the shape {tensor.shape}, where {shapes[0]} belongs")


def _weight(module: Module, encoding: str, stored: _Codes) -> NamedWeight:
    shape, bits, order = stored.shape, stored.bits, stored.block_of_input
    if len(shape) < 2:
        raise UnsupportedLayer(f"its codes of shape {shape} are not a matrix")
    outputs, inputs = shape[:2]
    blocks = stored.scales().shape[1]
    block = stored.block or ceil_div(inputs, blocks)
    if order is not None:
        if order.shape != (inputs,) or order.min() < 0 or order.max() >= blocks:
            raise UnsupportedLayer(f"its g_idx does not give each of {inputs} inputs one of {blocks} groups")
        block = int(np.bincount(order).max())
        in_blocks = np.arange(inputs) // block
        if in_blocks[-1] == blocks - 1 and (np.sort(order) == in_blocks).all():
            is_sorted = (order == in_blocks).all()
            if module.may_sort and not is_sorted:
                module.input_order = np.argsort(order, kind="stable").astype(np.int32)
            order = None if is_sorted or module.may_sort else order
    elif ceil_div(inputs, block) != blocks or (inputs % blocks and not stored.block):
        raise UnsupportedLayer(
            f"its settings give no group size that cuts {inputs} inputs into {blocks} groups"
        )
    symmetric = not (stored.zeros and stored.zeros().any())
    keeps_halves = symmetric and stored.scales().dtype == np.float16  # an offset needs float32 to be exact
    grid = Grid(bits, min(block, inputs), symmetric, np.dtype("f2" if keeps_halves else "f4"))
    source = next(iter(module.parts.values())).source
    parts, nbytes = tuple(module.parts), module.nbytes

    def load() -> Blocks:
        scale = np.broadcast_to(stored.scales().astype(np.float32), (outputs, blocks))
        codes = stored.codes() if module.input_order is None else stored.codes()[:, module.input_order]
        return Blocks(codes, scale, -scale * stored.zeros() if stored.zeros and not symmetric else None)

    def scattered() -> np.ndarray:
        codes, scale, _ = load()
        return (codes - (stored.zeros()[:, order] if stored.zeros else 0) * np.float32(1)) * scale[:, order]

    def describe(layout: str, bias: Tensor | None) -> StoredLayer:
        if not layout.startswith("OI"):
            raise UnsupportedLayer(f"its codes are laid out as {layout}, which is not read")
        spec, label = stored_spec(source, parts[0], shape, layout), f"{encoding} int{bits}"
        return quant_layer(spec, grid, nbytes, read_whole(load), bias, f"{label}, block {grid.block_size}")

    if order is not None:
        label = f"{encoding} int{bits}, reordered"
        return computed_weight(source, shape, parts, label, nbytes, scattered)._replace(layout="OI")
    # A quantizer that packs has its own order. Plain codes keep that of the float weight.
    return NamedWeight(shape, parts, describe, None if parts[0].endswith(("weight", "_data")) else "OI")


def _group_size(settings: Settings, inputs: int, blocks: int) -> int | None:
    size = settings.values.get("group_size", settings.values.get("q_group_size"))
    return size if type(size) is int and size > 0 and ceil_div(inputs, size) == blocks else None


def _taken_from_words(settings: Settings, bits: int) -> list[int] | None:
    """Returns what GPTQModel subtracted from each word of zero points in turn, or None if it did not.

    GPTQ's first format stores each zero point less 1. GPTQModel subtracts from whole words, so a zero point
    of 0 borrows from the next one. At 3 bits its constants do not even line up with the fields, and since its
    release 7 it subtracts field by field there, as AutoGPTQ does.
    """
    quantizer = str(settings.section("meta").values.get("quantizer")).lower()
    if "gptqmodel" not in quantizer:
        return None
    if bits != 3:
        return [sum(1 << shift for shift in range(0, 32, bits))]
    match = re.search(r"gptqmodel:v?(\d{1,9})\.(\d{1,9})", quantizer)
    release = tuple(map(int, match.groups())) if match else None
    if release is None or (6, 0) < release < (7, 0):
        raise UnsupportedLayer(f"its 3-bit zero points may be in either of two forms, from {quantizer:.80}")
    return [0x24924924, 0x92492492, 0x49249249] if release < (7, 0) else None


def _gptq(module: Module, settings: Settings, words: Tensor, zeros: Tensor, scales: Tensor) -> NamedWeight:
    """`qweight` packs along the inputs, `[I * bits / 32, O]`; `qzeros` along the outputs."""
    order = module.get("g_idx") and module.need("g_idx", "int", 1)
    version = settings.text("checkpoint_format", settings.text("format", "gptq")).lower()
    if version not in ("gptq", "gptq_v2"):
        raise UnsupportedLayer(
            f"it is in GPTQ's format {version!r} for one kind of kernel, which is not read"
        )
    blocks, outputs = scales.shape
    bits = zeros.shape[1] * 32 // outputs
    if bits not in (2, 3, 4, 8):  # GPTQModel splits the other widths into planes
        raise UnsupportedLayer(f"its qzeros {zeros.shape} are not 2, 3, 4 or 8 bits for {outputs} outputs")
    inputs = order.size if order else words.shape[0] * 32 // bits
    _check_shape(words, (ceil_div(inputs * bits, 32), outputs))
    _check_shape(zeros, (blocks, ceil_div(outputs * bits, 32)))
    from_words = _taken_from_words(settings, bits) if version == "gptq" else None

    def read_zeros() -> np.ndarray:
        stored = zeros.read().view("<u4")
        if from_words:
            stored = stored + np.resize(np.array(from_words, "<u4"), stored.shape[1])
        fields = _fields(stored, bits, outputs)
        if version == "gptq" and not from_words:
            fields = (fields + 1) & (2**bits - 1)
        return signed(fields, bits).T

    stored = _Codes(
        (outputs, inputs),
        bits,
        lambda: signed(_fields(words.read().T, bits, inputs), bits),
        lambda: scales.read().T,
        read_zeros,
        _group_size(settings, inputs, blocks),
        order.read().astype(np.int64) if order else None,
    )
    return _weight(module, "GPTQ", stored)


def _awq(module: Module, settings: Settings, words: Tensor, zeros: Tensor, scales: Tensor) -> NamedWeight:
    """`qweight`, `[I, O / 8]`, and `qzeros` both pack along the outputs, interleaved."""
    version = settings.text("version", settings.text("format", "gemm"))
    if version.lower() != "gemm" or settings.size("bits", settings.size("w_bit", 4)) != 4:
        raise UnsupportedLayer(f"it is in AWQ's format {version!r}, and only 4-bit GEMM is read")
    inputs, outputs, blocks = words.shape[0], 8 * words.shape[1], scales.shape[0]
    _check_shape(scales, (blocks, outputs))
    _check_shape(zeros, (blocks, outputs // 8))

    def read(tensor: Tensor) -> np.ndarray:
        fields = _fields(tensor.read(), 4, outputs).reshape(-1, 8)[:, _AWQ_ORDER]
        return signed(fields, 4).reshape(-1, outputs).T

    block = _group_size(settings, inputs, blocks)
    stored = _Codes(
        (outputs, inputs), 4, lambda: read(words), lambda: scales.read().T, lambda: read(zeros), block
    )
    return _weight(module, "AWQ", stored)


def gptq_or_awq(module: Module) -> NamedWeight:
    settings = module.settings()
    method = settings.text(
        "quant_method", "awq" if "w_bit" in settings else "gptq" if "bits" in settings else ""
    )
    if method not in ("gptq", "awq"):
        raise UnsupportedLayer(
            f"it is packed by {method!r}, which is not read"
            if method
            else "GPTQ and AWQ weights need the quantization_config of their config.json, beside the file"
        )
    check_gptq_or_awq(settings)
    words, zeros = module.need("qweight", "int32", 2), module.need("qzeros", "int32", 2)
    read = _gptq if method == "gptq" else _awq
    return read(module, settings, words, zeros, module.need("scales", "float", 2))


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
            _check_shape(zero, (ceil_div(rows * bits, 32), blocks))
            return signed(_fields(zero.read().T, bits, rows), bits).T
        _check_shape(module.need("weight_zero_point", "int8"), scales.shape)
        return zero.read().reshape(rows, blocks)

    order: Any = module.get("weight_g_idx") and module.need("weight_g_idx", "int", 1).read().astype(np.int64)
    sizes = {
        _group_size(scheme, shape[1], blocks) for scheme in integer_weight_settings(module.settings())
    } - {None}
    stored = _Codes(
        shape,
        bits,
        codes,
        lambda: scales.read().reshape(rows, blocks),
        zeros if zero else None,
        sizes.pop() if len(sizes) == 1 else None,
        None if order is None or len(shape) > 2 or (order == -1).all() else order,
    )
    return _weight(module, "compressed-tensors", stored)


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
    widths = {scheme.size("num_bits", 0) for scheme in integer_weight_settings(module.settings())} or set(
        range(2, 9)
    )
    widths = {
        bits for bits in widths if 2 <= bits <= 8 and words.shape == (outputs, ceil_div(inputs * bits, 32))
    }
    if len(widths) != 1:
        raise UnsupportedLayer(
            f"its words of shape {words.shape} do not show the bits of {(outputs, inputs)} codes"
        )
    bits = widths.pop()
    return _scaled(module, (outputs, inputs), bits, lambda: signed(_fields(words.read(), bits, inputs), bits))


def _by_channel(
    module: Module, encoding: str, codes: Tensor, scales: Tensor, divisor: int = 1
) -> NamedWeight:
    if scales.size > 1 and (*scales.shape[:1], scales.size) != codes.shape[:1] * 2:
        raise UnsupportedLayer(f"its scales of shape {scales.shape} do not follow its output channels")

    def read() -> np.ndarray:
        return scales.read().astype(np.float32).reshape(-1, 1) / divisor

    return _weight(module, encoding, _Codes(codes.shape, 8, codes.read, read))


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
