"""Tensors that are held in bytes, and how a layer passes them on."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from mnnjax._ops import epilogue, primitive
from mnnjax._ops.byte_grid import ByteGrid
from mnnjax._ops.convolution.byte_op import ByteConvolution
from mnnjax._ops.convolution.geometry import Geometry
from mnnjax._ops.convolution.op import convolution_operands
from mnnjax._ops.encoding import encode_rows
from mnnjax._ops.op import Op
from mnnjax._ops.resource import Resource


@dataclasses.dataclass(frozen=True)
class Bytes:
    """A tensor on a grid, held as its codes.

    No code stands for a NaN. So the tensor remembers where the floats that it was computed from had any, and
    when it becomes floats again, those items are filled with NaNs.

    Attributes:
        items: The number of equal, consecutive parts of the tensor that no layer so far has mixed.
        nan_marks: Arrays that divide into the same parts, and are true at a NaN. The key is their `id`.
        vectors: The floats, such as scales and biases, on which every part depends. The key is their `id`.
    """

    codes: jax.Array
    grid: ByteGrid
    items: int
    nan_marks: Mapping[int, jax.Array]
    vectors: Mapping[int, jax.Array]

    @classmethod
    def of(cls, images: jax.Array, grid: ByteGrid, backend: str) -> Self:
        """Rounds NHWC images."""
        lines = images.shape[0] * images.shape[1]
        codes, marks = encode_rows(images.reshape(lines, -1), grid, backend)
        return cls(
            codes.reshape(images.shape), grid, lines, {} if grid.is_measured else {id(marks): marks}, {}
        )

    def moved(self, codes: jax.Array, items: int = 0) -> Self:
        """Gives other codes on the same grid, for which elements moved only within so many parts."""
        return dataclasses.replace(self, codes=codes, items=math.gcd(self.items, items))

    def with_nans(self, y: jax.Array) -> jax.Array:
        """Fills the items of `y`, which was computed from this tensor, that had a NaN."""
        # This 0 or 1 changes no answer below. Waiting for it keeps XLA's threads off the kernels' cores.
        after_y = jnp.isnan(y.ravel()[:1]).astype(jnp.int8)
        found = [
            (2 * marks.astype(jnp.int8) > after_y).reshape(self.items, -1).any(axis=1, keepdims=True)
            for marks in self.nan_marks.values()
        ]
        for dtype in sorted({vector.dtype.name for vector in self.vectors.values()}):
            alike = [vector.ravel() for vector in self.vectors.values() if vector.dtype == dtype]
            joined = jnp.concatenate([after_y.astype(dtype), *alike]).astype(jnp.float32)
            found.append(jnp.isnan(joined @ joined))  # This is XLA's quickest way through them.
        if not found:
            return y
        is_lost = functools.reduce(jnp.logical_or, found)
        return jnp.where(is_lost, jnp.nan, y.reshape(self.items, -1)).reshape(y.shape)

    def floats(self, dtype: Any) -> jax.Array:
        return self.with_nans(self.grid.decode(self.codes)).astype(dtype)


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
    bare = resource._with_rounding(None)
    operands = {**convolution_operands(images, [bare], steps, layer), "x_grid": x.grid, "y_grid": y_grid}
    window = {name: getattr(geometry, name) for name in ("stride", "dilation", "padding")}
    op: Op = ByteConvolution.of(operands, **window, float_dtype=jnp.dtype(dtype).name)
    y = primitive.run("conv", op, operands, backend)
    inputs = (x, *residuals)
    nan_marks = {key: marks for held in inputs for key, marks in held.nan_marks.items()}
    vectors = {key: vector for held in inputs for key, vector in held.vectors.items()}
    if y_grid:  # A result in floats would itself show the NaNs of its other operands.
        leaves = jax.tree.leaves((bare, x.grid, y_grid))
        vectors |= {id(leaf): leaf for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.floating)}
        for step in (step for step in steps if isinstance(step, epilogue.Binary)):
            if step.is_per_channel:
                vectors[id(step.operand)] = step.operand
            else:
                marks = jnp.isnan(step.operand)
                nan_marks[id(marks)] = marks
    items = math.gcd(geometry.batch, *(held.items for held in inputs))
    result = Bytes(y, y_grid or x.grid, items, nan_marks, vectors)
    return result if y_grid else result.with_nans(y)
