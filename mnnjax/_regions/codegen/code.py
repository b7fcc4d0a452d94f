"""Writes one kernel's statements. Its text is made only of our own words, sizes and numbers' bits."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from mnnjax._ops.kernel_source import Buffer

_INTEGERS = {"int8": "char", "int16": "short", "int32": "int", "int64": "long"}
_HALVES = ("float16", "bfloat16")  # These are floats in a register, and ushorts in memory.
TYPES = {  # This has the C type of each dtype in a register.
    **dict.fromkeys(("float32", *_HALVES), "float"),
    **{sign + dtype: sign + c_type for dtype, c_type in _INTEGERS.items() for sign in ("", "u")},
    "bool": "uchar",
}


def is_float(dtype: str) -> bool:
    return TYPES[dtype] == "float"


def _in_memory(dtype: str) -> str:
    return "ushort" if dtype in _HALVES else TYPES[dtype]


def number(value: Any, dtype: str) -> str:
    """Writes a number by its bits, so that no compiler rounds it again."""
    if is_float(dtype):
        return f"as_float({np.asarray(value, dtype).astype(np.float32).view(np.uint32):#x}u)"
    return f"(({TYPES[dtype]}){int(value) % 2**64:#x}ul)"


class Code:
    """An element is named by its position in row-major order, as a C expression of type int.

    Equal expressions share a variable, and a position remembers the coordinates that it was made of.
    """

    def __init__(self, prefix: str = "", in_local_memory: Collection[Any] = ()) -> None:
        self.in_local_memory = in_local_memory  # the places that its kernel has copied there
        self.prefix = prefix  # of its arguments' names, in a kernel that has others too
        self.lines: list[str] = []
        self.arguments: dict[str, Any] = {}
        self.totals: dict[Any, str] = {}  # of the item's row, for each reduction that runs in this kernel
        self._names: dict[Any, str] = {}
        self._known: dict[Any, Any] = {}  # in the open blocks

    @property
    def text(self) -> str:
        return " ".join(self.lines)

    def argument(self, key: Any, value: Any) -> str:
        name = self._names.setdefault(key, f"{self.prefix}a{len(self._names)}")
        self.arguments[name] = value
        return name

    def variable(self, c_type: str, expression: str) -> str:
        self.lines.append(f"{c_type} v{len(self.lines)} = {expression};")
        return f"v{len(self.lines) - 1}"

    def let(self, expression: str, dtype: str = "int32") -> str:
        """Returns a constant that holds the expression, and declares it unless an open block has."""
        if (expression, dtype) not in self._known:
            self._known[expression, dtype] = self.variable(f"const {TYPES[dtype]}", expression)
        return self._known[expression, dtype]

    def rounded(self, expression: str, dtype: str) -> str:
        return self.let(f"round_{dtype}({expression})" if dtype in _HALVES else expression, dtype)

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
        result = self.variable(TYPES[dtype], "0")
        for header, branch in ((f"if ({condition})", then), ("else", otherwise)):
            with self.block(header):
                self.lines.append(f"{result} = {branch()};")
        return result

    def position(self, coordinates: Sequence[str], shape: Sequence[int]) -> str:
        """Returns the row-major position of these coordinates."""
        axes = [axis for axis, size in enumerate(shape) if size != 1]
        own, sizes = tuple(coordinates[axis] for axis in axes), tuple(shape[axis] for axis in axes)
        if (own, sizes) not in self._known:
            terms = [f"({coordinates[axis]}) * {math.prod(shape[axis + 1 :])}" for axis in axes]
            at = self._known[own, sizes] = self.let(" + ".join(terms) or "0")
            self._known[at, sizes] = own
        return self._known[own, sizes]

    def coordinates(self, at: str, shape: Sequence[int]) -> list[str]:
        """Returns the coordinates of a position. It divides only if they are not remembered."""
        sizes = tuple(size for size in shape if size != 1)
        if (at, sizes) not in self._known:
            steps = (f"(uint){at} / {math.prod(sizes[axis + 1 :])}u % {n}u" for axis, n in enumerate(sizes))
            own = self._known[at, sizes] = tuple(map(self.let, steps))
            self._known[own, sizes] = at
        found = iter(self._known[at, sizes])
        return ["0" if size == 1 else next(found) for size in shape]

    def load(self, place: Any, dtype: str, at: str) -> str:
        name = self.argument((place, dtype), Buffer(_in_memory(dtype), place))
        space = "local" if place in self.in_local_memory else "global"
        narrow = {
            "float16": f"vload_half({at}, ({space} const half*){name})",
            "bfloat16": f"as_float((uint){name}[{at}] << 16)",
        }
        return self.let(narrow.get(dtype, f"{name}[{at}]"), dtype)

    def store(self, place: Any, dtype: str, at: str, value: str) -> None:
        name = self.argument(place, Buffer(_in_memory(dtype), place, is_written=True))
        narrow = {
            "float16": f"vstore_half_rte({value}, {at}, (global half*){name});",
            "bfloat16": f"{name}[{at}] = as_uint({value}) >> 16;",
        }
        self.lines.append(narrow.get(dtype, f"{name}[{at}] = {value};"))
