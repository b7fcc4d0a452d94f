"""The compiled handler, which runs in-place plans without entering Python.

It is built on first use, against the installed jaxlib, where a C compiler is at hand. Without one,
or with OPENCL_FFI_NATIVE=0, the same plans run through the host callback.
"""

import ctypes
import functools
import hashlib
import importlib.resources
import math
import os
import pathlib
import subprocess
import tempfile
import threading

import jax
import jaxlib
import numpy as np

from opencl_ffi import cache, counters, driver
from opencl_ffi.in_place import InPlaceRunner
from opencl_ffi.plan import Operand
from opencl_ffi.queue import Queue

TARGET = "opencl_ffi_run_plan"
_SOURCES = ("team.c", "handler.c")
_ENTRY_POINTS = (
    "clCreateBuffer",
    "clReleaseMemObject",
    "clSetKernelArg",
    "clEnqueueNDRangeKernel",
    "clFinish",
    "clCreateCommandQueue",
    "clEnqueueMigrateMemObjects",
)

_lock = threading.Lock()
_registered: dict[int, InPlaceRunner] = {}  # keeps the kernels that the handler points at alive


def _compiled() -> pathlib.Path:
    source = b"".join((importlib.resources.files("opencl_ffi") / name).read_bytes() for name in _SOURCES)
    digest = hashlib.sha256(source + jaxlib.__version__.encode()).hexdigest()[:16]
    path = cache.folder("handler") / f"handler-{digest}.so"
    if not (path.exists() and cache.is_whole_library(path.read_bytes())):
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = pathlib.Path(folder, path.name)
            command = [
                "cc",
                "-O2",
                "-shared",
                "-fPIC",
                "-pthread",
                "-I",
                jax.ffi.include_dir(),
                "-xc",
                "-",
                "-o",
            ]
            subprocess.run([*command, built], input=source, capture_output=True, check=True)
            built.replace(path)
    return path


@functools.cache
def _library() -> ctypes.CDLL | None:
    if os.environ.get("OPENCL_FFI_NATIVE") == "0" or jax.default_backend() != "cpu":
        return None
    try:
        library = ctypes.CDLL(str(_compiled()))
        loader = ctypes.CDLL(driver.pyopencl()._cl.__file__)
    except (OSError, subprocess.CalledProcessError):
        return None
    addresses = [ctypes.cast(getattr(loader, name), ctypes.c_void_p) for name in _ENTRY_POINTS]
    library.set_entry_points((ctypes.c_void_p * len(addresses))(*addresses))
    library.new_team.argtypes = [ctypes.c_void_p] * 3
    library.new_team.restype = ctypes.c_void_p
    library.add_plan.argtypes = [ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
    library.launch_count.restype = ctypes.c_long
    counters.launch_counters.append(library.launch_count)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.run_plan), platform="cpu")
    return library


def is_available() -> bool:
    with _lock:
        return _library() is not None


@functools.cache
def _team_of(queue: Queue, library: ctypes.CDLL) -> int:
    return library.new_team(queue.context.int_ptr, queue.handle.int_ptr, queue.commands.int_ptr)


def _words(runner: InPlaceRunner, result_bytes: int) -> list[int]:
    """The plan as handler.c reads it."""
    words = [len(runner.operands)]
    words += [word for spec in runner.operands for word in (spec.nbytes, spec.layers)]
    words += [result_bytes, len(runner.launches)]
    for launch in runner.launches:
        copies = math.prod(launch.global_size) if runner.is_inline else 0
        words += [launch.kernel.int_ptr, copies, len(launch.global_size)]
        words += [*(*launch.global_size, 1, 1)[:3], *(*launch.local_size, 1, 1)[:3], len(launch.per_call)]
        for position, argument in launch.per_call:
            words += [position, argument.index if isinstance(argument, Operand) else len(runner.operands)]
    return words


def register(runner: InPlaceRunner, result_bytes: int, description: str) -> np.int64:
    """Hands a runner to the handler and returns its key.

    The key is a hash of `description`, which must determine the runner. A counter would let JAX's
    persistent compilation cache pair an executable with another process's plan.
    """
    key = int.from_bytes(hashlib.sha256(description.encode()).digest()[:8]) >> 1
    with _lock:
        library = _library()
        assert library is not None
        if key not in _registered:
            words = np.array(_words(runner, result_bytes), np.uintp)
            _registered[key] = runner
            library.add_plan(key, _team_of(runner.queue, library), words.ctypes.data, len(words))
    return np.int64(key)
