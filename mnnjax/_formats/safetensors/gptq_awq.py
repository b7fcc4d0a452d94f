"""The packed weights of GPTQ and AWQ checkpoints, which name their tensors alike."""

import re

import numpy as np

from mnnjax._formats.bit_fields import signed
from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.contents import UnsupportedLayer
from mnnjax._formats.json_settings import Settings
from mnnjax._formats.named_weights import NamedWeight
from mnnjax._formats.safetensors.quantized import (
    Module,
    StoredCodes,
    check_shape,
    coded_weight,
    group_size,
    word_fields,
)
from mnnjax._formats.safetensors.settings import check_gptq_or_awq
from mnnjax._ops.resource import ceil_div

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the field of a word that holds each of its eight columns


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
    check_shape(words, (ceil_div(inputs * bits, 32), outputs))
    check_shape(zeros, (blocks, ceil_div(outputs * bits, 32)))
    from_words = _taken_from_words(settings, bits) if version == "gptq" else None

    def read_zeros() -> np.ndarray:
        stored = zeros.read().view("<u4")
        if from_words:
            stored = stored + np.resize(np.array(from_words, "<u4"), stored.shape[1])
        fields = word_fields(stored, bits, outputs)
        if version == "gptq" and not from_words:
            fields = (fields + 1) & (2**bits - 1)
        return signed(fields, bits).T

    stored = StoredCodes(
        (outputs, inputs),
        bits,
        lambda: signed(word_fields(words.read().T, bits, inputs), bits),
        lambda: scales.read().T,
        read_zeros,
        group_size(settings, inputs, blocks),
        order.read().astype(np.int64) if order else None,
    )
    return coded_weight(module, "GPTQ", stored)


def _awq(module: Module, settings: Settings, words: Tensor, zeros: Tensor, scales: Tensor) -> NamedWeight:
    """`qweight`, `[I, O / 8]`, and `qzeros` both pack along the outputs, interleaved."""
    version = settings.text("version", settings.text("format", "gemm"))
    if version.lower() != "gemm" or settings.size("bits", settings.size("w_bit", 4)) != 4:
        raise UnsupportedLayer(f"it is in AWQ's format {version!r}, and only 4-bit GEMM is read")
    inputs, outputs, blocks = words.shape[0], 8 * words.shape[1], scales.shape[0]
    check_shape(scales, (blocks, outputs))
    check_shape(zeros, (blocks, outputs // 8))

    def read(tensor: Tensor) -> np.ndarray:
        fields = word_fields(tensor.read(), 4, outputs).reshape(-1, 8)[:, _AWQ_ORDER]
        return signed(fields, 4).reshape(-1, outputs).T

    block = group_size(settings, inputs, blocks)
    stored = StoredCodes(
        (outputs, inputs), 4, lambda: read(words), lambda: scales.read().T, lambda: read(zeros), block
    )
    return coded_weight(module, "AWQ", stored)


def gptq_or_awq(module: Module) -> NamedWeight:
    settings = module.settings()
    # The quantizers' own files of settings name no method, but each has its own key for the bits.
    guess = "awq" if "w_bit" in settings else "gptq" if "bits" in settings else ""
    if not (method := settings.text("quant_method", guess)):
        raise UnsupportedLayer(
            "GPTQ and AWQ weights need the quantization_config of their config.json, beside the file"
        )
    if method not in ("gptq", "awq"):
        raise UnsupportedLayer(f"it is packed by {method!r}, which is not read")
    check_gptq_or_awq(settings)
    words, zeros = module.need("qweight", "int32", 2), module.need("qzeros", "int32", 2)
    read = _gptq if method == "gptq" else _awq
    return read(module, settings, words, zeros, module.need("scales", "float", 2))
