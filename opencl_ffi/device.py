"""A device, and how it is described from what its driver or the machine reports."""

import dataclasses
import functools
import importlib.metadata
import os
from typing import Any

from opencl_ffi import builtin, compiler, cuda, driver, embedded_pocl
from opencl_ffi.cores import usable_cores
from opencl_ffi.features import cpu_features, cpu_name, gpu_features


@dataclasses.dataclass(frozen=True)
class Device:
    """An OpenCL device, or the built-in one, and the limits that plans must respect.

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
    handle: Any = dataclasses.field(repr=False)  # the pyopencl device, or None for the built-in one
    inline_handle: Any = dataclasses.field(repr=False)  # a twin that runs in the calling thread, or None
    runs_in_xla: bool = False  # whether JAX is on this GPU, so that kernels become part of its program
    host_alignment: int = 0  # A GPU uses host memory in place if it is aligned to this. 0 means never.
    features: frozenset[str] = frozenset()  # as features.py names them

    @property
    def is_builtin(self) -> bool:
        """Whether it is the CPU without a driver, for which the bundled compiler builds the kernels."""
        return self.handle is None

    @property
    def divides_exactly(self) -> bool:
        """Whether a build may ask for correctly rounded quotients and square roots."""
        flag = driver.pyopencl().device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        return bool(self.handle.single_fp_config & flag)

    @property
    def part_alignment(self) -> int:
        """A buffer that is part of another must start at a multiple of this many bytes."""
        return self.handle.mem_base_addr_align // 8

    def __str__(self) -> str:
        return f"{self.name} ({self.platform})"


def is_type(handle: Any, name: str) -> bool:
    return bool(handle.type & getattr(driver.pyopencl().device_type, name))


def is_pocl_cpu(handle: Any) -> bool:
    return driver.is_pocl(handle) and is_type(handle, "CPU")


def _host_alignment(handle: Any) -> int:
    """Intel's driver would quietly copy memory that does not start at a page."""
    if not (is_type(handle, "GPU") and handle.host_unified_memory):
        return 0
    return max(handle.mem_base_addr_align // 8, 4096 if "Intel" in handle.vendor else 1)


def _describe(handle: Any, inline_handle: Any) -> Device:
    pocl_cpu, runs_in_xla = is_pocl_cpu(handle), cuda.is_jax_device(handle)
    has_images = handle.image_support and not runs_in_xla
    return Device(
        name=handle.name.strip(),
        platform=f"PoCL {handle.platform.version.split()[3]}" if pocl_cpu else handle.platform.name.strip(),
        driver=f"{handle.platform.version} {handle.driver_version} {embedded_pocl.target(handle)}".strip(),
        is_gpu=is_type(handle, "GPU"),
        shares_memory=pocl_cpu,
        compute_units=min(handle.max_compute_units, usable_cores()) if pocl_cpu else handle.max_compute_units,
        vector_width=max(handle.native_vector_width_float, 4 if pocl_cpu else 1),  # On Arm, PoCL says 1.
        memory=handle.global_mem_size,
        max_allocation=handle.global_mem_size if runs_in_xla else handle.max_mem_alloc_size,
        local_memory=handle.local_mem_size,
        max_group_size=handle.max_work_group_size,
        max_image=(handle.image2d_max_width, handle.image2d_max_height) if has_images else (0, 0),
        handle=handle,
        inline_handle=inline_handle if pocl_cpu else None,
        runs_in_xla=runs_in_xla,
        host_alignment=_host_alignment(handle),
        features=cpu_features() if is_type(handle, "CPU") else gpu_features(handle),
    )


@functools.cache
def builtin_devices() -> list[Device]:
    """The built-in device, if its compiler is installed."""
    if compiler.bundled() is None:
        return []
    features, memory = cpu_features(), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    device = Device(
        name=cpu_name(),
        platform="built-in",
        driver=" ".join(["ziglang", importlib.metadata.version("ziglang"), *builtin.cpu_options(features)]),
        is_gpu=False,
        shares_memory=True,
        compute_units=usable_cores(),
        vector_width=16 if "avx512" in features else 8 if "avx2" in features else 4,
        memory=memory,
        max_allocation=memory // 2,
        local_memory=0,
        max_group_size=4096,
        max_image=(0, 0),
        handle=None,
        inline_handle=None,
        features=features,
    )
    return [device]


@functools.cache
def devices_by_platform() -> list[list[Device]]:
    found = []
    for _, handles in driver.platforms():
        inline = next(
            (h for h in handles if is_pocl_cpu(h) and h.name.startswith(("basic", "cpu-minimal"))), None
        )
        listed = [handle for handle in handles if handle != inline] or handles
        found.append([_describe(handle, inline) for handle in listed])
    return found
