"""The devices that exist, and which one is in use."""

import contextlib
import dataclasses
import functools
import os
import threading
import warnings
from typing import Any

import jax

from opencl_ffi import cache, cuda, driver, embedded_pocl
from opencl_ffi.cores import usable_cores
from opencl_ffi.errors import DeviceError
from opencl_ffi.features import cpu_features, gpu_features
from opencl_ffi.plan import Program
from opencl_ffi.queue import queue_for

_NO_NVIDIA_DRIVER = (
    "JAX runs on a gpu, but NVIDIA's OpenCL driver, which compiles the kernels, was not found. Install it "
    '(`apt install nvidia-opencl-icd`; in Docker, add "compute" to NVIDIA_DRIVER_CAPABILITIES), or put the '
    "path of libnvidia-opencl.so.1 in OCL_ICD_FILENAMES"
)
# What real kernels ask of a compiler. Those for FPGAs reserve the word `channel`.
_PROBE = Program("""
#if __OPENCL_C_VERSION__ < 120
#error OpenCL C 1.2 is needed
#endif
static inline float first_half(global const int* p) { return vload_half(0, (global const half*)p); }
kernel void probe(global int* counts) {
  local int shared[1];
  const int channel = get_local_id(0);
  shared[channel] = first_half(counts) > 0;
  barrier(CLK_LOCAL_MEM_FENCE);
  atomic_add(counts, shared[0]);
}""")


@dataclasses.dataclass(frozen=True)
class Device:
    """An OpenCL device and the limits that plans must respect.

    A copy made with `dataclasses.replace` is a device too. That is how tests run GPU kernels, uploads
    and tight limits on a CPU.
    """

    name: str
    platform: str
    driver: str
    is_gpu: bool  # which family of kernels suits it
    shares_memory: bool  # whether it works on XLA's buffers in place
    compute_units: int
    vector_width: int  # floats in a SIMD register
    memory: int
    max_allocation: int
    local_memory: int
    max_group_size: int
    max_image: tuple[int, int]  # width and height; zeros without image support
    handle: Any = dataclasses.field(repr=False)  # the pyopencl device
    inline_handle: Any = dataclasses.field(repr=False)  # a twin that runs in the calling thread, or None
    runs_in_xla: bool = False  # whether JAX is on this GPU, so that kernels become part of its program
    host_alignment: int = 0  # at which a GPU works on the host's memory, or 0 if it needs copies
    features: frozenset[str] = frozenset()  # as features.py names them

    @property
    def divides_exactly(self) -> bool:
        """Whether a build may ask for correctly rounded quotients and square roots."""
        flag = driver.pyopencl().device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        return bool(self.handle.single_fp_config & flag)

    @property
    def part_alignment(self) -> int:
        """In bytes, of a buffer that is part of another."""
        return self.handle.mem_base_addr_align // 8

    def __str__(self) -> str:
        return f"{self.name} ({self.platform})"


def _is_type(handle: Any, name: str) -> bool:
    return bool(handle.type & getattr(driver.pyopencl().device_type, name))


def _is_pocl_cpu(handle: Any) -> bool:
    return driver.is_pocl(handle) and _is_type(handle, "CPU")


