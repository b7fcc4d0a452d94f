"""Loads pyopencl and the OpenCL drivers, and guards against the ways that they end a process."""

import contextlib
import ctypes
import functools
import glob
import os
import pathlib
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from opencl_ffi import cache, embedded_pocl
from opencl_ffi.errors import DeviceError

NO_DRIVER = (
    "No device was found. On Linux and macOS, run `pip install ziglang` for the built-in one. Elsewhere, "
    "install an OpenCL driver for your GPU or CPU."
)
_NO_LINKER = (
    "PoCL cannot link kernels. It needs `ld` and the development files of libgcc and libc: install them "
    "with `apt install gcc libc6-dev` or `dnf install gcc glibc-devel`"
)
_LINK_PROBE = """
import runpy, sys, pyopencl as cl
device = next(p for p in cl.get_platforms() if p.version == sys.argv[1]).get_devices()[0]
runpy.run_path(sys.argv[2])["correct_target"](device)  # importing it would import JAX
queue = cl.CommandQueue(cl.Context([device]))
cl.Program(queue.context, "kernel void probe() {}").build().probe(queue, (1,), (1,)).wait()
"""

_loaded_in: int | None = None  # the process that loaded the drivers


@contextlib.contextmanager
def _environment(**values: str) -> Iterator[None]:
    """Sets variables without passing them on to later subprocesses."""
    earlier = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(earlier)


@functools.cache
def pyopencl() -> Any:
    """The pyopencl module. Its own disk cache is off: we use nothing in it, and it needs a writable home."""
    with _environment(PYOPENCL_NO_CACHE=os.environ.get("PYOPENCL_NO_CACHE", "1")):
        import pyopencl

    return pyopencl


@functools.cache
def loader() -> ctypes.PyDLL:
    """OpenCL's C functions, as pyopencl has them. They keep the GIL: a busy thread is slow to return it."""
    return ctypes.PyDLL("OpenCL" if sys.platform == "win32" else pyopencl()._cl.__file__)


def _has_pocl_for_gpus(prefixes: Sequence[str] = ("/usr", "/usr/local", sys.prefix)) -> bool:
    """Whether a PoCL is installed with a driver for more than CPUs."""
    patterns = [
        f"{prefix}/{libraries}/pocl/libpocl-devices-*"
        for prefix in prefixes
        for libraries in ("lib*", "lib/*")
    ]
    kinds = {pathlib.Path(path).stem.split("-")[2] for pattern in patterns for path in glob.glob(pattern)}
    return bool(kinds - {"basic", "pthread", "tbb", "cpu"})


def _driver_settings() -> dict[str, str]:
    """The variables that drivers are loaded with. The user's own come first."""
    settings = {}
    # PoCL's "basic" device runs a kernel in the calling thread, which spares small ops a thread wake-up.
    # Asking for it hides every device that is not named too.
    if not _has_pocl_for_gpus():
        settings["POCL_DEVICES"] = "pthread basic"
    # Containers get NVIDIA's driver without its vendor file. The loader skips a library that is missing.
    if "OCL_ICD_VENDORS" not in os.environ and not glob.glob("/etc/OpenCL/vendors/*nvidia*"):
        settings["OCL_ICD_FILENAMES"] = "libnvidia-opencl.so.1"
    settings = {name: os.environ.get(name, value) for name, value in settings.items()}
    return settings | {"POCL_CACHE_DIR": str(cache.pocl_folder())}


@functools.cache
def platforms() -> list[tuple[Any, list[Any]]]:
    """Every platform with its devices. The first call loads the drivers."""
    global _loaded_in
    _loaded_in, cl = os.getpid(), pyopencl()
    cache.discard_damaged_kernels(cache.pocl_folder())
    found: list[tuple[Any, list[Any]]] = []
    with _environment(**_driver_settings()):
        with contextlib.suppress(cl.Error):  # the loader reports "no platform" as an error
            found = [(platform, []) for platform in cl.get_platforms()]
        for platform, handles in found:
            with contextlib.suppress(cl.Error):
                handles += platform.get_devices()
            for handle in handles:
                embedded_pocl.correct_target(handle)
    return found


def is_pocl(handle: Any) -> bool:
    return "pocl" in handle.platform.version.lower()  # up to version 1.8, it has no capitals


@contextlib.contextmanager
def device_errors(what_failed: str) -> Iterator[None]:
    """Turns the driver's errors, and a lack of memory, into `DeviceError`."""
    try:
        yield
    except (pyopencl().Error, MemoryError) as error:
        raise DeviceError(f"{what_failed}: {error}") from error


def check_not_forked() -> None:
    if _loaded_in is not None and _loaded_in != os.getpid():
        raise DeviceError(
            "This process was forked from one that had used OpenCL, whose threads a fork does not copy. "
            'Start workers with multiprocessing.get_context("spawn").'
        )


@functools.cache
def check_linker(platform_version: str) -> None:
    """Raises if a PoCL platform cannot link. Left to itself, it would abort at the first launch."""
    usual_files = glob.glob("/usr/lib/gcc/*/*/libgcc.a") and (
        glob.glob("/usr/lib*/libc.so") or glob.glob("/usr/lib/*/libc.so")
    )
    if shutil.which("ld") and usual_files:
        return
    probe = subprocess.run(
        [sys.executable, "-c", _LINK_PROBE, platform_version, embedded_pocl.__file__],
        env=os.environ | _driver_settings() | {"POCL_KERNEL_CACHE": "0", "PYOPENCL_NO_CACHE": "1"},
        capture_output=True,
        text=True,
    )
    if probe.returncode:
        raise DeviceError(f"{_NO_LINKER}. It said: {' '.join(probe.stderr.split())[:200]}")
