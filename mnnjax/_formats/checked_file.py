"""Reads parts of a file that may be damaged: every size is checked before anything is allocated.

Parts are read rather than mapped, so that a large file never counts as the process's memory.
"""

import dataclasses
import io
import math
import os
import struct
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

CHUNK = 1 << 20  # elements handled at a time


class MissingPartError(FileNotFoundError, ValueError):
    """A file that a model refers to is absent. It is a ValueError too, like every fault of a model."""


class DamagedError(ValueError):
    """A file contradicts itself. `fault` says how, without naming the file."""

    fault: str


def _in_store_of(model: Path, target: Path) -> bool:
    """Whether `target` lies where the model's own links lead, as all files of a download cache do.

    The hub's cache links each file into REPO/blobs, and large ones from there into blobs/XX, which
    all repositories share.
    """
    shared = target.parent.parent
    while model.is_symlink():
        model = model.parent / model.readlink()
        store = model.parent.resolve()
        if store == target.parent:
            return True
        if store.name == "blobs" and store.parent.parent / "blobs" == shared:
            return (shared / ".huggingface-shared-blobs").is_file()
    return False


class Source:
    """An open file, or with `data`, bytes that came out of it."""

    def __init__(self, path: Path, data: bytes | None = None) -> None:
        self.path = path
        self._stream = path.open("rb") if data is None else io.BytesIO(data)
        self._lock = threading.Lock()
        weakref.finalize(self, self._stream.close)
        self.size = self._stream.seek(0, os.SEEK_END)
        self._parts: dict[Path, Source] = {}  # the files that it refers to
        self._modified = os.fstat(self._stream.fileno()).st_mtime_ns if data is None else None
        if data is None and self.head().startswith(b"version https://git-lfs"):
            raise self.error("this is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")

    def is_modified(self) -> bool:
        """Whether the open file or a part has been written to. Replacing one leaves it as it was."""
        files = (self, *self._parts.values())
        return any(os.fstat(each._stream.fileno()).st_mtime_ns != each._modified for each in files)

    def total_size(self) -> int:
        return self.size + sum(part.size for part in self._parts.values())

    def error(self, message: str) -> ValueError:
        return ValueError(f"{self.path}: {message}")

    def damaged(self, fault: str) -> ValueError:
        error = DamagedError(f"{self.path}: {fault}. The file is damaged; copy or export it again.")
        error.fault = fault
        return error

    def check(self, offset: int, size: int, what: str) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise self.error(
                f"{what} takes {size} bytes from offset {offset}, but the file has {self.size}. "
                "It is truncated or damaged; copy or export it again."
            )

    def read(self, offset: int, size: int, what: str) -> bytes:
        self.check(offset, size, what)
        with self._lock:
            self._stream.seek(offset)
            data = self._stream.read(size)
        if len(data) != size:
            raise self.error("the file was truncated while it was being read. Try again once it is whole.")
        return data

    def head(self) -> bytes:
        return self.read(0, min(self.size, 64), "the start")

    def number(self, code: str, offset: int, what: str) -> Any:
        """One little-endian number, of the type that `struct` calls `code`."""
        return struct.unpack("<" + code, self.read(offset, struct.calcsize("<" + code), what))[0]

    def tensor(self, offset: int, shape: tuple[int, ...], dtype: Any, name: str) -> "Tensor":
        tensor = Tensor(self, offset, shape, np.dtype(dtype), name)
        if min(shape, default=0) < 0 or len(shape) > 32 or math.prod(filter(None, shape)) >> 56:
            raise self.damaged(f"{name} has the impossible shape {shape}")
        self.check(offset, tensor.nbytes, name)
        return tensor

    def hold(self, array: np.ndarray, name: str) -> "Tensor":
        """Gives an array that was worked out from this file the form of one that is stored in it."""
        return Source(self.path, array.tobytes()).tensor(0, array.shape, array.dtype, name)

    def beside(self, name: str) -> "Source":
        """Opens a file that this one refers to, which must lie in its folder or below."""
        if "\0" in name or len(os.fsencode(name)) > 255:
            raise self.damaged(f"{name[:80]!r} is no file name")
        path = self.path.parent / name
        target = Path(os.path.realpath(path))
        is_below = Path(os.path.abspath(path)).is_relative_to(os.path.abspath(self.path.parent))
        is_inside = target.is_relative_to(self.path.parent.resolve())
        if not (is_inside or (is_below and _in_store_of(self.path, target))):
            raise self.error(
                f"it refers to {name!r}, outside its folder. External data is read only from beside "
                "the model; put a copy there."
            )
        if not path.is_file():
            raise MissingPartError(
                f"{self.path}: its data file {name!r} is missing. Put it beside the model."
            )
        if target not in self._parts:
            self._parts[target] = Source(path)
        return self._parts[target]


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A row-major array inside a `Source`, not yet read."""

    source: Source
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    name: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def read(self) -> np.ndarray:
        """The whole array, read-only."""
        data = self.source.read(self.offset, self.nbytes, self.name)
        return np.frombuffer(data, self.dtype).reshape(self.shape)

    def reshape(self, *shape: int) -> Self:
        if math.prod(shape) != self.size:
            raise self.source.damaged(f"{self.name} has {self.size} values, but needs {math.prod(shape)}")
        return dataclasses.replace(self, shape=shape)

    def as_bytes(self) -> Self:
        return dataclasses.replace(self, shape=(self.nbytes,), dtype=np.dtype("u1"))

    def rows(self, start: int, stop: int) -> Self:
        """`self[start:stop]`."""
        stop = min(stop, self.shape[0])
        offset = self.offset + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return dataclasses.replace(self, offset=offset, shape=(stop - start, *self.shape[1:]))

    def chunks(self) -> Iterator[np.ndarray]:
        """The flattened array, a piece at a time."""
        flat = self.reshape(self.size)
        return (flat.rows(start, start + CHUNK).read() for start in range(0, self.size, CHUNK))

    def columns(self, start: int, stop: int) -> np.ndarray:
        """Reads `self[..., start:stop]`, in one pass over the array."""
        matrix = self.reshape(math.prod(self.shape[:-1]), self.shape[-1])
        result = np.empty((matrix.shape[0], min(stop, self.shape[-1]) - start), self.dtype)
        for first, last in row_ranges(*matrix.shape):
            result[first:last] = matrix.rows(first, last).read()[:, start:stop]
        return result.reshape(*self.shape[:-1], -1)


def row_ranges(rows: int, width: int) -> Iterator[tuple[int, int]]:
    """Cuts `rows` rows of `width` elements into runs of about `CHUNK` elements."""
    step = max(1, CHUNK // width)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))
