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
import shlex
import shutil
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

from opencl_ffi import cache, counters, driver
from opencl_ffi.device import Device
from opencl_ffi.errors import DeviceError
from opencl_ffi.exiting import wait_for_jax_at_exit
from opencl_ffi.plan import Constant, Launch, Operand, OperandSpec, Plan, Result, Scratch
from opencl_ffi.queue import Queue, queue_for

# The name is all that JAX shows when it cannot export a call, or cannot load it in another process.
TARGET = 'opencl_ffi_run_plan (stays in its process; to export, use backend="reference")'
_SOURCES = ("team.c", "handler.c")
_ENTRY_POINTS = (
    "clSetKernelArg",
    "clSetKernelArgSVMPointer",
    "clEnqueueNDRangeKernel",
    "clFinish",
    "clCreateCommandQueue",
)
_PAGE, _ALIGNMENT = 4096, 128

_lock = threading.Lock()
_kernels: set[int] = set()  # the keys of those that the handler has


def _compiled(compiler: Sequence[str]) -> pathlib.Path:
    source = b"".join((importlib.resources.files("opencl_ffi") / name).read_bytes() for name in _SOURCES)
    digest = hashlib.sha256(source + f"{jaxlib.__version__} {os.uname().machine}".encode()).hexdigest()[:16]
    path = cache.folder("handler", for_code=True) / f"handler-{digest}.so"
    if not (path.exists() and cache.is_whole_library(path.read_bytes())):
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            built = pathlib.Path(folder, path.name)
            options = ["-O2", "-shared", "-fPIC", "-pthread", f"-I{jax.ffi.include_dir()}"]
            command = [*compiler, *options, "-xc", "-", "-o", str(built)]
            subprocess.run(command, input=source, capture_output=True, check=True)
            built.replace(path)
    return path


@functools.cache
def _library() -> ctypes.CDLL | str:
    """The handler, or why there is none."""
    if os.environ.get("OPENCL_FFI_NATIVE") == "0":
        return "OPENCL_FFI_NATIVE is 0"
    if jax.default_backend() != "cpu":
        return f"JAX runs on a {jax.default_backend()}"
    compiler = os.environ.get("CC", "").strip() or "cc"
    try:
        library = ctypes.CDLL(str(_compiled(shlex.split(compiler))))
        loader = driver.loader()
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        if compiler == "cc" and not shutil.which(compiler):
            return "there is no C compiler. Install one, or name it in CC"
        said = " ".join(getattr(error, "stderr", b"").decode(errors="replace").split())[:300]
        reason = f"{compiler} could not build it ({said or error}). Set CC to a C compiler that works"
        warnings.warn(f"opencl_ffi: calls are slower without the compiled handler: {reason}.", stacklevel=1)
        return reason
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    library.set_up.argtypes = [pointer, ctypes.c_char_p, size]
    library.new_team.argtypes, library.new_team.restype = [pointer] * 3, pointer
    library.add_kernel.argtypes = [ctypes.c_int64, pointer, pointer, ctypes.c_int, ctypes.c_bool]
    library.reserve.argtypes = [pointer, size]
    library.launch_count.restype = ctypes.c_long
    addresses = [ctypes.cast(getattr(loader, name), pointer) for name in _ENTRY_POINTS]
    library.set_up((pointer * len(addresses))(*addresses), bytes(cache.pocl_folder()), cache.LEAST_FREE_BYTES)
    counters.launch_counters.append(library.launch_count)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.run_plan), platform="cpu")
    return library


def why_no_handler() -> str | None:
    """Why there is no handler, or None if there is one."""
    with _lock:
        library = _library()
    return library if isinstance(library, str) else None


def has_team(device: Device) -> bool:
    """Whether anonymous launches run on the handler's threads, which start much sooner than a driver's."""
    return device.shares_memory and device.inline_handle is not None and not why_no_handler()


