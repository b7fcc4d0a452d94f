"""Reads FlatBuffers tables by slot. The `flatbuffers` package follows offsets without checking them."""

from collections.abc import Iterator
from typing import Any

from mnnjax._formats.checked_file import Source, Tensor

_LONGEST_LIST = 1 << 20  # of tables, numbers or characters; arrays of weights are not lists
_LONGEST_NAME = 1 << 12


class Table:
    def __init__(self, source: Source, pointer: int, what: str) -> None:
        """The table that the offset at byte `pointer` leads to. `what` names it in errors."""
        self.source, self.what = source, what
        self._start = self._follow(pointer)
        self._vtable = self._start - source.number("i", self._start, what)
        self._vtable_size = source.number("H", self._vtable, what)
        if self._vtable_size < 4 or self._vtable_size % 2:
            raise source.damaged(f"{what} is not a table")
        source.check(self._start, source.number("H", self._vtable + 2, what), what)

    def _follow(self, pointer: int) -> int:
        return pointer + self.source.number("I", pointer, self.what)

    def _position(self, slot: int) -> int | None:
        entry = 4 + 2 * slot
        offset = self.source.number("H", self._vtable + entry, self.what) if entry < self._vtable_size else 0
        return self._start + offset if offset else None

    def has(self, slot: int) -> bool:
        return self._position(slot) is not None

    def slots(self) -> list[int]:
        """Those that have a value."""
        entries = self.source.tensor(self._vtable + 4, (self._vtable_size // 2 - 2,), "<u2", self.what)
        return entries.read().nonzero()[0].tolist()

    def number(self, slot: int, code: str = "i", default: Any = 0) -> Any:
        position = self._position(slot)
        return default if position is None else self.source.number(code, position, self.what)

    def table(self, slot: int) -> "Table":
        position = self._position(slot)
        if position is None:
            raise self.source.damaged(f"{self.what} lacks its parameters")
        return Table(self.source, position, self.what)

    def array(self, slot: int, dtype: str) -> Tensor:
        """A vector of numbers; empty if the field is absent."""
        position = self._position(slot)
        if position is None:
            return self.source.tensor(0, (0,), dtype, self.what)
        start = self._follow(position)
        return self.source.tensor(start + 4, (self.source.number("I", start, self.what),), dtype, self.what)

    def _list(self, slot: int, dtype: str) -> Tensor:
        array = self.array(slot, dtype)
        if array.size > _LONGEST_LIST:
            raise self.source.damaged(f"{self.what} lists {array.size} items; the limit is {_LONGEST_LIST}")
        return array

    def numbers(self, slot: int, dtype: str = "<i4") -> list[int]:
        return self._list(slot, dtype).read().tolist()

    def _text_at(self, pointer: int) -> bytes:
        start = self._follow(pointer)
        if (size := self.source.number("I", start, self.what)) > _LONGEST_LIST:
            self.source.check(start + 4, size, self.what)
            raise self.source.damaged(f"{self.what} lists {size} items; the limit is {_LONGEST_LIST}")
        return self.source.read(start + 4, size + 1, self.what)[:-1]  # a zero byte ends it

    def text(self, slot: int) -> bytes:
        position = self._position(slot)
        return b"" if position is None else self._text_at(position)

    def string(self, slot: int) -> str:
        return self.text(slot).decode(errors="replace")

    def strings(self, slot: int) -> Iterator[bytes]:
        pointers = self._list(slot, "<u4")
        return (self._text_at(pointers.offset + 4 * index) for index in range(pointers.size))

    def tables(self, slot: int) -> Iterator["Table"]:
        pointers = self._list(slot, "<u4")
        return (Table(self.source, pointers.offset + 4 * index, self.what) for index in range(pointers.size))

    def string_at(self, slot: int, index: int) -> str | None:
        """One string of a list, or None past the list's end."""
        pointers = self.array(slot, "<u4")
        if not 0 <= index < pointers.size:
            return None
        start = self._follow(pointers.offset + 4 * index)
        size = min(self.source.number("I", start, self.what), _LONGEST_NAME)
        return self.source.read(start + 4, size, self.what).decode(errors="replace")
