"""What every reader produces: layers that are described, and built only when asked for."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mnnjax._formats.checked_file import CHUNK, Source, Tensor, row_ranges
from mnnjax._ops.dense.resource import DenseResource
from mnnjax._ops.quant.grid import Grid, QuantRows
from mnnjax._ops.quant.resource import QuantResource
from mnnjax._ops.rearrange import pin
from mnnjax._ops.resource import TILE, Resource, round_up
from mnnjax._weight_spec import WeightSpec

OUTPUT_FIRST = {2: "OI", 3: "OIW", 4: "OIHW"}  # the layout by rank in PyTorch, ONNX and GGUF
OUTPUT_LAST = {2: "IO", 3: "WIO", 4: "HWIO"}  # and in Flax


class UnsupportedLayer(ValueError):
    """No resource holds this layer exactly. The message says why."""


class Storage(NamedTuple):
    """How a resource is to hold a layer. By default it keeps the file's own type and bits."""

    dtype: np.dtype | None = None  # of dense weights
    widens_codes: bool = False  # to 4 or 8 bits


@dataclasses.dataclass(frozen=True)
class StoredLayer:
    """A layer of a file. `build` reads it in the file's own type and bits, and `build_as` in others."""

    spec: WeightSpec
    encoding: str
    nbytes: int  # in the file, without the bias
    build: Callable[[], Resource]
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    stack_shape: tuple[int, ...] = ()
    build_as: Callable[[Storage], Resource] | None = None  # None if it has only one form
    floats: Tensor | None = None  # the weight, if the file holds it as plain floats
    bias: Tensor | None = None

    def build_in(self, storage: Storage) -> Resource:
        """Reads it as `storage` asks, if it has more than one form."""
        return self.build_as(storage) if self.build_as else self.build()


class StoredArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    read: Callable[[], Any]

    @classmethod
    def of(cls, tensor: Tensor) -> "StoredArray":
        return cls(tensor.shape, tensor.dtype.name, tensor.nbytes, tensor.read)


@dataclasses.dataclass
class Contents:
    """A file's layers, its other arrays, and the reason for each layer that is left out."""

    format: str
    layers: dict[str, StoredLayer] = dataclasses.field(default_factory=dict)
    arrays: dict[str, StoredArray] = dataclasses.field(default_factory=dict)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)

    def _unused(self, name: str) -> str:
        unique, count = name, 1
        while unique in self.layers or unique in self.skipped:
            count += 1
            unique = f"{name}#{count}"
        return unique

    def add(self, name: str, describe: Callable[..., StoredLayer], *args: Any) -> bool:
        """Adds the layer `describe(*args)` or the reason against it, and says whether it was the layer."""
        try:
            self.layers[self._unused(name)] = describe(*args)
        except UnsupportedLayer as reason:
            self.skip(name, str(reason))
            return False
        return True

    def skip(self, name: str, reason: str) -> None:
        self.skipped[self._unused(name)] = reason


def is_float(dtype: np.dtype) -> bool:
    return dtype.name in ("float16", "bfloat16", "float32", "float64")


def stored_spec(
    source: Source, name: str, shape: tuple[int, ...], layout: str, dtype: str = "float32", groups: int = 1
) -> WeightSpec:
    spec = WeightSpec(shape, layout, dtype, groups)
    if min(shape) < 1:
        raise UnsupportedLayer(f"its weight of shape {shape} is empty")
    if groups < 1 or spec.out_channels % groups:
        raise source.damaged(f"{name} has {groups} groups for {spec.out_channels} output channels")
    return spec


def weights_as(dtype: np.dtype, values: np.ndarray, first_row: int = 0, what: str = "a weight") -> np.ndarray:
    """Converts values whose first axis is the output channel. They must stay finite, and in float32 exact."""
    with np.errstate(all="ignore"):
        result = values.astype(dtype, copy=False)
        good = np.isfinite(result)
        if dtype == np.float32 and values.itemsize > 4:
            good &= result == values
    if not good.all():
        position = tuple(np.argwhere(~good)[0])
        raise UnsupportedLayer(
            f"{what} of output channel {first_row + position[0]} is {values[position]}, which is no "
            f"finite {dtype}"
        )
    return result


def exact_float32(values: np.ndarray, what: str, first_row: int = 0) -> np.ndarray:
    return weights_as(np.dtype(np.float32), values, first_row, what)


def read_bias(bias: Tensor | None, spec: WeightSpec) -> np.ndarray | None:
    return None if bias is None else exact_float32(bias.reshape(spec.out_channels).read(), "the bias")


