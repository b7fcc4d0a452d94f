"""Writes one kernel's statements. Its text is made only of our own words, sizes and numbers' bits."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from mnnjax._ops.kernel_source import Buffer


class Type(NamedTuple):
    """The C type of a value in a register, and in memory."""

    value: str
    stored: str


_INTEGERS = {"int8": "char", "int16": "short", "int32": "int", "int64": "long"}
TYPES = {
    "float32": Type("float", "float"),
    "float16": Type("float", "ushort"),
    "bfloat16": Type("float", "ushort"),
    "bool": Type("uchar", "uchar"),
    **{f"{u}{name}": Type(u + own, u + own) for name, own in _INTEGERS.items() for u in ("", "u")},
}


def is_float(dtype: str) -> bool:
    return TYPES[dtype].value == "float"


def number(value: Any, dtype: str) -> str:
    if is_float(dtype):
        return f"as_float({np.asarray(value, dtype).astype(np.float32).view(np.uint32):#x}u)"
    return f"(({TYPES[dtype].value}){int(value) % 2**64:#x}ul)"


class Code:
    """An element is named by its position in row-major order, as a C expression of type int.

    Equal expressions share a variable, and a position remembers the coordinates that it was made of.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.arguments: dict[str, Any] = {}
        self.totals: dict[Any, str] = {}  # of the item's row, for each reduction that runs in this kernel
        self._names: dict[Any, str] = {}
        self._known: dict[Any, Any] = {}  # in the open blocks

    def argument(self, key: Any, value: Any) -> str:
        name = self._names.setdefault(key, f"a{len(self._names)}")
        self.arguments[name] = value
        return name

    def variable(self, kind: str, expression: str) -> str:
        self.lines.append(f"{kind} v{len(self.lines)} = {expression};")
        return f"v{len(self.lines) - 1}"

    def let(self, expression: str, dtype: str = "int32") -> str:
        if (expression, dtype) not in self._known:
            self._known[expression, dtype] = self.variable(f"const {TYPES[dtype].value}", expression)
        return self._known[expression, dtype]

    def rounded(self, expression: str, dtype: str) -> str:
        is_narrow = dtype in ("float16", "bfloat16")
        return self.let(f"round_{dtype}({expression})" if is_narrow else expression, dtype)

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        outer, self._known = self._known, dict(self._known)
        self.lines.append(f"{header} {{")
        yield
        self.lines.append("}")
        self._known = outer

    def choose(
        self, dtype: str, condition: str, then: Callable[[], str], otherwise: Callable[[], str]
    ) -> str:
        """Only the chosen branch runs, so the other may be out of bounds."""
        result = self.variable(TYPES[dtype].value, "0")
        for header, branch in ((f"if ({condition})", then), ("else", otherwise)):
            with self.block(header):
                self.lines.append(f"{result} = {branch()};")
        return result

    def position(self, coordinates: Sequence[str], shape: Sequence[int]) -> str:
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        own, sizes = tuple(coordinates[axis] for axis in axes), tuple(shape[axis] for axis in axes)
        if (own, sizes) not in self._known:
            terms = [f"({coordinates[axis]}) * {math.prod(shape[axis + 1 :])}" for axis in axes]
            at = self._known[own, sizes] = self.let(" + ".join(terms) or "0")
            self._known[at, sizes] = own
        return self._known[own, sizes]

    def coordinates(self, at: str, shape: Sequence[int]) -> list[str]:
        sizes = tuple(size for size in shape if size != 1)
        if (at, sizes) not in self._known:
            steps = (
                f"(uint){at} / {math.prod(sizes[axis + 1 :])}u % {size}u" for axis, size in enumerate(sizes)
            )
            own = self._known[at, sizes] = tuple(map(self.let, steps))
            self._known[own, sizes] = at
        found = iter(self._known[at, sizes])
        return ["0" if size == 1 else next(found) for size in shape]

    def load(self, place: Any, dtype: str, at: str) -> str:
        name = self.argument((place, dtype), Buffer(TYPES[dtype].stored, place))
        narrow = {
            "float16": f"vload_half({at}, (global const half*){name})",
            "bfloat16": f"as_float((uint){name}[{at}] << 16)",
        }
        return self.let(narrow.get(dtype, f"{name}[{at}]"), dtype)

    def store(self, place: Any, dtype: str, at: str, value: str) -> None:
        name = self.argument(place, Buffer(TYPES[dtype].stored, place, is_written=True))
        narrow = {
            "float16": f"vstore_half_rte({value}, {at}, (global half*){name});",
            "bfloat16": f"{name}[{at}] = as_uint({value}) >> 16;",
        }
        self.lines.append(narrow.get(dtype, f"{name}[{at}] = {value};"))
