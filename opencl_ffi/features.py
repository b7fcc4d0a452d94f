"""What a device's hardware can do, whatever its driver reports."""

import platform
from typing import Any

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

_ARCHITECTURES = {"x86_64": "x86", "AMD64": "x86", "aarch64": "arm", "arm64": "arm"}
_NUMPY_NAMES = {"vnni": "AVX512VNNI", "dotprod": "ASIMDDP"}


def cpu_features() -> frozenset[str]:
    """Gives "x86" or "arm", and "vnni" or "dotprod" if this CPU has those dot products of bytes."""
    found = {name for name, theirs in _NUMPY_NAMES.items() if _multiarray_umath.__cpu_features__.get(theirs)}
    return frozenset({_ARCHITECTURES.get(platform.machine(), "other"), *found})


def gpu_features(handle: Any) -> frozenset[str]:
    """Gives "tensor_cores" from NVIDIA's compute capability 8.0 on, and "warpgroups" too for 9.0."""
    if "cl_nv_device_attribute_query" not in handle.extensions:
        return frozenset()
    major = handle.compute_capability_major_nv
    return frozenset(name for name, has in (("tensor_cores", major >= 8), ("warpgroups", major == 9)) if has)
