"""Makes the PoCL that pip installs compile for CPUs that are newer than it is.

Its LLVM 14 picks instructions by the CPU's model number. It calls AMD's Zen 5 "generic", for which no
kernel builds, takes Zen 4 for a CPU without AVX-512, and Intel's Raptor Lake and later for an Atom without
AVX. This PoCL has no setting for the name, so it is replaced in the driver's record of the device. The
record's layout is private, and is therefore touched only in the one binary for which it is known.
"""

import ctypes
import os
import pathlib
import re
from collections.abc import Set
from typing import Any

_LIBRARY = b"/libpocl-21062cec.so"  # of pocl-binary-distribution 3.0; the name holds a hash of the file
_LLVM_CPU_OFFSET = 0x280  # where its pocl_init_default_device_infos stores pocl_get_llvm_cpu_name()

_AVX2 = {"avx2", "fma", "f16c", "bmi1", "bmi2", "abm", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}
# LLVM's names, best first, with the flags that Linux shows for the instructions that each one allows.
_TARGETS: dict[bytes, set[str]] = {
    b"cascadelake": _AVX512 | {"avx512_vnni"},
    b"skylake-avx512": _AVX512,
    b"haswell": _AVX2,
    b"x86-64": set(),
}
# The names that LLVM also gives to CPUs that it does not know, with the target that each is as good as.
_GUESSES = {b"generic": None, b"goldmont": b"x86-64", b"znver3": b"haswell"}


def _is_embedded(handle: Any) -> bool:
    if "PoCL 3.0" not in handle.platform.version:
        return False
    dispatch_table = ctypes.c_void_p.from_address(handle.int_ptr)  # every OpenCL object starts with one
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the library's path
    ctypes.CDLL(None).dladdr(dispatch_table, found)
    return (found[0] or b"").endswith(_LIBRARY)


def _llvm_cpu(handle: Any) -> ctypes.c_char_p:
    return ctypes.c_char_p.from_address(handle.int_ptr + _LLVM_CPU_OFFSET)


def _better_target(guess: bytes, flags: Set[str]) -> bytes | None:
    best = next(name for name, needs in _TARGETS.items() if needs <= flags)
    return best if _GUESSES.get(guess, best) != best else None


def correct_target(handle: Any) -> None:
    """Call before the first build on a device. Devices of other drivers are left alone."""
    if os.environ.get("OPENCL_FFI_CORRECT_TARGET") == "0" or not _is_embedded(handle):
        return
    flags = re.findall(r"^flags\s*:(.*)", pathlib.Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0]
    if better := _better_target(_llvm_cpu(handle).value or b"", set(flags.split())):
        strdup = ctypes.CDLL(None).strdup  # the driver owns the name, and may free it
        strdup.restype = ctypes.c_void_p
        _llvm_cpu(handle).value = strdup(better)


def target(handle: Any) -> str:
    """The CPU that the device compiles for, or "" on other drivers."""
    return (_llvm_cpu(handle).value or b"").decode() if _is_embedded(handle) else ""
