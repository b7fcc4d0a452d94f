"""Parses a .mnn file into records, for both `import_weights` and `import_model`.

The file is a FlatBuffer. A table starts with the distance back to its *vtable*, which lists its own size, the
table's size, and the offset of each field in the table, or 0 if the field is absent. A field holds a number,
or the distance forward to a table or to a list, which starts with its length. The `flatbuffers` package would
follow those distances without checking them.
"""

import functools
import struct
from typing import Any

import numpy as np

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.graph.instructions import MOST_NODES
from mnnjax._formats.mnn.schema import (
    BLOB_TYPES,
    LONGEST_LIST,
    PARAMETER_TABLES,
    WEIGHT_FIELDS,
    Field,
    Record,
    fields_of,
)


def _weight_file(source: Source, name: str) -> Source:
    """Opens the file of external weights that an operator names, or else the model's own."""
    if not name:
        name = source.path.name + ".weight"
        names = [path.name for path in source.path.parent.iterdir() if path.name.lower() == name.lower()]
        name = name if name in names or not names else names[0]
    return source.beside(name)


def _external_arrays(parameter: Record) -> list[tuple[Record, str]]:
    """Returns the record and the field that each of a parameter's external parts belongs in, in order."""
    if (quan := parameter.get("quanParameter")) is not None:
        alpha = "alphaFp16" if quan["scaleStorage"] == 1 else "alpha"
        return [(quan, "buffer"), (quan, alpha), (parameter, "bias"), (quan, "index")]
    if parameter.kind != "Blob":
        return [(parameter, name) for name in WEIGHT_FIELDS[parameter.kind]]
    return [(parameter, BLOB_TYPES[parameter["dataType"]][0])] if parameter["dataType"] in BLOB_TYPES else []


class _Parser:
    """Its methods take the place of a distance, and a label that names what it leads to in errors."""

    def __init__(self, source: Source) -> None:
        self._source, self._room = source, source.size
        self._weight_file = functools.cache(functools.partial(_weight_file, source))

    def _spend(self, nbytes: int) -> None:
        """Counts what is parsed, since the parts of a damaged file may overlap almost without end."""
        self._room -= nbytes
        if self._room < 0:
            raise self._source.damaged("it lists more than it has room for")

    def _follow(self, place: int, label: str) -> int:
        return place + self._source.number("I", place, label)

    def _list(self, place: int, dtype: str, label: str, longest: int = 2**32) -> Tensor:
        start = self._follow(place, label)
        items = self._source.tensor(start + 4, (self._source.number("I", start, label),), dtype, label)
        if items.size > longest:
            raise self._source.damaged(f"{label} lists {items.size} items; the limit is {longest}")
        self._spend(4 + items.nbytes)
        return items

    def _field_places(self, place: int, label: str) -> dict[int, int]:
        """Returns where each field that a table has lies, by its slot."""
        source, start = self._source, self._follow(place, label)
        vtable = start - source.number("i", start, label)
        vtable_size, table_size = struct.unpack("<2H", source.read(vtable, 4, label))
        if vtable_size < 4 or vtable_size % 2:
            raise source.damaged(f"{label} is not a table")
        source.check(start, table_size, label)
        self._spend(4)
        offsets = np.frombuffer(source.read(vtable + 4, vtable_size - 4, label), "<u2")
        return {slot: start + int(offsets[slot]) for slot in offsets.nonzero()[0].tolist()}

    def _object(self, place: int, kind: str, label: str) -> bytes | Record:
        if kind != "s":
            return self.record(place, kind, label)
        text = self._list(place, "u1", label, LONGEST_LIST)
        return self._source.read(text.offset, text.size + 1, label)[:-1]  # a zero byte ends it

    def _value(self, record: Record, field: Field, place: int) -> Any:
        kind, label = field.type, record.label
        if field.is_numeric and field.is_list:
            return self._list(place, "<" + kind, label)
        if field.is_numeric:
            return self._source.number(kind, place, label)
        if kind == "Parameter":
            kind = PARAMETER_TABLES.get(record["main_type"], "Unread")
        if not field.is_list:
            return self._object(place, kind, label)
        places = self._list(place, "<u4", label, LONGEST_LIST)
        if kind == "Op" and places.size > MOST_NODES:
            raise self._source.error(
                f"its graph has {places.size} nodes, more than {MOST_NODES}, the limit. Split the model."
            )
        return [self._object(places.offset + 4 * index, kind, label) for index in range(places.size)]

    def record(self, place: int, kind: str, label: str) -> Record:
        record, fields, places = Record(kind), fields_of(kind), self._field_places(place, label)
        record.source, record.label = self._source, label
        record.has_newer_fields = max(places, default=-1) >= len(fields)
        if kind == "Net" and fields["oplists"].slot not in places:
            raise self._source.error(
                "this is not a .mnn model, or it is damaged: it has no list of operators."
            )
        # The name is read first, since errors in the other fields cite it.
        for name, field in sorted(fields.items(), key=lambda item: item[0] != "name"):
            if field.slot in places:
                record[name] = self._value(record, field, places[field.slot])
                if (kind, name) == ("Op", "name"):
                    record.label = f"layer {record.text(name)!r:.200}"
        if kind == "Op" and (parameter := record["main"]) is not None:
            for part in parameter.get("convs", [parameter]):
                self._move_in_external_arrays(part, record.text("externalPath"))
            record.pop("externalPath", None)
        return record

    def _move_in_external_arrays(self, parameter: Record, file_name: str) -> None:
        """Makes the arrays that lie in a `.weight` file, one after another, a parameter's own fields."""
        if "external" not in parameter or parameter["external"].size < 2:
            return
        start, *sizes = parameter.numbers("external")
        for (owner, name), size in zip(_external_arrays(parameter), sizes, strict=False):
            dtype = np.dtype("<" + fields_of(owner.kind)[name].type)
            if size % dtype.itemsize:
                raise parameter.damaged(f"has an external part of {size} bytes")
            if size:
                shape = (size // dtype.itemsize,)
                owner[name] = self._weight_file(file_name).tensor(start, shape, dtype, parameter.label)
            start += size
        del parameter["external"]


def read_net(source: Source) -> Record:
    """Returns the file's root record. Its lists of numbers are located and checked, but not yet read."""
    return _Parser(source).record(0, "Net", "the .mnn graph")
