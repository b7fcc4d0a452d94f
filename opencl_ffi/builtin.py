"""Compiles kernels for the built-in CPU device, which needs no OpenCL driver.

Clang compiles OpenCL C for the CPU as it does C. Each kernel becomes a shared library with one function.
That runs one work-item, and the handler calls it from its team of threads.
"""

import ctypes
import functools
import importlib.resources
import itertools
import pathlib
from collections.abc import Set

import numpy as np

from opencl_ffi import compiler
from opencl_ffi.counters import count
from opencl_ffi.errors import DeviceError
from opencl_ffi.plan import Launch

ENTRY = "opencl_ffi_entry"

_SCALAR_TYPES = {
    **{"int8": "char", "int16": "short", "int32": "int", "int64": "long", "float32": "float"},
    **{"uint8": "uchar", "uint16": "ushort", "uint32": "uint", "uint64": "ulong", "float64": "double"},
}
_X86_OPTIONS = {
    "avx2": ("-mavx2", "-mfma", "-mf16c", "-mbmi", "-mbmi2"),
    "avxvnni": ("-mavxvnni",),
    "avx512": ("-march=x86-64-v4", "-mprefer-vector-width=512"),
    "vnni": ("-mavx512vnni",),
}


def _prelude() -> str:
    """Returns builtin.h, with every vector type and its `as_type`."""
    lines = []
    for scalar, lanes in itertools.product(_SCALAR_TYPES.values(), ("", 2, 3, 4, 8, 16)):
        if lanes:
            lines.append(f"typedef {scalar} {scalar}{lanes} __attribute__((ext_vector_type({lanes})));")
        lines.append(f"#define as_{scalar}{lanes}(value) __builtin_astype((value), {scalar}{lanes})")
    header = (importlib.resources.files("opencl_ffi") / "builtin.h").read_text(encoding="utf-8")
    return header.replace("VECTOR_TYPES", "\n".join(lines))


def cpu_options(features: Set[str]) -> tuple[str, ...]:
    """The compiler's options for a CPU. They name features, since its model may be unknown to clang."""
    if "arm" in features:
        extensions = "".join(f"+{name}" for name in ("dotprod", "i8mm") if name in features)
        return (f"-march=armv8.2-a{extensions}" if extensions else "-march=armv8-a",)
    return tuple(option for name, options in _X86_OPTIONS.items() if name in features for option in options)


def source_of(launch: Launch) -> str:
    """The launch's program, and a function that calls its kernel with the arguments at some addresses."""
    arguments = ", ".join(
        f"*(global {_SCALAR_TYPES.get(arg.dtype.name, arg.dtype.name)}*)at[{position}]"
        if isinstance(arg, np.generic)
        else f"at[{position}]"
        for position, arg in enumerate(launch.args)
    )
    return (
        f"{launch.program.source}\nvoid {ENTRY}(global void* const* at) {{ {launch.kernel}({arguments}); }}\n"
    )


def compile_object(source: str, options: tuple[str, ...], triple: str, path: pathlib.Path) -> None:
    language = ["-x", "cl", "-cl-std=CL1.2", "-cl-no-stdinc", "-Xclang", "-cl-ext=+all", "-Wno-psabi"]
    code = ["-O3", "-fPIC", "-fno-stack-protector", "-target", triple.replace("macos", "apple-macos11")]
    command = [compiler.bundled(), "clang", *language, *code, *options, "-c", "-", "-o", path]
    compiler.run(command, f"{_prelude()}#line 1\n{source}")


def build_library(source: str, options: tuple[str, ...], triple: str, path: pathlib.Path) -> None:
    compile_object(source, options, triple, path.with_suffix(".o"))
    compiler.link(path.with_suffix(".o"), path, triple)


@functools.cache
def _entry(source: str, options: tuple[str, ...], driver: str) -> int:
    triple = compiler.host_triple()
    build = functools.partial(build_library, source, options, triple)
    library = compiler.cached_library("built-in", (_prelude(), source, options, triple, driver), build)
    count("builds")
    return ctypes.cast(library[ENTRY], ctypes.c_void_p).value or 0


def entry(launch: Launch, features: Set[str], driver: str) -> int:
    """The address of the function that runs one item of `launch`. The handler must be loaded."""
    try:
        return _entry(
            source_of(launch), (*cpu_options(features), *" ".join(launch.program.options).split()), driver
        )
    except DeviceError as error:
        raise DeviceError(
            f"Kernel {launch.kernel!r} does not build on the built-in device:\n{error}"
        ) from error
