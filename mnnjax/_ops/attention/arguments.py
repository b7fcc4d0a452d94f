"""What every attention kernel takes. kernels/attention_rows.h is the other side."""

from typing import TYPE_CHECKING, Any

import numpy as np

from mnnjax._ops.kernel_source import Buffer, Group
from mnnjax._ops.op import Buffers
from opencl_ffi import Constant

if TYPE_CHECKING:
    from mnnjax._ops.attention.op import Attention

_ELEMENTS = {
    **dict.fromkeys(("query", "key", "value"), "io"),
    **dict.fromkeys(("scale", "bias", "second_bias"), "float"),
    **{"mask": "uchar", "starts": "int", "stops": "int"},
}
_PLACES = (*_ELEMENTS, "result")


def row_place(op: "Attention") -> str:
    """Spells out the `Place` of `row` in `unit`, for a kernel that cannot wait to read the table of axes."""

    def offset(name: str) -> str:
        terms = [
            f"(uint)({index}) / {op.count(axes[at + 1 :])}u % {op.sizes[axis]}u * {op.stride(name, axis)}L"
            for index, axes in (("unit", op.unit_axes), ("row", op.row_axes))
            for at, axis in enumerate(axes)
            if op.stride(name, axis)
        ]
        return " + ".join(terms) or "0"

    return f"{{{', '.join(map(offset, _PLACES))}}}"


def attention_group(op: "Attention", buffers: Buffers) -> Group:
    axes = [
        [op.sizes[axis], *(op.stride(name, axis) for name in _PLACES)]
        for axis in (op.row_axes + op.unit_axes)[::-1]
    ]
    arguments: dict[str, Any] = {
        "axes": Buffer("Axis", Constant(np.array(axes or [[1]], np.int64).tobytes())),
        **{
            name: Buffer(element, buffers[name] if name in op.layout else Constant(bytes(8)))
            for name, element in _ELEMENTS.items()
        },
        "result": Buffer("io", buffers.result, is_written=True),
        "fill": np.float32(op.masking.fill),
        "adds_fill": op.masking.adds_fill,
        "biases_before_mask": op.masking.biases_before,
        "skips_hidden": op.skips_hidden,
        **{"unit_axes": len(op.unit_axes), "units": op.count(op.unit_axes)},
        **{"row_axes": len(op.row_axes), "rows": op.count(op.row_axes)},
        **{"keys": op.sizes["s"], "features": op.sizes["h"], "value_features": op.sizes["d"]},
        **{"key_pitch": op.stride("key", "s"), "key_step": op.stride("key", "h")},
        **{"value_pitch": op.stride("value", "s"), "value_step": op.stride("value", "d")},
        **{f"has_{name}": name in op.layout for name in op.OPTIONAL},
    }
    places = " ".join(f"PLACE({name})" for name in _PLACES)
    return Group(arguments, headers=("attention_rows.h",), macros={"PLACES": places})
