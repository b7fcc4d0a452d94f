"""The compiled handler, which runs in-place plans without entering Python.

It is built on first use, against the installed jaxlib. If that fails, or with OPENCL_FFI_NATIVE=0, a driver's
device runs the same plans through the host callback, and the built-in device cannot run.
"""

import ctypes
import functools
import hashlib
import importlib.resources
import math
import os
import pathlib
import platform
import shlex
import shutil
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jaxlib
import numpy as np

from opencl_ffi import builtin, cache, compiler, counters, driver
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
_kernels: set[int] = set()  # These are the keys of the kernels that the handler has.


def _source() -> str:
    folder = importlib.resources.files("opencl_ffi")
    return "".join((folder / name).read_text(encoding="utf-8") for name in _SOURCES)


def build_handler(path: pathlib.Path, triple: str | None = None) -> None:
    """Builds with the compiler that CC names, or else the bundled one, which can also cross-compile."""
    source, named = path.with_suffix(".c"), shlex.split(os.environ.get("CC", ""))
    source.write_text(_source(), encoding="utf-8")
    include = f"-I{jax.ffi.include_dir()}"
    if triple or (compiler.bundled() and not named):
        compiler.link(source, path, triple or compiler.host_triple(), "-lc", include)
    else:
        compiler.run([*(named or ["cc"]), "-O2", "-shared", "-fPIC", "-pthread", include, source, "-o", path])


@functools.cache
def _library() -> ctypes.CDLL | str:
    """The handler, or why there is none."""
    if os.environ.get("OPENCL_FFI_NATIVE") == "0":
        return "OPENCL_FFI_NATIVE is 0"
    if jax.default_backend() != "cpu":
        return f"JAX runs on a {jax.default_backend()}"
    if not (compiler.bundled() or os.environ.get("CC") or shutil.which("cc")):
        return "there is no C compiler. Run `pip install ziglang`, or name one in CC"
    try:
        identity = (_source(), jaxlib.__version__, sys.platform, platform.machine())
        library = compiler.cached_library("handler", identity, build_handler, ctypes.RTLD_GLOBAL)
        loader = driver.loader()
    except (OSError, ValueError, DeviceError) as error:
        said = " ".join(str(error).split())[:300]
        reason = f"it does not build ({said}). Set CC to a C compiler that works, or unset it"
        warnings.warn(f"opencl_ffi: calls are slower without the compiled handler: {reason}.", stacklevel=1)
        return reason
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    library.opencl_ffi_set_up.argtypes = [pointer, ctypes.c_char_p, size]
    library.opencl_ffi_new_team.argtypes, library.opencl_ffi_new_team.restype = [pointer] * 3, pointer
    library.opencl_ffi_add_kernel.argtypes = [ctypes.c_int64, pointer, pointer, ctypes.c_int, ctypes.c_bool]
    library.opencl_ffi_reserve.argtypes = [pointer, size]
    library.opencl_ffi_launch_count.restype = ctypes.c_long
    addresses = [ctypes.cast(getattr(loader, name), pointer) for name in _ENTRY_POINTS]
    library.opencl_ffi_set_up(
        (pointer * len(addresses))(*addresses), bytes(cache.pocl_folder()), cache.LEAST_FREE_BYTES
    )
    counters.launch_counters.append(library.opencl_ffi_launch_count)
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.opencl_ffi_run_plan), platform="cpu")
    return library


def why_no_handler() -> str | None:
    """Why there is no handler, or None if there is one."""
    with _lock:
        library = _library()
    return library if isinstance(library, str) else None


def has_team(device: Device) -> bool:
    """Whether anonymous launches run on the handler's threads, which start much sooner than a driver's."""
    can_run_inline = device.is_builtin or device.inline_handle is not None
    return device.shares_memory and can_run_inline and not why_no_handler()


def _keep_forever(value: object) -> None:
    """The interpreter frees even globals when it ends, while the handler may still be using them."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@functools.cache
def _team_of(queue: Queue | None, library: ctypes.CDLL) -> int:
    """Returns the address of a queue's team of threads. The built-in device's queue is None."""
    if queue is None:
        return library.opencl_ffi_new_team(None, None, None)
    _keep_forever(queue)
    return library.opencl_ffi_new_team(queue.context.int_ptr, queue.handle.int_ptr, queue.commands.int_ptr)


def _handles(device: Device, queue: Queue | None, launch: Launch, copies: int) -> list[int]:
    if queue is None:
        return [builtin.entry(launch, device.features, device.driver)] * copies
    kernels = [queue.kernel(launch) for _ in range(copies)]
    _keep_forever((kernels, launch.program))
    return [kernel.int_ptr for kernel in kernels]


def _kernel_key(
    library: ctypes.CDLL, device: Device, queue: Queue | None, launch: Launch, copies: int
) -> int:
    """Hands a kernel to the handler. The key is a hash, since a counter would let JAX's persistent
    compilation cache pair an executable with another process's kernel."""
    where = (queue.handle.name if queue else sorted(device.features), device.driver)
    types = [arg.dtype.name if isinstance(arg, np.generic) else "buffer" for arg in launch.args]
    what = (launch.program.source, launch.program.options, launch.kernel, types, launch.local_size, copies)
    key = int.from_bytes(hashlib.sha256(repr((where, what)).encode()).digest()[:8]) >> 1
    if key not in _kernels:
        handles = (ctypes.c_void_p * copies)(*_handles(device, queue, launch, copies))
        library.opencl_ffi_add_kernel(key, _team_of(queue, library), handles, copies, launch.can_idle)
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
        """Returns the buffer, the offset and the scalar's size, as an `Argument` of handler.c has them."""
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
    queue = None if device.is_builtin else queue_for(device.inline_handle if is_inline else device.handle)
    arena = _Arena(plan, len(operands))
    words = [word for spec in operands for word in (spec.nbytes, spec.layers)]
    with _lock:
        library = _library()
        assert not isinstance(library, str)
        for launch in plan.launches:
            grid, group, copies, first_id = launch.global_size, launch.local_size, 1, 0
            if queue is None:
                copies = min(math.prod(grid), device.compute_units)
            else:
                if is_inline:  # Each item is a launch of its own.
                    grid, group, copies = (1,), (1,), math.prod(grid)
                    first_id = copies if launch.anonymous else 0
                queue.finish_build(launch, grid, offset=min(first_id, 1))
                if not launch.can_idle:
                    wait_for_jax_at_exit()
            words += [
                _kernel_key(library, device, queue, launch, copies),
                len(launch.args),
                first_id,
                len(grid),
            ]
            words += [*(*grid, 1, 1)[:3], *(*group, 1, 1)[:3]]
            words += [word for argument in launch.args for word in arena.place(argument)]
        team = _team_of(queue, library)
    if not library.opencl_ffi_reserve(team, arena.scratch_bytes + len(arena.data)):
        raise DeviceError(
            f"There is no room for {arena.scratch_bytes:,} bytes of scratch. Use a smaller batch."
        )
    header = [len(operands), len(plan.launches), *plan.result_sizes, arena.scratch_bytes, len(arena.data)]
    laid_out = np.concatenate([np.array(header + words, np.int64), np.frombuffer(arena.data, np.int64)])
    return jax.ffi.ffi_call(TARGET, plan.result, vmap_method="sequential")(*buffers, words=laid_out)
