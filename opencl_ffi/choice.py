"""The devices that exist, and which one is in use."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable

import jax

from opencl_ffi import cache, cuda, driver, native
from opencl_ffi.device import Device, builtin_devices, devices_by_platform, is_pocl_cpu, is_type
from opencl_ffi.errors import DeviceError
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


def _rank(device: Device) -> tuple[bool, ...]:
    is_drivers_cpu = not device.is_builtin and is_type(device.handle, "CPU")
    return (
        device.runs_in_xla,
        device.is_gpu,
        is_drivers_cpu,
        device.platform.startswith("PoCL 3.0"),
        device.is_builtin,
    )


def devices() -> list[Device]:
    """Lists the devices, best first: GPUs, pip's PoCL, other drivers' CPUs, the built-in one, the rest."""
    with _lock:
        found = [device for listed in (*devices_by_platform(), builtin_devices()) for device in listed]
    return sorted(found, key=_rank, reverse=True)


def _match(text: str, source: str) -> Device:
    """Finds a device by part of its name or platform, or as pyopencl's "platform:device"."""
    wanted = text.lower()
    platform_part, _, device_part = wanted.partition(":")
    for platform_index, ((platform, _), listed) in enumerate(
        zip(driver.platforms(), devices_by_platform(), strict=True)
    ):
        platform_fits = _fits(platform_part, platform_index, f"{platform.name} {platform.version}")
        for index, device in enumerate(listed):
            by_name = not wanted.isdigit() and wanted in str(device).lower()
            if by_name or (platform_fits and _fits(device_part, index, device.name)):
                return device
    for device in builtin_devices():
        if not wanted.isdigit() and wanted in str(device).lower():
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
    if device.is_builtin:
        if device.is_gpu or not device.shares_memory:
            raise DeviceError(
                f"{device} cannot stand in for a GPU. That takes an OpenCL driver, such as PoCL."
            )
        if reason := native.why_no_handler():
            raise DeviceError(f"{device} needs the compiled handler, but {reason}.")
        return
    cl, is_pocl = driver.pyopencl(), is_pocl_cpu(device.handle)
    if is_pocl:
        cache.check_pocl_folder()
        driver.check_linker(device.handle.platform.version)
    try:
        queue = queue_for(device.handle)  # pyopencl's own build would warn of NVIDIA's chatty log
        program = queue.build(_PROBE)
        if device.runs_in_xla:
            cuda.check_route(queue.ptx)
        elif not is_pocl:  # PoCL can only fail to link, which is checked above.
            kernel, memory = cl.Kernel(program, "probe"), cl.Buffer(queue.context, 0, 16)
            kernel.set_arg(0, memory)
            cl.enqueue_nd_range_kernel(queue.commands, kernel, (1,), (1,)).wait()
    except (cl.Error, DeviceError) as error:
        remedy = "If its memory is full, free some and start again. Otherwise, reinstall or update its driver"
        raise DeviceError(f"{device} cannot run a kernel: {error}. {remedy}.") from error


_gpu_checks: list[Callable[[Device], None]] = []


def add_gpu_check(check: Callable[[Device], None]) -> None:
    """A GPU becomes the default only if `check(device)` raises no `DeviceError`. A chosen one is not checked.

    `check` runs while the default is being chosen, so it must name its device in every call.
    """
    _gpu_checks.append(check)


@functools.cache
def _default() -> Device | str:
    """The first device that works, or why none does."""
    faults = []
    try:
        requested = os.environ.get("PYOPENCL_CTX")
        for device in [_match(requested, "PYOPENCL_CTX")] if requested else devices():
            try:
                check_usable(device)
                for check in _gpu_checks if device.is_gpu and not requested else ():
                    check(device)
                return device
            except DeviceError as error:
                faults.append(str(error))
                if device.is_gpu and not requested:  # Otherwise, the only sign would be a slow program.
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
    """Says why kernels cannot join JAX's program on an accelerator, and how to mend that, or gives None."""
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
