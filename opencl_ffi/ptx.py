"""Rewrites the PTX that NVIDIA's OpenCL compiler makes of a program, into a CUDA kernel for one launch.

The new kernel's only parameters are XLA's buffers. Scalars become constants, and so do the registers that
only the OpenCL driver would fill. Whatever else would need that driver is refused.
"""

import dataclasses
import functools
import re
from collections.abc import Sequence

from opencl_ffi.errors import DeviceError

_FOREIGN = re.compile(r"\.extern\b|\.(?:tex|sampler|surf)ref\b|%envreg")
_ENTRY = re.compile(r"(?:\.visible\s+)?\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)\{")
_PARAMETER = re.compile(
    r"\.param\s+(?:\.align\s+\d+\s+)?\.[bsuf](\d+)\s+(?:\.ptr\s+\.(?:global|const)\s+\.align\s+\d+\s+)?([\w$]+)(?:\[(\d+)\])?"
)
_LOAD = re.compile(
    r"\bld\.param(?:\.v[24])?\.([bsuf])(\d+)\s+\{?([^\[{}]+?)\}?\s*,\s*\[([\w$]+)(?:\+(\d+))?\]\s*;"
)
_REGISTERS = re.compile(r"\.reg\s+\.[bsuf](\d+)\s+(%[a-z]+)<\d+>")


@dataclasses.dataclass(frozen=True)
class Pointer:
    """An argument that points into one of the launch's buffers: at its start, or at a layer of a stack."""

    buffer: int
    layers: int = 0
    layer_bytes: int = 0


def _refusal(kernel: str, what: str) -> DeviceError:
    return DeviceError(
        f"Kernel {kernel!r} cannot run inside XLA's program: its PTX has {what}. Run JAX on the CPU, "
        'where kernels go through the OpenCL driver, or pass backend="reference".'
    )


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.finditer(r"[{}]", text[start:]):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return start + brace.start()
    raise ValueError("a block that never ends")


@functools.lru_cache(maxsize=64)
def _split(module: str, kernel: str) -> tuple[str, str, str, str, str]:
    """What precedes the kernel, its parameters, directives and body, and what follows. No other kernels."""
    text = re.sub(r"//.*|\0", "", module)
    if not re.search(r"^\.address_size 64\b", text, re.MULTILINE):
        raise ValueError("no 64-bit addresses")
    parts, position = [""], 0
    for entry in _ENTRY.finditer(text):
        parts[-1] += text[position : entry.start()]
        position = _closing_brace(text, entry.end()) + 1
        if entry[1] == kernel:
            parts += [entry[2], entry[3], text[entry.end() : position - 1], ""]
    if len(parts) != 5:
        raise ValueError("no such entry")
    before, parameters, directives, body, after = parts
    return before, parameters, directives, body, after + text[position:]


def _bound(parameters: str, arguments: Sequence[Pointer | bytes]) -> dict[str, str | bytes]:
    """For each parameter, the register that holds its address, or its bytes."""
    declarations = [each.strip() for each in parameters.split(",") if each.strip()]
    if len(declarations) != len(arguments):
        raise ValueError(f"{len(declarations)} parameters for {len(arguments)} arguments")
    values: dict[str, str | bytes] = {}
    for position, (declaration, argument) in enumerate(zip(declarations, arguments, strict=True)):
        found = _PARAMETER.fullmatch(declaration)
        if found is None:
            raise ValueError(f"the parameter {declaration!r}")
        nbytes = 8 if isinstance(argument, Pointer) else len(argument)
        is_pointer = ".ptr" in declaration
        if int(found[1]) // 8 * int(found[3] or 1) != nbytes or is_pointer != isinstance(argument, Pointer):
            raise ValueError(f"the parameter {declaration!r} for the argument {argument!r}")
        values[found[2]] = f"%pointer{position}" if isinstance(argument, Pointer) else argument
    return values


