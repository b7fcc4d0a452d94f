"""What all plans on one device share: its context, command queue, built programs and scratch memory."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import threading
import weakref
from typing import Any

import numpy as np

from opencl_ffi import cache, driver, embedded_pocl
from opencl_ffi.counters import count
from opencl_ffi.errors import DeviceError
from opencl_ffi.plan import Constant, Launch, Plan, Program, Scratch


def _huge_pages(nbytes: int) -> np.ndarray:
    """Memory that starts on a huge page. NumPy asks the system for those in arrays of 4 MB and up."""
    page = 2 << 20
    memory = np.empty(nbytes + 2 * page, np.uint8)
    return memory[-memory.ctypes.data % page :][:nbytes]


@dataclasses.dataclass
class _Build:
    program: Any  # pyopencl's
    idled: set[Any] = dataclasses.field(default_factory=set)  # the kernels and grids that are compiled


class Queue:
    """An in-order queue. A runner holds `lock` from binding its arguments until its kernels finish."""

    def __init__(self, handle: Any) -> None:
        cl = driver.pyopencl()
        self.handle = handle
        self.context = cl.Context([handle])
        self.commands = cl.CommandQueue(self.context)
        self.lock = threading.Lock()
        self._builds: weakref.WeakValueDictionary[Any, _Build] = weakref.WeakValueDictionary()
        self._scratch: dict[int, Any] = {}
        self._preparing = threading.RLock()
        # PoCL keys its cache by the options, but not by a corrected target. Machines may share a home.
        target = embedded_pocl.target(handle)
        self._options = [f"-DOPENCL_FFI_TARGET={target}"] if target else []

    def check_cache(self) -> None:
        """Call this before the driver may compile: before a build, and before a kernel's first launch."""
        if driver.is_pocl(self.handle):
            cache.check_pocl_folder()

    def build(self, program: Program) -> Any:
        """pyopencl's program, which is kept for as long as `program` is."""
        key = (program.source, program.options, program.edits)
        with self._preparing:
            build = self._builds.get(key)
            if build is None:
                build = self._builds[key] = _Build(self._build_with_retries(program))
                count("builds")
            program._builds[self] = build
            return build.program

    def finish_build(self, launch: Launch, grid: tuple[int, ...], offset: int = 0) -> None:
        """Makes PoCL compile the machine code now, if the kernel can idle. See `Launch.can_idle`.

        PoCL compiles a kernel once for each local size, and separately for grids with and without an offset.
        """
        if not (launch.can_idle and driver.is_pocl(self.handle)):
            return
        self.build(launch.program)
        idled, form = launch.program._builds[self].idled, (launch.kernel, launch.local_size, offset)
        if form not in idled:
            self.check_cache()
            kernel = self.kernel(launch)
            for position, argument in enumerate(launch.args):
                kernel.set_arg(position, argument if isinstance(argument, np.generic) else None)
            cl, offsets = driver.pyopencl(), (offset,) * len(grid)
            commands = cl.CommandQueue(self.context)  # Another thread may be running a plan.
            cl.enqueue_nd_range_kernel(commands, kernel, grid, launch.local_size, offsets).wait()
            idled.add(form)

    def _build_with_retries(self, program: Program) -> Any:
        self.check_cache()
        # Of processes that build one program at once, PoCL fails one now and then, since each deletes the
        # other's cache file. Another try finds the winner's. A lock would instead let one suspended process
        # stop all the others.
        for _ in range(2 if driver.is_pocl(self.handle) else 0):
            with contextlib.suppress(DeviceError):
                return self._build_once(program)
        return self._build_once(program)

    def _build_once(self, program: Program) -> Any:
        cl = driver.pyopencl()
        # pyopencl's own build adds options that name its folder, and warns of any build log.
        if program.edits:
            built, options = cl._cl._Program(self.context, [self.handle], [self._binary(program)]), []
        else:
            built, options = cl._cl._Program(self.context, program.source), [*program.options, *self._options]
        try:
            built._build(" ".join(options).encode(), [self.handle])
        except cl.Error as error:
            log = built.get_build_info(self.handle, cl.program_build_info.LOG)
            raise DeviceError(f"{program} does not build on {self.handle.name}:\n{log}") from error
        return built

    def _binary(self, program: Program) -> bytes:
        built = self.build(dataclasses.replace(program, edits=()) if program.edits else program)
        text = built.get_info(driver.pyopencl().program_info.BINARIES)[0]
        for old, new in program.edits:
            if old not in text:
                raise DeviceError(f"The binary of {program} has no {old!r} to edit.")
            text = text.replace(old, new)
        return text

    # XLA keeps only a kernel's text, so nothing else would hold a build from one layer to the next.
    @functools.lru_cache(maxsize=256)  # noqa: B019 (a queue lasts as long as the process)
    def ptx(self, program: Program) -> str:
        """The program's binary on NVIDIA's driver."""
        return self._binary(program).decode(errors="replace")

    def kernel(self, launch: Launch) -> Any:
        kernel = driver.pyopencl().Kernel(self.build(launch.program), launch.kernel)
        if kernel.num_args != len(launch.args):
            raise ValueError(
                f"Kernel {launch.kernel!r} takes {kernel.num_args} arguments, but its Launch gives "
                f"{len(launch.args)}."
            )
        return kernel

    def largest_group(self, launch: Launch) -> int:
        """The most items that a work-group of this kernel may have. Its registers can make that few."""
        kernel, info = self.kernel(launch), driver.pyopencl().kernel_work_group_info
        local_bytes = kernel.get_work_group_info(info.LOCAL_MEM_SIZE, self.handle)
        if local_bytes > self.handle.local_mem_size:
            raise DeviceError(
                f"Kernel {launch.kernel!r} needs {local_bytes:,} bytes of local memory, but "
                f"{self.handle.name} has {self.handle.local_mem_size:,}."
            )
        largest = kernel.get_work_group_info(info.WORK_GROUP_SIZE, self.handle)
        if "NVIDIA" in self.handle.platform.name:  # it says 256 even where it compiled for a larger group
            required = kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, self.handle)
            return max(largest, math.prod(required))
        return largest

    def scratch(self, plan: Plan) -> dict[int, Any]:
        """Buffers for the plan's slots. Sizes double, so all outgrown ones cost less than the last."""
        cl = driver.pyopencl()
        with self._preparing:
            for slot, nbytes in plan.scratch_sizes().items():
                if slot not in self._scratch or self._scratch[slot].size < nbytes:
                    size = max(nbytes, min(1 << (nbytes - 1).bit_length(), self.handle.max_mem_alloc_size))
                    memory = _huge_pages(size)
                    self._scratch[slot] = cl.Buffer(self.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
            return {slot: self._scratch[slot] for slot in plan.scratch_sizes()}


class ReadyLaunch:
    """A kernel whose fixed arguments are set. `per_call` lists the others, as (position, argument)."""

    def __init__(self, queue: Queue, launch: Launch, scratch: dict[int, Any]) -> None:
        cl = driver.pyopencl()
        self.global_size, self.local_size = launch.global_size, launch.local_size
        self.kernel, self._program = queue.kernel(launch), launch.program  # This keeps the build alive.
        queue.finish_build(launch, launch.global_size)
        self.per_call: list[tuple[int, Any]] = []
        self._queue, self._is_compiled = queue, launch.can_idle
        sizes, handle = ctypes.c_size_t * len(launch.global_size), ctypes.c_void_p(self.kernel.int_ptr)
        grid = (len(launch.global_size), None, sizes(*launch.global_size), sizes(*launch.local_size))
        self._in_c = (handle, *grid, 0, None, None)  # for clEnqueueNDRangeKernel, after the queue
        self._fixed = []  # a kernel does not keep its buffers alive
        for position, argument in enumerate(launch.args):
            if isinstance(argument, Scratch) and argument.slot in scratch:
                value = scratch[argument.slot]
            elif isinstance(argument, Constant):
                value = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=argument.data)
            elif isinstance(argument, np.generic):
                value = argument
            else:
                self.per_call.append((position, argument))
                continue
            self.kernel.set_arg(position, value)
            self._fixed.append(value)

    def set_arg(self, position: int, buffer: Any) -> None:
        self.kernel.set_arg(position, buffer)

    def enqueue(self, commands: Any) -> Any:
        if not self._is_compiled:
            self._queue.check_cache()
            self._is_compiled = True
        return driver.pyopencl().enqueue_nd_range_kernel(
            commands, self.kernel, self.global_size, self.local_size
        )

    def enqueue_without_event(self, commands: Any) -> None:
        """Bypasses pyopencl, which always asks for an event. That costs an H100 2 µs between kernels."""
        enqueue = driver.loader().clEnqueueNDRangeKernel
        if not self._is_compiled or enqueue(ctypes.c_void_p(commands.int_ptr), *self._in_c):
            self.enqueue(commands)  # This also turns a failure into an exception.


_queues: dict[Any, Queue] = {}


def queue_for(handle: Any) -> Queue:
    # With `setdefault`, threads that race get the same queue.
    return _queues.get(handle) or _queues.setdefault(handle, Queue(handle))
