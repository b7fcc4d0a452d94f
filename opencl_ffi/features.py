"""What a device's hardware can do, whatever its driver reports."""

import ctypes
import functools
import pathlib
import platform
import re
import sys
from typing import Any

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

_ARCHITECTURES = {"x86_64": "x86", "AMD64": "x86", "aarch64": "arm", "arm64": "arm"}
_NUMPY_NAMES = {
    "avx2": ("AVX2", "FMA3", "F16C"),
    "avx512": ("AVX512_SKX",),
    "vnni": ("AVX512VNNI",),
    "dotprod": ("ASIMDDP",),
}
_AT_HWCAP2, _HWCAP2_I8MM = 26, 1 << 13


def _sysctl(name: str) -> bytes:
    """One of macOS's facts about the machine, or nothing if it lacks that one."""
    value, size = ctypes.create_string_buffer(256), ctypes.c_size_t(256)
    ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def cpuinfo(field: str) -> str:
    """A field of Linux's description of the first core. Other systems have none."""
    path = pathlib.Path("/proc/cpuinfo")
    found = re.search(rf"^{field}\s*: (.*)", path.read_text(), re.MULTILINE) if path.exists() else None
    return found[1] if found else ""


def cpu_name() -> str:
    name = _sysctl("machdep.cpu.brand_string").decode() if sys.platform == "darwin" else cpuinfo("model name")
    return name.strip() or f"{platform.machine()} CPU"


def _has_i8mm() -> bool:
    """NumPy does not look for Arm's products of matrices of bytes."""
    if sys.platform == "darwin":
        return _sysctl("hw.optional.arm.FEAT_I8MM") == b"\1"
    return sys.platform == "linux" and bool(ctypes.CDLL(None).getauxval(_AT_HWCAP2) & _HWCAP2_I8MM)


@functools.cache
def cpu_features() -> frozenset[str]:
    """Gives "x86", "arm" or "other", and the names of what this CPU has beyond that.

    On x86, those are "avx2", "avx512", "amd", and "vnni" or "avxvnni" for dot products of bytes in 512 or 256
    bits. On Arm, they are "dotprod" and "i8mm".
    """
    architecture, known = _ARCHITECTURES.get(platform.machine(), "other"), _multiarray_umath.__cpu_features__
    has = {name: all(map(known.get, theirs)) for name, theirs in _NUMPY_NAMES.items()}
    if architecture == "x86":
        has["amd"] = "AuthenticAMD" in (cpuinfo("vendor_id") or platform.processor())
        has["avxvnni"] = "avx_vnni" in cpuinfo("flags").split()
    has["i8mm"] = has["dotprod"] and _has_i8mm()
    return frozenset({architecture, *filter(has.get, has)})


def gpu_features(handle: Any) -> frozenset[str]:
    """Gives "tensor_cores" from NVIDIA's compute capability 8.0 on, and "warpgroups" too for 9.0."""
    if "cl_nv_device_attribute_query" not in handle.extensions:
        return frozenset()
    major = handle.compute_capability_major_nv
    return frozenset(name for name, has in (("tensor_cores", major >= 8), ("warpgroups", major == 9)) if has)
