"""A convolution that reads its input as bytes on a grid, and may write its result so too."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from mnnjax._ops import epilogue, primitive
from mnnjax._ops.byte_grid import HIGHEST_CODE, ByteGrid
from mnnjax._ops.convolution.geometry import Geometry
from mnnjax._ops.convolution.op import Convolution, convolution_operands
from mnnjax._ops.op import Candidate, Op, Operands, Run
from mnnjax._ops.resource import Resource, ResourceT
from opencl_ffi import Device


@dataclasses.dataclass(frozen=True)
class Bytes:
    """A tensor on a grid, held as its codes.

    No code stands for a NaN. So the tensor remembers the floats that it was computed from, and when it
    becomes floats again, each item that had a NaN among those is filled with NaNs.

    Attributes:
        items: Into how many equal parts its elements fall, in order, that no layer so far has mixed.
        sources: The floats that fall into the same parts, by their `id`.
        vectors: The floats that every part was computed from, likewise.
    """

    codes: jax.Array
    grid: ByteGrid
    items: int
    sources: Mapping[int, jax.Array]
    vectors: Mapping[int, jax.Array]

    @classmethod
    def of(cls, x: jax.Array, grid: ByteGrid) -> Self:
        return cls(grid.encode(x), grid, x.size, {} if grid.is_measured else {id(x): x}, {})

    def moved(self, codes: jax.Array, items: int = 0) -> Self:
        """Gives other codes on the same grid, for which elements moved only within so many parts."""
        return dataclasses.replace(self, codes=codes, items=math.gcd(self.items, items))

    def with_nans(self, y: jax.Array) -> jax.Array:
        """Fills the items of `y`, which was computed from this tensor, that had a NaN."""
        if not (self.sources or self.vectors):
            return y
        found = [jnp.isnan(source).reshape(self.items, -1).any(axis=1) for source in self.sources.values()]
        is_lost = functools.reduce(jnp.logical_or, found, jnp.zeros(self.items, bool))
        if self.vectors:  # One pass over them all costs less than one for each.
            is_lost |= jnp.isnan(jnp.concatenate(list(self.vectors.values()))).any()
        return jnp.where(is_lost[:, None], jnp.nan, y.reshape(self.items, -1)).reshape(y.shape)

    def floats(self, dtype: Any) -> jax.Array:
        return self.with_nans(self.grid.decode(self.codes)).astype(dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ByteConvolution(Convolution[ResourceT]):
    """A `Convolution` of one weight whose `x` is uint8. Its kernels sum integers, and scale each sum once.

    More operands:
        x_grid: The `ByteGrid` of `x`.
        y_grid: The one to round the result to, which is then uint8 too. With None it has `float_dtype`.
    """

    float_dtype: str  # of the epilogue's whole operands too

    @property
    def dtype(self) -> str:
        return self.float_dtype

    @property
    def writes_bytes(self) -> bool:
        return self.operands["y_grid"] is not None

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return super().result.update(dtype=jnp.uint8) if self.writes_bytes else super().result

    def _in_floats(self, operands: Operands) -> tuple[Convolution[ResourceT], Operands]:
        x = operands["x_grid"].decode(operands["x"])
        bare = convolution_operands(x, operands["weights"], layer=operands.get("layer"))
        return Convolution.of(bare, stride=self.stride, dilation=self.dilation, padding=self.padding), bare

    def in_parts(self, run: Run, operands: Operands) -> jax.Array:
        y = epilogue.apply(operands["epilogue"], run(*self._in_floats(operands)))
        return operands["y_grid"].encode(y) if self.writes_bytes else y.astype(self.dtype)

    unfused = in_parts
    is_fused = True

    def reference(self, operands: Operands) -> jax.Array:
        return self.in_parts(lambda op, operands: op.reference(operands), operands)

    def largest_terms(self, operands: Operands) -> jax.Array:
        op, bare = self._in_floats(operands)
        return op.largest_terms(bare)

    def candidates(self, device: Device) -> Iterator[Candidate]:
        return iter(()) if device.is_gpu else self.format.byte_candidates(self, device)

    @property
    def tuning_key(self) -> str:
        return f"{super().tuning_key} from bytes"

    def adapted(self, chosen: Candidate, operands: Operands) -> tuple[Op, Operands]:
        return self, operands

    def tuning_operands(self, operands: Operands) -> Operands:
        x = jax.random.randint(jax.random.key(0), operands["x"].shape, 0, HIGHEST_CODE + 1).astype(jnp.uint8)
        return {**operands, "x": x, "epilogue": (), "y_grid": None}


def byte_product(
    geometry: Geometry,
    x: Bytes,
    resource: Resource,
    steps: epilogue.Epilogue,
    residuals: Sequence[Bytes],
    dtype: Any,
    writes_bytes: bool,
    backend: str,
    layer: Any,
) -> Any:
    """Gives floats of `dtype`, or with `writes_bytes` the `Bytes` that the last step rounds to.

    `residuals` are the tensors whose codes the steps add.
    """
    y_grid, layer = None, None if layer is None else jnp.asarray(layer, jnp.int32)
    if writes_bytes:
        steps, last = steps[:-1], steps[-1]
        assert isinstance(last, epilogue.Round)
        y_grid = last.grid
    images = x.codes.reshape(geometry.batch, *geometry.image, -1)
    operands = {**convolution_operands(images, [resource._with_rounding(None)], steps, layer)}
    operands |= {"x_grid": x.grid, "y_grid": y_grid}
    window = {name: getattr(geometry, name) for name in ("stride", "dilation", "padding")}
    op: Op = ByteConvolution.of(operands, **window, float_dtype=jnp.dtype(dtype).name)
    y = primitive.run("conv", op, operands, backend)
    inputs = (x, *residuals)
    sources = {key: source for held in inputs for key, source in held.sources.items()}
    vectors = {key: vector for held in inputs for key, vector in held.vectors.items()}
    if y_grid and x.grid.is_measured:
        vectors[id(x.grid.pairs)] = x.grid.pairs
    for step in steps if y_grid else ():
        if isinstance(step, epilogue.Binary):
            (vectors if step.is_per_channel else sources)[id(step.operand)] = step.operand
    items = math.gcd(geometry.batch, *(held.items for held in inputs))
    result = Bytes(y, y_grid or x.grid, items, sources, vectors)
    return result if y_grid else result.with_nans(y)
