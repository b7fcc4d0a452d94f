"""The arguments of each family's quant_weights.h."""

from typing import Any

import numpy as np

from mnnjax._ops.kernel_source import Buffer, Group
from mnnjax._ops.quant.levels import LEVELS
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.resource import TILE
from opencl_ffi import Image


def image_size(resource: QuantResource) -> tuple[int, int]:
    """The codes as RGBA pixels, with a row for each tile."""
    tiles, words, _ = resource.codes.shape
    return words * TILE // 4, tiles


def scale_defines(resource: QuantResource) -> dict[str, Any]:
    """For the GPU kernels that need as constants what the others take as arguments."""
    return {"HALF_SCALES": resource.scale.dtype == np.float16, "SYMMETRIC": resource.symmetric}


def reader(resource: QuantResource, buffers: Any, family: str, image: bool = False) -> Group:
    half_scales, is_gpu = resource.scale.dtype == np.float16, family == "gpu"
    codes = Image.of(buffers.codes, *image_size(resource)) if image else buffers.codes
    scale_type = "uint2" if is_gpu else "ushort" if half_scales else "float"
    arguments = {
        "codes": Buffer("uint4" if is_gpu else "uint", codes),
        "scale": Buffer(scale_type, buffers.scale),
        "offset": Buffer(scale_type, buffers.offset),
        "coefficient": Buffer("float", buffers.coefficient),
        "words": resource.codes.shape[1],
        "blocks": resource.scale.shape[1],
        "block_size": resource.block_size,
        "symmetric": resource.symmetric,
    }
    macros: dict[str, Any] = {"BITS": resource.storage_bits}
    headers = ["planes.h"]
    if resource.levels:
        macros["LEVELS"] = ", ".join(f"{float(level).hex()}f" for level in LEVELS[resource.levels])
        headers += ["levels.h"] if is_gpu else ["levels.h", "cpu/level_lookup.h"]
    if is_gpu:
        arguments |= {"inputs": resource.spec.group_inputs, "half_scales": half_scales}
    macros |= {"IMAGE": image} if is_gpu else {"HALF_SCALES": half_scales}
    return Group(arguments, (*headers, f"{family}/quant_weights.h"), macros)