def _with_values(body: str, values: dict[str, str | bytes]) -> str:
    widths = {prefix: int(bits) for bits, prefix in _REGISTERS.findall(body)}

    def moves(load: re.Match[str]) -> str:
        kind, size, targets, offset = load[1], int(load[2]) // 8, load[3].split(","), int(load[5] or 0)
        value = values.get(load[4])
        sizes = [widths.get(target.strip().rstrip("0123456789"), 0) for target in targets]
        if isinstance(value, str) and (size, sizes, offset) == (8, [64], 0):
            return f"mov.b64 {targets[0]}, {value};"
        is_predicated = "@" in body[body.rfind("\n", 0, load.start()) + 1 : load.start()]
        if not isinstance(value, bytes) or 0 in sizes or is_predicated:
            return load[0]  # what a called function returns, or else refused below
        if offset + size * len(targets) > len(value):
            return load[0]
        numbers = (
            int.from_bytes(value[start : start + size], "little", signed=kind == "s")
            for start in range(offset, len(value), size)
        )
        return " ".join(
            f"mov.b{bits} {target.strip()}, {number % (1 << bits):#x};"
            for target, bits, number in zip(targets, sizes, numbers, strict=False)
        )

    body = _LOAD.sub(moves, body)
    if values and (left := re.search(rf"\b(?:{'|'.join(map(re.escape, values))})\b", body)):
        line = body[body.rfind("\n", 0, left.start()) + 1 :].partition("\n")[0]
        raise ValueError(f"the instruction {' '.join(line.split())!r}")
    return body


def _reading_global_memory(body: str, rest: str) -> str:
    """For a kernel with `constant` parameters, which only the OpenCL driver can put in that memory."""
    body = re.sub(r"\bld\.const\b", "ld.global.nc", body)
    if re.search(r"\.const\b", body + rest):
        raise ValueError("constant memory beside that of its parameters")
    return body


def _prologue(arguments: Sequence[Pointer | bytes], layer_buffer: int | None) -> str:
    """Fills the pointers' registers. The layer's index is clamped as by `pick_layer`."""
    lines = [f".reg .b64 %pointer<{len(arguments) + 1}>;"]
    if layer_buffer is not None:
        lines += [
            ".reg .b64 %layer_address, %asked, %layer;",
            ".reg .pred %wraps;",
            f"ld.param.u64 %layer_address, [buffer{layer_buffer}];",
            "ld.global.nc.s32 %asked, [%layer_address];",
            "setp.lt.s64 %wraps, %asked, 0;",
        ]
    clamped_to = 0
    for position, argument in enumerate(arguments):
        if not isinstance(argument, Pointer):
            continue
        lines.append(f"ld.param.u64 %pointer{position}, [buffer{argument.buffer}];")
        if argument.layers not in (0, clamped_to):
            clamped_to = argument.layers
            lines += [
                "mov.b64 %layer, %asked;",
                f"@%wraps add.s64 %layer, %layer, {argument.layers};",
                "max.s64 %layer, %layer, 0;",
                f"min.s64 %layer, %layer, {argument.layers - 1};",
            ]
        if argument.layers:
            lines.append(
                f"mad.lo.s64 %pointer{position}, %layer, {argument.layer_bytes}, %pointer{position};"
            )
    return "".join(f"\n\t{line}" for line in lines)


def _without_environment(text: str, groups: Sequence[int]) -> str:
    """The OpenCL driver passes the group offset, the global offset and the number of groups in these."""
    values = (0, 0, 0, 0, 0, 0, *groups)
    return re.sub(
        r"\b(mov\.[bsu]32\s+%\w+\s*,\s*)%envreg([0-8])\s*;", lambda m: f"{m[1]}{values[int(m[2])]};", text
    )


def specialized(
    module: str,
    kernel: str,
    arguments: Sequence[Pointer | bytes],
    *,
    buffers: int,
    layer_buffer: int | None,
    groups: Sequence[int],
) -> str:
    """A module with just `kernel`, which takes `buffers` pointers and runs as three axes of `groups`.

    Args:
        module: PTX from NVIDIA's OpenCL compiler.
        arguments: The kernel's OpenCL arguments, with scalars as their bytes.
        layer_buffer: The buffer that holds the int32 index, if any `Pointer` has layers.
    """
    try:
        before, parameters, directives, body, after = _split(module, kernel)
        body = _with_values(body, _bound(parameters, arguments))
        if ".const" in parameters:
            body = _reading_global_memory(body, before + after)
    except ValueError as error:
        raise _refusal(kernel, str(error)) from None
    signature = ",".join(f"\n\t.param .u64 buffer{index}" for index in range(buffers))
    entry = (
        f".visible .entry {kernel}({signature}\n){directives}{{{_prologue(arguments, layer_buffer)}{body}}}"
    )
    text = _without_environment(before + entry + after, groups)
    if foreign := _FOREIGN.search(text):
        raise _refusal(kernel, repr(text[foreign.start() :].partition("\n")[0]))
    return text
