"""Finds the weights among a safetensors checkpoint's tensors, whichever framework or quantizer saved it."""

import functools
import re
from collections.abc import Callable, Mapping

from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.contents import Contents, StoredLayer, dense_layer, is_float, is_matrix_shape
from mnnjax._formats.json_settings import Settings
from mnnjax._formats.named_weights import NamedWeight, add_named_tensors, float_weight, unread_weight
from mnnjax._formats.safetensors import four_bit_floats, gptq_awq, quantized, scaled_codes
from mnnjax._formats.safetensors.file_layout import read_header
from mnnjax._formats.safetensors.reparametrized import reparametrized
from mnnjax._formats.safetensors.settings import quantization_settings
from mnnjax._formats.tensor_names import TensorNames, is_weight_name, split_name

# The readers of quantized weights, by the end of the name of the tensor that shows the format.
QUANTIZED: dict[str, Callable[[quantized.Module], NamedWeight]] = {
    four_bit_floats.NF4_STATE: four_bit_floats.nf4,
    "qweight": gptq_awq.gptq_or_awq,
    "weight_packed": scaled_codes.packed,
    "weight._data": scaled_codes.quanto,
    "weight": scaled_codes.int8,
}
_UNREAD = {  # These formats are recognized in the same way, but not read.
    "weight._data._data": "quanto keeps the shape and the bits of its packed weights outside the checkpoint",
    "W_q": "HQQ's packing is not read",
    "q_weight": "EXL2's packing is not read",
    "trellis": "EXL3 is not a uniform grid",
    "codebooks": "AQLM is not a uniform grid",
    "_weight_qdata": "torchao's packing is not read",
    "compressed": "compressed-tensors' sparse formats are not read",
}
_QUANTIZERS_DATA = re.compile(r"qzeros|g_idx|codes|bitmask|meta|(^|_)(ids|index|indices|idx)$")


def _why_unread(name: str, tensors: Mapping[str, Tensor]) -> str | None:
    """The reason against a tensor that is part of a weight in a format that no resource holds."""
    tensor, (module, _, _) = tensors[name], split_name(name)
    if f"{name}.quant_state.bitsandbytes__fp4" in tensors:
        return "bitsandbytes' FP4 has other levels than the standard one, and only its NF4 is read"
    if tensor.dtype.name == "uint32" and name == f"{module}weight" and f"{module}scales" in tensors:
        return "MLX's packing is not read"
    return next((reason for end, reason in _UNREAD.items() if f".{name}".endswith(f".{end}")), None)


def _keras_depthwise(name: str, tensor: Tensor) -> NamedWeight | None:
    """Keras has [H, W, channels, multiplier] where Flax has [H, W, 1, channels * multiplier]."""
    leaf, shape = split_name(name)[1], tensor.shape
    is_named = leaf == "depthwise_kernel" or (leaf == "kernel" and "depthwise" in name and shape[-1] == 1)
    if not is_named or len(shape) not in (3, 4):
        return None
    kernel = tensor.reshape(*shape[:-2], 1, shape[-2] * shape[-1])

    def describe(layout: str, bias: Tensor | None) -> StoredLayer:
        return dense_layer(kernel, layout, bias, groups=shape[-2])

    return NamedWeight(kernel.shape, (name,), describe, "HWIO"[-len(shape) :])


def _find_weight(
    name: str, tensors: Mapping[str, Tensor], names: TensorNames, settings: Callable[[], Settings]
) -> tuple[str, NamedWeight] | None:
    """The weight that a tensor is the main part of, with its name."""
    tensor, leaf = tensors[name], split_name(name)[1]
    end = next((end for end in QUANTIZED if f".{name}".endswith(f".{end}")), None)
    if reason := _why_unread(name, tensors):
        return name, unread_weight(name, reason)
    if tensor.dtype.name == "void8" and "scale" not in leaf:
        return name, unread_weight(name, "its type is an FP4, FP6 or FP8 format, which is not a uniform grid")
    if end == four_bit_floats.NF4_STATE:
        return None  # it is read with its codes
    try:
        if end == "weight" and (prefix := name.removesuffix(end)) + four_bit_floats.NF4_STATE in tensors:
            return name, four_bit_floats.nf4(quantized.Module(prefix, tensors, settings))
        if name.endswith("blocks") and (prefix := name.removesuffix("blocks")) + "scales" in tensors:
            own_name = prefix[:-1] if prefix.endswith("_") else prefix + "weight"
            return own_name, four_bit_floats.mxfp4(quantized.Module(prefix, tensors, settings))
        if end and (end != "weight" or (tensor.dtype.name == "int8" and len(tensor.shape) >= 2)):
            module = quantized.Module(name.removesuffix(end), tensors, settings)
            return module.prefix + "weight", QUANTIZED[end](module)
    except ValueError as reason:  # of the weight, or of the settings that it needs
        return name, unread_weight(name, str(reason).removesuffix("."))
    if not names.may_be_weight(name):
        return None
    if tensor.dtype.name.startswith("float8"):
        return name, unread_weight(name, f"FP8 ({tensor.dtype}) is not a uniform grid")
    if is_float(tensor.dtype):
        return name, _keras_depthwise(name, tensor) or float_weight(name, tensor)
    may_be_codes = (
        tensor.dtype.kind in "iuc" and tensor.dtype.name != "int64" and is_matrix_shape(tensor.shape)
    )
    if is_weight_name(name) or (may_be_codes and not _QUANTIZERS_DATA.search(leaf)):
        return name, unread_weight(name, f"it is {tensor.dtype}, in no format that is read")
    return None


def _natural_order(name: str) -> str:
    """Puts "layers.2" before "layers.10"; a header's own order means nothing."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), name)


def read_safetensors(tensors: dict[str, Tensor]) -> Contents:
    contents = Contents("safetensors")
    if not tensors:
        return contents
    source = next(iter(tensors.values())).source
    settings = functools.cache(lambda: quantization_settings(source.path.parent))
    weights, vectors = reparametrized(tensors)
    tensors = dict(sorted((tensors | vectors).items(), key=lambda item: _natural_order(item[0])))
    claimed = {part for weight in weights.values() for part in weight.parts}
    names = TensorNames({name: tensor.shape for name, tensor in tensors.items()})
    for name in tensors:
        if name not in claimed and (found := _find_weight(name, tensors, names, settings)):
            weights.setdefault(*found)
    weights = {name: weights[name] for name in sorted(weights, key=_natural_order)}
    add_named_tensors(contents, tensors, weights, read_header(source)[1].get("format", ""))
    return contents
