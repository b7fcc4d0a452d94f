"""The header of GGUF versions 2 and 3: its metadata, and where its tensors lie.

The `gguf` package does not read it: it trusts the header's counts, and builds arrays for every token of
the vocabulary, which takes seconds and hundreds of megabytes.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFReader, GGUFValueType

from mnnjax._formats.checked_file import Source, Tensor
from mnnjax._formats.locating import all_shards
from mnnjax._ops.resource import round_up

PLAIN_TYPES = {0: "f4", 1: "f2", 24: "i1", 25: "i2", 26: "i4", 27: "i8", 28: "f8", 30: jnp.bfloat16}
_NUMBER_TYPES: dict[Any, Any] = GGUFReader.gguf_scalar_to_np

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_MOST_ENTRIES = 1 << 22  # in a list of the header; the largest vocabularies have a few 100,000
_LONGEST_TEXT = 1 << 27  # a value may be a whole tokenizer.json
_WINDOW = 1 << 16


class Entry(NamedTuple):
    source: Source
    name: str
    shape: tuple[int, ...]
    type: int
    offset: int
    true_shape: tuple[int, ...]  # diffusion models reshape a tensor to rows of whole blocks


class _Cursor:
    def __init__(self, source: Source) -> None:
        self.source, self.position = source, 4

    def take(self, size: int) -> bytes:
        self.position += size
        return self.source.read(self.position - size, size, "a header field")

    def uint(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self) -> int:
        count = self.uint(8)
        self.source.check(self.position, 8 * count, f"a list of {count} entries")
        if count > _MOST_ENTRIES:
            raise self.source.damaged(f"its header lists {count} entries, over the limit of {_MOST_ENTRIES}")
        return count

    def text(self, what: str = "a text", shortest: int = 0, longest: int = _LONGEST_TEXT) -> str:
        size = self.uint(8)
        self.source.check(self.position, size, "a header field")
        if not shortest <= size < longest:
            raise self.source.damaged(f"its header has {what} of {size} bytes")
        return self.take(size).decode(errors="replace")

    def name(self) -> str:
        return self.text("a name", 1, 1 << 16)

    def texts(self, count: int) -> list[str]:
        """Cuts as many as it can from each read, since a vocabulary has very many short ones."""
        found: list[str] = []
        while len(found) < count:
            found.append(self.text())
            window = self.source.read(self.position, min(_WINDOW, self.source.size - self.position), "a list")
            start = 0
            for _ in range(count - len(found)):
                end = start + 8 + int.from_bytes(window[start : start + 8], "little")
                if end > len(window):
                    break
                found.append(window[start + 8 : end].decode(errors="replace"))
                start = end
            self.position += start
        return found

    def value(self, kind: int, depth: int = 0) -> Any:
        """A list of numbers is left in the file, as a `Tensor`."""
        if kind in _NUMBER_TYPES:
            dtype = np.dtype(_NUMBER_TYPES[kind])
            return np.frombuffer(self.take(dtype.itemsize), dtype).item()
        if kind == GGUFValueType.STRING:
            return self.text()
        if kind != GGUFValueType.ARRAY or depth > 8:
            raise self.source.damaged(f"its header has a value of the unknown type {kind}")
        if (element := self.uint(4)) == GGUFValueType.STRING:
            return self.texts(self.count())
        if element not in _NUMBER_TYPES:
            return [self.value(element, depth + 1) for _ in range(self.count())]
        size = self.uint(8)
        numbers = self.source.tensor(self.position, (size,), _NUMBER_TYPES[element], "a list of numbers")
        self.position += numbers.nbytes
        return numbers


def _true_shape(source: Source, name: str, shape: tuple[int, ...], stated: Any) -> tuple[int, ...]:
    if stated is None:
        return shape
    if not isinstance(stated, Tensor) or stated.dtype.kind not in "iu" or stated.size > 8:
        raise source.damaged(f"the original shape of tensor {name!r} is not up to 8 whole numbers")
    true_shape = tuple(stated.read().tolist())
    if math.prod(true_shape) != math.prod(shape) or min(true_shape, default=0) < 0:
        raise source.damaged(f"tensor {name!r} of shape {shape} is said to have been {true_shape}")
    return true_shape


def _read_part(source: Source, metadata: dict[str, Any]) -> list[Entry]:
    """Also adds to `metadata`, since only the first part of a split file has it all."""
    if source.read(0, 4, "the signature") != b"GGUF":
        raise source.error('this is not a GGUF file: it does not start with "GGUF".')
    cursor = _Cursor(source)
    version = cursor.uint(4)
    if version not in (2, 3):
        kind = "big-endian GGUF" if version in (2 << 24, 3 << 24) else f"GGUF version {version}"
        raise source.error(f"this is {kind}, but only little-endian versions 2 and 3 are read. Convert it.")
    tensors = cursor.count()
    own = {cursor.name(): cursor.value(cursor.uint(4)) for _ in range(cursor.count())}
    metadata.update(own)
    alignment = own.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise source.damaged(f"its alignment of {alignment!r:.40} is no power of two")
    entries = []
    for _ in range(tensors):
        name, rank = cursor.name(), cursor.uint(4)
        if rank > 4:
            raise source.damaged(f"tensor {name!r} has {rank} axes")
        shape = tuple(cursor.uint(8) for _ in range(rank))[::-1]
        true_shape = _true_shape(source, name, shape, metadata.get(_ORIGINAL_SHAPE + name))
        entries.append(Entry(source, name, shape, cursor.uint(4), cursor.uint(8), true_shape))
    start = round_up(cursor.position, alignment)
    return [entry._replace(offset=start + entry.offset) for entry in entries]


def read_header(source: Source) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata and the tensors of a file, or of all the parts of a split one."""
    metadata: dict[str, Any] = {}
    entries: dict[str, Entry] = {}
    for shard in all_shards(source):
        for entry in _read_part(shard, metadata):
            if entries.setdefault(entry.name, entry) is not entry:
                raise source.damaged(f"it has two tensors called {entry.name!r}")
    return metadata, entries
