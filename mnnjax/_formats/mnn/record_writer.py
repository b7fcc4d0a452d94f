"""Writes records as a FlatBuffer, front to back, so that no array is held longer than it takes to write."""

import struct
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mnnjax._formats.checked_file import Tensor
from mnnjax._formats.graph.model import check_file_size
from mnnjax._formats.mnn.schema import Field, Record, fields_of


class Chunks(NamedTuple):
    """A list of numbers, in pieces of the field's type."""

    pieces: Iterable[np.ndarray]


class _Writer:
    """An offset must point forward, so each is filled in once its target has been written."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self._end = stream, 0

    def add(self, data: Any, alignment: int = 1, before: int = 0) -> int:
        """Appends bytes, `before` bytes in front of a multiple of `alignment`, and returns their place."""
        self._end += self._stream.write(bytes(-(self._end + before) % alignment))
        start, self._end = self._end, self._end + self._stream.write(data)
        check_file_size(self._end)
        return start

    def fill(self, place: int, *numbers: int) -> None:
        self._stream.seek(place)
        self._stream.write(struct.pack(f"<{len(numbers)}I", *numbers))
        self._stream.seek(self._end)

    def _numbers(self, value: Any, dtype: np.dtype) -> int:
        pieces: Iterable[Any]
        if isinstance(value, Tensor):
            pieces = value.chunks()
        else:
            pieces = value.pieces if isinstance(value, Chunks) else [value]
        start = self.add(bytes(4), max(4, dtype.itemsize), before=4)
        for piece in pieces:
            self.add(np.ravel(np.asarray(piece, dtype)).view(np.uint8).data)
        self.fill(start, (self._end - start - 4) // dtype.itemsize)
        return start

    def _object(self, value: Any) -> int:
        if isinstance(value, bytes):
            return self.add(struct.pack("<I", len(value)) + value + b"\0", 4)
        return self.table(value() if callable(value) else value)

    def _target(self, value: Any, field: Field) -> int:
        if field.is_numeric:
            return self._numbers(value, np.dtype("<" + field.type))
        if not field.is_list:
            return self._object(value)
        start = self.add(bytes(4 + 4 * len(value)), 4)
        places = range(start + 4, start + 4 + 4 * len(value), 4)
        distances = [self._object(item) - at for item, at in zip(value, places, strict=True)]
        self.fill(start, len(value), *distances)
        return start

    def table(self, record: Record) -> int:
        """Each field has four bytes, as none of the schema's is longer."""
        fields = [(record[name], field) for name, field in fields_of(record.kind).items() if name in record]
        offsets = [0] * (fields[-1][1].slot + 1 if fields else 0)
        body, pointers = b"", []
        for value, field in fields:
            offsets[field.slot] = 4 + len(body)
            if field.is_numeric and not field.is_list:
                body += struct.pack("<" + field.type, value).ljust(4, b"\0")
            else:
                pointers.append((4 + len(body), value, field))
                body += bytes(4)
        vtable = struct.pack(f"<{2 + len(offsets)}H", 4 + 2 * len(offsets), 4 + len(body), *offsets)
        start = self.add(vtable + struct.pack("<i", len(vtable)) + body, 4, before=len(vtable)) + len(vtable)
        # The first field goes last, since readers check it, and so notice a file that is cut short.
        for offset, value, field in reversed(pointers):
            self.fill(start + offset, self._target(value, field) - start - offset)
        return start


def write_records(stream: BinaryIO, root: Record) -> None:
    """In place of a record, a list may have a function that makes one when its turn comes."""
    writer = _Writer(stream)
    writer.add(bytes(4))
    writer.fill(0, writer.table(root))
