"""The user's cache folder: tuning results, the compiled handler and PoCL's compiled kernels."""

import atexit
import contextlib
import functools
import os
import pathlib
import shutil
import struct
import tempfile

import platformdirs


@functools.cache
def _temporary_folder() -> pathlib.Path:
    path = tempfile.mkdtemp(prefix="opencl_ffi-")
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a forked child
            shutil.rmtree(path, ignore_errors=True)

    return pathlib.Path(path)


def folder(name: str) -> pathlib.Path:
    """A writable subfolder of the cache. With a read-only home, it lasts only for this process."""
    path = (
        pathlib.Path(os.environ.get("OPENCL_FFI_CACHE") or platformdirs.user_cache_dir("opencl_ffi")) / name
    )
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError:
        path = _temporary_folder() / name
        path.mkdir(exist_ok=True)
    return path


def is_whole_library(data: bytes) -> bool:
    """Whether a 64-bit ELF file reaches the end of its section table, which linkers write last."""
    if len(data) < 64 or data[:4] != b"\x7fELF":
        return False
    table, entry_size, entries = struct.unpack_from("<Q10xHH", data, 40)
    return table + entry_size * entries <= len(data)


def _is_whole_bitcode(data: bytes) -> bool:
    """Whether LLVM bitcode's top-level blocks (identification, module, strings) end with the file."""
    position, blocks = 4, 0
    while position + 8 <= len(data):
        position += 8 + 4 * struct.unpack_from("<I", data, position + 4)[0]
        blocks += 1
    return data[:4] == b"BC\xc0\xde" and position == len(data) and blocks >= 3


def discard_damaged_kernels(root: pathlib.Path) -> None:
    """Deletes truncated files from PoCL's cache. It rebuilds a missing file, but dies on a damaged one."""
    checks = {"*/*/program.bc": _is_whole_bitcode, "*/*/*/*/*.so": is_whole_library}
    for pattern, is_whole in checks.items():
        for path in root.glob(pattern):
            with contextlib.suppress(FileNotFoundError):  # another process is replacing it
                if not is_whole(path.read_bytes()):
                    path.unlink()