class _Matrix:
    """Stands in for a weight's `[O, taps, I]` matrix, holding one band of its rows at a time.

    The dense packer asks for one tile of rows after another, so a layer is never in memory twice.
    """

    def __init__(self, weight: Tensor, spec: WeightSpec, dtype: np.dtype) -> None:
        self.shape = spec.matrix_shape
        self._weight, self._spec, self._dtype = weight, spec, dtype
        self._outputs_first = spec.layout[0] == "O"
        # With outputs last, every band costs a pass over the weight, so there are few.
        height = max(1, CHUNK // spec.depth, 0 if self._outputs_first else spec.out_channels // 8)
        self._height = round_up(height, TILE)
        self._start, self._band = 0, np.empty(0)

    def _read(self, start: int, stop: int) -> np.ndarray:
        spec = self._spec
        if self._outputs_first:
            band = self._weight.reshape(spec.out_channels, spec.depth).rows(start, stop).read()
            return band.reshape(len(band), spec.group_inputs, spec.taps).swapaxes(1, 2)
        band = self._weight.reshape(spec.taps, spec.group_inputs, spec.out_channels).columns(start, stop)
        return band.transpose(2, 0, 1)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if not self._start <= rows.start < self._start + len(self._band):
            self._band = np.empty(0)
            self._start, self._band = rows.start, self._read(rows.start, rows.start + self._height)
        tile = self._band[rows.start - self._start : rows.stop - self._start]
        return weights_as(self._dtype, tile, rows.start)


def float_layer(
    spec: WeightSpec, encoding: str, nbytes: int, matrix: Callable[[np.dtype], Any], bias: Tensor | None
) -> StoredLayer:
    """A dense layer, whose `[O, taps, I]` weights in a storage type are `matrix(dtype)`."""

    def build_as(storage: Storage) -> Resource:
        dtype = jnp.dtype(spec.dtype) if storage.dtype is None else storage.dtype
        arrays: dict[str, Any] = {"weight": matrix(dtype), "bias": read_bias(bias, spec)}
        return DenseResource._from_canonical(spec, arrays, storage_dtype=dtype)

    return StoredLayer(spec, encoding, nbytes, functools.partial(build_as, Storage()), build_as=build_as)


def dense_layer(weight: Tensor, layout: str, bias: Tensor | None = None, groups: int = 1) -> StoredLayer:
    """A float weight whose axes are in the order O, I, H, W or H, W, I, O."""
    if not is_float(weight.dtype):
        raise UnsupportedLayer(f"its weight is {weight.dtype}, not a float of 16, 32 or 64 bits")
    dtype = weight.dtype if weight.dtype.itemsize < 8 else jnp.dtype("float32")
    spec = stored_spec(weight.source, weight.name, weight.shape, layout, dtype.name, groups)
    layer = float_layer(
        spec, weight.dtype.name, weight.nbytes, functools.partial(_Matrix, weight, spec), bias
    )
    return dataclasses.replace(layer, floats=weight, bias=bias)


class Blocks(NamedTuple):
    """Consecutive output channels as a file has them: w = code * scale + offset, in O, I, H, W order."""

    codes: np.ndarray  # int8, signed
    scale: np.ndarray
    offset: np.ndarray | None = None


def mxfp4_blocks(fields: np.ndarray, exponents: np.ndarray) -> Blocks:
    """Decodes `[blocks, 32]` fields of a sign over three bits of size, and `[blocks, 1]` biased exponents."""
    sizes = (fields & 7).view(np.int8)
    scale = np.ldexp(np.float32(0.5), exponents.astype(np.int32) - 127)  # the levels are doubled
    return Blocks(np.where(fields > 7, ~sizes, sizes), np.where(sizes.any(axis=1, keepdims=True), scale, 0))


def _with_half_scales(resource: QuantResource) -> QuantResource:
    """Returns a resource without offsets with float16 scales, if a coefficient makes those exact."""
    scale = np.asarray(resource.scale)
    coefficient = np.ldexp(np.float32(1), np.maximum(np.frexp(np.abs(scale).max(axis=1))[1] - 15, -100))
    halves = (scale / coefficient[:, None]).astype(np.float16)
    if not np.array_equal(halves * coefficient[:, None], scale):
        return resource
    leaves = {"scale": halves, "offset": np.zeros((1, 1, 1), np.float16), "coefficient": coefficient.ravel()}
    return pin(dataclasses.replace(resource, **leaves))


def quant_layer(
    spec: WeightSpec,
    grid: Grid,
    nbytes: int,
    read: Callable[[int, int], Blocks],
    bias: Tensor | None,
    encoding: str | None = None,
) -> StoredLayer:
    """A quantized weight, whose output channels from `start` to `stop` are `read(start, stop)`."""

    def chunks() -> Iterator[QuantRows]:
        for start, stop in row_ranges(spec.out_channels, spec.depth):
            with np.errstate(all="ignore"):  # overflow is reported below
                codes, scale, offset = read(start, stop)
            scale = exact_float32(scale.reshape(stop - start, -1), "a scale", start)
            offset = np.zeros_like(scale) if offset is None else offset.reshape(scale.shape)
            yield QuantRows(
                codes.reshape(stop - start, spec.group_inputs, spec.taps).swapaxes(1, 2),
                scale,
                exact_float32(offset, "an offset", start),
                np.ones(stop - start, np.float32),
            )

    def build_as(storage: Storage) -> Resource:
        storage_bits = round_up(grid.bits, 4) if storage.widens_codes else grid.bits
        resource = QuantResource._from_rows(spec, grid, chunks(), read_bias(bias, spec), storage_bits)
        return _with_half_scales(resource) if grid.levels and grid.scale_dtype == np.float32 else resource

    build = functools.partial(build_as, Storage())
    return StoredLayer(spec, encoding or grid.description, nbytes, build, build_as=build_as, bias=bias)


def read_whole(load: Callable[[], Blocks]) -> Callable[[int, int], Blocks]:
    """Makes a `read` for a weight whose channels are spread over the file. It is held until its last one."""
    held: list[Blocks] = []

    def read(start: int, stop: int) -> Blocks:
        if start == 0:
            held[:] = [load()]
        codes, scale, offset = held.pop() if stop == len(held[0].codes) else held[0]
        return Blocks(codes[start:stop], scale[start:stop], None if offset is None else offset[start:stop])

    return read


def is_matrix_shape(shape: tuple[int, ...]) -> bool:
    """Whether a shape has two long axes, as weights have, and biases and norms have not."""
    return math.prod(shape) > max(shape, default=1)
