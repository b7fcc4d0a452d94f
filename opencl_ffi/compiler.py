"""The C compiler that pip installs, and the cache of the libraries that are built with it.

The `ziglang` wheel holds clang, a linker, and the C headers of Linux and macOS. So it needs nothing of
the system, and builds for either system from any machine.
"""

import contextlib
import ctypes
import hashlib
import importlib.util
import pathlib
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence

from opencl_ffi import cache
from opencl_ffi.errors import DeviceError

_SYSTEMS = {"linux": "linux-gnu", "darwin": "macos"}
_MACHINES = {"x86_64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}


def host_triple() -> str:
    """This machine as the compiler names it."""
    return f"{_MACHINES[platform.machine()]}-{_SYSTEMS[sys.platform]}"


def bundled() -> pathlib.Path | None:
    """The compiler's executable, or None if it is missing or cannot build for this machine."""
    package = importlib.util.find_spec("ziglang")
    if package is None or sys.platform not in _SYSTEMS or platform.machine() not in _MACHINES:
        return None
    return pathlib.Path(str(package.origin)).with_name("zig")


def run(command: Sequence[object], source: str = "") -> None:
    """Runs a compiler with `source` as its input, and raises with what it said if it fails."""
    done = subprocess.run(list(map(str, command)), input=source.encode(), capture_output=True)
    if done.returncode:
        raise DeviceError(done.stderr.decode(errors="replace") or f"It ended with status {done.returncode}.")


def link(source: pathlib.Path, library: pathlib.Path, triple: str, *options: str) -> None:
    """Makes a shared library of a C file or an object file. What it lacks is found when it is loaded."""
    # Zig would spend seconds on compiling its own run-time libraries, which nothing here calls.
    lean = ["-OReleaseFast", "-fstrip", "-fno-compiler-rt", "-fno-ubsan-rt", "-fallow-shlib-undefined"]
    caches = ["--cache-dir", library.parent / "zig", "--global-cache-dir", library.parent / "zig"]
    target = triple.replace("-gnu", "-gnu.2.27")  # This is the oldest glibc that jaxlib runs on.
    run(
        [
            bundled(),
            "build-lib",
            "-dynamic",
            "-target",
            target,
            *lean,
            *caches,
            *options,
            source,
            f"-femit-bin={library}",
        ]
    )


def _build_and_load(name: str, file: str, build: Callable[[pathlib.Path], None], mode: int) -> ctypes.CDLL:
    folder = cache.folder(name, for_code=True)
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as draft:
        built = pathlib.Path(draft, file).absolute()
        build(built)
        library = ctypes.CDLL(str(built), mode)
        with contextlib.suppress(OSError):  # It is loaded, so only later processes would miss it.
            built.replace(folder / file)
        return library


def cached_library(
    name: str, identity: object, build: Callable[[pathlib.Path], None], mode: int = ctypes.RTLD_LOCAL
) -> ctypes.CDLL:
    """Loads a library from the cache's folder `name`. If none is whole there, `build(path)` makes it.

    A library enters the cache by one rename, so processes share the folder without a lock.

    Args:
        identity: Its `repr` holds everything that the library's contents depend on.
    """
    file = f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.so"
    with contextlib.suppress(OSError):
        path = (cache.folder(name, for_code=True) / file).absolute()
        if cache.is_whole_library(path.read_bytes()):
            return ctypes.CDLL(str(path), mode)
    # If the folder is deleted or fills up meanwhile, the second try gets a new one or a temporary one.
    with contextlib.suppress(OSError, DeviceError):
        return _build_and_load(name, file, build, mode)
    try:
        return _build_and_load(name, file, build, mode)
    except OSError as error:
        raise DeviceError(
            f"{error}. If the cache is at fault, set OPENCL_FFI_CACHE to another folder."
        ) from error
