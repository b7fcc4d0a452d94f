"""The compiled handler, which runs in-place plans without entering Python.

It is built on first use, against the installed jaxlib, where a C compiler is at hand. Without one,
or with OPENCL_FFI_NATIVE=0, the same plans run through the host callback.
"""

import ctypes
import functools
import hashlib
import importlib.resources
import itertools
import math
import os
import pathlib
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

from opencl_ffi import cache, counters, driver
from opencl_ffi.device import Device
from opencl_ffi.pinned import allocate
from opencl_ffi.plan import Constant, Launch, Operand, OperandSpec, Plan, Result, Scratch
from opencl_ffi.queue import Queue, queue_for

TARGET = "opencl_ffi_run_plan"
_SOURCES = ("team.c", "handler.c")
_ENTRY_POINTS = ("clSetKernelArgSVMPointer", "clEnqueueNDRangeKernel", "clFinish", "clCreateCommandQueue")

_lock = threading.Lock()
_registered: dict[int, list[Any]] = {}  # by key, the kernels and memory that the handler points at


def _compiled() -> pathlib.Path:
    source = b"".join((importlib.resources.files("opencl_ffi") / name).read_bytes() for name in _SOURCES)
    digest = hashlib.sha256(source + jaxlib.__version__.encode()).hexdigest()[:16]
    path = cache.folder("handler") / f"handler-{digest}.so"
    if not (path.exists() and cache.is_whole_library(path.read_bytes())):
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = pathlib.Path(folder, path.name)
            options = ["-O2", "-shared", "-fPIC", "-pthread", f"-I{jax.ffi.include_dir()}"]
            subprocess.run(
                ["cc", *options, "-xc", "-", "-o", built], input=source, capture_output=True, check=True
            )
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


def _kernels(
    queue: Queue, launch: Launch, copies: int, scratch: dict[int, Any], keep: list[Any]
) -> list[int]:
    """A kernel for each copy, with the arguments that no call changes."""
    fixed: dict[int, Any] = {}
    for position, argument in enumerate(launch.args):
        if isinstance(argument, Constant):
            memory = allocate((len(argument.data),), np.uint8)
            memory[:] = np.frombuffer(argument.data, np.uint8)
            fixed[position] = driver.pyopencl().SVM(memory)
        elif isinstance(argument, Scratch):
            fixed[position] = driver.pyopencl().SVM(scratch[argument.slot].hostbuf)
        elif isinstance(argument, np.generic):
            fixed[position] = argument
    kernels = [queue.kernel(launch) for _ in range(copies)]
    for kernel, (position, value) in itertools.product(kernels, fixed.items()):
        kernel.set_arg(position, value)
    keep += [fixed, kernels]
    return [kernel.int_ptr for kernel in kernels]


def _words(
    queue: Queue, plan: Plan, operands: Sequence[OperandSpec], is_inline: bool, keep: list[Any]
) -> list[int]:
    """The plan as handler.c reads it."""
    words = [len(operands), *(word for spec in operands for word in (spec.nbytes, spec.layers))]
    words += [plan.result.size * plan.result.dtype.itemsize, len(plan.launches)]
    scratch = queue.scratch(plan)
    for launch in plan.launches:
        copies = math.prod(launch.global_size) if is_inline else 1
        sizes = ((1,), (1,)) if is_inline else (launch.global_size, launch.local_size)
        buffers = [
            (position, argument.index if isinstance(argument, Operand) else len(operands))
            for position, argument in enumerate(launch.args)
            if isinstance(argument, Operand | Result)
        ]
        words += [len(sizes[0]), *(*sizes[0], 1, 1)[:3], *(*sizes[1], 1, 1)[:3], copies, len(buffers)]
        words += [*_kernels(queue, launch, copies, scratch, keep), *itertools.chain(*buffers)]
    return words


def register(device: Device, plan: Plan, operands: Sequence[OperandSpec]) -> np.int64:
    """Hands a plan to the handler and returns its key.

    The key is a hash of the plan. A counter would let JAX's persistent compilation cache pair an
    executable with another process's plan.
    """
    description = repr((device, plan, operands, [launch.program.source for launch in plan.launches]))
    key = int.from_bytes(hashlib.sha256(description.encode()).digest()[:8]) >> 1
    is_inline = device.inline_handle is not None and all(
        launch.anonymous or math.prod(launch.global_size) == 1 for launch in plan.launches
    )
    queue = queue_for(device.inline_handle if is_inline else device.handle)
    with _lock:
        library = _library()
        assert library is not None
        if key not in _registered:
            keep: list[Any] = []
            words = np.array(_words(queue, plan, operands, is_inline, keep), np.uintp)
            _registered[key] = keep
            library.add_plan(key, _team_of(queue, library), words.ctypes.data, len(words))
    return np.int64(key)
