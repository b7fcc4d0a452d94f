"""Takes the weights of a safetensors checkpoint as dense layers. Only names hint at their layouts."""

import functools
import re

from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.contents import (
    OUTPUT_FIRST,
    OUTPUT_LAST,
    Contents,
    StoredLayer,
    UnsupportedLayer,
    add_named_tensors,
    dense_layer,
    is_float,
    is_side_tensor,
)

_GPT2_PROJECTION = re.compile(r"(^|\.)(c_attn|q_attn|c_proj|c_fc)\.weight$")


def _has_gpt2_layout(tensors: dict[str, Tensor]) -> bool:
    """GPT-2 stores projections as [inputs, outputs], unlike later models that reuse its names.

    Its `c_attn` and `c_fc` widen their input, which shows the order.
    """
    return any(
        name.endswith(("c_attn.weight", "c_fc.weight")) and tensor.shape[:1] < tensor.shape[1:]
        for name, tensor in tensors.items()
    )


def _packed_format(name: str, tensors: dict[str, Tensor]) -> str | None:
    """The format that a tensor is part of, if it is one of those that pack codes into integers."""
    if name.endswith("qweight") or name.removesuffix("scales") + "qweight" in tensors:
        return "GPTQ or AWQ"
    if name.endswith("weight_packed"):
        return "compressed-tensors"
    return "MXFP4" if name.endswith("blocks") and name.removesuffix("blocks") + "scales" in tensors else None


def _is_weight(name: str, tensor: Tensor) -> bool:
    if tensor.dtype.name == "void8":
        return True
    if is_side_tensor(name):
        return False
    if name.endswith(("weight", "kernel")):
        return len(tensor.shape) >= 2
    # Masks, position tables and class tokens have a batch axis of 1.
    return is_float(tensor.dtype) and len(tensor.shape) in OUTPUT_FIRST and tensor.shape[0] > 1


def _natural_order(name: str) -> str:
    """Puts "layers.2" before "layers.10"; a header's own order means nothing."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), name)


def read_safetensors(tensors: dict[str, Tensor]) -> Contents:
    tensors = {name: tensors[name] for name in sorted(tensors, key=_natural_order)}
    is_gpt2 = _has_gpt2_layout(tensors)

    def describe(name: str, bias: Tensor | None) -> StoredLayer:
        weight = tensors[name]
        if packed := _packed_format(name, tensors):
            raise UnsupportedLayer(f"it is part of a packed {packed} layer, which is not read")
        if weight.dtype.name == "void8":
            raise UnsupportedLayer("its type is an FP4, FP6 or FP8 format, which is not a uniform grid")
        if weight.dtype.name.startswith("float8"):
            raise UnsupportedLayer(f"FP8 ({weight.dtype}) is not a uniform grid")
        for kind in ("nf4", "fp4"):
            if f"{name}.quant_state.bitsandbytes__{kind}" in tensors:
                raise UnsupportedLayer(f"{kind.upper()} is not a uniform grid")
        outputs_last = name.endswith("kernel") or (is_gpt2 and _GPT2_PROJECTION.search(name))
        layout = (OUTPUT_LAST if outputs_last else OUTPUT_FIRST).get(len(weight.shape))
        if layout is None:
            raise UnsupportedLayer(f"its shape {weight.shape} has more than two spatial axes")
        return dense_layer(weight, layout, bias)

    contents = Contents("safetensors")
    weights = [
        name for name, tensor in tensors.items() if _is_weight(name, tensor) or _packed_format(name, tensors)
    ]
    add_named_tensors(contents, tensors, {name: functools.partial(describe, name) for name in weights})
    return contents
