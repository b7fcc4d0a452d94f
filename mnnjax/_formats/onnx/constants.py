"""ONNX's tensors and their types. A large tensor's data stays in its file until it is read."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx

from mnnjax._formats.bit_fields import bit_fields
from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.onnx.protobuf import PLACE_KEY
from mnnjax._ops.resource import ceil_div

_NARROW_TYPES = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}
_NARROW_TYPES |= {"FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


class Constant(NamedTuple):
    """An ONNX tensor. Types narrower than a byte have their packed bytes as `data`."""

    data: Tensor
    shape: tuple[int, ...]
    type: str

    @property
    def bits(self) -> int:
        return _NARROW_TYPES.get(self.type, 8 * self.data.dtype.itemsize)

    def read(self) -> np.ndarray:
        """Reads the values, and unpacks narrow ones."""
        if self.bits >= 8:
            return self.data.read()
        fields = bit_fields(self.data, 0, math.prod(self.shape), self.bits, high_first=False)
        return fields.view(dtype_of(self.type)).reshape(self.shape)


def dtype_of(kind: str | int) -> np.dtype:
    """Gives the dtype for a data type's name or number."""
    number = onnx.TensorProto.DataType.Value(kind) if isinstance(kind, str) else kind
    return onnx.helper.tensor_dtype_to_np_dtype(number)


def type_name(number: int) -> str:
    names = onnx.TensorProto.DataType
    return names.Name(number) if number in names.values() else f"type {number}"


def read_constant(model_file: Source, proto: Any) -> Constant:
    source, shape, label = model_file, tuple(proto.dims), f"tensor {proto.name!r}"
    entries = {entry.key: entry.value for entry in proto.external_data}
    is_external = proto.data_location == onnx.TensorProto.EXTERNAL
    kind = type_name(proto.data_type)
    if kind == "STRING" or kind.startswith("type "):  # The onnx package does not know the second.
        return Constant(source.tensor(0, (0,), "u1", label), shape, kind)
    try:
        dtype: Any = dtype_of(kind)
        if PLACE_KEY in entries:
            offset, size = map(int, entries[PLACE_KEY].split())
        elif is_external:
            location = entries["location"] + ""  # Text that is not UTF-8 comes as bytes, and fails here.
            offset, size = int(entries.get("offset", 0)), int(entries.get("length", 0))
        else:
            raw = proto.raw_data or onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(proto)).raw_data
            source, offset, size = Source(source.path, raw), 0, len(raw)
    except (ValueError, KeyError, TypeError) as error:
        raise source.damaged(f"{label} is malformed ({error})") from None
    if is_external and PLACE_KEY not in entries:
        source = source.beside(location)
    if kind in _NARROW_TYPES:
        data = source.tensor(offset, (ceil_div(math.prod(shape) * _NARROW_TYPES[kind], 8),), "u1", label)
    else:
        data = source.tensor(offset, shape, dtype, label)
    if min(shape, default=0) < 0 or (size and size != data.nbytes):
        raise model_file.damaged(f"{label} of shape {shape} has {size} bytes")
    return Constant(data, shape, kind)
