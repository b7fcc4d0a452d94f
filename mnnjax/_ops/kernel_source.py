"""Builds a kernel's program, with a parameter list from arguments that are declared once, by name."""

import dataclasses
import functools
import hashlib
import importlib.resources
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mnnjax._ops.op import FLOAT_TYPES
from mnnjax._ops.resource import TILE
from opencl_ffi import Constant, Device, Image, Program

_SCALAR_TYPES = {np.int32: "int", np.int64: "long", np.float32: "float"}


def family_of(device: Device) -> str:
    """The folder of the kernels that suit a device."""
    return "gpu" if device.is_gpu else "cpu"


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A pointer argument. `value` is one of `opencl_ffi`'s, such as an `Operand`."""

    element: str  # its C type
    value: Any
    is_written: bool = False
    space: str = "global"


@dataclasses.dataclass(frozen=True)
class Group:
    """Arguments that go together, with the headers that read them.

    Passed as `weight=`, it defines WEIGHT_PARAMETERS and WEIGHT, with which a function takes them and a
    caller hands them on, and WEIGHT_FIELDS for a struct. Groups may nest.
    """

    arguments: Mapping[str, Any]
    headers: tuple[str, ...] = ()
    macros: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def renamed(self, suffix: str) -> "Group":
        """Gives the arguments other names, for a second group of the same kind in one kernel."""
        return Group({name + suffix: value for name, value in self.arguments.items()})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A kernel's tunable sizes, which it sees as defines in capitals."""

    def defines(self) -> dict[str, int]:
        return {name.upper(): value for name, value in vars(self).items()}


def table(values: Any, element: str = "int", space: str = "global") -> Buffer:
    """Integers that belong to the plan."""
    return Buffer(element, Constant(np.ascontiguousarray(values, np.int32).tobytes()), space=space)


def _kernel_folder() -> Any:
    # An installed package has the kernels inside it; a checkout has them beside it.
    package: Any = importlib.resources.files("mnnjax")
    return package / "kernels" if (package / "kernels").is_dir() else package.parent / "kernels"


@functools.cache
def _source(name: str) -> str:
    return (_kernel_folder() / name).read_text(encoding="utf-8")


@functools.cache
def sources_digest(family: str) -> str:
    """A hash of every kernel in "cpu" or "gpu" and of the headers they share, which keys tuning results."""
    shared = [path.name for path in _kernel_folder().iterdir() if path.name.endswith(".h")]
    own = [f"{family}/{path.name}" for path in (_kernel_folder() / family).iterdir()]
    return hashlib.sha256("".join(map(_source, sorted(shared + own))).encode()).hexdigest()


class Signature:
    """A kernel's arguments in order, and the macros that declare them. PARAMETERS is the whole list.

    An argument is a `Buffer`, a `Group`, a NumPy scalar, or an int or bool, which is passed as `int`.
    """

    def __init__(self, arguments: Mapping[str, Any], *, restrict: bool, ints_apart: bool = False) -> None:
        self.ints: dict[str, int] = {}  # With `ints_apart`, the caller passes these in its own way.
        self.headers: list[str] = []
        self.macros: dict[str, Any] = {}
        self._restrict, self._ints_apart = " restrict" if restrict else "", ints_apart
        parameters = self._collect(arguments)
        self.values = tuple(value for _, value in parameters.values())
        self.macros["PARAMETERS"] = ", ".join(text for text, _ in parameters.values())

    def _collect(self, arguments: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
        """The declaration and the value of each parameter."""
        found: dict[str, tuple[str, Any]] = {}
        for name, value in arguments.items():
            if isinstance(value, Group):
                own = self._enter(name.upper(), value)
                assert not found.keys() & own.keys(), f"{name} repeats one of {list(found)}"
                found |= own
            elif isinstance(value, Buffer):
                found[name] = f"{self._pointer_type(value)} {name}", value.value
            elif isinstance(value, int | np.integer) and self._ints_apart:
                self.ints[name] = int(value)
            else:
                scalar = np.int32(value) if isinstance(value, int) else value
                found[name] = f"{_SCALAR_TYPES[type(scalar)]} {name}", scalar
        return found

    def _enter(self, name: str, group: Group) -> dict[str, tuple[str, Any]]:
        parameters = self._collect(group.arguments)
        declarations = [text for text, _ in parameters.values()]
        self.headers += group.headers
        self.macros |= {
            **group.macros,
            name: ", ".join(parameters),
            f"{name}_PARAMETERS": ", ".join(declarations),
            f"{name}_FIELDS": " ".join(f"{text};" for text in declarations),
        }
        return parameters

    def _pointer_type(self, buffer: Buffer) -> str:
        if isinstance(buffer.value, Image):
            return "read_only image2d_t"
        if buffer.space != "global":
            return f"{buffer.space} {buffer.element}*"
        return f"global {'' if buffer.is_written else 'const '}{buffer.element}*{self._restrict}"

    def program(self, family: str, files: Sequence[str], dtype: Any, macros: Mapping[str, Any]) -> Program:
        """Joins the family's common.h, the groups' headers and `files`. No user's text reaches a kernel."""
        defined = {"TILE": TILE, "IO_TYPE": FLOAT_TYPES.index(np.dtype(dtype).name), **self.macros, **macros}
        lines = [
            f"#define {name} {int(value) if isinstance(value, bool | np.bool_) else value}\n"
            for name, value in sorted(defined.items())
        ]
        names = dict.fromkeys(
            [f"{family}/common.h", "byte_grid.h", *self.headers, *(f"{family}/{name}" for name in files)]
        )
        source = "".join([*lines, *(f'#line 1 "{name}"\n{_source(name)}' for name in names)])
        return Program(source, ("-w",))  # some compilers print their warnings to the terminal
