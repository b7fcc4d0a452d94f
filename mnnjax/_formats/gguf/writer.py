"""Writes GGUF, through the `gguf` package."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from mnnjax._formats.atomic_write import replacing


class Encoded(NamedTuple):
    shape: tuple[int, ...]
    type: gguf.GGMLQuantizationType
    data: np.ndarray  # An entry of its first axis is a row of the tensor.


def write_gguf(op: str, path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Encoded]) -> None:
    """Replaces the file in one step. `metadata` holds numbers, texts, and lists or vectors of them."""
    values = dict(metadata)
    writer = gguf.GGUFWriter(None, values.pop(gguf.Keys.General.ARCHITECTURE))
    for key, value in values.items():
        if type(value) is int:  # llama.cpp wants sizes and ids unsigned
            writer.add_uint32(key, value)
        elif isinstance(value, list | np.ndarray):
            writer.add_array(key, value if isinstance(value, list) else value.tolist())
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (shape, kind, data) in tensors.items():
        # With any dtype but uint8, the shape is taken as it is given, and not as that of the bytes.
        writer.add_tensor_info(name, shape, np.dtype(np.float32), data.nbytes, kind)
    with replacing(op, path) as draft, contextlib.closing(writer):
        writer.write_header_to_file(draft)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors.values():  # Only one transposed weight is copied at a time.
            writer.write_tensor_data(np.ascontiguousarray(tensor.data))
