"""The shape and axis roles of a weight, and the one axis order that the library works in."""

import dataclasses
import math
import operator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

ArrayT = TypeVar("ArrayT", np.ndarray, jax.Array)

TINY = 1024  # A layer with fewer weights costs more to call than it could save.

_DEFAULT_LAYOUTS = {2: "IO", 3: "WIO", 4: "HWIO"}
_MATRIX_ORDER = "OHWI"


@dataclasses.dataclass(frozen=True)
class WeightSpec:
    """What a resource remembers of the weight that it was packed from.

    `layout` has a letter for each axis. `I` and `O` may repeat, as in an attention projection
    `[features, heads, head_size]` with layout "IOO"; repeated axes flatten in order.

    The *matrix* of a weight is `[out_channels, taps, group_inputs]`, taps in H, W order.
    """

    shape: tuple[int, ...]
    layout: str
    dtype: str = "float32"
    groups: int = 1

    def _size(self, role: str) -> int:
        return math.prod(size for size, axis in zip(self.shape, self.layout, strict=True) if axis == role)

    @property
    def out_channels(self) -> int:
        return self._size("O")

    @property
    def group_inputs(self) -> int:
        return self._size("I")

    @property
    def group_outputs(self) -> int:
        return self.out_channels // self.groups

    @property
    def in_channels(self) -> int:
        return self.group_inputs * self.groups

    @property
    def kernel(self) -> tuple[int, ...]:
        """The spatial sizes: `()`, `(W,)` or `(H, W)`."""
        return tuple(self._size(role) for role in "HW" if role in self.layout)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def depth(self) -> int:
        """K, the number of products in one output."""
        return self.taps * self.group_inputs

    @property
    def matrix_shape(self) -> tuple[int, int, int]:
        return (self.out_channels, self.taps, self.group_inputs)

    @property
    def is_pointwise(self) -> bool:
        return self.taps == 1 and self.groups == 1

    @property
    def is_depthwise(self) -> bool:
        return self.group_inputs == 1 and self.groups > 1

    def _matrix_axes(self) -> list[int]:
        return sorted(range(len(self.layout)), key=lambda axis: _MATRIX_ORDER.index(self.layout[axis]))

    def to_matrix(self, weight: ArrayT) -> ArrayT:
        """Reorders a weight of this shape into its matrix."""
        return weight.transpose(self._matrix_axes()).reshape(self.matrix_shape)

    def from_matrix(self, matrix: ArrayT) -> ArrayT:
        """The inverse of `to_matrix`."""
        axes = self._matrix_axes()
        return matrix.reshape([self.shape[axis] for axis in axes]).transpose(np.argsort(axes).tolist())

    def with_layout(self, layout: str) -> "WeightSpec":
        """The same weight in another axis order. Spatial axes of size 1 may come and go."""
        if layout == self.layout:
            return self
        _check_letters("unpack", layout)
        missing = [role for role in "HW" if role not in layout and self._size(role) > 1]
        repeated = [role for role in "IO" if layout.count(role) not in (1, self.layout.count(role))]
        if missing or repeated:
            raise ValueError(
                f"unpack: layout {layout!r} does not fit a weight of shape {self.shape} packed as "
                f"{self.layout!r}. Name the same axes, in any order."
            )
        sizes = {
            role: iter([size for size, axis in zip(self.shape, self.layout, strict=True) if axis == role])
            for role in "IO"
        }
        shape = tuple(next(sizes[role]) if layout.count(role) > 1 else self._size(role) for role in layout)
        return dataclasses.replace(self, shape=shape, layout=layout)


def _check_letters(op: str, layout: Any) -> None:
    if (
        not isinstance(layout, str)
        or not {"I", "O"} <= set(layout) <= set(_MATRIX_ORDER)
        or layout.count("W") > 1
        or layout.count("H") > layout.count("W")
    ):
        raise ValueError(
            f"{op}: layout {layout!r} must name the axes with I and O, plus W for a 1-D kernel or H and W "
            'for a 2-D one, such as "IO", "OI", "WIO", "HWIO" or "OIHW".'
        )


def whole_number(op: str, name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    """Returns `value` as an int, or raises if it is not a whole number from `low` to `high`."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{op}: {name} is traced, but must be known. Name it in jit's static_argnames.")
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    if not is_whole or value < low or (high is not None and value > high):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{op}: {name}={value!r} must be a whole number {bounds}.")
    return operator.index(value)


def make_spec(op: str, shape: tuple[int, ...], dtype: Any, layout: str | None, groups: int = 1) -> WeightSpec:
    """Checks the description of a weight and returns it as a `WeightSpec`."""
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"{op}: the weight is {dtype}, but must be floating point. Cast it to float32.")
    if layout is None:
        if len(shape) not in _DEFAULT_LAYOUTS:
            raise ValueError(
                f"{op}: a weight of shape {shape} has no default layout. Pass one of rank 2 (IO), 3 (WIO) "
                "or 4 (HWIO), or name its axes with layout=."
            )
        layout = _DEFAULT_LAYOUTS[len(shape)]
    _check_letters(op, layout)
    if len(layout) != len(shape):
        raise ValueError(
            f"{op}: layout {layout!r} names {len(layout)} axes, but the weight has shape {shape}. "
            "Give one letter per axis."
        )
    if min(shape) < 1:
        raise ValueError(f"{op}: the weight of shape {shape} is empty. Every axis needs at least one entry.")
    spec = WeightSpec(tuple(shape), layout, np.dtype(dtype).name, whole_number(op, "groups", groups))
    if spec.out_channels % spec.groups:
        raise ValueError(
            f"{op}: groups={groups} must divide the {spec.out_channels} output channels of a weight of "
            f"shape {shape} as {layout!r}. Check groups and layout."
        )
    return spec


def check_finite(op: str, name: str, array: np.ndarray) -> None:
    """Raises on the first NaN or infinity, using little memory however large `array` is."""
    step = max(1, (1 << 20) * len(array) // array.size)
    for start in range(0, len(array), step):
        finite = np.isfinite(array[start : start + step].astype(np.float32, copy=False))
        if not finite.all():
            first, *rest = np.argwhere(~finite)[0].tolist()
            position = (start + first, *rest)
            raise ValueError(
                f"{op}: {name}{list(position)} is {array[position]}, but every value must be finite in "
                "float32. Repair it, for example with jnp.nan_to_num."
            )


def host_matrix(op: str, weight: Any, layout: str | None, groups: int = 1) -> tuple[WeightSpec, np.ndarray]:
    """Checks a concrete weight and returns its spec and matrix: a view where possible, in its own dtype."""
    if isinstance(weight, jax.core.Tracer):
        raise ValueError(f"{op}: the weight is traced, but its values are needed. Call {op} outside jit.")
    array = np.asarray(weight)
    if array.dtype == object:
        raise TypeError(
            f"{op}: expected an array, but got {type(weight).__name__}. For a resource, pass unpack(it)."
        )
    spec = make_spec(op, array.shape, array.dtype, layout, groups)
    check_finite(op, "weight", array)
    return spec, spec.to_matrix(array)
