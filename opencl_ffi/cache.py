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

from opencl_ffi.errors import DeviceError

LEAST_FREE_BYTES = 16 << 20  # several times what building one program writes


@functools.cache
def _temporary_folder(parent: str | None) -> pathlib.Path:
    path = tempfile.mkdtemp(prefix="opencl_ffi-", dir=parent)
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child leaves the folder to its parent.
            shutil.rmtree(path, ignore_errors=True)

    return pathlib.Path(path)


def _fault(path: pathlib.Path, for_code: bool) -> str | None:
    """Creates the folder if it is missing, and says why it cannot serve, if so."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path, buffering=0) as file:
            file.write(b"a quota shows only in a write")
            if for_code:
                file.truncate(LEAST_FREE_BYTES)  # This fails under a limit on the size of files.
        disk = os.statvfs(path) if for_code and hasattr(os, "statvfs") else None
    except OSError as error:
        return f"cannot be written ({error.strerror})"
    if disk and disk.f_flag & getattr(os, "ST_NOEXEC", 0):
        return "is mounted noexec"
    is_full = disk and disk.f_blocks and disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES
    return "is on a full disk" if is_full else None


def folder(name: str, for_code: bool = False) -> pathlib.Path:
    """A subfolder of the cache. If that cannot serve, it is a temporary one that lasts for this process.

    Args:
        for_code: Whether libraries are built in it and loaded from it.
    """
    root = pathlib.Path(os.environ.get("OPENCL_FFI_CACHE") or platformdirs.user_cache_dir("opencl_ffi"))
    if _fault(root / name, for_code):
        for parent in (None, "/tmp", "/var/tmp", "/dev/shm"):
            with contextlib.suppress(OSError):
                if not _fault(path := _temporary_folder(parent) / name, for_code):
                    return path
    return root / name


@functools.cache
def pocl_folder() -> pathlib.Path:
    """Where PoCL keeps its kernels. It reads this setting once."""
    own = os.environ.get("POCL_CACHE_DIR")
    return (
        pathlib.Path(own) if own and not _fault(pathlib.Path(own), True) else folder("pocl", True)
    ).absolute()


def check_pocl_folder() -> None:
    """Restores the folder if it was deleted, and raises if it cannot serve. PoCL would end the process."""
    if fault := _fault(pocl_folder(), for_code=True):
        raise DeviceError(
            f"PoCL cannot build kernels, since {pocl_folder()} {fault}. Set OPENCL_FFI_CACHE to another."
        )


def _is_whole_mach_o(data: bytes) -> bool:
    """Whether every segment that the load commands name lies within the file."""
    position = 32
    for _ in range(struct.unpack_from("<I", data, 16)[0]):
        command, size = struct.unpack_from("<II", data, position)
        if command == 0x19 and sum(struct.unpack_from("<QQ", data, position + 40)) > len(data):
            return False
        position += max(size, 8)
    return True


def is_whole_library(data: bytes) -> bool:
    """Whether a Mach-O file is complete, or an ELF file reaches the end of its last table."""
    try:
        if data[:4] == b"\xcf\xfa\xed\xfe":
            return _is_whole_mach_o(data)
        fields, start = ("<Q10xHH", 40) if data[4:5] == b"\2" else ("<I10xHH", 32)
        table, entry_size, entries = struct.unpack_from(fields, data, start)
    except struct.error:
        return False
    return data[:4] == b"\x7fELF" and table + entry_size * entries <= len(data)


def _is_whole_bitcode(data: bytes) -> bool:
    """Whether LLVM bitcode's top-level blocks (identification, module, strings) end with the file."""
    if data[:4] == b"\xde\xc0\x17\x0b":  # Apple's wrapper, which states where the bitcode lies
        return len(data) >= 16 and sum(struct.unpack_from("<II", data, 8)) <= len(data)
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
            with contextlib.suppress(OSError):  # another process is replacing it, or another user owns it
                if not is_whole(path.read_bytes()):
                    path.unlink()