def _keep_forever(value: object) -> None:
    """The interpreter frees even globals when it ends, while the handler may still be using them."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@functools.cache
def _team_of(queue: Queue, library: ctypes.CDLL) -> int:
    _keep_forever(queue)
    return library.new_team(queue.context.int_ptr, queue.handle.int_ptr, queue.commands.int_ptr)


def _kernel_key(library: ctypes.CDLL, queue: Queue, launch: Launch, copies: int) -> int:
    """Hands a kernel to the handler. The key is a hash, since a counter would let JAX's persistent
    compilation cache pair an executable with another process's kernel."""
    program, where = launch.program, (queue.handle.name, queue.handle.platform.version)
    identity = (
        where,
        program.source,
        program.options,
        launch.kernel,
        launch.local_size,
        len(launch.args),
        copies,
    )
    key = int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:8]) >> 1
    if key not in _kernels:
        kernels = [queue.kernel(launch) for _ in range(copies)]
        _keep_forever((kernels, program))
        handles = (ctypes.c_void_p * copies)(*(kernel.int_ptr for kernel in kernels))
        library.add_kernel(key, _team_of(queue, library), handles, copies, launch.can_idle)
        _kernels.add(key)
    return key


class _Arena:
    """A plan's use of its team's memory: the scratch slots, then the constants and scalars."""

    def __init__(self, plan: Plan, operands: int) -> None:
        self.operands, self.data = operands, bytearray()
        self.slots, self.scratch_bytes = {}, 0
        for slot, nbytes in plan.scratch_sizes().items():
            self.slots[slot] = self.scratch_bytes
            self.scratch_bytes += nbytes + -nbytes % _PAGE

    def place(self, argument: Any) -> tuple[int, int, int]:
        """An `Argument` of handler.c."""
        if isinstance(argument, Operand | Result):
            return argument.index if isinstance(argument, Operand) else self.operands, 0, 0
        if isinstance(argument, Scratch):
            return self.operands + 1, self.slots[argument.slot], 0
        is_constant = isinstance(argument, Constant)
        data, offset = argument.data if is_constant else argument.tobytes(), len(self.data)
        self.data += data + bytes(-len(data) % _ALIGNMENT)
        return self.operands + 1, self.scratch_bytes + offset, 0 if is_constant else len(data)


def stage(device: Device, plan: Plan, operands: Sequence[OperandSpec], buffers: Sequence[Any]) -> jax.Array:
    """Adds `plan`, laid out as handler.c reads it, to the computation that is being traced."""
    is_inline = device.inline_handle is not None and all(
        launch.anonymous or math.prod(launch.global_size) == 1 for launch in plan.launches
    )
    queue = queue_for(device.inline_handle if is_inline else device.handle)
    arena = _Arena(plan, len(operands))
    words = [word for spec in operands for word in (spec.nbytes, spec.layers)]
    with _lock:
        library = _library()
        assert not isinstance(library, str)
        for launch in plan.launches:
            copies = math.prod(launch.global_size) if is_inline else 1
            grid, group = ((1,), (1,)) if is_inline else (launch.global_size, launch.local_size)
            first_id = copies if is_inline and launch.anonymous else 0
            queue.finish_build(launch, grid, offset=min(first_id, 1))
            if not launch.can_idle:
                wait_for_jax_at_exit()
            words += [_kernel_key(library, queue, launch, copies), len(launch.args), first_id, len(grid)]
            words += [*(*grid, 1, 1)[:3], *(*group, 1, 1)[:3]]
            words += [word for argument in launch.args for word in arena.place(argument)]
        team = _team_of(queue, library)
    if not library.reserve(team, arena.scratch_bytes + len(arena.data)):
        raise DeviceError(
            f"There is no room for {arena.scratch_bytes:,} bytes of scratch. Use a smaller batch."
        )
    header = [len(operands), len(plan.launches), *plan.result_sizes, arena.scratch_bytes, len(arena.data)]
    laid_out = np.concatenate([np.array(header + words, np.int64), np.frombuffer(arena.data, np.int64)])
    return jax.ffi.ffi_call(TARGET, plan.result, vmap_method="sequential")(*buffers, words=laid_out)
