"""Writes GGUF version 3."""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mnnjax._formats.atomic_write import replacing
from mnnjax._formats.gguf.header import ALIGNMENT, ARRAY, NUMBER_TYPES, STRING
from mnnjax._formats.safetensors.file_layout import as_bytes
from mnnjax._ops.resource import round_up

_CODES = {np.dtype(dtype): code for code, dtype in NUMBER_TYPES.items()}
_SCALARS = {bool: np.bool_, int: np.uint32, float: np.float32}


class Encoded(NamedTuple):
    shape: tuple[int, ...]
    type: int
    data: np.ndarray  # an entry of the first axis is a row of the tensor


def _text(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    """A text, a list of texts, a NumPy vector, or a number, which gets 32 bits."""
    if isinstance(value, str):
        return struct.pack("<I", STRING) + _text(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(_text, value))
    if isinstance(value, np.ndarray):
        return struct.pack("<IIQ", ARRAY, _CODES[value.dtype], len(value)) + value.tobytes()
    number = _SCALARS[type(value)](value)
    return struct.pack("<I", _CODES[number.dtype]) + number.tobytes()


def write_gguf(op: str, path: Path, metadata: Mapping[str, Any], tensors: Mapping[str, Encoded]) -> None:
    header = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    header += [_text(key) + _value(value) for key, value in metadata.items()]
    offset = 0
    for name, (shape, kind, data) in tensors.items():
        header.append(_text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset))
        offset += round_up(data.nbytes, ALIGNMENT)
    with replacing(op, path) as draft, draft.open("wb") as stream:
        stream.writelines(header)
        for tensor in tensors.values():
            stream.write(bytes(-stream.tell() % ALIGNMENT))
            stream.write(as_bytes(tensor.data).data)
        stream.write(bytes(-stream.tell() % ALIGNMENT))