def _host_alignment(handle: Any) -> int:
    """Intel's driver would quietly copy memory that does not start at a page."""
    if not (_is_type(handle, "GPU") and handle.host_unified_memory):
        return 0
    return max(handle.mem_base_addr_align // 8, 4096 if "Intel" in handle.vendor else 1)


def _describe(handle: Any, inline_handle: Any) -> Device:
    pocl_cpu, runs_in_xla = _is_pocl_cpu(handle), cuda.is_jax_device(handle)
    has_images = handle.image_support and not runs_in_xla
    return Device(
        name=handle.name.strip(),
        platform=f"PoCL {handle.platform.version.split()[3]}" if pocl_cpu else handle.platform.name.strip(),
        driver=f"{handle.platform.version} {handle.driver_version} {embedded_pocl.target(handle)}".strip(),
        is_gpu=_is_type(handle, "GPU"),
        shares_memory=pocl_cpu,
        compute_units=min(handle.max_compute_units, usable_cores()) if pocl_cpu else handle.max_compute_units,
        vector_width=handle.native_vector_width_float,
        memory=handle.global_mem_size,
        max_allocation=handle.global_mem_size if runs_in_xla else handle.max_mem_alloc_size,
        local_memory=handle.local_mem_size,
        max_group_size=handle.max_work_group_size,
        max_image=(handle.image2d_max_width, handle.image2d_max_height) if has_images else (0, 0),
        handle=handle,
        inline_handle=inline_handle if pocl_cpu else None,
        runs_in_xla=runs_in_xla,
        host_alignment=_host_alignment(handle),
        features=cpu_features() if _is_type(handle, "CPU") else gpu_features(handle),
    )


@functools.cache
def _by_platform() -> list[list[Device]]:
    found = []
    for _, handles in driver.platforms():
        inline = next(
            (h for h in handles if _is_pocl_cpu(h) and h.name.startswith(("basic", "cpu-minimal"))), None
        )
        listed = [handle for handle in handles if handle != inline] or handles
        found.append([_describe(handle, inline) for handle in listed])
    return found


def _rank(device: Device) -> tuple[bool, ...]:
    is_cpu = _is_type(device.handle, "CPU")
    return device.runs_in_xla, device.is_gpu, is_cpu, device.platform.startswith("PoCL 3.0")


def devices() -> list[Device]:
    """Lists the OpenCL devices, best first: GPUs, the PoCL that pip installed, other CPUs, the rest."""
    with _lock:
        found = [device for listed in _by_platform() for device in listed]
    return sorted(found, key=_rank, reverse=True)


def _match(text: str, source: str) -> Device:
    """Finds a device by part of its name or platform, or as pyopencl's "platform:device"."""
    wanted = text.lower()
    platform_part, _, device_part = wanted.partition(":")
    for platform_index, ((platform, _), listed) in enumerate(
        zip(driver.platforms(), _by_platform(), strict=True)
    ):
        platform_fits = _fits(platform_part, platform_index, f"{platform.name} {platform.version}")
        for index, device in enumerate(listed):
            by_name = not wanted.isdigit() and wanted in str(device).lower()
            if by_name or (platform_fits and _fits(device_part, index, device.name)):
                return device
    raise DeviceError(f"{source}={text!r} matches no OpenCL device. {_listing()}")


def _fits(part: str, index: int, name: str) -> bool:
    return int(part) == index if part.isdigit() else part in name.lower()


def _listing() -> str:
    listed = "; ".join(f"{index}: {device}" for index, device in enumerate(devices()))
    return f"The devices are {listed}." if listed else driver.NO_DRIVER


def check_usable(device: Device) -> None:
    """Raises `DeviceError` if kernels cannot run on `device`."""
    driver.check_not_forked()
    cl, is_pocl_cpu = driver.pyopencl(), _is_pocl_cpu(device.handle)
    if is_pocl_cpu:
        cache.check_pocl_folder()
        driver.check_linker(device.handle.platform.version)
    try:
        queue = queue_for(device.handle)  # pyopencl's own build would warn of NVIDIA's chatty log
        program = queue.build(_PROBE)
        if device.runs_in_xla:
            cuda.check_route(queue.ptx)
        elif not is_pocl_cpu:  # PoCL can only fail to link, which is checked above.
            kernel, memory = cl.Kernel(program, "probe"), cl.Buffer(queue.context, 0, 16)
            kernel.set_arg(0, memory)
            cl.enqueue_nd_range_kernel(queue.commands, kernel, (1,), (1,)).wait()
    except (cl.Error, DeviceError) as error:
        remedy = "If its memory is full, free some and start again. Otherwise, reinstall or update its driver"
        raise DeviceError(f"{device} cannot run a kernel: {error}. {remedy}.") from error


@functools.cache
def _default() -> Device | str:
    """The first device that works, or why none does."""
    faults = []
    try:
        requested = os.environ.get("PYOPENCL_CTX")
        for device in [_match(requested, "PYOPENCL_CTX")] if requested else devices():
            try:
                check_usable(device)
                return device
            except DeviceError as error:
                faults.append(str(error))
                if device.is_gpu and not requested:  # or the only sign would be a slow program
                    warnings.warn(f"opencl_ffi: a GPU is left unused. {error}", RuntimeWarning, stacklevel=1)
    except DeviceError as error:
        return str(error)
    return faults[0] if faults else driver.NO_DRIVER


_lock = threading.RLock()
_chosen = jax.make_user_context(None)  # part of jit's cache key, so that a new choice retraces


def current_device() -> Device:
    """The device that `use_device` chose, else the one `PYOPENCL_CTX` names, else the best that works."""
    driver.check_not_forked()
    with _lock:
        device = _chosen.value or _default()
    if isinstance(device, str):
        raise DeviceError(device)
    return device


def is_chosen() -> bool:
    """Whether the user picked the current device, through `use_device` or `PYOPENCL_CTX`."""
    return _chosen.value is not None or bool(os.environ.get("PYOPENCL_CTX"))


@functools.cache
def host_device() -> Device | None:
    """The best device that works and shares the host's memory, if there is one."""
    for device in devices():
        if device.shares_memory:
            with contextlib.suppress(DeviceError):
                check_usable(device)
                return device
    return None


def why_not_in_xla() -> str | None:
    """With JAX on an accelerator: what keeps kernels out of its program and how to mend that, or None."""
    if "cuda" not in jax.local_devices()[0].client.platform_version:
        return f"JAX runs on a {jax.default_backend()}, which kernels reach only through the host"
    try:
        own = next((device for device in devices() if device.runs_in_xla), None)
        if own is None:
            return _NO_NVIDIA_DRIVER
        if current_device().runs_in_xla:
            return None
        check_usable(own)
    except DeviceError as error:
        return str(error)
    return f"{current_device()} was chosen, and JAX runs on another device, {own}"


class _Choice:
    """Puts the earlier device back at the end of a `with` block."""

    def __init__(self, earlier: Device | None) -> None:
        self._earlier = earlier

    def __enter__(self) -> Device:
        return current_device()

    def __exit__(self, *exception: object) -> None:
        _chosen.set_global(self._earlier)


def use_device(device: Device | int | str | None) -> _Choice:
    """Chooses the device for the whole process: from now on, or, used in `with`, for that block.

    Args:
        device: A `Device`, its index in `devices()`, part of its name, or None for the default.
    """
    if isinstance(device, str):
        device = _match(device, "use_device: device")
    elif isinstance(device, int):
        if not 0 <= device < len(devices()):
            raise DeviceError(f"use_device: there is no device {device}. {_listing()}")
        device = devices()[device]
    if device is not None:
        check_usable(device)
    choice = _Choice(_chosen.value)
    _chosen.set_global(device)
    return choice
